"""Symmetric int8, with one scale for each row of a weight or of the activations.

Each block of a row first goes through an orthogonal Hadamard transform. Done to both sides, that
leaves their dot product as it was, and it spreads an outlier so that the scale can be finer.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from mmserve.kernels.triton.tiles import Tile, block_size_for, cdiv

BLOCK = tl.constexpr(64)
ROUNDER = tl.constexpr(1.5 * 2**23)  # adding and subtracting this rounds to an integer


@triton.jit
def _hadamard():
    """An entry is negative if its two indexes share an odd number of bits."""
    shared = tl.arange(0, BLOCK)[:, None] & tl.arange(0, BLOCK)[None, :]
    for fold in tl.static_range(3):
        shared ^= shared >> (4 >> fold)
    return tl.where(shared & 1 == 0, 0.125, -0.125)


@triton.jit(do_not_specialize=["num_rows"])
def quantize_kernel(
    x, out, scales, num_rows,
    WIDTH: tl.constexpr, PADDED: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.arange(0, COLUMNS)[None, :]
    values = tl.load(x + rows * WIDTH + columns, (rows < num_rows) & (columns < WIDTH), other=0.0)
    blocks = tl.reshape(values, (ROWS * COLUMNS // BLOCK, BLOCK))
    blocks = tl.dot(blocks, _hadamard().to(values.dtype), input_precision="ieee")
    mixed = tl.reshape(blocks, (ROWS, COLUMNS))
    # A maximum would skip NaN, and the integers would then hide it.
    sizes = tl.where(mixed == mixed, tl.abs(mixed), float("inf"))
    largest = tl.maximum(tl.max(sizes, 1, keep_dims=True), 1e-30)
    quantized = ((mixed * (127.0 / largest) + ROUNDER) - ROUNDER).to(tl.int8)
    tl.store(out + rows * PADDED + columns, quantized, (rows < num_rows) & (columns < PADDED))
    tl.store(scales + rows, largest / 127.0, rows < num_rows)


def quantize_rows(x: Tensor, tile: Tile) -> tuple[Tensor, Tensor]:
    """The int8 values, padded to whole blocks, and each row's float32 scale."""
    num_rows, width = x.shape
    padded = width + -width % BLOCK.value
    out = x.new_empty((num_rows, padded), dtype=torch.int8)
    scales = x.new_empty(num_rows, dtype=torch.float32)
    quantize_kernel[(cdiv(num_rows, tile.rows),)](
        x, out, scales, num_rows, WIDTH=width, PADDED=padded, ROWS=tile.rows,
        COLUMNS=block_size_for(padded // BLOCK.value) * BLOCK.value, **tile.options,
    )  # fmt: skip
    return out, scales
