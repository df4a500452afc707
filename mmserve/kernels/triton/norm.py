"""RMS norm, with or without the residual add before it, layer norm, and a gated RMS norm."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from mmserve.kernels.triton.activation import silu_mul
from mmserve.kernels.triton.sums import pairwise_sum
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


@triton.jit(do_not_specialize=["num_tokens"])
def gated_norm_kernel(
    x, gate, weight, out, num_tokens, eps, GATE_WIDTH: tl.constexpr, GATE_COLUMN: tl.constexpr,
    HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """Each row of the tile is one head of one token."""
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.arange(0, COLUMNS)[None, :]
    mask = (rows // HEADS < num_tokens) & (columns < HEAD_DIM)
    values = tl.load(x + rows * HEAD_DIM + columns, mask, other=0.0)
    gates = gate + rows // HEADS * GATE_WIDTH + GATE_COLUMN + rows % HEADS * HEAD_DIM + columns
    scale = tl.rsqrt(pairwise_sum(values * values) / HEAD_DIM + eps)[:, None]
    normed = values * scale * tl.load(weight + columns, columns < HEAD_DIM, other=0.0)
    gated = silu_mul(tl.load(gates, mask, other=0.0).to(tl.float32), normed)
    tl.store(out + rows * HEAD_DIM + columns, gated, mask)


def gated_norm(
    x: Tensor, gate: Tensor, gate_column: int, weight: Tensor, eps: float, tile: Tile
) -> Tensor:
    """The RMS norm of each head of float32 `x`, times silu of `gate` from `gate_column` on."""
    (num_tokens, width), head_dim = x.shape, len(weight)
    out, heads = gate.new_empty(x.shape), width // head_dim
    gated_norm_kernel[(cdiv(num_tokens * heads, tile.rows),)](
        x, gate, weight, out, num_tokens, eps, GATE_WIDTH=gate.shape[1], GATE_COLUMN=gate_column,
        HEADS=heads, HEAD_DIM=head_dim, ROWS=tile.rows, COLUMNS=block_size_for(head_dim),
        **tile.options,
    )  # fmt: skip
    return out
