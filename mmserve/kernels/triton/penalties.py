"""Edits to the logits before sampling: penalties, bias, `min_tokens` and a grammar's mask."""

import triton
import triton.language as tl
from torch import Tensor

from mmserve.kernels import interface
from mmserve.kernels.interface import Penalties
from mmserve.kernels.triton.tiles import Tile, cdiv

IN_PROMPT, IS_STOP = tl.constexpr(interface.IN_PROMPT), tl.constexpr(interface.IS_STOP)
ONE_USE = tl.constexpr(interface.ONE_USE)
SETTINGS = ["state_indexes", "repetitions", "frequencies", "presences", "bans_stops", "drafts"]


@triton.jit(
    do_not_specialize=["num_rows", "depth"], do_not_specialize_on_alignment=["logits", *SETTINGS]
)
def penalties_kernel(
    logits, token_states, biases, state_indexes, repetitions, frequencies, presences, bans_stops,
    drafts, num_rows, vocab, depth, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    ids = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    mask = (rows < num_rows) & (ids < vocab)
    rows = tl.minimum(rows, num_rows - 1)
    offsets = tl.load(state_indexes + rows) * vocab + ids
    states = tl.load(token_states + offsets, mask, other=0)
    counts = states // ONE_USE
    for level in range(depth):
        counts += (tl.load(drafts + rows * depth + level) == ids).to(tl.int32)

    values = tl.load(logits + rows * vocab + ids, mask, other=0.0)
    factors = tl.where((counts > 0) | (states & IN_PROMPT != 0), tl.load(repetitions + rows), 1.0)
    values = tl.where(values > 0, tl.div_rn(values, factors), values * factors)
    presence = tl.where(counts > 0, tl.load(presences + rows), 0.0)
    values -= counts.to(tl.float32) * tl.load(frequencies + rows) + presence
    values += tl.load(biases + offsets, mask, other=0.0)
    banned = (states & IS_STOP != 0) & (tl.load(bans_stops + rows) != 0)
    tl.store(logits + rows * vocab + ids, tl.where(banned, -float("inf"), values), mask)


def apply_penalties(logits: Tensor, penalties: Penalties, tile: Tile) -> Tensor:
    (num_rows, vocab), p = logits.shape, penalties
    penalties_kernel[cdiv(num_rows, tile.rows), cdiv(vocab, tile.columns)](
        logits, p.token_states, p.biases, p.state_indexes, p.repetition, p.frequency,
        p.presence, p.bans_stops, p.drafts, num_rows, vocab, p.drafts.shape[1],
        ROWS=tile.rows, COLUMNS=tile.columns, **tile.options,
    )  # fmt: skip
    return logits


@triton.jit(do_not_specialize_on_alignment=["logits", "rows", "bitmask"])
def bitmask_kernel(logits, rows, bitmask, vocab, words, COLUMNS: tl.constexpr):
    ids = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    word = tl.load(bitmask + tl.program_id(0) * words + ids // 32, ids < vocab, other=-1)
    row = logits + tl.load(rows + tl.program_id(0)) * vocab
    tl.store(row + ids, -float("inf"), (word >> ids % 32) & 1 == 0)


def apply_bitmask(logits: Tensor, rows: Tensor, bitmask: Tensor, tile: Tile) -> Tensor:
    vocab = logits.shape[1]
    bitmask_kernel[len(rows), cdiv(vocab, tile.columns)](
        logits, rows, bitmask, vocab, bitmask.shape[1], COLUMNS=tile.columns, **tile.options
    )
    return logits
