"""x @ weight.T + bias, summed in an order that depends only on the number of input features, K.

An output is accumulated in order along K. A large K is cut into a few fixed parts, whose sums are
then added in order. So the parts can go to separate programs (split-K) or ranks with the same bits.

The kernel computes the transpose, weight @ x.T: Hopper's instructions need 64 rows on the left,
but take any multiple of 8 on the right, so a small batch needs little padding.
"""

import math
from typing import Literal, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from mmserve.kernels.interface import Matrix
from mmserve.kernels.quantized import Scheme
from mmserve.kernels.triton.activation import silu_mul
from mmserve.kernels.triton.quantize import quantize_rows
from mmserve.kernels.triton.tiles import MatmulTiles, Tile, Tiles, block_size_for, cdiv
from mmserve.kernels.triton.weight_only import (
    K_MULTIPLE,
    launch_options,
    load_weights,
    locate_weights,
)

# Tiles run in groups of this many row tiles, few enough for their activations to stay in L2.
GROUP_ROWS = tl.constexpr(8)
# A gated tile alternates this many gate rows with as many up rows. On tensor cores one thread
# holds the rows i and i + 8 of a result, so the gate needs no exchange between threads.
PAIRING = tl.constexpr(8)
MAX_SPLIT_K_BYTES = 2**26


class MatmulShape(NamedTuple):
    """The tuner picks a tile for each of these shapes and each number of rows."""

    out_features: int
    in_features: int
    quantized: bool  # both operands are int8
    # linear is in the activations' type and logits in float32. gated is silu(left half) * right
    # half, and parts is the sum of each part of K.
    output: Literal["linear", "logits", "gated", "parts"]
    part_length: int
    scheme: Scheme | None = None  # of weights that are unpacked in registers

    @property
    def num_parts(self) -> int:
        return cdiv(self.in_features, self.part_length)

    def allows(self, tile: Tile, num_rows: int) -> bool:
        n, k, parts = self.out_features, self.in_features, self.num_parts
        if tile.tma and self.scheme:
            return False
        if tile.tma and k % (16 if self.quantized else 8):  # rows must be aligned to 16 bytes
            return False
        if self.output == "parts":
            return not tile.split_k  # it is split anyway
        if tile.split_k:
            fits = 4 * parts * num_rows * n <= MAX_SPLIT_K_BYTES
            return parts > 1 and fits and self.output != "gated"
        return parts == 1 or tile.rows * tile.columns <= 128 * 128  # two sums fit in the registers


def part_length(in_features: int, itemsize: int, tiles: MatmulTiles) -> int:
    """A part is a whole number of K steps. The largest layers have 8 parts, to suit 8 ranks."""
    parts = 1 if in_features < tiles.deep else 4 if in_features < 4 * tiles.deep else 8
    step = min(tiles.step_bytes // itemsize, block_size_for(in_features))
    return cdiv(in_features, parts * step) * step


def step_length(
    in_features: int, part_length: int, itemsize: int, tiles: MatmulTiles, scheme: Scheme | None
) -> int:
    """The input features that each `tl.dot` takes."""
    step = min(tiles.step_bytes // itemsize, block_size_for(in_features), part_length)
    return max(step, K_MULTIPLE.value) if scheme else step


def summed_shape(matrix: Matrix) -> tuple[int, int, bool]:
    """A matrix's outputs and inputs, with int8's padding, and whether its inputs become int8."""
    if matrix.scheme:
        return matrix.out_features, matrix.in_features, False
    return matrix.out_features, matrix.data.shape[1], matrix.scales is not None


def split_scales(matrix: Matrix) -> tuple[Tensor | None, Tensor | None]:
    """The scales of groups, which apply to the weights, and those that apply to whole sums."""
    has_groups = matrix.scheme and matrix.scheme.group_size
    return (matrix.scales, None) if has_groups else (None, matrix.scales)


@triton.jit
def tile_columns(first_column, n, COLUMNS: tl.constexpr, GATED: tl.constexpr):
    """A tile's rows of the weight. The last repeats to fill it, so that the loop needs no mask."""
    lanes = tl.arange(0, COLUMNS)[:, None]
    if GATED:
        columns = first_column + lanes // (2 * PAIRING) * PAIRING + lanes % PAIRING
        columns = tl.minimum(columns, n - 1) + lanes // PAIRING % 2 * n
    else:
        columns = tl.minimum(first_column + lanes, n - 1)
    return columns


@triton.jit
def gate_pairs(total):
    """silu(gate) * up, for a tile whose rows are a gated `tile_columns`."""
    OUTPUTS: tl.constexpr = total.shape[0] // 2
    ROWS: tl.constexpr = total.shape[1]
    pairs = total.reshape(OUTPUTS // PAIRING, 2, PAIRING, ROWS)
    gate, up = pairs.permute(0, 2, 3, 1).reshape(OUTPUTS, ROWS, 2).split()
    return silu_mul(gate.to(tl.float32), up.to(tl.float32))


@triton.jit
def sum_products(
    operands, start, end, SUM: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
    STEP: tl.constexpr, STEPS: tl.constexpr, TMA: tl.constexpr, GATED: tl.constexpr,
    CODE_TYPE: tl.constexpr, GROUP: tl.constexpr,
):  # fmt: skip
    total = tl.full((COLUMNS, ROWS), 0, SUM)
    if TMA and GATED:
        weight, x, corner = operands
        first_column, first_row, n = corner
        gate, up = tl.full((COLUMNS // 2, ROWS), 0, SUM), tl.full((COLUMNS // 2, ROWS), 0, SUM)
        for depth in range(start, end, STEP):
            right = x.load([first_row, depth]).T
            gate = tl.dot(weight.load([first_column, depth]), right, gate, out_dtype=SUM)
            up = tl.dot(weight.load([n + first_column, depth]), right, up, out_dtype=SUM)
        pairs = tl.join(gate, up).reshape(COLUMNS // 2 // PAIRING, PAIRING, ROWS, 2)
        total = pairs.permute(0, 3, 1, 2).reshape(COLUMNS, ROWS)
    elif TMA:
        weight, x, corner = operands
        first_column, first_row, _ = corner
        for depth in range(start, end, STEP):
            left, right = weight.load([first_column, depth]), x.load([first_row, depth]).T
            total = tl.dot(left, right, total, out_dtype=SUM)
    else:
        weights, x_rows, has_row = operands
        DTYPE: tl.constexpr = x_rows.dtype.element_ty
        for stage in range(start, end, STEP * STEPS):
            for step in tl.static_range(STEPS):
                depth = stage + step * STEP
                left = load_weights(weights, depth, end, STEP, DTYPE, CODE_TYPE, GROUP)
                depths = depth + tl.arange(0, STEP)[:, None]
                right = tl.load(x_rows + depths, has_row & (depths < end), 0)
                total = tl.dot(left, right, total, input_precision="ieee", out_dtype=SUM)
    return total


@triton.jit
def scale_sums(total, rows, has_row, columns, scales, row_scales):
    """Apply the scales that hold for all of K."""
    if row_scales is not None:
        total = total.to(tl.float32) * tl.load(row_scales + rows, has_row, other=0.0)
    if scales is not None:
        total *= tl.load(scales + columns).to(tl.float32)
    return total


@triton.jit
def _scale_and_bias(total, rows, has_row, columns, bias, has_bias, scales, row_scales):
    total = scale_sums(total, rows, has_row, columns, scales, row_scales)
    return total + tl.load(bias + columns, (columns >= 0) & (has_bias != 0), other=0.0)


@triton.jit
def _store(targets, total, mask, accumulate):
    """Rounded before it is added, so that the bits are those of a separate addition."""
    total = total.to(targets.dtype.element_ty)
    if accumulate != 0:
        total = (total.to(tl.float32) + tl.load(targets, mask).to(tl.float32)).to(total.dtype)
    tl.store(targets, total, mask)


@triton.jit
def _compute_tile(
    tile, x, weight, group_scales, zero_points, out, epilogue, accumulate, sizes,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, STEP: tl.constexpr, STEPS: tl.constexpr,
    LOOPS_OVER_PARTS: tl.constexpr, TMA: tl.constexpr, GATED: tl.constexpr,
    QUANTIZED: tl.constexpr, CODE_TYPE: tl.constexpr, GROUP: tl.constexpr,
):  # fmt: skip
    SUM: tl.constexpr = tl.int32 if QUANTIZED else tl.float32
    OUTPUTS: tl.constexpr = COLUMNS // 2 if GATED else COLUMNS
    num_rows, n, k, part_length = sizes
    group_size = GROUP_ROWS * ((n + OUTPUTS - 1) // OUTPUTS)
    first_tile, place = tile // group_size * GROUP_ROWS, tile % group_size
    height = tl.minimum((num_rows + ROWS - 1) // ROWS - first_tile, GROUP_ROWS)
    first_row, first_column = (first_tile + place % height) * ROWS, place // height * OUTPUTS
    rows = first_row + tl.arange(0, ROWS)[None, :]
    columns = tile_columns(first_column, n, COLUMNS, GATED)
    if TMA:
        operands = weight, x, (first_column, first_row, n)
    else:
        weights = locate_weights(weight, group_scales, zero_points, columns, k, CODE_TYPE, GROUP)
        operands = weights, x + rows.to(tl.int64) * k, rows < num_rows

    if LOOPS_OVER_PARTS:
        total = tl.full((COLUMNS, ROWS), 0, SUM)
        for start in range(0, k, part_length):
            end = tl.minimum(start + part_length, k)
            total += sum_products(
                operands, start, end, SUM, ROWS, COLUMNS, STEP, STEPS, TMA, GATED, CODE_TYPE, GROUP
            )
    else:
        start = tl.program_id(1) * part_length
        end = tl.minimum(start + part_length, k)
        total = sum_products(
            operands, start, end, SUM, ROWS, COLUMNS, STEP, STEPS, TMA, GATED, CODE_TYPE, GROUP
        )
    if out.dtype.element_ty != tl.int32:
        total = _scale_and_bias(total, rows, rows < num_rows, columns, *epilogue)
    if GATED:
        total = gate_pairs(total.to(out.dtype.element_ty))
    out_rows = (tl.program_id(1) * num_rows + rows).to(tl.int64)
    out_columns = first_column + tl.arange(0, OUTPUTS)[:, None]
    mask = (rows < num_rows) & (out_columns < n)
    _store(out + out_rows * n + out_columns, total, mask, accumulate)


@triton.jit(
    do_not_specialize=[
        *("has_bias", "accumulate", "num_tiles", "num_rows", "n_units", "k_units", "part_steps")
    ]
)
def matmul_kernel(
    x, weight, group_scales, zero_points, out, bias, has_bias, scales, row_scales, accumulate,
    num_tiles, num_rows, n_units, k_units, part_steps,
    N_UNIT: tl.constexpr, K_UNIT: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
    STEP: tl.constexpr, STEPS: tl.constexpr, LOOPS_OVER_PARTS: tl.constexpr, TMA: tl.constexpr,
    GATED: tl.constexpr, PERSISTENT: tl.constexpr, CODE_TYPE: tl.constexpr, GROUP: tl.constexpr,
):  # fmt: skip
    """The grid is (programs, parts), and `out` is [parts, rows, n].

    Each size is passed as a count of constant units. That tells the compiler its alignment, and one
    binary still serves many shapes.
    """
    QUANTIZED: tl.constexpr = row_scales is not None
    sizes = num_rows, n_units * N_UNIT, k_units * K_UNIT, part_steps * STEP
    epilogue = bias, has_bias, scales, row_scales
    if PERSISTENT:
        # Flattening lets a tile's first loads overlap with the previous tile's stores.
        for tile in tl.range(tl.program_id(0), num_tiles, tl.num_programs(0), flatten=True):
            _compute_tile(
                tile, x, weight, group_scales, zero_points, out, epilogue, accumulate, sizes, ROWS,
                COLUMNS, STEP, STEPS, LOOPS_OVER_PARTS, TMA, GATED, QUANTIZED, CODE_TYPE, GROUP,
            )  # fmt: skip
    else:
        _compute_tile(
            tl.program_id(0), x, weight, group_scales, zero_points, out, epilogue, accumulate,
            sizes, ROWS, COLUMNS, STEP, STEPS, LOOPS_OVER_PARTS, TMA, GATED, QUANTIZED, CODE_TYPE,
            GROUP,
        )  # fmt: skip


@triton.jit(do_not_specialize=["has_bias", "accumulate", "num_rows"])
def add_parts_kernel(
    parts, out, bias, has_bias, scales, row_scales, accumulate, num_rows, n,
    PARTS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    mask = (rows < num_rows) & (columns < n)
    total = tl.full((ROWS, COLUMNS), 0, parts.dtype.element_ty)
    for part in tl.static_range(PARTS):
        total += tl.load(parts + (part * num_rows + rows) * n + columns, mask, other=0)
    total = _scale_and_bias(
        total, rows, rows < num_rows, tl.minimum(columns, n - 1), bias, has_bias, scales, row_scales
    )
    _store(out + rows * n + columns, total, mask, accumulate)


def matmul(
    x: Tensor,
    matrix: Matrix,
    shape: MatmulShape,
    tile: Tile,
    tiles: Tiles,
    residual: Tensor | None = None,
) -> Tensor:
    """With a `residual`, the result is added to it in place."""
    num_rows, k, gated = len(x), shape.in_features, shape.output == "gated"
    n = shape.out_features // 2 if gated else shape.out_features
    out = residual
    if shape.output == "parts":
        out = x.new_empty((shape.num_parts, num_rows, n), dtype=torch.float32)
    elif out is None:
        out = x.new_empty((num_rows, n), dtype=torch.float32 if shape.output == "logits" else None)
    if out.numel() == 0:
        return out
    row_scales, sum_dtype = None, torch.float32
    if shape.quantized:
        (x, row_scales), sum_dtype = quantize_rows(x, tiles.quantize), torch.int32

    split = tile.split_k or shape.output == "parts"
    sums = x.new_empty((shape.num_parts, num_rows, n), dtype=sum_dtype) if tile.split_k else out
    step = step_length(k, shape.part_length, x.itemsize, tiles.matmul, shape.scheme)
    n_unit, k_unit = math.gcd(n, 8), math.gcd(k, 16 // x.itemsize)
    outputs = tile.columns // 2 if gated else tile.columns
    programs = num_tiles = cdiv(num_rows, tile.rows) * cdiv(n, outputs)
    if tile.persistent:
        programs = min(programs, tiles.matmul.multiprocessors)
    operands = x, matrix.data
    if tile.tma:
        describe = TensorDescriptor.from_tensor
        operands = describe(x, [tile.rows, step]), describe(matrix.data, [outputs, step])
    group_scales, scales = split_scales(matrix)
    matmul_kernel[programs, shape.num_parts if split else 1](
        *operands, group_scales, matrix.zero_points, sums,
        *_bias_arguments(None if split else matrix.bias, x),
        None if split else scales, row_scales, int(residual is not None and not split),
        num_tiles, num_rows, n // n_unit, k // k_unit, cdiv(shape.part_length, step),
        N_UNIT=n_unit, K_UNIT=k_unit, ROWS=tile.rows, COLUMNS=tile.columns, STEP=step,
        STEPS=tile.steps, LOOPS_OVER_PARTS=shape.num_parts > 1 and not split, TMA=tile.tma,
        GATED=gated, PERSISTENT=tile.persistent, **launch_options(tile, shape.scheme),
    )  # fmt: skip
    if tile.split_k:
        accumulate = residual is not None
        add_parts(sums, matrix.bias, out, tiles.elementwise, (scales, row_scales), accumulate)
    return out


def add_parts(
    parts: Tensor,
    bias: Tensor | None,
    out: Tensor,
    tile: Tile,
    scales: tuple[Tensor | None, Tensor | None] = (None, None),
    accumulate: bool = False,
) -> Tensor:
    num_parts, num_rows, n = parts.shape
    add_parts_kernel[cdiv(num_rows, tile.rows), cdiv(n, tile.columns)](
        parts, out, *_bias_arguments(bias, out), *scales, int(accumulate), num_rows, n,
        PARTS=num_parts, ROWS=tile.rows, COLUMNS=tile.columns, **tile.options,
    )  # fmt: skip
    return out


def _bias_arguments(bias: Tensor | None, beside: Tensor) -> tuple[Tensor, int]:
    """A missing bias is a flag and not None, so that one binary serves both cases."""
    return (beside.new_empty(1, dtype=torch.float32), 0) if bias is None else (bias, 1)
