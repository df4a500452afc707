"""Paged grouped-query attention: one kernel for prefill, decode and draft trees.

A row of the tile is one (token, query head) pair, and a program takes rows of one sequence and one
KV head. Position p always sits in lane p % KEYS of its key tile, and a key tile that is masked for
a row changes none of that row's bits. So a row does not depend on the program's other rows.
splits.py says how a context is cut, and which programs take which keys.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from mmserve.kernels.interface import AttentionBatch, KVCache
from mmserve.kernels.triton.cache import PAGE, head_offset
from mmserve.kernels.triton.softmax import empty_state, merge, result, softmax_weights
from mmserve.kernels.triton.splits import (
    FIRST_PROGRAM,
    KEYS_EACH,
    SCHEDULE_WIDTH,
    WORKERS,
    count_splits,
    find_sequence,
    first_records,
    merge_splits_kernel,
    schedule_kernel,
    split_start,
    store_state,
)
from mmserve.kernels.triton.tiles import AttentionTiles, Tile, block_size_for, cdiv

TABLES = ["query_starts", "req_indexes", "page_table", "lengths", "tree_starts", "paths"]
SIZES = ["num_sequences", "table_width", "path_width", "first_key", "group"]
_MAX_SPLITS = 256  # no context has more
_MERGE_PROGRAMS = 4096


class AttentionShape(NamedTuple):
    """The tuner picks a tile for each of these shapes and each `max_query_len`."""

    heads: int
    kv_heads: int
    head_dim: int
    has_trees: bool

    def allows(self, tile: Tile, max_query_len: int) -> bool:
        return tile.trees == self.has_trees


@triton.jit
def _locate_tail(tree, token, positions):
    """A tree node's length, and the page and offset of the key that it sees at each position."""
    pages, lengths, paths, path_width, tree_start = tree
    length = tl.load(lengths + token)
    in_tree = (positions >= tree_start) & (positions < length)
    path = paths + token * path_width + (positions - tree_start)
    indexes = tl.where(in_tree, tl.load(path, in_tree, other=0), positions)
    return length, tl.load(pages + indexes // PAGE, positions < length, other=0), indexes % PAGE


@triton.jit
def _score(operands, page, place, present, KV_HEADS: tl.constexpr, HEAD_DIM: tl.constexpr):
    """A tile's scores and its values."""
    queries, keys, values = operands
    starts = head_offset(page, place, tl.program_id(1), KV_HEADS, HEAD_DIM)
    dims = tl.arange(0, queries.shape[1])[None, :]
    # Absent slots may hold NaN, which a weight of zero would not cancel.
    mask = present[:, None] & (dims < HEAD_DIM)
    key_tile = tl.load(keys + starts[:, None] + dims, mask, other=0.0)
    value_tile = tl.load(values + starts[:, None] + dims, mask, other=0.0)
    return tl.dot(queries, tl.trans(key_tile), input_precision="ieee"), value_tile


@triton.jit
def _softmax_step(state, scores, values, SCALE: tl.constexpr):
    """One step of the online softmax."""
    weights, decay, best, denominator = softmax_weights(scores, state[0], state[1], SCALE)
    numerator = state[2] * decay[:, None]
    numerator = tl.dot(weights.to(values.dtype), values, numerator, input_precision="ieee")
    return best, denominator, numerator


@triton.jit
def _merge_at_edge(merged, state, start, split, SPLIT: tl.constexpr, PER_DOUBLING: tl.constexpr):
    """If a new split begins at `start`, merge the previous one into `merged`."""
    if start == split_start(split + 1, SPLIT, PER_DOUBLING):
        merged, state = merge(merged, state), empty_state(*state[2].shape)
        split += 1
    return merged, state, split


@triton.jit
def _attend(
    operands, tree, rows, split, end, first_key, SCALE: tl.constexpr, KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr, SPLIT: tl.constexpr, PER_DOUBLING: tl.constexpr, KEYS: tl.constexpr,
    TREES: tl.constexpr,
):  # fmt: skip
    """Attend from the start of `split` to `end`. Return the merged earlier splits and the last."""
    pages, _, _, _, tree_start = tree
    tokens, first_token, num_tokens, row_lengths, shortest = rows
    begin, lanes = split_start(split, SPLIT, PER_DOUBLING), tl.arange(0, KEYS)
    merged, state = empty_state(*operands[0].shape), empty_state(*operands[0].shape)
    # All rows read the same keys, up to the tile in which a tree starts.
    common_end = end
    if TREES:
        common_end = tl.where(end > tree_start, tl.maximum(tree_start // KEYS * KEYS, begin), end)

    # One flat loop over the splits, so that the pipeline of loads never restarts. Pages are looked
    # up one iteration early, which lets Triton prefetch keys a whole tile ahead.
    page = tl.load(pages + (begin + lanes) // PAGE, begin + lanes < common_end, other=0)
    for start in range(begin, common_end, KEYS):
        merged, state, split = _merge_at_edge(merged, state, start, split, SPLIT, PER_DOUBLING)
        positions = start + lanes
        present = (positions >= first_key) & (positions < common_end)
        scores, value_tile = _score(operands, page, lanes % PAGE, present, KV_HEADS, HEAD_DIM)
        if (start < first_key) | (start + KEYS > shortest):  # most tiles need no mask
            visible = present[None, :] & (positions[None, :] < row_lengths[:, None])
            scores = tl.where(visible, scores, -float("inf"))
        state = _softmax_step(state, scores, value_tile, SCALE)
        page = tl.load(pages + (positions + KEYS) // PAGE, positions + KEYS < common_end, other=0)

    if TREES:
        # Each node then gathers its own tail, so its ancestors sit in the lanes of their positions.
        # Tiles and tokens share one loop, as Triton does not prefetch in nested loops.
        length, page, place = _locate_tail(tree, first_token, common_end + lanes)
        for iteration in range((end - common_end + KEYS - 1) // KEYS * num_tokens):
            start = common_end + iteration // num_tokens * KEYS
            merged, state, split = _merge_at_edge(merged, state, start, split, SPLIT, PER_DOUBLING)
            present = (start + lanes >= first_key) & (start + lanes < length)
            scores, value_tile = _score(operands, page, place, present, KV_HEADS, HEAD_DIM)
            visible = present[None, :] & (tokens[:, None] == first_token + iteration % num_tokens)
            state = _softmax_step(
                state, tl.where(visible, scores, -float("inf")), value_tile, SCALE
            )
            ahead = common_end + (iteration + 1) // num_tokens * KEYS + lanes
            length, page, place = _locate_tail(
                tree, first_token + (iteration + 1) % num_tokens, ahead
            )
    return merged, state


@triton.jit(do_not_specialize=SIZES, do_not_specialize_on_alignment=TABLES)
def attention_kernel(
    q, keys, values, out, workspace, schedule,
    query_starts, req_indexes, page_table, lengths, tree_starts, paths,
    num_sequences, table_width, path_width, first_key, group,
    SCALE: tl.constexpr, KV_HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, DIMS: tl.constexpr,
    SPLIT: tl.constexpr, PER_DOUBLING: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr,
    TREES: tl.constexpr,
):  # fmt: skip
    """The grid is (programs, KV heads). The schedule gives each program its rows and keys."""
    sequence = find_sequence(schedule, num_sequences)
    entry = schedule + sequence * SCHEDULE_WIDTH
    program = tl.program_id(0) - tl.load(entry + FIRST_PROGRAM)
    num_workers = tl.load(entry + WORKERS)
    query_start = tl.load(query_starts + sequence)
    num_rows = (tl.load(query_starts + sequence + 1) - query_start) * group
    # The last rows see the most keys, so they start first.
    first_row = ((num_rows + ROWS - 1) // ROWS - 1 - program // num_workers) * ROWS
    if first_row < 0:
        return
    rows = first_row + tl.arange(0, ROWS)
    exists = rows < num_rows
    tokens = query_start + rows // group
    row_lengths = tl.load(lengths + tokens, exists, other=0)
    longest = tl.max(row_lengths, 0)
    shortest = tl.min(tl.where(exists, row_lengths, longest), 0)
    num_tokens = (tl.minimum(first_row + ROWS, num_rows) - 1) // group + 1 - first_row // group
    own_rows = tokens, query_start + first_row // group, num_tokens, row_lengths, shortest

    pairs = (rows // group * KV_HEADS + tl.program_id(1)) * group + rows % group
    dims = tl.arange(0, DIMS)[None, :]
    offsets = (query_start.to(tl.int64) * KV_HEADS * group + pairs)[:, None] * HEAD_DIM + dims
    mask = exists[:, None] & (dims < HEAD_DIM)
    operands = tl.load(q + offsets, mask, other=0.0), keys, values
    pages = page_table + tl.load(req_indexes + sequence).to(tl.int64) * table_width
    tree = pages, lengths, paths, path_width, tl.load(tree_starts + sequence)

    # A sequence's only worker takes the whole context in one iteration. With several, each takes
    # the splits that start in its share of the keys, one at a time.
    is_alone, share = num_workers == 1, tl.load(entry + KEYS_EACH)
    first_key_of_share = program % num_workers * share
    first_split = count_splits(first_key_of_share, SPLIT, PER_DOUBLING)
    end_split = count_splits(tl.minimum(first_key_of_share + share, longest), SPLIT, PER_DOUBLING)
    for split in range(first_split, tl.where(is_alone, 1, end_split)):
        split_end = tl.minimum(split_start(split + 1, SPLIT, PER_DOUBLING), longest)
        merged, state = _attend(
            operands, tree, own_rows, split, tl.where(is_alone, longest, split_end), first_key,
            SCALE, KV_HEADS, HEAD_DIM, SPLIT, PER_DOUBLING, KEYS, TREES,
        )  # fmt: skip
        if is_alone:
            tl.store(out + offsets, result(merge(merged, state)), mask)
        else:
            store_state(state, workspace, first_records(entry, pairs) + split, exists, DIMS)


def new_schedule(batch: AttentionBatch) -> Tensor:
    return batch.lengths.new_empty(len(batch.req_indexes), SCHEDULE_WIDTH.value)


def fill_schedule(
    schedule: Tensor,
    batch: AttentionBatch,
    shape: AttentionShape,
    tile: Tile,
    tiles: AttentionTiles,
) -> Tensor:
    """One schedule serves every layer of a forward pass."""
    schedule_kernel[(1,)](
        schedule, batch.query_starts, batch.tree_starts, len(schedule), batch.paths.shape[1],
        shape.heads // shape.kv_heads, shape.kv_heads, cdiv(tiles.programs, shape.kv_heads),
        _num_records(batch, shape, tiles),
        ROWS=tile.rows, SPLIT=tiles.split, PER_DOUBLING=tiles.splits_per_doubling,
    )  # fmt: skip
    return schedule


def attention(
    q: Tensor,
    cache: KVCache,
    layer: int,
    batch: AttentionBatch,
    schedule: Tensor,
    shape: AttentionShape,
    tile: Tile,
    tiles: AttentionTiles,
) -> Tensor:
    """The grids and the workspace depend only on the batch's shapes, as CUDA graphs require."""
    heads, kv_heads, head_dim, _ = shape
    group, num_sequences, dims = heads // kv_heads, len(schedule), block_size_for(head_dim)
    row_tiles = min(
        len(q) * group // tile.rows + num_sequences,
        cdiv(batch.max_query_len * group, tile.rows) * num_sequences,
    )
    out = torch.empty_like(q)
    workspace = q.new_empty((_num_records(batch, shape, tiles), dims + 4), dtype=torch.float32)
    sizes = {"HEAD_DIM": head_dim, "DIMS": dims}
    sizes |= {"SPLIT": tiles.split, "PER_DOUBLING": tiles.splits_per_doubling}
    attention_kernel[row_tiles + cdiv(tiles.programs, kv_heads), kv_heads](
        q, cache.keys[layer], cache.values[layer], out, workspace, schedule,
        batch.query_starts, batch.req_indexes, batch.page_table,
        batch.lengths, batch.tree_starts, batch.paths,
        num_sequences, batch.page_table.stride(0), batch.paths.shape[1], batch.first_key, group,
        SCALE=head_dim**-0.5 * math.log2(math.e), KV_HEADS=kv_heads,
        ROWS=tile.rows, KEYS=tile.columns, TREES=tile.trees, **sizes, **tile.options,
    )  # fmt: skip
    pair_tiles = cdiv(batch.max_query_len * heads, tiles.merge.rows)
    merge_splits_kernel[num_sequences, min(pair_tiles, cdiv(_MERGE_PROGRAMS, num_sequences))](
        workspace, schedule, batch.query_starts, batch.lengths, out, heads,
        ROWS=tiles.merge.rows, UNROLL=tiles.merge.columns, **sizes, **tiles.merge.options,
    )  # fmt: skip
    return out


def _num_records(batch: AttentionBatch, shape: AttentionShape, tiles: AttentionTiles) -> int:
    return min(len(batch.lengths) * shape.heads * _MAX_SPLITS, tiles.records)
