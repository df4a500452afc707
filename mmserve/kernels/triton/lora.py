"""LoRA in two launches: shrink is a @ x, and expand adds scale * (b @ that) to the output.

Rows are not sorted by adapter. A program takes a tile of neighbouring rows, and multiplies it once
for each adapter that it finds there, with the other rows masked. A small batch has a program for
each slot too, so that its adapters are read at the same time.

Shrink cuts K into splits whose length depends on K alone, and their sums are added in order. A
small batch has a program for each split, and leaves that addition to expand, with the same bits.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from mmserve.kernels.interface import LoraFactors, LoraSlots
from mmserve.kernels.triton.tiles import LoraTiles, block_size_for, cdiv

MAX_SPLIT_BYTES = 2**25
_DONE = tl.constexpr(2**31 - 1)  # in place of the slot of a row that needs no more work


def new_lora(
    slots: int,
    max_rank: int,
    in_features: int,
    part_sizes: Sequence[int],
    device: torch.device,
    dtype: torch.dtype,
) -> LoraSlots:
    """b is transposed, so that an adapter below `max_rank` is still read in long runs."""
    parts = len(part_sizes)
    return LoraSlots(
        a=torch.zeros((slots, parts, max_rank, in_features), dtype=dtype, device=device),
        b=torch.zeros((slots, max_rank, sum(part_sizes)), dtype=dtype, device=device),
        ranks=torch.zeros((slots, parts), dtype=torch.int32, device=device),
        scales=torch.zeros((slots, parts), dtype=torch.float32, device=device),
        max_rank=max_rank,
        in_features=in_features,
        part_sizes=tuple(part_sizes),
    )


def set_lora(lora: LoraSlots, slot: int, parts: Sequence[LoraFactors | None]) -> None:
    """What an earlier adapter left beyond the new ranks stays, and is never read."""
    lora.check_fit(parts)
    for a, b, part in zip(lora.a[slot], lora.b[slot].split(lora.part_sizes, 1), parts, strict=True):
        if part is not None:
            a[: len(part.a)].copy_(part.a)
            b[: len(part.a)].copy_(part.b.T)
    lora.ranks[slot].copy_(torch.tensor([0 if part is None else len(part.a) for part in parts]))
    lora.scales[slot].copy_(torch.tensor([0.0 if part is None else part.scale for part in parts]))


@triton.jit
def _own_slots(slots, rows, num_rows):
    """The slots of the rows that this program serves. The grid's second axis shares them out."""
    own = tl.load(slots + rows, rows < num_rows, other=-1)
    return tl.where((own >= 0) & (own % tl.num_programs(1) == tl.program_id(1)), own, _DONE)


@triton.jit(
    do_not_specialize=["num_rows", "max_rank", "rank_steps"],
    do_not_specialize_on_alignment=["slots"],
)
def lora_shrink_kernel(
    x, a, sums, slots, ranks, num_rows, max_rank, rank_steps, K: tl.constexpr, PARTS: tl.constexpr,
    SPLIT: tl.constexpr, ROWS: tl.constexpr, RANKS: tl.constexpr, STEP: tl.constexpr,
    RANK_STEP: tl.constexpr,
):  # fmt: skip
    """The grid is (tiles, shares of the slots, splits), and `sums` is [splits, rows, PARTS, ranks].

    With one program along the splits, that program adds them all up.
    """
    rank_tiles = (max_rank + RANKS - 1) // RANKS
    place, first_rank = tl.program_id(0) // rank_tiles, tl.program_id(0) % rank_tiles * RANKS
    row_tile, part = place // PARTS, place % PARTS
    rows = row_tile.to(tl.int64) * ROWS + tl.arange(0, ROWS)
    own_ranks = first_rank + tl.arange(0, RANKS)[:, None]
    first = tl.program_id(2) * SPLIT
    last = tl.where(tl.num_programs(2) == 1, K, first + 1)
    targets = sums + ((tl.program_id(2) * num_rows + rows) * PARTS + part) * rank_steps * RANK_STEP

    waiting = _own_slots(slots, rows, num_rows)
    slot = tl.min(waiting, 0)
    while slot != _DONE:
        rank = tl.load(ranks + slot * PARTS + part)
        if first_rank < rank:
            has_row, has_rank = (waiting == slot)[None, :], own_ranks < rank
            a_rows = a + ((slot.to(tl.int64) * PARTS + part) * max_rank + own_ranks) * K
            total = tl.full((RANKS, ROWS), 0.0, tl.float32)
            for start in range(first, last, SPLIT):
                split = tl.full((RANKS, ROWS), 0.0, tl.float32)
                for depth in range(start, tl.minimum(start + SPLIT, K), STEP):
                    depths = depth + tl.arange(0, STEP)
                    left = tl.load(a_rows + depths[None, :], has_rank & (depths < K)[None, :], 0.0)
                    inputs = x + rows[None, :] * K + depths[:, None]
                    right = tl.load(inputs, has_row & (depths < K)[:, None], 0.0)
                    split = tl.dot(left, right, split, input_precision="ieee")
                total += split
            # Expand reads whole steps of the rank. An infinite input must not leave NaN there.
            mask = has_row & (own_ranks < rank_steps * RANK_STEP)
            tl.store(targets[None, :] + own_ranks, tl.where(has_rank, total, 0.0), mask)
        waiting = tl.where(waiting == slot, _DONE, waiting)
        slot = tl.min(waiting, 0)


@triton.constexpr_function
def _tiles_of(sizes: tuple[int, ...], columns: int) -> int:
    return sum(-(-size // columns) for size in sizes)


@triton.constexpr_function
def _sum_of(sizes: tuple[int, ...], count: int) -> int:
    return sum(sizes[:count])


@triton.jit
def _find_columns(tile, PART_SIZES: tl.constexpr, COLUMNS: tl.constexpr):
    """A tile's part, its first output, and where that part ends. No tile spans two parts."""
    part, first, end, first_tile = 0, 0, 0, 0
    for index in tl.static_range(len(PART_SIZES)):
        is_reached = tile >= first_tile
        part = tl.where(is_reached, index, part)
        own_first = _sum_of(PART_SIZES, index) + (tile - first_tile) * COLUMNS
        first = tl.where(is_reached, own_first, first)
        end = tl.where(is_reached, _sum_of(PART_SIZES, index + 1), end)
        first_tile += (PART_SIZES[index] + COLUMNS - 1) // COLUMNS
    return part, first, end


@triton.jit(
    do_not_specialize=["num_rows", "max_rank", "rank_steps", "is_split"],
    do_not_specialize_on_alignment=["slots"],
)
def lora_expand_kernel(
    sums, b, out, slots, ranks, scales, num_rows, max_rank, rank_steps, is_split,
    PART_SIZES: tl.constexpr, SPLITS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
    RANK_STEP: tl.constexpr,
):  # fmt: skip
    PARTS: tl.constexpr = len(PART_SIZES)
    WIDTH: tl.constexpr = _sum_of(PART_SIZES, PARTS)
    TILES: tl.constexpr = _tiles_of(PART_SIZES, COLUMNS)
    rows = (tl.program_id(0) // TILES).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    part, first_column, end = _find_columns(tl.program_id(0) % TILES, PART_SIZES, COLUMNS)
    columns = first_column + tl.arange(0, COLUMNS)[None, :]
    shrunk_rows = sums + (rows[:, None] * PARTS + part) * rank_steps * RANK_STEP
    split_size = num_rows * PARTS * rank_steps * RANK_STEP

    waiting = _own_slots(slots, rows, num_rows)
    slot = tl.min(waiting, 0)
    while slot != _DONE:
        rank = tl.load(ranks + slot * PARTS + part)
        if rank > 0:
            has_row = (waiting == slot)[:, None]
            targets, mask = out + rows[:, None] * WIDTH + columns, has_row & (columns < end)
            scale, base = tl.load(scales + slot * PARTS + part), tl.load(targets, mask)
            total = tl.full((ROWS, COLUMNS), 0.0, tl.float32)
            for first_rank in range(0, rank, RANK_STEP):
                own_ranks = first_rank + tl.arange(0, RANK_STEP)
                b_rows = b + (slot.to(tl.int64) * max_rank + own_ranks[:, None]) * WIDTH
                has_rank = (own_ranks < rank)[:, None]
                right = tl.load(b_rows + columns, has_rank & (columns < end), 0.0)
                terms = shrunk_rows + own_ranks[None, :]
                shrunk = tl.load(terms, has_row, 0.0)
                if is_split != 0:
                    for split in tl.static_range(1, SPLITS):
                        shrunk += tl.load(terms + split * split_size, has_row, 0.0)
                total = tl.dot(shrunk.to(right.dtype), right, total, input_precision="ieee")
            tl.store(targets, base.to(tl.float32) + scale * total, mask)
        waiting = tl.where(waiting == slot, _DONE, waiting)
        slot = tl.min(waiting, 0)


def add_lora(out: Tensor, x: Tensor, lora: LoraSlots, slots: Tensor, tiles: LoraTiles) -> Tensor:
    """The binaries depend on the layer alone, so a pass without any adapter compiles them."""
    (num_rows, k), (num_slots, parts) = x.shape, lora.ranks.shape
    shrink, expand = tiles.shrink, tiles.expand
    if num_rows == 0:
        return out
    step = min(tiles.step, block_size_for(k))
    split = cdiv(k, min(tiles.max_splits, cdiv(k, tiles.split)) * step) * step
    splits, rank_steps = cdiv(k, split), cdiv(lora.max_rank, tiles.rank_step)
    sum_shape = num_rows, parts, rank_steps * tiles.rank_step
    fits = 4 * splits * num_rows * parts * sum_shape[2] <= MAX_SPLIT_BYTES
    is_split = fits and num_rows <= tiles.split_rows
    sums = x.new_empty((splits if is_split else 1, *sum_shape), dtype=torch.float32)

    def slot_programs(others: int) -> int:
        return min(num_slots, cdiv(tiles.programs, others))

    programs = cdiv(num_rows, shrink.rows) * parts * cdiv(lora.max_rank, shrink.columns)
    lora_shrink_kernel[programs, slot_programs(programs * len(sums)), len(sums)](
        x, lora.a, sums, slots, lora.ranks, num_rows, lora.max_rank, rank_steps, K=k, PARTS=parts,
        SPLIT=split, ROWS=shrink.rows, RANKS=shrink.columns, STEP=step, RANK_STEP=tiles.rank_step,
        **shrink.options,
    )  # fmt: skip
    programs = cdiv(num_rows, expand.rows) * sum(cdiv(n, expand.columns) for n in lora.part_sizes)
    lora_expand_kernel[programs, slot_programs(programs)](
        sums, lora.b, out, slots, lora.ranks, lora.scales, num_rows, lora.max_rank, rank_steps,
        int(is_split), PART_SIZES=lora.part_sizes, SPLITS=splits, ROWS=expand.rows,
        COLUMNS=expand.columns, RANK_STEP=tiles.rank_step, **expand.options,
    )  # fmt: skip
    return out
