"""Finds the inputs that each row's convolution spans, in prefills, trees and replayed paths.

They go in `sources`, which is int32 [rows, conv_size + 1]. A row has one source for each tap, the
oldest first, and then its sequence's READ slot. A source is a row of the inputs, or if negative
counts back from the end of that slot's conv state.
"""

import triton
import triton.language as tl
from torch import Tensor

from mmserve.kernels.interface import AttentionBatch
from mmserve.kernels.triton.states import DRAFT, READ, STATE_COLUMNS, Sequences
from mmserve.kernels.triton.tiles import Tile, cdiv

TREE_TABLES = ["lengths", "tree_starts", "paths"]


@triton.jit
def ancestor(tree, row, position, wanted):
    """The row that comes at `position` on the way to `row`."""
    first, first_position, tree_start, paths, path_width = tree
    in_tree = wanted & (position >= tree_start)
    index = tl.load(paths + row * path_width + (position - tree_start), in_tree, other=0)
    return first + tl.where(in_tree, index, position) - first_position


@triton.jit(
    do_not_specialize=["num_rows", "num_sequences", "path_width"],
    do_not_specialize_on_alignment=["state_slots", "query_starts", *TREE_TABLES],
)
def trace_batch_kernel(
    sources, state_slots, query_starts, lengths, tree_starts, paths,
    num_rows, num_sequences, path_width,
    TAPS: tl.constexpr, ROWS: tl.constexpr, SEQUENCES: tl.constexpr,
):  # fmt: skip
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    sequence = tl.full((ROWS,), 0, tl.int32)  # how many sequences end before the row
    for block in range(0, num_sequences, SEQUENCES):
        others = block + tl.arange(0, SEQUENCES)[None, :]
        ends = tl.load(query_starts + 1 + others, others < num_sequences, other=num_rows)
        sequence += tl.sum((ends <= rows[:, None]).to(tl.int32), 1)
    # A padding row reads no state, and all of its earlier taps are zeros.
    owned = (rows < num_rows) & (sequence < num_sequences)
    first = tl.load(query_starts + sequence, owned, other=0)
    first_position = tl.load(lengths + first, owned, other=1) - 1
    position = tl.load(lengths + rows, owned, other=1) - 1
    tree = first, first_position, tl.load(tree_starts + sequence, owned, other=0), paths, path_width

    entries = sources + rows * (TAPS + 1)
    for tap in tl.static_range(TAPS - 1):
        earlier = position - (TAPS - 1 - tap)
        in_batch = earlier >= first_position
        row = ancestor(tree, rows, earlier, in_batch)
        tl.store(entries + tap, tl.where(in_batch, row, earlier - first_position), rows < num_rows)
    tl.store(entries + TAPS - 1, rows, rows < num_rows)
    slot = tl.load(state_slots + first * STATE_COLUMNS + READ, owned, other=-1)
    tl.store(entries + TAPS, slot, rows < num_rows)


@triton.jit(do_not_specialize=["path_length"], do_not_specialize_on_alignment=["state_slots"])
def trace_paths_kernel(
    sources, starts, ends, kept_slots, state_slots, path_length,
    TAPS: tl.constexpr, STEPS: tl.constexpr,
):  # fmt: skip
    """The grid is (sequences,). `kept_slots` is `state_slots`, with -1 past each path's end."""
    first, lanes = tl.program_id(0) * path_length, tl.arange(0, STEPS)
    drafts, accepted = state_slots + first * STATE_COLUMNS + DRAFT, path_length
    for block in range(0, path_length, STEPS):
        steps = block + lanes
        ended = tl.load(drafts + steps * STATE_COLUMNS, steps < path_length, other=-1) < 0
        accepted = tl.minimum(accepted, tl.min(tl.where(ended, steps, path_length), 0))
    tl.store(starts + tl.program_id(0), first)
    tl.store(ends + tl.program_id(0), first + accepted)

    slot = tl.load(state_slots + first * STATE_COLUMNS + READ)
    for block in range(0, path_length, STEPS):
        steps = block + lanes
        entries, exists = sources + (first + steps) * (TAPS + 1), steps < path_length
        on_path = steps < accepted
        for tap in tl.static_range(TAPS):
            earlier = tl.where(on_path, steps - (TAPS - 1 - tap), -1)
            row = tl.load(drafts + earlier * STATE_COLUMNS, earlier >= 0)
            tl.store(entries + tap, tl.where(earlier >= 0, row, earlier), exists)
        tl.store(entries + TAPS, tl.where(on_path, slot, -1), exists)
        for column in tl.static_range(STATE_COLUMNS):
            offsets = (first + steps) * STATE_COLUMNS + column
            tl.store(kept_slots + offsets, tl.load(state_slots + offsets, on_path, -1), exists)


def trace_batch(
    batch: AttentionBatch, state_slots: Tensor, conv_size: int, tile: Tile
) -> tuple[Tensor, Sequences]:
    starts, trees = batch.query_starts, (batch.lengths, batch.tree_starts, batch.paths)
    num_rows = len(state_slots)
    sources = state_slots.new_empty((num_rows, conv_size + 1))
    trace_batch_kernel[(cdiv(num_rows, tile.rows),)](
        sources, state_slots, starts, *trees, num_rows, len(starts) - 1, batch.paths.shape[1],
        TAPS=conv_size, ROWS=tile.rows, SEQUENCES=tile.columns, **tile.options,
    )  # fmt: skip
    return sources, Sequences(starts[:-1], starts[1:], state_slots, trees, batch.max_query_len)


def trace_paths(state_slots: Tensor, conv_size: int) -> tuple[Tensor, Sequences]:
    """Each step of each path becomes a row, whose sources are rows of `StateCache.drafts`."""
    num_sequences, path_length, _ = state_slots.shape
    sources = state_slots.new_empty((num_sequences * path_length, conv_size + 1))
    starts, ends = state_slots.new_empty(num_sequences), state_slots.new_empty(num_sequences)
    kept_slots = state_slots.new_empty((len(sources), STATE_COLUMNS.value))
    trace_paths_kernel[(num_sequences,)](
        sources, starts, ends, kept_slots, state_slots, path_length,
        TAPS=conv_size, STEPS=32, num_warps=1,
    )  # fmt: skip
    return sources, Sequences(starts, ends, kept_slots)
