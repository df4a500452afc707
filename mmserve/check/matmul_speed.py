"""Times our matmul beside cuBLAS, or torch's CPU library."""

from functools import partial

import torch
import torch.nn.functional as F

from mmserve.check.compare import coarser, matmul_precision, require_close, require_close_in_int8
from mmserve.check.pool import normal
from mmserve.check.reference import float64, int8_matmul
from mmserve.check.report import Report
from mmserve.check.results import OURS
from mmserve.check.row_kernels import random_weight
from mmserve.check.scale import LOADS, SCALES
from mmserve.check.shapes import matrix_shapes
from mmserve.check.stopwatch import num_copies, seconds_each
from mmserve.check.tuning import tune_launched
from mmserve.config import DecoderConfig
from mmserve.kernels.interface import Kernels

# Only rows that are sampled reach lm_head, and 8,192 rows of its result would take gigabytes.
_MOST_LM_HEAD_ROWS = 1024
_CHECKED = 128  # rows and columns of a timed result


def time_matmul(report: Report, kernels: Kernels, config: DecoderConfig, quantize: bool) -> None:
    library = "cuBLAS" if kernels.device.type == "cuda" else "torch"
    for matrix, shape in matrix_shapes(config).items():
        sizes = sorted({*LOADS, *SCALES[kernels.device.type].matmul_rows})
        sizes = [rows for rows in sizes if matrix != "lm_head" or rows <= _MOST_LM_HEAD_ROWS]
        for rows in sizes:
            name, requests = f"matmul {matrix}" + (", int8" if quantize else ""), rows
            if rows not in LOADS:  # a decoding request has one row, and a prefill has many
                name, requests = f"{name}, {rows} rows", 1
            report.time(name, requests, OURS, _ours, kernels, shape, rows, sizes[-1], quantize)
            report.time(name, requests, library, _library, kernels, shape, rows)


def _ours(
    kernels: Kernels, shape: tuple[int, int], rows: int, most_rows: int, quantize: bool
) -> float:
    weight, x = random_weight(kernels, *shape), normal(kernels, rows, shape[1])
    count = num_copies(kernels.device, weight.nbytes)
    matrices = [kernels.pack(weight, None, quantize) for _ in range(count)]

    kernels.linear(x, matrices[0])
    tune_launched(kernels, most_rows)

    # Time it only if its result is right.
    some_rows, columns = (
        torch.linspace(0, size - 1, min(size, _CHECKED)).long() for size in (rows, shape[0])
    )
    result = kernels.linear(x, matrices[0])[:, columns][some_rows]
    if quantize:
        require_close_in_int8(result, int8_matmul(kernels, x[some_rows], weight[columns]))
    else:
        expected = float64(x[some_rows]) @ float64(weight[columns]).T
        require_close(result, expected, coarser(matmul_precision(kernels), result.dtype))
    return seconds_each(kernels.device, partial(kernels.linear, x), matrices)


def _library(kernels: Kernels, shape: tuple[int, int], rows: int) -> float:
    weight, x = random_weight(kernels, *shape), normal(kernels, rows, shape[1])
    count = num_copies(kernels.device, weight.nbytes)
    weights = [weight.to(kernels.dtype, copy=True) for _ in range(count)]
    return seconds_each(kernels.device, partial(F.linear, x), weights)
