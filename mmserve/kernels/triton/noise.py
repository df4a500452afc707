"""The Gumbel noise that `interface.Noise` defines."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from mmserve.kernels.interface import Noise
from mmserve.kernels.triton.tiles import Tile, cdiv

NOISE_ARGUMENTS = ["temperatures", "rng_keys", "output_indexes"]


@triton.jit
def noise_key(rng_key, output_index):
    key = rng_key.to(tl.uint64) + output_index.to(tl.uint64) * 0x9E3779B97F4A7C15
    key = (key ^ (key >> 30)) * 0xBF58476D1CE4E5B9
    key = (key ^ (key >> 27)) * 0x94D049BB133111EB
    return key ^ (key >> 31)


@triton.jit
def _fmix32(h):
    h = (h ^ (h >> 16)) * 0x85EBCA6B
    h = (h ^ (h >> 13)) * 0xC2B2AE35
    return h ^ (h >> 16)


@triton.jit
def gumbel(key, token_ids):
    h = _fmix32(_fmix32(token_ids.to(tl.uint32) ^ key.to(tl.uint32)) + (key >> 32).to(tl.uint32))
    uniform = ((h >> 9).to(tl.float32) + 0.5) * 2.0**-23
    return -tl.log(-tl.log(uniform))


@triton.jit(
    do_not_specialize=["num_rows", "width"],
    do_not_specialize_on_alignment=["logits", "token_ids", *NOISE_ARGUMENTS],
)
def perturb_kernel(
    logits,
    out,
    num_rows,
    width,
    temperatures,
    rng_keys,
    output_indexes,
    token_ids,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    # The last row repeats to fill the tile, so that no row mask is needed.
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    rows = tl.minimum(rows, num_rows - 1)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    values = tl.load(logits + rows * width + columns, columns < width, other=0.0)
    ids = tl.load(token_ids + columns, columns < width, other=0)
    temperature = tl.load(temperatures + rows)
    is_random = temperature > 0
    key = noise_key(tl.load(rng_keys + rows), tl.load(output_indexes + rows))
    perturbed = tl.div_rn(values, tl.where(is_random, temperature, 1.0)) + gumbel(key, ids)
    tl.store(out + rows * width + columns, tl.where(is_random, perturbed, values), columns < width)


def perturb(logits: Tensor, noise: Noise, token_ids: Tensor, tile: Tile) -> Tensor:
    num_rows, width = logits.shape
    out = torch.empty_like(logits)
    perturb_kernel[cdiv(num_rows, tile.rows), cdiv(width, tile.columns)](
        logits,
        out,
        num_rows,
        width,
        noise.temperatures,
        noise.rng_keys,
        noise.output_indexes,
        token_ids,
        ROWS=tile.rows,
        COLUMNS=tile.columns,
        **tile.options,
    )
    return out
