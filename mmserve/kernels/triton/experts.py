"""The grouped matmul of a mixture of experts, and the weighted sum of a row's results.

A tile's rows are (row, choice) pairs of one expert. Its sums are those of matmul.py.
"""

import math
from typing import Literal, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from mmserve.kernels.interface import Experts
from mmserve.kernels.quantized import Scheme
from mmserve.kernels.triton.matmul import (
    gate_pairs,
    part_length,
    scale_sums,
    split_scales,
    step_length,
    sum_products,
    tile_columns,
)
from mmserve.kernels.triton.quantize import quantize_rows
from mmserve.kernels.triton.routing import SortedRouting
from mmserve.kernels.triton.tiles import Tile, Tiles, block_size_for, cdiv
from mmserve.kernels.triton.weight_only import launch_options, locate_weights


class ExpertsShape(NamedTuple):
    """The tuner picks a tile for each of these shapes and each number of rows."""

    num_experts: int
    experts_per_row: int
    out_features: int  # of one expert
    in_features: int
    quantized: bool  # both operands are int8
    # gated gives all of a row's experts the same input, and logits gives each pair its own.
    output: Literal["gated", "logits"]
    scheme: Scheme | None = None  # of weights that are unpacked in registers

    def allows(self, tile: Tile, num_rows: int) -> bool:
        return True


@triton.jit
def _find_pairs(
    starts, block, NUM_EXPERTS: tl.constexpr, EXPERTS: tl.constexpr, ROWS: tl.constexpr
):
    """The expert of this block of pairs, and where the block starts and its expert's pairs end."""
    ids = tl.arange(0, EXPERTS)
    own_starts = tl.load(starts + ids, ids < NUM_EXPERTS, other=0)
    blocks = (tl.load(starts + ids + 1, ids < NUM_EXPERTS, other=0) - own_starts + ROWS - 1) // ROWS
    is_earlier = tl.cumsum(blocks, 0) <= block
    expert = tl.sum(is_earlier.to(tl.int32), 0)
    own_block = block - tl.sum(tl.where(is_earlier, blocks, 0), 0)
    first = tl.load(starts + expert, expert < NUM_EXPERTS, other=0) + own_block * ROWS
    return expert, first, tl.load(starts + expert + 1, expert < NUM_EXPERTS, other=0)


@triton.jit(do_not_specialize=["pairs_per_input", "n_units", "k_units", "part_steps"])
def experts_kernel(
    x, weight, group_scales, zero_points, out, scales, row_scales, pairs, starts, pairs_per_input,
    n_units, k_units, part_steps, NUM_EXPERTS: tl.constexpr, EXPERTS: tl.constexpr,
    N_UNIT: tl.constexpr, K_UNIT: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
    STEP: tl.constexpr, STEPS: tl.constexpr, LOOPS_OVER_PARTS: tl.constexpr, GATED: tl.constexpr,
    CODE_TYPE: tl.constexpr, GROUP: tl.constexpr,
):  # fmt: skip
    """`out` is [pairs, n]. An expert's tiles are neighbours, so that its weights stay in L2."""
    SUM: tl.constexpr = tl.float32 if row_scales is None else tl.int32
    OUTPUTS: tl.constexpr = COLUMNS // 2 if GATED else COLUMNS
    n, k = n_units * N_UNIT, k_units * K_UNIT
    column_tiles = (n + OUTPUTS - 1) // OUTPUTS
    block, first_column = (
        tl.program_id(0) // column_tiles,
        tl.program_id(0) % column_tiles * OUTPUTS,
    )
    expert, first, end = _find_pairs(starts, block, NUM_EXPERTS, EXPERTS, ROWS)
    if expert >= NUM_EXPERTS:
        return
    places = first + tl.arange(0, ROWS)[None, :]
    has_row = places < end
    own_pairs = tl.load(pairs + places, has_row, other=0)
    rows = (own_pairs // pairs_per_input).to(tl.int64)
    columns = tile_columns(first_column, n, COLUMNS, GATED)
    columns = expert.to(tl.int64) * n * (COLUMNS // OUTPUTS) + columns
    weights = locate_weights(weight, group_scales, zero_points, columns, k, CODE_TYPE, GROUP)
    operands = weights, x + rows * k, has_row

    if LOOPS_OVER_PARTS:
        total = tl.full((COLUMNS, ROWS), 0, SUM)
        for start in range(0, k, part_steps * STEP):
            stop = tl.minimum(start + part_steps * STEP, k)
            total += sum_products(
                operands, start, stop, SUM, ROWS, COLUMNS, STEP, STEPS, False, GATED,
                CODE_TYPE, GROUP,
            )  # fmt: skip
    else:
        total = sum_products(
            operands, 0, k, SUM, ROWS, COLUMNS, STEP, STEPS, False, GATED, CODE_TYPE, GROUP
        )
    total = scale_sums(total, rows, has_row, columns, scales, row_scales)
    total += 0.0  # The dense matmul adds a bias of zero, which turns -0 into 0.
    if GATED:
        total = gate_pairs(total.to(out.dtype.element_ty))
    out_columns = first_column + tl.arange(0, OUTPUTS)[:, None]
    tl.store(out + own_pairs.to(tl.int64) * n + out_columns, total, has_row & (out_columns < n))


@triton.jit(do_not_specialize=["num_rows"])
def weighted_sum_kernel(
    terms, weights, out, num_rows,
    K: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    mask = (rows < num_rows) & (columns < WIDTH)
    total = tl.full((ROWS, COLUMNS), 0.0, tl.float32)
    for choice in tl.static_range(K):
        term = tl.load(terms + (rows * K + choice) * WIDTH + columns, mask, other=0.0)
        total += term * tl.load(weights + rows * K + choice, rows < num_rows, other=0.0)
    tl.store(out + rows * WIDTH + columns, total, mask)


def experts_matmul(
    x: Tensor,
    routing: SortedRouting,
    experts: Experts,
    shape: ExpertsShape,
    tile: Tile,
    tiles: Tiles,
) -> Tensor:
    """[pairs, outputs]. The grid allows for the worst routing, and its spare programs exit."""
    num_pairs, k, gated = len(routing.pairs), shape.in_features, shape.output == "gated"
    n = shape.out_features // 2 if gated else shape.out_features
    out = x.new_empty((num_pairs, n), dtype=None if gated else torch.float32)
    if out.numel() == 0:
        return out
    row_scales = None
    if shape.quantized:
        x, row_scales = quantize_rows(x, tiles.quantize)

    length = part_length(k, x.itemsize, tiles.matmul)
    step = step_length(k, length, x.itemsize, tiles.matmul, shape.scheme)
    n_unit, k_unit = math.gcd(n, 8), math.gcd(k, 16 // x.itemsize)
    # Each expert in use may have a last block of only one pair.
    in_use = min(shape.num_experts, num_pairs)
    blocks = in_use + (num_pairs - in_use) // tile.rows
    matrix = experts.matrix
    group_scales, scales = split_scales(matrix)
    experts_kernel[(blocks * cdiv(n, tile.columns // 2 if gated else tile.columns),)](
        x, matrix.data, group_scales, matrix.zero_points, out, scales, row_scales, routing.pairs,
        routing.starts, num_pairs // len(x), n // n_unit, k // k_unit, cdiv(length, step),
        NUM_EXPERTS=shape.num_experts, EXPERTS=block_size_for(shape.num_experts), N_UNIT=n_unit,
        K_UNIT=k_unit, ROWS=tile.rows, COLUMNS=tile.columns, STEP=step, STEPS=tile.steps,
        LOOPS_OVER_PARTS=length < k, GATED=gated, **launch_options(tile, shape.scheme),
    )  # fmt: skip
    return out


def weighted_sum(terms: Tensor, weights: Tensor, dtype: torch.dtype, tile: Tile) -> Tensor:
    (num_rows, k), width = weights.shape, terms.shape[1]
    out, columns = terms.new_empty((num_rows, width), dtype=dtype), tile.columns_for(width)
    weighted_sum_kernel[cdiv(num_rows, tile.rows), cdiv(width, columns)](
        terms, weights, out, num_rows, K=k, WIDTH=width, ROWS=tile.rows, COLUMNS=columns,
        **tile.options,
    )  # fmt: skip
    return out
