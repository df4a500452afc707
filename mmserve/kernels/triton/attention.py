"""Paged grouped-query attention: one binary for prefill, decode and draft trees.

A row of the tile is one (token, query head) pair, and a program takes rows of one sequence and one
KV head. Position p always sits in lane p % KEYS of its key tile, and a tile that a row cannot see
changes none of its bits, so the other rows of the program do not matter.

In a large batch a program walks every chain (see chains.py) and merges them as it goes. In a small
one, workers share the chains, and a second kernel does the same merges.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from mmserve.config import PAGE_SIZE
from mmserve.kernels.interface import AttentionBatch, KVCache
from mmserve.kernels.triton.cache import PAGE, head_offset
from mmserve.kernels.triton.chains import (
    count_chains,
    count_tiles,
    merge_chains_kernel,
    store_chain,
    tile_positions,
)
from mmserve.kernels.triton.softmax import empty_state, merge, result, weigh
from mmserve.kernels.triton.tiles import AttentionTiles, covering

TABLES = ["query_starts", "table_rows", "page_table", "lengths", "tree_starts", "paths"]
SIZES = ["num_sequences", "programs_each", "table_width", "path_width", "first_key", "group"]


@triton.jit
def _find_rows(query_starts, num_sequences, programs_each, group, ROWS: tl.constexpr):
    """This program's sequence, and its first row within it.

    Unless all have `programs_each`, sequence s starts at query_starts[s] * group // ROWS + s. That
    leaves each enough programs and at most one idle, however a batch mixes long and short queries.
    """
    program = tl.program_id(0)
    if programs_each > 0:
        sequence = program // programs_each
        first_program = sequence * programs_each
    else:
        sequence = 0
        high = num_sequences
        while high - sequence > 1:
            middle = (sequence + high) // 2
            has_begun = tl.load(query_starts + middle) * group // ROWS + middle <= program
            sequence = tl.where(has_begun, middle, sequence)
            high = tl.where(has_begun, high, middle)
        first_program = tl.load(query_starts + sequence) * group // ROWS + sequence
    return sequence, (program - first_program) * ROWS


@triton.jit
def _locate_tail(tree, token, positions):
    """The node's length, and the page and place of its key at each position."""
    pages, lengths, paths, path_width, tree_start = tree
    length = tl.load(lengths + token)
    in_tree = (positions >= tree_start) & (positions < length)
    path = paths + token * path_width + (positions - tree_start)
    indexes = tl.where(in_tree, tl.load(path, in_tree, other=0), positions)
    return length, tl.load(pages + indexes // PAGE, positions < length, other=0), indexes % PAGE


@triton.jit
def _fold_keys(
    state, operands, page, place, present, visible, SCALE: tl.constexpr, HEAD_DIM: tl.constexpr
):
    """One step of the online softmax."""
    queries, keys, values = operands
    starts = head_offset(page, place, tl.program_id(1), tl.num_programs(1), HEAD_DIM)
    dims = tl.arange(0, queries.shape[1])[None, :]
    # Absent slots may hold NaN, which a weight of zero would not cancel.
    mask = present[:, None] & (dims < HEAD_DIM)
    key_tile = tl.load(keys + starts[:, None] + dims, mask, other=0.0)
    value_tile = tl.load(values + starts[:, None] + dims, mask, other=0.0)

    scores = tl.dot(queries, tl.trans(key_tile), input_precision="ieee")
    scores = tl.where(visible & present[None, :], scores, -float("inf"))
    weights, decay, best, denominator = weigh(scores, state[0], state[1], SCALE)
    numerator = tl.dot(
        weights.to(value_tile.dtype), value_tile, state[2] * decay[:, None], input_precision="ieee"
    )
    return best, denominator, numerator


@triton.jit(do_not_specialize=SIZES, do_not_specialize_on_alignment=TABLES)
def attention_kernel(
    q, keys, values, out, workspace,
    query_starts, table_rows, page_table, lengths, tree_starts, paths,
    num_sequences, programs_each, table_width, path_width, first_key, group,
    SCALE: tl.constexpr, HEAD_DIM: tl.constexpr, DIMS: tl.constexpr,
    SPLIT: tl.constexpr, CHAINS: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    """The grid is (tiles of rows, KV heads, workers)."""
    sequence, first_row = _find_rows(query_starts, num_sequences, programs_each, group, ROWS)
    query_start = tl.load(query_starts + sequence)
    num_rows = (tl.load(query_starts + sequence + 1) - query_start) * group
    pages = page_table + tl.load(table_rows + sequence).to(tl.int64) * table_width
    tree_start = tl.load(tree_starts + sequence)
    rows = first_row + tl.arange(0, ROWS)
    exists = rows < num_rows
    tokens = query_start + rows // group
    row_lengths = tl.load(lengths + tokens, exists, other=0)
    longest = tl.max(row_lengths, 0)
    worker, num_workers = tl.program_id(2), tl.num_programs(2)
    num_chains = count_chains(longest, SPLIT, CHAINS)
    if (first_row >= num_rows) | (worker >= tl.maximum(num_chains, 1)):
        return

    pairs = (tokens * tl.num_programs(1) + tl.program_id(1)) * group + rows % group
    dims = tl.arange(0, DIMS)[None, :]
    offsets = pairs.to(tl.int64)[:, None] * HEAD_DIM + dims
    mask = exists[:, None] & (dims < HEAD_DIM)
    operands = tl.load(q + offsets, mask, other=0.0), keys, values
    tree = pages, lengths, paths, path_width, tree_start
    first_token = query_start + first_row // group
    num_tokens = (tl.minimum(first_row + ROWS, num_rows) - 1) // group + 1 - first_row // group
    # All rows share the whole tiles before the tree; without a tree, that is every tile.
    shared_end = tl.where(longest > tree_start, tree_start // KEYS * KEYS, longest)

    merged = empty_state(ROWS, DIMS)
    for chain in range(worker, num_chains, num_workers):
        state = empty_state(ROWS, DIMS)
        num_shared = count_tiles(chain, shared_end, KEYS, SPLIT, CHAINS)
        # Both loops look up pages a turn early. Triton then fetches keys a whole tile ahead.
        ahead = tile_positions(chain, 0, KEYS, SPLIT, CHAINS)
        page = tl.load(pages + ahead // PAGE, ahead < shared_end, other=0)
        for tile in range(num_shared):
            positions = tile_positions(chain, tile, KEYS, SPLIT, CHAINS)
            present = (positions >= first_key) & (positions < shared_end)
            visible = positions[None, :] < row_lengths[:, None]
            place = positions % PAGE
            state = _fold_keys(state, operands, page, place, present, visible, SCALE, HEAD_DIM)
            ahead = tile_positions(chain, tile + 1, KEYS, SPLIT, CHAINS)
            page = tl.load(pages + ahead // PAGE, ahead < shared_end, other=0)

        # Each node then gathers its own tail, so its ancestors sit in the lanes of their positions.
        # Tiles and tokens make one loop, as Triton does not fetch ahead in a deeper nest.
        num_tails = count_tiles(chain, longest, KEYS, SPLIT, CHAINS) - num_shared
        ahead = tile_positions(chain, num_shared, KEYS, SPLIT, CHAINS)
        length, page, place = _locate_tail(tree, first_token, ahead)
        for turn in range(num_tails * num_tokens):
            positions = tile_positions(chain, num_shared + turn // num_tokens, KEYS, SPLIT, CHAINS)
            present = (positions >= first_key) & (positions < length)
            visible = tokens[:, None] == first_token + turn % num_tokens
            state = _fold_keys(state, operands, page, place, present, visible, SCALE, HEAD_DIM)
            next_tile = num_shared + (turn + 1) // num_tokens
            ahead = tile_positions(chain, next_tile, KEYS, SPLIT, CHAINS)
            length, page, place = _locate_tail(tree, first_token + (turn + 1) % num_tokens, ahead)

        if num_workers > 1:
            store_chain(state, workspace, pairs, exists, chain, CHAINS, DIMS)
        else:
            merged = merge(merged, state)
    if num_workers == 1:
        tl.store(out + offsets, result(merged), mask)


def attention(
    q: Tensor, cache: KVCache, layer: int, batch: AttentionBatch, tiles: AttentionTiles
) -> Tensor:
    """The grids and the workspace follow shapes and `max_query_len` alone, for CUDA graphs."""
    tile, kv_heads, head_dim = tiles.tile, cache.num_kv_heads, cache.head_dim
    num_tokens, num_sequences, heads = len(q), len(batch.table_rows), q.shape[1] // head_dim
    group, num_pairs = heads // kv_heads, num_tokens * heads
    programs_each, programs = 0, num_tokens * group // tile.rows + num_sequences
    if num_tokens == num_sequences * batch.max_query_len:
        programs_each = triton.cdiv(batch.max_query_len * group, tile.rows)
        programs = num_sequences * programs_each
    workers = 1
    if 0 < num_pairs <= tiles.most_shared_pairs:
        most_splits = triton.cdiv(batch.page_table.shape[1] * PAGE_SIZE, tiles.split)
        workers = min(triton.cdiv(tiles.programs, programs * kv_heads), tiles.chains, most_splits)

    out, dims = torch.empty_like(q), covering(head_dim)
    records = num_pairs * tiles.chains if workers > 1 else 1
    workspace = q.new_empty((records, dims + 4), dtype=torch.float32)
    sizes = {"HEAD_DIM": head_dim, "DIMS": dims, "SPLIT": tiles.split, "CHAINS": tiles.chains}
    attention_kernel[programs, kv_heads, workers](
        q, cache.keys[layer], cache.values[layer], out, workspace,
        batch.query_starts, batch.table_rows, batch.page_table,
        batch.lengths, batch.tree_starts, batch.paths,
        num_sequences, programs_each, batch.page_table.stride(0), batch.paths.stride(0),
        batch.first_key, group,
        SCALE=head_dim**-0.5 * math.log2(math.e), ROWS=tile.rows, KEYS=tile.columns,
        **sizes, **tile.options,
    )  # fmt: skip
    if workers > 1:
        merge_chains_kernel[(triton.cdiv(num_pairs, tiles.merge.rows),)](
            workspace, batch.lengths, out, num_pairs, heads,
            ROWS=tiles.merge.rows, UNROLL=tiles.merge.columns, **sizes, **tiles.merge.options,
        )  # fmt: skip
    return out
