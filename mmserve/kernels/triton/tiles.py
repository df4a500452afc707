"""Every tile size, in one table.

A tile and its warp count fix the order of a kernel's sums, so nothing is autotuned. Only the
matmul's tile follows the batch. All of its tiles use one family of tensor-core instructions, with
the weights as the left operand, and take K in the same steps.
"""

from dataclasses import dataclass

import torch
import triton


@dataclass(frozen=True)
class Tile:
    rows: int
    columns: int
    warps: int = 4
    stages: int = 1
    steps: int = 1  # along K in each stage, for the matmul

    @property
    def options(self) -> dict[str, int]:
        # Left free to fuse a multiply and an add, the compiler may round two copies of one
        # expression differently.
        return {"num_warps": self.warps, "num_stages": self.stages, "enable_fp_fusion": False}

    def columns_for(self, width: int) -> int:
        return min(self.columns, covering(width))


def covering(size: int) -> int:
    """The least block length that holds `size`: a power of two, and enough for `tl.dot`."""
    return max(16, 1 << (size - 1).bit_length())


@dataclass(frozen=True)
class MatmulTiles:
    choices: tuple[Tile, ...]  # largest first
    # These three set the order of the sums.
    step_bytes: int = 128  # of one row, in one product
    deep: int = 6144  # from this many input features, K is summed in `parts`
    parts: int = 4
    # These two only share out the work.
    programs: int = 96  # enough to occupy a card
    largest_with_two_sums: int = 128 * 128  # that fit in the registers


@dataclass(frozen=True)
class AttentionTiles:
    tile: Tile  # (token, head) pairs by keys
    merge: Tile  # (token, head) pairs by the chains that are read at once
    # These two set the order of the sums, with the tile.
    split: int = 256  # keys; whole tiles
    chains: int = 32
    # These two only share out the work.
    programs: int = 1024  # to aim for, as those of a short context end at once
    most_shared_pairs: int = 4096  # bounds the workspace; a larger batch fills a card unshared


@dataclass(frozen=True)
class Tiles:
    matmul: MatmulTiles
    attention: AttentionTiles
    window: Tile  # patches by keys, for windows that fit in it
    image: Tile  # for larger ones
    norm: Tile  # always takes whole rows
    quantize: Tile  # always takes whole rows
    rotary: Tile  # (token, head) pairs; always takes whole heads
    elementwise: Tile
    summary: Tile  # blocks of the vocabulary by their tokens
    search: Tile  # the same, with blocks of the same length


def gpu_tiles(dtype: torch.dtype, generation: int = 9) -> Tiles:
    """`generation` is the major compute capability: 8 for Ampere, 9 for Hopper."""
    if dtype == torch.float32:  # IEEE products do not run on tensor cores
        matmul: tuple[Tile, ...] = (Tile(32, 64, stages=2),)
        attention = window = image = Tile(16, 32)
    else:
        # Hopper changes from wgmma to mma.sync below 64 columns here, or 64 rows in attention.
        # The small tiles are bound by memory, so each keeps some 50 KB of weights in flight.
        matmul = (
            Tile(256, 128, warps=8, stages=3),
            Tile(128, 128, warps=8, stages=4),
            Tile(64, 128, stages=4),
            Tile(32, 64, stages=4, steps=2),
            Tile(16, 64, stages=5, steps=2),
        )
        # Either way, two programs fit in a processor's shared memory.
        attention = Tile(64 if generation == 9 else 32, 64, stages=3)
        window, image = Tile(64, 64), Tile(128, 64, stages=3)
    return Tiles(
        matmul=MatmulTiles(matmul),
        attention=AttentionTiles(attention, merge=Tile(1, 8, warps=1)),
        window=window,
        image=image,
        norm=Tile(1, 0, warps=8),
        quantize=Tile(1, 0, warps=16),
        rotary=Tile(16, 0),
        elementwise=Tile(1, 1024),
        summary=Tile(4, 128, warps=1),
        search=Tile(32, 128, warps=8),
    )


# The interpreter's time goes by the number of operations far more than by their size.
INTERPRETER_TILES = Tiles(
    matmul=MatmulTiles((Tile(64, 512),), step_bytes=1024, programs=1),
    attention=AttentionTiles(Tile(128, 128), merge=Tile(128, 1), programs=1),
    window=Tile(64, 64),
    image=Tile(256, 256),
    norm=Tile(64, 0),
    quantize=Tile(64, 0),
    rotary=Tile(512, 0),
    elementwise=Tile(64, 512),
    summary=Tile(128, 128),
    search=Tile(128, 128),
)


def default_tiles(device: torch.device, dtype: torch.dtype) -> Tiles:
    if triton.knobs.runtime.interpret:
        return INTERPRETER_TILES
    if device.type != "cuda":  # a dry run on meta tensors
        return gpu_tiles(dtype)
    return gpu_tiles(dtype, torch.cuda.get_device_capability(device)[0])
