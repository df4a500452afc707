"""Reductions over the vocabulary, none of which sorts.

One pass, spread over the GPU, summarises each block of BLOCK tokens. A program for each row then
works from the summaries, and reads again only the blocks that can matter. Logits are never
specialised on alignment, or the order of a sum would depend on the row's place in its tensor.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from mmserve.kernels.interface import Noise
from mmserve.kernels.triton.noise import NOISE_ARGUMENTS, gumbel, noise_key
from mmserve.kernels.triton.tiles import Tiles, block_size_for, cdiv

LAST_ID = tl.constexpr(2**31 - 1)
NO_ENTRY = tl.constexpr(-(2**63))


@triton.jit
def ordinal_of(value):
    """An int32 that sorts in the same order as the float."""
    bits = value.to(tl.int32, bitcast=True)
    return tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)  # so that -0.0 ties with 0.0


@triton.jit
def entry_of(values, ids):
    """An int64 that is greater for a greater value, and among equal values for a lower id."""
    return (ordinal_of(values).to(tl.int64) << 32) | (ids ^ LAST_ID).to(tl.int64)


@triton.jit
def id_in(entry):
    return ((entry & LAST_ID) ^ LAST_ID).to(tl.int32)


@triton.jit
def value_in(entry):
    ordinal = (entry >> 32).to(tl.int32)
    size = tl.abs(ordinal).to(tl.float32, bitcast=True)
    return tl.where(entry == NO_ENTRY, -float("inf"), tl.where(ordinal < 0, -size, size))


@triton.jit
def load_scaled(row_logits, ids, vocab, temperature):
    """logits / temperature. NaN becomes -inf, as does an id past the end, which loses ties."""
    values = tl.load(row_logits + ids, ids < vocab, other=-float("inf"))
    if temperature is not None:
        values = tl.div_rn(values, temperature)
    return tl.where(values == values, values, -float("inf"))


@triton.jit
def load_summary(summary, vocab, other, BLOCK: tl.constexpr, BLOCKS: tl.constexpr):
    """This program's row of a summary."""
    blocks, num_blocks = tl.arange(0, BLOCKS), (vocab + BLOCK - 1) // BLOCK
    return tl.load(summary + tl.program_id(0) * num_blocks + blocks, blocks < num_blocks, other)


@triton.jit
def total_mass(masses, peaks, best):
    """The sum of exp(value - best) over a row."""
    return tl.sum(tl.where(peaks > -float("inf"), masses * tl.exp(peaks - best), 0.0), 0)


@triton.jit(
    do_not_specialize=["vocab"], do_not_specialize_on_alignment=["logits", *NOISE_ARGUMENTS]
)
def summarize_kernel(
    logits, bests, masses, winners, temperatures, rng_keys, output_indexes, vocab,
    BLOCK: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    row, num_blocks = tl.program_id(0), (vocab + BLOCK - 1) // BLOCK
    blocks = tl.program_id(1) * ROWS + tl.arange(0, ROWS)
    ids = blocks[:, None] * BLOCK + tl.arange(0, BLOCK)[None, :]
    places, exists = row * num_blocks + blocks, blocks < num_blocks
    temperature = None
    if temperatures is not None:
        is_random = tl.load(temperatures + row) > 0
        temperature = tl.where(is_random, tl.load(temperatures + row), 1.0)
    values = load_scaled(logits + row.to(tl.int64) * vocab, ids, vocab, temperature)
    best = tl.max(entry_of(values, ids), 1)
    weights = tl.where(values > -float("inf"), tl.exp(values - value_in(best)[:, None]), 0.0)
    tl.store(bests + places, best, exists)
    tl.store(masses + places, tl.sum(weights, 1), exists)
    if temperatures is not None:
        if is_random:
            key = noise_key(tl.load(rng_keys + row), tl.load(output_indexes + row))
            best = tl.max(entry_of(values + gumbel(key, ids), ids), 1)
        tl.store(winners + places, best, exists)


def summarize(logits: Tensor, noise: Noise | None, tiles: Tiles) -> tuple[Tensor, Tensor, Tensor]:
    """[rows, blocks] each: the best entry, the mass relative to it, and the best after `noise`."""
    (num_rows, vocab), tile = logits.shape, tiles.summary
    shape = num_rows, cdiv(vocab, tile.columns)
    bests, masses = logits.new_empty(shape, dtype=torch.int64), logits.new_empty(shape)
    winners = torch.empty_like(bests) if noise else bests
    noise_arguments = (
        (noise.temperatures, noise.rng_keys, noise.output_indexes) if noise else (None,) * 3
    )
    summarize_kernel[num_rows, cdiv(shape[1], tile.rows)](
        logits, bests, masses, winners, *noise_arguments, vocab,
        BLOCK=tile.columns, ROWS=tile.rows, **tile.options,
    )  # fmt: skip
    return bests, masses, winners


def search_options(summary: Tensor, tiles: Tiles) -> dict[str, int]:
    sizes = {"BLOCK": tiles.summary.columns, "BLOCKS": block_size_for(summary.shape[1])}
    return sizes | tiles.search.options


@triton.jit(do_not_specialize=["vocab"])
def log_sum_exp_kernel(bests, masses, out, vocab, BLOCK: tl.constexpr, BLOCKS: tl.constexpr):
    peaks = value_in(load_summary(bests, vocab, NO_ENTRY, BLOCK, BLOCKS))
    best = tl.max(peaks, 0)
    mass = total_mass(load_summary(masses, vocab, 0.0, BLOCK, BLOCKS), peaks, best)
    tl.store(out + tl.program_id(0), best + tl.log(mass))


def log_sum_exp(logits: Tensor, tiles: Tiles) -> Tensor:
    bests, masses, _ = summarize(logits, None, tiles)
    out = logits.new_empty(len(logits))
    options = search_options(bests, tiles)
    log_sum_exp_kernel[(len(logits),)](bests, masses, out, logits.shape[1], **options)
    return out


@triton.jit(do_not_specialize=["vocab", "k"], do_not_specialize_on_alignment=["logits"])
def top_k_kernel(logits, bests, out, vocab, k, BLOCK: tl.constexpr, BLOCKS: tl.constexpr):
    """Take the best of the blocks' entries, and put the next best of its block in its place."""
    row = tl.program_id(0).to(tl.int64)
    heads = load_summary(bests, vocab, NO_ENTRY, BLOCK, BLOCKS)
    for place in range(k):
        best = tl.max(heads, 0)
        tl.store(out + row * k + place, id_in(best))
        ids = id_in(best) // BLOCK * BLOCK + tl.arange(0, BLOCK)
        entries = entry_of(load_scaled(logits + row * vocab, ids, vocab, None), ids)
        successor = tl.max(tl.where(entries < best, entries, NO_ENTRY), 0)
        heads = tl.where(heads == best, successor, heads)


def top_k(logits: Tensor, k: int, tiles: Tiles) -> Tensor:
    num_rows, vocab = logits.shape
    if not 0 < k <= vocab:
        raise ValueError(f"cannot take the best {k} of {vocab} columns")
    bests, _, _ = summarize(logits, None, tiles)
    out = logits.new_empty((num_rows, k), dtype=torch.int64)
    top_k_kernel[(num_rows,)](logits, bests, out, vocab, k, **search_options(bests, tiles))
    return out
