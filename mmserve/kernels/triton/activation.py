"""The decoder's gated activations and the vision towers' plain ones."""

from typing import Literal

import triton
import triton.language as tl
from torch import Tensor

from mmserve.kernels.interface import Activation
from mmserve.kernels.triton.tiles import Tile, cdiv


@triton.jit
def silu_mul(gate, up):
    return gate * (tl.sigmoid(gate) * up)


@triton.jit(do_not_specialize=["num_rows"])
def activation_kernel(
    x,
    out,
    num_rows,
    FUNCTION: tl.constexpr,
    X_WIDTH: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    mask = (rows < num_rows) & (columns < WIDTH)
    inputs = x + rows * X_WIDTH + columns
    values = tl.load(inputs, mask, other=0.0).to(tl.float32)

    if FUNCTION == "silu_mul":
        values = silu_mul(values, tl.load(inputs + WIDTH, mask, other=0.0).to(tl.float32))
    elif FUNCTION == "gelu":
        values *= 0.5 + 0.5 * tl.erf(values * 0.7071067811865476)
    elif FUNCTION == "gelu_tanh":
        # (1 + tanh(y)) / 2 is sigmoid(2y), and the constant is 2 * sqrt(2 / pi).
        values *= tl.sigmoid(1.5957691216057308 * (values + 0.044715 * values * values * values))
    else:
        tl.static_assert(FUNCTION == "quick_gelu")
        values *= tl.sigmoid(1.702 * values)
    tl.store(out + rows * WIDTH + columns, values, mask)


def activate(
    x: Tensor, out: Tensor, function: Activation | Literal["silu_mul"], tile: Tile
) -> Tensor:
    width = out.shape[-1]
    num_rows = out.numel() // width
    columns = tile.columns_for(width)
    activation_kernel[cdiv(num_rows, tile.rows), cdiv(width, columns)](
        x,
        out,
        num_rows,
        FUNCTION=function,
        X_WIDTH=x.shape[-1],
        WIDTH=width,
        ROWS=tile.rows,
        COLUMNS=columns,
        **tile.options,
    )
    return out


@triton.jit(do_not_specialize=["num_rows"])
def sigmoid_mul_kernel(
    x, gate, addend, num_rows,
    WIDTH: tl.constexpr, GATE_WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    offsets, mask = rows * WIDTH + columns, (rows < num_rows) & (columns < WIDTH)
    if GATE_WIDTH == 1:
        gates = tl.load(gate + rows, rows < num_rows, other=0.0)
    else:
        gates = tl.load(gate + offsets, mask, other=0.0)
    values = tl.load(x + offsets, mask, other=0.0).to(tl.float32) * tl.sigmoid(gates.to(tl.float32))
    if addend is not None:
        values += tl.load(addend + offsets, mask, other=0.0).to(tl.float32)
    tl.store(x + offsets, values, mask)


def sigmoid_mul(x: Tensor, gate: Tensor, addend: Tensor | None, tile: Tile) -> Tensor:
    num_rows, width = x.shape
    columns = tile.columns_for(width)
    sigmoid_mul_kernel[cdiv(num_rows, tile.rows), cdiv(width, columns)](
        x, gate, addend, num_rows, WIDTH=width, GATE_WIDTH=gate.shape[1], ROWS=tile.rows,
        COLUMNS=columns, **tile.options,
    )  # fmt: skip
    return x
