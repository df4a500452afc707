"""Every tile size, in one table.

The matmuls, the two attention kernels and the recurrence each have a reference tile, which defines
their bits on a GPU, and candidates that may be faster. tuner.py lets a candidate replace the
reference only after it has seen both give the same bits.
"""

from dataclasses import dataclass, replace

import torch
import triton

# The most shared memory that one program may have, in KiB, by compute capability.
_SHARED_MEMORY = {75: 64, 80: 163, 87: 163, 90: 227, 100: 227, 103: 227}
_USUAL_SHARED_MEMORY = 99  # sm_86, sm_89 and sm_120
_STEP_BYTES = 128
_QUANTIZED_STEP_BYTES = 80  # at most: 8-bit codes, and the scales and zero points of two groups
_TMA_BYTES = 16 * 1024  # of shared memory beside the stages, for barriers and alignment


def cdiv(a: int, b: int) -> int:
    """Not triton.cdiv, whose wrapper costs microseconds in every launch."""
    return -(-a // b)


def block_size_for(size: int) -> int:
    """The least block length that holds `size`: a power of two, and enough for `tl.dot`."""
    return max(16, 1 << (size - 1).bit_length())


def shared_memory(capability: int) -> int:
    return _SHARED_MEMORY.get(capability, _USUAL_SHARED_MEMORY) * 1024


@dataclass(frozen=True)
class Tile:
    rows: int
    columns: int
    warps: int = 4
    stages: int = 1
    # Only the matmuls use these four.
    steps: int = 1  # K steps in each pipeline stage
    split_k: bool = False  # a program for each part of K
    tma: bool = False  # load through tensor descriptors
    persistent: bool = False  # one program for each multiprocessor, which loops over the tiles
    # Only paged attention uses this.
    trees: bool = True  # without the loop over draft trees, it needs fewer registers

    @property
    def options(self) -> dict[str, int]:
        # Left free to fuse a multiply and an add, the compiler may round two copies of one
        # expression differently.
        return {"num_warps": self.warps, "num_stages": self.stages, "enable_fp_fusion": False}

    def columns_for(self, width: int) -> int:
        return min(self.columns, block_size_for(width))


@dataclass(frozen=True)
class MatmulTiles:
    reference: Tile
    candidates: tuple[Tile, ...] = ()
    multiprocessors: int = 1
    # These two set the order of the sums.
    step_bytes: int = _STEP_BYTES  # the bytes of one row that each `tl.dot` takes
    deep: int = 6144  # from this many input features, K is summed in parts
    # The candidates for weights that are unpacked in registers, if those have their own.
    weight_only: tuple[Tile, ...] = ()


@dataclass(frozen=True)
class AttentionTiles:
    reference: Tile  # (token, head) pairs by keys
    merge: Tile  # (token, head) pairs by the splits that are read at once
    candidates: tuple[Tile, ...] = ()
    # These two set the order of the sums, with the number of keys in a tile. See splits.py.
    split: int = 256  # keys in a split, which must be whole tiles
    splits_per_doubling: int = 16
    # These two only divide the work, and change no bit.
    programs: int = 1024  # how many programs share a batch's keys
    records: int = 2**17  # the workspace's capacity, in states of one split of one pair
    # The reference and the candidates for heads above 128, if those need tiles of their own.
    wide: tuple[Tile, ...] = ()

    def tiles_for(self, head_dim: int) -> tuple[Tile, ...]:
        """The reference, and then the candidates."""
        return self.wide if head_dim > 128 and self.wide else (self.reference, *self.candidates)


@dataclass(frozen=True)
class WindowTiles:
    reference: Tile  # patches by keys
    candidates: tuple[Tile, ...] = ()


@dataclass(frozen=True)
class RecurrenceTiles:
    # The most tokens in one run of the inner loop, by value columns. A stage holds one token.
    reference: Tile
    candidates: tuple[Tile, ...] = ()
    sequences: int = 32  # how many programs share the sequences, for each strip of columns


@dataclass(frozen=True)
class ExpertTiles:
    """The order of the sums is set by `MatmulTiles`."""

    reference: Tile  # (row, choice) pairs by outputs
    candidates: tuple[Tile, ...] = ()


@dataclass(frozen=True)
class LoraTiles:
    """One pair of tiles serves every batch, so none of this is tuned."""

    shrink: Tile  # rows by ranks, which must be whole steps of the rank
    expand: Tile  # rows by outputs
    # These four set the order of the sums.
    step: int = 64  # the input features that each `tl.dot` of shrink takes
    rank_step: int = 32  # the ranks that each `tl.dot` of expand takes
    split: int = 512  # K is cut into splits of about this length,
    max_splits: int = 16  # or into this many longer ones
    # These two only divide the work, and change no bit.
    split_rows: int = 1024  # up to this many rows, each split has a program of its own
    programs: int = 2048  # with fewer programs than this, several share a tile's adapters


@dataclass(frozen=True)
class Tiles:
    matmul: MatmulTiles
    attention: AttentionTiles
    window: WindowTiles
    recurrence: RecurrenceTiles
    experts: ExpertTiles
    lora: LoraTiles
    norm: Tile  # always takes whole rows
    quantize: Tile  # always takes whole rows
    rotary: Tile  # (token, head) pairs; always takes whole heads
    elementwise: Tile
    summary: Tile  # blocks of the vocabulary by their tokens
    search: Tile  # the same, with blocks of the same length
    lineage: Tile  # rows by sequences
    convolution: Tile  # (token, key head) pairs; always takes whole heads
    gated_norm: Tile  # (token, value head) pairs; always takes whole heads
    route: Tile  # always takes whole rows
    sort: Tile  # experts by (row, choice) pairs

    def without_candidates(self) -> "Tiles":
        return replace(
            self,
            matmul=replace(self.matmul, candidates=(), weight_only=()),
            attention=replace(self.attention, candidates=(), wide=self.attention.wide[:1]),
            window=replace(self.window, candidates=()),
            recurrence=replace(self.recurrence, candidates=()),
            experts=replace(self.experts, candidates=()),
        )


# Each has several stages. With one, Triton spreads a column's keys over a whole warp.
_RECURRENCE_CANDIDATES = (
    Tile(256, 4, warps=1, stages=4),
    Tile(256, 16, warps=1, stages=2),
    Tile(256, 32, stages=4),
)
_EXPERT_CANDIDATES = (
    Tile(16, 64, stages=5, steps=2),
    Tile(16, 128, stages=4),
    Tile(32, 128, stages=4),
    Tile(128, 128, warps=8, stages=3),
)


def gpu_tiles(dtype: torch.dtype, capability: int = 90, multiprocessors: int = 132) -> Tiles:
    merge = Tile(1, 8, warps=1)
    # Triton uses no tensor cores for IEEE float32, nor for any type before Ampere.
    if dtype == torch.float32 or capability < 80:
        matmul = MatmulTiles(Tile(32, 64, stages=2), (Tile(16, 64, stages=2),))
        attention = AttentionTiles(Tile(16, 32), merge, wide=(Tile(16, 16, warps=8),))
        window = WindowTiles(Tile(16, 32))
        experts = ExpertTiles(matmul.reference, matmul.candidates)
        lora = LoraTiles(Tile(16, 32, stages=2), Tile(16, 128), step=32)
    else:
        own = _weight_only_candidates(capability)
        matmul = MatmulTiles(
            Tile(64, 128, stages=4), _matmul_candidates(capability), weight_only=own
        )
        reference, wide = Tile(64, 64, stages=3), _wide_attention_tiles(capability)
        attention = AttentionTiles(reference, merge, _attention_candidates(capability), wide=wide)
        window = WindowTiles(Tile(128, 64, stages=3), (Tile(64, 64), Tile(128, 64, 8, stages=3)))
        experts = ExpertTiles(matmul.reference, _EXPERT_CANDIDATES)
        lora = LoraTiles(Tile(32, 64, stages=4), Tile(32, 128))
    return Tiles(
        matmul=replace(matmul, multiprocessors=multiprocessors),
        attention=attention,
        window=window,
        recurrence=RecurrenceTiles(Tile(256, 8, warps=1, stages=4), _RECURRENCE_CANDIDATES),
        experts=experts,
        lora=lora,
        norm=Tile(1, 0, warps=8),
        quantize=Tile(1, 0, warps=16),
        rotary=Tile(16, 0),
        elementwise=Tile(1, 1024),
        summary=Tile(4, 128, warps=1),
        search=Tile(32, 128, warps=8),
        lineage=Tile(32, 128),
        convolution=Tile(4, 0),
        gated_norm=Tile(8, 0),
        route=Tile(1, 0, warps=1),
        sort=Tile(1, 2048, warps=8),
    )


def _matmul_candidates(capability: int) -> tuple[Tile, ...]:
    # The small tiles are bound by memory, so each keeps some 50 KB of weights in flight.
    small = [Tile(16, 64, stages=5, steps=2), Tile(32, 64, stages=4, steps=2)]
    tiles = [*small, Tile(16, 32, warps=2, stages=5, steps=2), Tile(64, 64, stages=4)]
    tiles += [replace(tile, split_k=True) for tile in (*small, Tile(64, 128, stages=4))]
    has_tma = capability >= 90
    tiles += [
        Tile(128, 128, warps=8, stages=3),
        Tile(128, 128, warps=8, stages=3, tma=has_tma, persistent=True),
        Tile(256, 128, warps=8, stages=3, tma=has_tma),
        Tile(128, 256, warps=8, stages=3, tma=has_tma, persistent=has_tma),
    ]
    return tuple(tile for tile in tiles if _fits(tile, capability, _STEP_BYTES))


def _weight_only_candidates(capability: int) -> tuple[Tile, ...]:
    # A step's weights are few bytes, so the small tiles take more steps or more outputs at once.
    small = [
        Tile(16, 64, stages=4, steps=4),
        Tile(16, 128, stages=4, steps=2),
        Tile(32, 64, stages=4, steps=2),
    ]
    tiles = [*small, Tile(64, 64, stages=4)]
    tiles += [replace(tile, split_k=True) for tile in (*small, Tile(64, 128, stages=4))]
    tiles.append(Tile(128, 128, warps=8, stages=3))
    # Weights are unpacked once for each tile of rows, so more rows help. This many spill, unless
    # the tensor cores read the rows from shared memory.
    if capability in (90, 100, 103):
        tiles.append(Tile(256, 128, warps=8, stages=3))
    return tuple(tile for tile in tiles if _fits(tile, capability, _QUANTIZED_STEP_BYTES))


def _fits(tile: Tile, capability: int, weight_bytes: int) -> bool:
    """Whether a matmul's stages fit in shared memory, at these bytes for one output's step."""
    keeps_a_stage_in_registers = capability not in (90, 100, 103) and not tile.persistent
    buffers = tile.stages - keeps_a_stage_in_registers
    needed = buffers * tile.steps * (tile.rows * _STEP_BYTES + tile.columns * weight_bytes)
    # A persistent program stores one tile's results while it loads the next one's inputs.
    needed += 2 * tile.rows * tile.columns if tile.persistent else tile.tma * _TMA_BYTES
    return needed <= shared_memory(capability)


def _attention_candidates(capability: int) -> tuple[Tile, ...]:
    has_large_shared_memory = shared_memory(capability) > _USUAL_SHARED_MEMORY * 1024
    # With the first, two programs fit in a multiprocessor.
    tiles = (
        Tile(64, 64, stages=2),
        Tile(128, 64, warps=8, stages=3 if has_large_shared_memory else 2),
    )
    return (*tiles, *(replace(tile, trees=False) for tile in (Tile(64, 64, stages=3), *tiles)))


def _wide_attention_tiles(capability: int) -> tuple[Tile, ...]:
    """Heads of 256 need twice the registers and shared memory, so these tiles have half the keys.

    A GPU's tiles all divide the keys among the same number of warps, which sets a sum's order.
    """
    if capability >= 100:  # Blackwell's compiler spills in the loop with more rows for each warp.
        tiles = (Tile(32, 32, warps=8, stages=3), Tile(16, 32, stages=3))
    elif capability == 90:  # Fewer rows would take other instructions.
        tiles = (Tile(64, 32, warps=8, stages=3), Tile(64, 32, warps=8, stages=4))
    else:
        has_large_shared_memory = shared_memory(capability) > _USUAL_SHARED_MEMORY * 1024
        reference = Tile(64, 32, warps=8, stages=3 if has_large_shared_memory else 2)
        tiles = (reference, Tile(32, 32, stages=3))
    return (*tiles, *(replace(tile, trees=False) for tile in tiles))


# The interpreter's time depends on the number of operations far more than on their size.
INTERPRETER_TILES = Tiles(
    matmul=MatmulTiles(Tile(64, 512), step_bytes=1024),
    attention=AttentionTiles(Tile(128, 128), merge=Tile(128, 1), programs=1),
    window=WindowTiles(Tile(256, 256)),
    recurrence=RecurrenceTiles(Tile(256, 2048), sequences=1),
    experts=ExpertTiles(Tile(64, 512)),
    lora=LoraTiles(Tile(64, 64), Tile(64, 512), step=256, rank_step=64, programs=1),
    norm=Tile(64, 0),
    quantize=Tile(64, 0),
    rotary=Tile(512, 0),
    elementwise=Tile(64, 512),
    summary=Tile(128, 128),
    search=Tile(128, 128),
    lineage=Tile(256, 64),
    convolution=Tile(256, 0),
    gated_norm=Tile(512, 0),
    route=Tile(128, 0),
    sort=Tile(32, 256),
)


def default_tiles(device: torch.device, dtype: torch.dtype) -> Tiles:
    if device.type == "meta":
        return gpu_tiles(dtype)
    if triton.knobs.runtime.interpret:
        return INTERPRETER_TILES
    card = torch.cuda.get_device_properties(device)
    return gpu_tiles(dtype, 10 * card.major + card.minor, card.multi_processor_count)
