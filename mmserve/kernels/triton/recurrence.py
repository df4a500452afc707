"""Gated DeltaNet's recurrence, token by token, for prefill, decoding, trees and replays alike.

The state's value columns are independent, so a program keeps a strip of them in registers while it
loops over a sequence. Every sum's order is in the source, so no tile or layout can change a bit.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from mmserve.config import DeltaNetConfig
from mmserve.kernels.interface import StateCache
from mmserve.kernels.triton.lineage import TREE_TABLES, ancestor
from mmserve.kernels.triton.states import (
    BETA,
    DECAY,
    GATE_COLUMNS,
    Q_DOT_K,
    READ,
    SNAPSHOT,
    STATE_COLUMNS,
    WRITE,
    Sequences,
    Tokens,
)
from mmserve.kernels.triton.sums import as_pairs, sum_pairs
from mmserve.kernels.triton.tiles import RecurrenceTiles, Tile, block_size_for, cdiv

# A strip is a tuple of chunks with this many keys. Eight threads then share a column, with four
# keys of each chunk, so a sum over keys needs only three exchanges. It sets the order of that sum.
# Operands all keep the shape of `as_pairs`: a reshape in the loop makes Triton change the layout.
CHUNK_KEYS = 32


class RecurrenceShape(NamedTuple):
    """The tuner picks a tile for each of these shapes and each `max_query_len`."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int

    @classmethod
    def of(cls, config: DeltaNetConfig) -> "RecurrenceShape":
        return cls(config.num_key_heads, config.num_value_heads, config.key_dim, config.value_dim)

    def allows(self, tile: Tile, max_query_len: int) -> bool:
        return True


@triton.jit
def _load_state(place, slot, KEY_DIM: tl.constexpr, CHUNK: tl.constexpr):
    pointers, slot_size, has_column = place
    dims = tl.arange(0, CHUNK)[None, :]
    state: tl.tuple = ()
    for start in tl.static_range(0, KEY_DIM, CHUNK):
        mask = has_column[:, None] & (start + dims < KEY_DIM) & (slot >= 0)
        chunk = tl.load(pointers + slot.to(tl.int64) * slot_size + start, mask, other=0.0)
        state += (as_pairs(chunk, CHUNK),)
    return state


@triton.jit
def _store_state(state, place, slot, KEY_DIM: tl.constexpr, CHUNK: tl.constexpr):
    pointers, slot_size, has_column = place
    if slot >= 0:
        for chunk in tl.static_range(len(state)):
            mask = has_column[:, None] & (chunk * CHUNK + tl.arange(0, CHUNK)[None, :] < KEY_DIM)
            tl.store(
                pointers + slot.to(tl.int64) * slot_size + chunk * CHUNK,
                state[chunk].reshape(pointers.shape),
                mask,
            )


@triton.jit
def _load_chunks(pointers, KEY_DIM: tl.constexpr, CHUNK: tl.constexpr):
    chunks: tl.tuple = ()
    for start in tl.static_range(0, KEY_DIM, CHUNK):
        if start + CHUNK <= KEY_DIM:
            chunks += (tl.load(pointers + start),)
        else:
            mask = start + as_pairs(tl.arange(0, CHUNK)[None, :], CHUNK) < KEY_DIM
            chunks += (tl.load(pointers + start, mask, other=0.0),)
    return chunks


@triton.jit
def _dot(vector, state):
    total = vector[0] * state[0]
    for chunk in tl.static_range(1, len(state)):
        total = tl.fma(vector[chunk], state[chunk], total)
    return sum_pairs(total)


@triton.jit
def _step(
    state, row, operands, out, KEY_HEADS: tl.constexpr, HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr, CHUNK: tl.constexpr,
):  # fmt: skip
    """Both dot products use the state before the token, so neither waits for the other."""
    queries, values, gates, columns, has_column = operands
    row = tl.cast(row, tl.int64)
    offset = row * (2 * KEY_HEADS * KEY_DIM + HEADS * VALUE_DIM)
    gates += row * (HEADS * GATE_COLUMNS)
    k = _load_chunks(queries + offset + KEY_HEADS * KEY_DIM, KEY_DIM, CHUNK)
    decay = tl.load(gates + DECAY)
    delta = tl.load(gates + BETA) * tl.fma(-decay, _dot(k, state), tl.load(values + offset))
    if out is not None:
        recalled = decay * _dot(_load_chunks(queries + offset, KEY_DIM, CHUNK), state)
        result = tl.fma(tl.load(gates + Q_DOT_K), delta, recalled)
        tl.store(
            out + row * (HEADS * VALUE_DIM) + columns, result.reshape(columns.shape), has_column
        )
    updated: tl.tuple = ()
    for chunk in tl.static_range(len(state)):
        updated += (tl.fma(k[chunk], delta, state[chunk] * decay),)
    return updated


@triton.jit
def _next_stop(state_slots, start, end, ROWS: tl.constexpr):
    """The row after the first one from `start` that stores a state, or else ROWS further on."""
    rows = start + tl.arange(0, ROWS)
    slots = state_slots + rows * STATE_COLUMNS
    stores = tl.maximum(tl.load(slots + WRITE, rows < end), tl.load(slots + SNAPSHOT, rows < end))
    limit = tl.minimum(start + ROWS, end)
    return tl.min(tl.where((rows < end) & (stores >= 0), rows + 1, limit), 0)


@triton.jit(
    do_not_specialize=["num_sequences", "path_width", "slot_units"],
    do_not_specialize_on_alignment=["state_slots", "starts", "ends", *TREE_TABLES],
)
def recurrence_kernel(
    qkv, gates, recurrent, out, state_slots, starts, ends, lengths, tree_starts, paths,
    num_sequences, path_width, slot_units, KEY_HEADS: tl.constexpr, HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr, CHUNK: tl.constexpr, ROWS: tl.constexpr,
    COLUMNS: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """The grid is (strips of all heads' columns, programs for the sequences, a tree's paths)."""
    first_column = tl.program_id(0) * COLUMNS
    columns = first_column + tl.arange(0, COLUMNS)
    has_column = columns < HEADS * VALUE_DIM
    if VALUE_DIM % COLUMNS == 0:
        head = tl.full((1,), 0, tl.int32) + first_column // VALUE_DIM
    else:  # The strip spans heads. Its last column repeats, so that the loads need no mask.
        columns = tl.minimum(columns, HEADS * VALUE_DIM - 1)
        head = columns // VALUE_DIM
    dims = tl.arange(0, CHUNK)[None, :]
    head, own = as_pairs(head[:, None], CHUNK), as_pairs(columns[:, None], CHUNK)
    queries = qkv + head // (HEADS // KEY_HEADS) * KEY_DIM + as_pairs(dims, CHUNK)
    values = qkv + 2 * KEY_HEADS * KEY_DIM + own
    operands = queries, values, gates + head * GATE_COLUMNS, columns, has_column
    slot_size = slot_units * (HEADS * VALUE_DIM * KEY_DIM)
    place = recurrent + columns[:, None] * KEY_DIM + dims, slot_size, has_column

    for sequence in range(tl.program_id(1), num_sequences, tl.num_programs(1)):
        first, end = tl.load(starts + sequence), tl.load(ends + sequence)
        read = tl.load(state_slots + first * STATE_COLUMNS + READ, first < end)
        is_chain = end - first > 0
        if paths is not None:
            first_position = tl.load(lengths + first, first < end, other=0) - 1
            tree_start = tl.load(tree_starts + sequence)
            if (end - first > 1) & (tree_start < first_position + end - first):
                is_chain = False
                tree = first, first_position, tree_start, paths, path_width
                # Walk from the READ slot to each node that the next row does not follow. Paths
                # that share a node all store the same bits for it.
                for last in range(first + tl.program_id(2), end, tl.num_programs(2)):
                    length = tl.load(lengths + last)
                    is_deeper = tl.load(lengths + last + 1, last + 1 < end, other=0) > length
                    if ~is_deeper | (ancestor(tree, last + 1, length - 1, is_deeper) != last):
                        branch = _load_state(place, read, KEY_DIM, CHUNK)
                        for position in tl.range(first_position, length, num_stages=STAGES):
                            node = ancestor(tree, last, position, True)
                            branch = _step(
                                branch, node, operands, out,
                                KEY_HEADS, HEADS, KEY_DIM, VALUE_DIM, CHUNK,
                            )  # fmt: skip
        if is_chain & (tl.program_id(2) == 0):
            state, start = _load_state(place, read, KEY_DIM, CHUNK), first
            while start < end:
                stop = end
                if end - start > 1:
                    stop = _next_stop(state_slots, start, end, ROWS)
                slots = state_slots + (stop - 1) * STATE_COLUMNS
                write, snapshot = tl.load(slots + WRITE), tl.load(slots + SNAPSHOT)
                # No address here depends on a load, so later tokens are fetched STAGES ahead.
                for row in tl.range(start, stop, num_stages=STAGES):
                    state = _step(
                        state, row, operands, out, KEY_HEADS, HEADS, KEY_DIM, VALUE_DIM, CHUNK
                    )
                _store_state(state, place, write, KEY_DIM, CHUNK)
                _store_state(state, place, snapshot, KEY_DIM, CHUNK)
                start = stop


def recur(
    tokens: Tokens,
    states: StateCache,
    layer: int,
    sequences: Sequences,
    tile: Tile,
    tiles: RecurrenceTiles,
    out: Tensor | None = None,
) -> None:
    """Advances the states, and leaves each row's q @ S in `out`, which is float32."""
    key_heads, heads, key_dim, value_dim = RecurrenceShape.of(states.config)
    recurrent = states.recurrent
    num_sequences, columns = len(sequences.starts), tile.columns_for(heads * value_dim)
    lengths, tree_starts, paths = sequences.trees or (None, None, None)
    path_width = 0 if paths is None else paths.shape[1]
    # Programs loop over the sequences, since a padded batch has hundreds with no rows.
    programs = min(num_sequences, tiles.sequences)
    branches = min(tiles.sequences // programs, sequences.max_query_len) if path_width else 1
    recurrence_kernel[cdiv(heads * value_dim, columns), programs, branches](
        *tokens, recurrent[:, layer], out, sequences.state_slots, sequences.starts, sequences.ends,
        lengths, tree_starts, paths, num_sequences, path_width, recurrent.shape[1],
        KEY_HEADS=key_heads, HEADS=heads, KEY_DIM=key_dim, VALUE_DIM=value_dim,
        CHUNK=min(CHUNK_KEYS, block_size_for(key_dim)), ROWS=tile.rows, COLUMNS=columns,
        STAGES=tile.stages, **tile.options | {"num_stages": 1},
    )  # fmt: skip
