"""RMS norm, with or without the residual add before it, and layer norm."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from mmserve.kernels.triton.tiles import Tile, block_size_for, cdiv


@triton.jit(do_not_specialize=["num_rows"])
def rms_norm_kernel(
    x,
    residual,
    weight,
    out,
    num_rows,
    eps,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.arange(0, COLUMNS)[None, :]
    offsets = rows * WIDTH + columns
    mask = (rows < num_rows) & (columns < WIDTH)

    values = tl.load(x + offsets, mask, other=0.0).to(tl.float32)
    if residual is not None:
        values += tl.load(residual + offsets, mask, other=0.0).to(tl.float32)
        rounded = values.to(residual.dtype.element_ty)
        tl.store(residual + offsets, rounded, mask)
        values = rounded.to(tl.float32)

    scale = tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / WIDTH + eps)
    weights = tl.load(weight + columns, columns < WIDTH, other=0.0)
    tl.store(out + offsets, values * scale * weights, mask)


def rms_norm(x: Tensor, residual: Tensor | None, weight: Tensor, eps: float, tile: Tile) -> Tensor:
    num_rows, width = x.shape
    out = torch.empty_like(x)
    rms_norm_kernel[(cdiv(num_rows, tile.rows),)](
        x,
        residual,
        weight,
        out,
        num_rows,
        eps,
        WIDTH=width,
        ROWS=tile.rows,
        COLUMNS=block_size_for(width),
        **tile.options,
    )
    return out


@triton.jit(do_not_specialize=["num_rows"])
def layer_norm_kernel(
    x, weight, bias, out, num_rows, eps,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.arange(0, COLUMNS)[None, :]
    mask = (rows < num_rows) & (columns < WIDTH)
    values = tl.load(x + rows * WIDTH + columns, mask, other=0.0).to(tl.float32)
    centred = tl.where(mask, values - tl.sum(values, 1, keep_dims=True) / WIDTH, 0.0)
    scale = tl.rsqrt(tl.sum(centred * centred, 1, keep_dims=True) / WIDTH + eps)
    weights = tl.load(weight + columns, columns < WIDTH, other=0.0)
    biases = tl.load(bias + columns, columns < WIDTH, other=0.0)
    tl.store(out + rows * WIDTH + columns, centred * scale * weights + biases, mask)


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor, eps: float, tile: Tile) -> Tensor:
    num_rows, width = x.shape
    out = torch.empty_like(x)
    layer_norm_kernel[(cdiv(num_rows, tile.rows),)](
        x, weight, bias, out, num_rows, eps,
        WIDTH=width, ROWS=tile.rows, COLUMNS=block_size_for(width), **tile.options,
    )  # fmt: skip
    return out
