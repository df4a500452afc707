"""Times our matmul beside cuBLAS, or torch's CPU library."""

from collections.abc import Sequence
from functools import partial

import torch
import torch.nn.functional as F

from mmserve.check.compare import require_close, require_close_in_int8, rounded_precision
from mmserve.check.pool import normal
from mmserve.check.quantized_layers import QuantizedMatrix
from mmserve.check.random_weights import random_quantized_weight, random_weight
from mmserve.check.reference import dequantized, float64, int8_matmul
from mmserve.check.report import Report
from mmserve.check.results import OURS
from mmserve.check.scale import LOADS, SCALES
from mmserve.check.shapes import matrix_shapes
from mmserve.check.stopwatch import num_copies, seconds_each
from mmserve.check.tuning import tune_launched
from mmserve.config import DecoderConfig
from mmserve.kernels.interface import Kernels
from mmserve.kernels.quantized import Scheme, map_weight

# Only rows that are sampled reach lm_head, and 8,192 rows of its result would take gigabytes.
_MOST_LM_HEAD_ROWS = 1024
_CHECKED = 128  # rows and columns of a timed result


def time_matmul(report: Report, kernels: Kernels, config: DecoderConfig, quantize: bool) -> None:
    for matrix, shape in matrix_shapes(config).items():
        sizes = sorted({*LOADS, *SCALES[kernels.device.type].matmul_rows})
        sizes = [rows for rows in sizes if matrix != "lm_head" or rows <= _MOST_LM_HEAD_ROWS]
        name = f"matmul {matrix}" + (", int8" if quantize else "")
        _time_sizes(report, kernels, name, shape, sizes, quantize)


def time_quantized_matmul(
    report: Report, kernels: Kernels, config: DecoderConfig, matrices: Sequence[QuantizedMatrix]
) -> None:
    for matrix in matrices:
        shape, sizes = matrix[1:], sorted({*LOADS, *SCALES[kernels.device.type].prefill_tokens})
        if matrix.out_features == config.vocab_size:
            sizes = [rows for rows in sizes if rows <= _MOST_LM_HEAD_ROWS]
        _time_sizes(report, kernels, f"matmul {matrix}", shape, sizes, False, matrix.scheme)


def _time_sizes(
    report: Report,
    kernels: Kernels,
    title: str,
    shape: tuple[int, int],
    sizes: Sequence[int],
    quantize: bool,
    scheme: Scheme | None = None,
) -> None:
    library = "cuBLAS" if kernels.device.type == "cuda" else "torch"
    for rows in sizes:
        # A decoding request has one row, and a prefill has many.
        name, requests = (title, rows) if rows in LOADS else (f"{title}, {rows} rows", 1)
        arguments = kernels, shape, rows
        report.time(name, requests, OURS, our_seconds, *arguments, sizes[-1], quantize, scheme)
        report.time(name, requests, library, _library, *arguments)


def our_seconds(
    kernels: Kernels,
    shape: tuple[int, int],
    rows: int,
    most_rows: int,
    quantize: bool,
    scheme: Scheme | None = None,
) -> float:
    weight = (
        random_quantized_weight(kernels, scheme, *shape)
        if scheme
        else random_weight(kernels, *shape)
    )
    x, matrices = normal(kernels, rows, shape[1]), [kernels.pack(weight, None, quantize)]
    count = num_copies(kernels.device, matrices[0].data.nbytes)
    matrices += [kernels.pack(weight, None, quantize) for _ in range(count - 1)]

    kernels.linear(x, matrices[0])
    tune_launched(kernels, most_rows)

    # Time it only if its result is right.
    some_rows, columns = (
        torch.linspace(0, size - 1, min(size, _CHECKED)).long() for size in (rows, shape[0])
    )
    result = kernels.linear(x, matrices[0])[:, columns][some_rows]
    values = dequantized(map_weight(lambda tensor: tensor[columns], weight))
    if quantize:
        require_close_in_int8(result, int8_matmul(kernels, x[some_rows], values))
    else:
        require_close(result, float64(x[some_rows]) @ values.T, rounded_precision(kernels))
    return seconds_each(kernels.device, partial(kernels.linear, x), matrices)


def _library(kernels: Kernels, shape: tuple[int, int], rows: int) -> float:
    weight, x = random_weight(kernels, *shape), normal(kernels, rows, shape[1])
    count = num_copies(kernels.device, weight.nbytes)
    weights = [weight.to(kernels.dtype, copy=True) for _ in range(count)]
    return seconds_each(kernels.device, partial(F.linear, x), weights)
