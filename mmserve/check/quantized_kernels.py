"""Checks the matmuls on weights that stay quantised in memory."""

from collections.abc import Sequence

import torch

from mmserve.check import reference
from mmserve.check.compare import require_close, require_same_bits, rounded_precision
from mmserve.check.pool import normal
from mmserve.check.quantized_layers import QuantizedMatrix, scheme_name
from mmserve.check.random_weights import random_quantized_weight
from mmserve.check.reference import float64
from mmserve.check.report import Mismatch, Report
from mmserve.check.row_kernels import REFERENCE_COLUMNS, REFERENCE_ROWS, require_matmul_bits
from mmserve.check.scale import SCALES
from mmserve.kernels.interface import Kernels
from mmserve.kernels.quantized import Scheme

_CODE_TOLERANCE = 1e-4  # relative; neighbouring codes differ by forty times that or more


def check_quantized_kernels(
    report: Report, kernels: Kernels, matrices: Sequence[QuantizedMatrix]
) -> None:
    for scheme in dict.fromkeys(matrix.scheme for matrix in matrices):
        report.check(f"every code, {scheme_name(scheme)}", _every_code, kernels, scheme)
    for matrix in matrices:
        report.check(f"matmul {matrix}", _matmul, kernels, *matrix)


def _every_code(kernels: Kernels, scheme: Scheme) -> str:
    """Each weight by itself, since a sum would hide fp8's subnormals among larger ones."""
    weight = random_quantized_weight(kernels, scheme, 256, 64)
    count = 16 if scheme.code_type == "int4" else 256
    codes = (torch.arange(256)[:, None] + torch.arange(64)) % count
    is_nan = (codes % 128 == 127) & (scheme.code_type == "fp8")
    weight.codes.copy_(codes.masked_fill(is_nan, 0))
    weight.scales.copy_(weight.scales.sign() / 4)  # so that no weight is rounded
    x = torch.eye(64, dtype=kernels.dtype, device=kernels.device)
    actual, expected = (
        float64(kernels.logits(x, kernels.pack(weight))).T,
        reference.dequantized(weight),
    )
    is_wrong = ~((actual - expected).abs() <= _CODE_TOLERANCE * expected.abs())
    if is_wrong.any():
        code, value, right = (each[is_wrong][0].item() for each in (codes, actual, expected))
        raise Mismatch(f"code {code} gives {value:.4g}, not {right:.4g}")
    return "each has its value, at every place in a block"


def _matmul(kernels: Kernels, scheme: Scheme, out_features: int, in_features: int) -> str:
    weight = random_quantized_weight(kernels, scheme, out_features, in_features)
    bias, x = (
        torch.randn(out_features),
        normal(kernels, SCALES[kernels.device.type].rows, in_features),
    )
    matrix, head = kernels.pack(weight, bias), x[:REFERENCE_ROWS]
    columns = torch.linspace(0, out_features - 1, REFERENCE_COLUMNS).long()
    values = reference.dequantized(weight.map(lambda tensor: tensor[columns]))
    expected, precision = (
        float64(head) @ values.T + float64(bias[columns]),
        rounded_precision(kernels),
    )
    require_close(kernels.logits(head, matrix)[:, columns], expected, precision)
    result = kernels.linear(head, matrix)
    closeness = require_close(result[:, columns], expected, precision)
    sameness = require_matmul_bits(kernels, matrix, x)

    # With adapters the epilogues are separate kernels, which must change no bit.
    residual = normal(kernels, *result.shape)
    total = kernels.add(residual.clone(), result)
    require_same_bits(kernels.add_linear(residual, head, matrix), total, "in add_linear")
    if out_features % 2 == 0:
        gated = kernels.linear_silu_mul(head, matrix)
        require_same_bits(gated, kernels.silu_mul(result), "in linear_silu_mul")
    return f"{closeness}; {sameness}"
