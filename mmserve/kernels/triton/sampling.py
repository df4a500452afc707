"""The sampler: take the winner over the whole vocabulary, and draw again if a filter drops it.

Each filter keeps the tokens whose scores are at or above some floor. The noise is fixed, so an
overall winner that is kept is also the winner among the kept tokens. No filter drops the best
token, which wins most often, so most rows need no search. Scores are compared as ordinals (see
`ordinal_of`), which can be bisected exactly.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from mmserve.kernels.interface import Filters, Noise
from mmserve.kernels.triton.noise import NOISE_ARGUMENTS, gumbel, noise_key
from mmserve.kernels.triton.tiles import Tiles
from mmserve.kernels.triton.vocabulary import (
    NO_ENTRY,
    entry_of,
    id_in,
    load_scaled,
    load_summary,
    ordinal_of,
    search_options,
    summarize,
    total_mass,
    value_in,
)

LOWEST_FINITE_ORDINAL = tl.constexpr(-0x7F7FFFFF)


@triton.jit
def _list_blocks(row, floor):
    """List the blocks that hold a score of `floor` or more, and return their number."""
    _, _, _, peak_ordinals, listed = row
    reaches = (peak_ordinals >= floor).to(tl.int32)
    tl.debug_barrier()  # wait until the previous list has been read
    tl.store(listed + tl.cumsum(reaches, 0) - 1, tl.arange(0, reaches.shape[0]), reaches != 0)
    tl.debug_barrier()
    return tl.sum(reaches, 0)


@triton.jit
def _load_listed(row, first, count, floor, ROWS: tl.constexpr, BLOCK: tl.constexpr):
    """The ids and values of some listed blocks, with -inf for what is below `floor`."""
    row_logits, vocab, temperature, _, listed = row
    places = first + tl.arange(0, ROWS)[:, None]
    blocks = tl.load(listed + places, places < count, other=(vocab + BLOCK - 1) // BLOCK)
    ids = blocks * BLOCK + tl.arange(0, BLOCK)[None, :]
    values = load_scaled(row_logits, ids, vocab, temperature)
    return ids, tl.where(ordinal_of(values) >= floor, values, -float("inf"))


@triton.jit
def _weight_from(row, floor, best, ROWS: tl.constexpr, BLOCK: tl.constexpr):
    """The mass of the tokens at or above `floor`, or their number if `best` is None."""
    count = _list_blocks(row, floor)
    total = tl.full((ROWS, BLOCK), 0.0, tl.float32)
    for first in range(0, count, ROWS):
        _, values = _load_listed(row, first, count, floor, ROWS, BLOCK)
        if best is None:
            total += tl.where(values > -float("inf"), 1.0, 0.0)
        else:
            total += tl.exp(values - best)
    return tl.sum(tl.sum(total, 0), 0)


@triton.jit
def _draw(row, floor, key, ROWS: tl.constexpr, BLOCK: tl.constexpr):
    count = _list_blocks(row, floor)
    winners = tl.full((ROWS, BLOCK), NO_ENTRY, tl.int64)
    for first in range(0, count, ROWS):
        ids, values = _load_listed(row, first, count, floor, ROWS, BLOCK)
        winners = tl.maximum(winners, entry_of(values + gumbel(key, ids), ids))
    return id_in(tl.max(tl.max(winners, 0), 0))


@triton.jit
def _token_ordinal(row, token):
    return ordinal_of(load_scaled(row[0], token, row[1], row[2]))


@triton.jit
def _halfway(low, high):
    """The midpoint, rounded up, computed without a sum that could overflow."""
    return (low >> 1) + (high >> 1) + ((low | high) & 1)


@triton.jit
def _top_k_floor(row, k, best_ordinal, ROWS: tl.constexpr, BLOCK: tl.constexpr):
    """Bisect for the k-th best score. If over k blocks reach a trial, none needs to be read."""
    low, high = tl.where(k == 1, best_ordinal, LOWEST_FINITE_ORDINAL), best_ordinal
    while low < high:
        trial = _halfway(low, high)
        count = tl.sum((row[3] >= trial).to(tl.int32), 0)
        if count <= k:
            count = _weight_from(row, trial, None, ROWS, BLOCK).to(tl.int32)
        low = tl.where(count >= k, trial, low)
        high = tl.where(count > k, high, tl.where(count == k, trial, trial - 1))
    return low


@triton.jit(
    do_not_specialize=["vocab"],
    do_not_specialize_on_alignment=["logits", "top_ks", "top_ps", "min_ps", *NOISE_ARGUMENTS],
)
def sample_kernel(
    logits, bests, masses, winners, lists, out,
    temperatures, rng_keys, output_indexes, top_ks, top_ps, min_ps, vocab,
    ROWS: tl.constexpr, BLOCK: tl.constexpr, BLOCKS: tl.constexpr,
):  # fmt: skip
    index = tl.program_id(0)
    token = id_in(tl.max(load_summary(winners, vocab, NO_ENTRY, BLOCK, BLOCKS), 0))
    temperature = tl.load(temperatures + index)
    top_k, top_p, min_p = tl.load(top_ks + index), tl.load(top_ps + index), tl.load(min_ps + index)
    has_top_k = (top_k > 0) & (top_k < vocab)
    if (temperature > 0) & (has_top_k | (top_p < 1) | (min_p > 0)):
        peaks = value_in(load_summary(bests, vocab, NO_ENTRY, BLOCK, BLOCKS))
        best = tl.max(peaks, 0)
        listed = lists + index * ((vocab + BLOCK - 1) // BLOCK)
        row = logits + index.to(tl.int64) * vocab, vocab, temperature, ordinal_of(peaks), listed
        key = noise_key(tl.load(rng_keys + index), tl.load(output_indexes + index))
        ordinal, kept = _token_ordinal(row, token), ordinal_of(best)  # `kept` and above pass
        if ordinal < kept:
            floor = LOWEST_FINITE_ORDINAL
            mass = total_mass(load_summary(masses, vocab, 0.0, BLOCK, BLOCKS), peaks, best)
            if has_top_k:
                floor = _top_k_floor(row, top_k, kept, ROWS, BLOCK)
                mass = _weight_from(row, floor, best, ROWS, BLOCK)
            if min_p > 0:
                floor = tl.maximum(floor, tl.minimum(ordinal_of(best + tl.log(min_p)), kept))
            if top_p >= 1:
                kept = floor

            # top_p drops a token if the better ones already hold top_p of the mass. Trials
            # alternate between the drawn token and the midpoint, which bounds the search.
            halves = False
            while ordinal < kept:
                if ordinal < floor:
                    token = _draw(row, floor, key, ROWS, BLOCK)
                    ordinal = _token_ordinal(row, token)
                else:
                    trial = tl.where(halves, _halfway(floor, kept) - 1, ordinal)
                    if _weight_from(row, trial + 1, best, ROWS, BLOCK) >= top_p * mass:
                        floor = trial + 1
                    else:
                        kept = trial
                    halves = not halves
    tl.store(out + index, token)


def sample(logits: Tensor, noise: Noise, filters: Filters, tiles: Tiles) -> Tensor:
    num_rows, vocab = logits.shape
    bests, masses, winners = summarize(logits, noise, tiles)
    lists, out = torch.empty_like(bests, dtype=torch.int32), bests.new_empty(num_rows)
    sample_kernel[(num_rows,)](
        logits, bests, masses, winners, lists, out, noise.temperatures, noise.rng_keys,
        noise.output_indexes, filters.top_k, filters.top_p, filters.min_p, vocab,
        ROWS=min(tiles.search.rows, 1 << (bests.shape[1] - 1).bit_length()),
        **search_options(bests, tiles),
    )  # fmt: skip
    return out
