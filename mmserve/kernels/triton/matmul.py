"""x @ weight.T + bias, in an order that follows the number of input features alone.

An output is one chain along K or, if K is deep, the sum in order of a few such chains. Those parts
go to separate programs when there would otherwise be too few, with the same bits.

The kernel computes the transpose, weight @ x.T: Hopper's instructions need 64 rows on the left,
but take any multiple of 8 on the right, so a small batch needs little padding.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from mmserve.kernels.interface import Matrix
from mmserve.kernels.triton.quantize import quantize_rows
from mmserve.kernels.triton.tiles import MatmulTiles, Tile, Tiles, covering

# Row tiles that cross the weight together, few enough for their activations to stay in L2.
BAND = tl.constexpr(8)


@triton.jit
def _chain(operands, start, end, STEP: tl.constexpr, STEPS: tl.constexpr):
    weight_rows, x_rows, has_row = operands
    SUM: tl.constexpr = tl.int32 if x_rows.dtype.element_ty == tl.int8 else tl.float32
    total = tl.full((weight_rows.shape[0], x_rows.shape[1]), 0, SUM)
    for stage in range(start, end, STEP * STEPS):
        for step in tl.static_range(STEPS):
            depths = stage + step * STEP + tl.arange(0, STEP)
            left = tl.load(weight_rows + depths[None, :], depths[None, :] < end, other=0)
            right = tl.load(x_rows + depths[:, None], has_row & (depths[:, None] < end), other=0)
            total = tl.dot(left, right, total, input_precision="ieee", out_dtype=SUM)
    return total


@triton.jit
def _finish(total, rows, columns, mask, bias, has_bias, scales, row_scales):
    if scales is not None:
        row_scale = tl.load(row_scales + rows, mask[0], other=0.0)
        total = total.to(tl.float32) * row_scale * tl.load(scales + columns, mask[1], other=0.0)
    return total + tl.load(bias + columns, mask[1] & (has_bias != 0), other=0.0)


@triton.jit(do_not_specialize=["num_rows", "has_bias", "n_units", "k_units", "part_steps"])
def matmul_kernel(
    x, weight, out, bias, scales, row_scales, has_bias, num_rows, n_units, k_units, part_steps,
    N_UNIT: tl.constexpr, K_UNIT: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
    STEP: tl.constexpr, STEPS: tl.constexpr, WALKS_PARTS: tl.constexpr,
):  # fmt: skip
    """The grid is (tiles, parts), and `out` is [parts, rows, n].

    Sizes come in units that show their alignment, so that one binary serves many shapes.
    """
    n, k, part_length = n_units * N_UNIT, k_units * K_UNIT, part_steps * STEP
    band_size = BAND * ((n + COLUMNS - 1) // COLUMNS)
    first_tile, place = tl.program_id(0) // band_size * BAND, tl.program_id(0) % band_size
    height = tl.minimum((num_rows + ROWS - 1) // ROWS - first_tile, BAND)
    rows = (first_tile + place % height) * ROWS + tl.arange(0, ROWS)[None, :]
    columns = place // height * COLUMNS + tl.arange(0, COLUMNS)[:, None]
    mask = rows < num_rows, columns < n
    # The last column repeats to fill the tile, which spares the loop a mask.
    weight_rows = weight + tl.minimum(columns, n - 1).to(tl.int64) * k
    operands = weight_rows, x + rows.to(tl.int64) * k, mask[0]

    if WALKS_PARTS:
        total = tl.full((COLUMNS, ROWS), 0, tl.float32 if scales is None else tl.int32)
        for start in range(0, k, part_length):
            total += _chain(operands, start, tl.minimum(start + part_length, k), STEP, STEPS)
    else:
        start = tl.program_id(1) * part_length
        total = _chain(operands, start, tl.minimum(start + part_length, k), STEP, STEPS)
    if out.dtype.element_ty != tl.int32:
        total = _finish(total, rows, columns, mask, bias, has_bias, scales, row_scales)
    out_rows = (tl.program_id(1) * num_rows + rows).to(tl.int64)
    tl.store(out + out_rows * n + columns, total, mask[0] & mask[1])


@triton.jit(do_not_specialize=["num_rows", "has_bias"])
def add_parts_kernel(
    parts, out, bias, scales, row_scales, has_bias, num_rows, n,
    PARTS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    mask = rows < num_rows, columns < n
    total = tl.full((ROWS, COLUMNS), 0, parts.dtype.element_ty)
    for part in tl.static_range(PARTS):
        total += tl.load(parts + (part * num_rows + rows) * n + columns, mask[0] & mask[1], other=0)
    total = _finish(total, rows, columns, mask, bias, has_bias, scales, row_scales)
    tl.store(out + rows * n + columns, total, mask[0] & mask[1])


def choose_tile(num_rows: int, n: int, parts: int, tiles: MatmulTiles) -> tuple[Tile, bool]:
    """The largest tile that occupies the card, and whether that takes a program for each part.

    Rows count as the next power of two, so a run at each of those compiles every binary.
    """
    num_rows = covering(num_rows)
    for tile in tiles.choices:
        programs = -(-num_rows // tile.rows) * -(-n // tile.columns)
        apart = parts > 1 and programs < tiles.programs
        fits = parts == 1 or apart or tile.rows * tile.columns <= tiles.largest_with_two_sums
        if fits and tile.rows <= num_rows and programs * parts >= tiles.programs:
            break
    return tile, apart


def matmul(x: Tensor, matrix: Matrix, out_dtype: torch.dtype, tiles: Tiles) -> Tensor:
    num_rows, (n, k) = len(x), matrix.data.shape
    out = x.new_empty((num_rows, n), dtype=out_dtype)
    if out.numel() == 0:
        return out
    row_scales, sum_dtype = None, torch.float32
    if matrix.scales is not None:
        (x, row_scales), sum_dtype = quantize_rows(x, tiles.quantize), torch.int32
    has_bias = int(matrix.bias is not None)
    bias = x.new_empty(1, dtype=torch.float32) if matrix.bias is None else matrix.bias
    finishing = bias, matrix.scales, row_scales

    parts = tiles.matmul.parts if k >= tiles.matmul.deep else 1
    tile, apart = choose_tile(num_rows, n, parts, tiles.matmul)
    sums = x.new_empty((parts, num_rows, n), dtype=sum_dtype) if apart else out
    step = min(tiles.matmul.step_bytes // x.itemsize, covering(k))
    n_unit, k_unit = math.gcd(n, 8), math.gcd(k, 16 // x.itemsize)
    programs = triton.cdiv(num_rows, tile.rows) * triton.cdiv(n, tile.columns)
    matmul_kernel[programs, parts if apart else 1](
        x, matrix.data, sums, *finishing, 0 if apart else has_bias,
        num_rows, n // n_unit, k // k_unit, triton.cdiv(k, parts * step),
        N_UNIT=n_unit, K_UNIT=k_unit, ROWS=tile.rows, COLUMNS=tile.columns,
        STEP=step, STEPS=tile.steps, WALKS_PARTS=parts > 1 and not apart, **tile.options,
    )  # fmt: skip
    if apart:
        tile = tiles.elementwise
        add_parts_kernel[triton.cdiv(num_rows, tile.rows), triton.cdiv(n, tile.columns)](
            sums, out, *finishing, has_bias, num_rows, n,
            PARTS=parts, ROWS=tile.rows, COLUMNS=tile.columns, **tile.options,
        )  # fmt: skip
    return out
