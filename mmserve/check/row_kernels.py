"""Checks the kernels that work row by row, at the model's shapes."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from mmserve.check import reference
from mmserve.check.compare import (
    coarser,
    matmul_precision,
    require_close,
    require_close_in_int8,
    require_independent_rows,
    require_same_bits,
)
from mmserve.check.pool import normal
from mmserve.check.random_weights import random_weight
from mmserve.check.reference import float64
from mmserve.check.report import Report
from mmserve.check.sampling_kernels import check_sampling_kernels
from mmserve.check.scale import SCALES
from mmserve.check.shapes import matrix_shapes, mlp_width
from mmserve.config import ModelConfig
from mmserve.kernels.interface import Kernels, Matrix, SumsInParts

_EPS = 1e-2  # large enough to matter
REFERENCE_ROWS, REFERENCE_COLUMNS = 130, 512  # float64 on the host is slow


def check_row_kernels(
    report: Report, kernels: Kernels, config: ModelConfig, with_int8: bool = False
) -> None:
    hidden, inner = config.decoder.hidden_size, mlp_width(config.decoder)
    shapes = matrix_shapes(config.decoder)
    if vision := config.vision:  # a tower's MLP may be as poorly aligned as Qwen2.5-VL's 3,420
        shapes["tower down"] = vision.hidden_size, vision.intermediate_size
    for name, shape in shapes.items():
        line = f"matmul {name}, {shape[0]} x {shape[1]}"
        report.check(line, _matmul, kernels, *shape)
        if with_int8:
            report.check(f"{line}, int8", _int8_matmul, kernels, *shape)
    if moe := config.decoder.moe:  # never in int8
        count = moe.num_experts
        report.check(f"matmul router, {count} x {hidden}", _matmul, kernels, count, hidden)
        if moe.shared_intermediate_size:
            report.check(f"matmul shared gate, 1 x {hidden}", _matmul, kernels, 1, hidden)
            report.check("sigmoid_mul: the shared expert", _sigmoid_mul, kernels, hidden, True)
    if config.decoder.output_gate:
        report.check("sigmoid_mul: attention", _sigmoid_mul, kernels, shapes["output"][1], False)
    report.check("linear_silu_mul", _linear_silu_mul, kernels, *shapes["gate_up"])
    if vision:
        up = vision.intermediate_size, vision.hidden_size
        report.check("linear_activate", _linear_activate, kernels, *up)
    report.check("add_linear", _add_linear, kernels, *shapes.get("tower down", shapes["output"]))
    if isinstance(kernels, SumsInParts):
        report.check("add_parts of partial_sums", _sums_in_parts, kernels, *shapes["down"])
    report.check("layer_norm", _layer_norm, kernels, vision.hidden_size if vision else hidden)
    report.check("rms_norm", _rms_norm, kernels, hidden)
    report.check("add_rms_norm", _add_rms_norm, kernels, hidden)
    report.check("silu_mul", _activation, kernels, kernels.silu_mul, reference.silu_mul, 2 * inner)
    width = config.vision.intermediate_size if config.vision else inner
    for name, expected in reference.ACTIVATIONS.items():
        operation = partial(kernels.activate, activation=name)
        report.check(f"activate {name}", _activation, kernels, operation, expected, width)
    check_sampling_kernels(report, kernels, config.decoder.vocab_size)


def _inputs(kernels: Kernels, width: int) -> Tensor:
    return normal(kernels, SCALES[kernels.device.type].rows, width)


def _matmul(kernels: Kernels, out_features: int, in_features: int) -> str:
    weight, bias = random_weight(kernels, out_features, in_features), torch.randn(out_features)
    matrix, x = kernels.pack(weight, bias), _inputs(kernels, in_features)
    columns = torch.linspace(0, out_features - 1, REFERENCE_COLUMNS).long()
    head = x[:REFERENCE_ROWS]
    expected = float64(head) @ float64(weight[columns]).T + float64(bias[columns])
    precision = matmul_precision(kernels)
    require_close(kernels.logits(head, matrix)[:, columns], expected, precision)
    result = kernels.linear(head, matrix)[:, columns]
    closeness = require_close(result, expected, coarser(precision, result.dtype))
    return f"{closeness}; {require_matmul_bits(kernels, matrix, x)}"


def _int8_matmul(kernels: Kernels, out_features: int, in_features: int) -> str:
    """Rows and columns differ in size, so that a scale read from the wrong place shows."""
    weight, x = random_weight(kernels, out_features, in_features), _inputs(kernels, in_features)
    row_sizes, column_sizes = (2.0 ** torch.randint(-1, 2, (len(t), 1)) for t in (x, weight))
    x *= row_sizes.to(x)
    weight *= column_sizes.to(weight)
    bias = torch.randn(out_features) * column_sizes[:, 0]
    matrix, head = kernels.pack(weight, bias, quantize=True), x[:REFERENCE_ROWS]
    columns = torch.linspace(0, out_features - 1, REFERENCE_COLUMNS).long()
    expected = reference.int8_matmul(kernels, head, weight[columns]) + float64(bias[columns])
    sizes = row_sizes[:REFERENCE_ROWS] * column_sizes[columns].T
    logits = kernels.logits(head, matrix)[:, columns]
    closeness = require_close_in_int8(float64(logits) / sizes, expected / sizes)
    require_close(kernels.linear(head, matrix)[:, columns], logits)
    return f"{closeness}; {require_matmul_bits(kernels, matrix, x)}"


def require_matmul_bits(kernels: Kernels, matrix: Matrix, x: Tensor) -> str:
    # `logits` keeps every bit of a sum, where `linear` rounds most differences away.
    sameness = require_independent_rows(lambda x: kernels.logits(x, matrix), x)
    if kernels.dtype != torch.float32:
        require_independent_rows(lambda x: kernels.linear(x, matrix), x)
    return sameness


def _linear_silu_mul(kernels: Kernels, out_features: int, in_features: int) -> str:
    matrix = kernels.pack(random_weight(kernels, out_features, in_features))
    x = _inputs(kernels, in_features)
    head = x[:REFERENCE_ROWS]
    expected = reference.silu_mul(kernels.linear(head, matrix))
    closeness = require_close(kernels.linear_silu_mul(head, matrix), expected)
    sameness = require_independent_rows(partial(kernels.linear_silu_mul, matrix=matrix), x)
    return f"{closeness}; {sameness}"


def _linear_activate(kernels: Kernels, out_features: int, in_features: int) -> str:
    matrix = kernels.pack(random_weight(kernels, out_features, in_features))
    x = _inputs(kernels, in_features)
    head = x[:REFERENCE_ROWS]
    for name, expected in reference.ACTIVATIONS.items():
        operation = partial(kernels.linear_activate, matrix=matrix, activation=name)
        closeness = require_close(operation(head), expected(float64(kernels.linear(head, matrix))))
    return f"{closeness}; {require_independent_rows(operation, x)}"


def _add_linear(kernels: Kernels, out_features: int, in_features: int) -> str:
    matrix = kernels.pack(random_weight(kernels, out_features, in_features))
    residual, x = _inputs(kernels, out_features), _inputs(kernels, in_features)
    sameness = require_independent_rows(partial(kernels.add_linear, matrix=matrix), residual, x)
    expected = float64(residual) + float64(kernels.linear(x, matrix))
    return f"{require_close(kernels.add_linear(residual, x, matrix), expected)}; {sameness}"


def _sums_in_parts(kernels: Kernels, out_features: int, in_features: int) -> str:
    """Compute each part of K by itself, as a row-parallel rank would."""
    assert isinstance(kernels, SumsInParts)
    weight, x = random_weight(kernels, out_features, in_features), _inputs(kernels, in_features)
    length = kernels.part_length(in_features)
    shares = zip(x.split(length, dim=1), weight.split(length, dim=1), strict=True)
    parts = [kernels.partial_sums(own.contiguous(), kernels.pack(w), length) for own, w in shares]
    whole = kernels.linear(x, kernels.pack(weight))
    require_same_bits(kernels.add_parts(torch.cat(parts), None), whole, "from the whole layer's")
    return f"{len(parts)} parts give the whole layer's bits"


def _layer_norm(kernels: Kernels, width: int) -> str:
    x = _inputs(kernels, width) + 2
    weight, bias = (normal(kernels, width, dtype=torch.float32) for _ in range(2))
    operation = partial(kernels.layer_norm, weight=weight, bias=bias, eps=_EPS)
    closeness = require_close(operation(x), reference.layer_norm(x, weight, bias, _EPS))
    return f"{closeness}; {require_independent_rows(operation, x)}"


def _rms_norm(kernels: Kernels, width: int) -> str:
    x, weight = _inputs(kernels, width), normal(kernels, width, dtype=torch.float32)
    x[1] *= 1e3  # the squares overflow float16
    closeness = require_close(
        kernels.rms_norm(x, weight, _EPS), reference.rms_norm(x, weight, _EPS)
    )
    sameness = require_independent_rows(lambda x: kernels.rms_norm(x, weight, _EPS), x)
    return f"{closeness}; {sameness}"


def _add_rms_norm(kernels: Kernels, width: int) -> str:
    residual, x = _inputs(kernels, width), _inputs(kernels, width)
    weight, total = normal(kernels, width, dtype=torch.float32), residual + x
    operation = partial(kernels.add_rms_norm, weight=weight, eps=_EPS)
    sameness = require_independent_rows(operation, residual, x)
    closeness = require_close(operation(residual, x), reference.rms_norm(total, weight, _EPS))
    require_same_bits(residual, total, "from the sum, in the residual")
    return f"{closeness}; {sameness}"


def _sigmoid_mul(kernels: Kernels, width: int, is_shared_expert: bool) -> str:
    """The shared expert has one gate for a whole row, and is added to the other experts' sum."""
    widths = (width, 1, width) if is_shared_expert else (width, width)
    x, gate, *addend = (_inputs(kernels, each) for each in widths)
    gate *= 3
    gate[0, 0], gate[1, 0] = -200, 200  # past where exp overflows
    sameness = require_independent_rows(kernels.sigmoid_mul, x, gate, *addend)
    expected = reference.sigmoid_mul(x, gate, *addend)
    return f"{require_close(kernels.sigmoid_mul(x, gate, *addend), expected)}; {sameness}"


def _activation(
    kernels: Kernels,
    operation: Callable[[Tensor], Tensor],
    expected: Callable[[Tensor], Tensor],
    width: int,
) -> str:
    x = _inputs(kernels, width) * 3
    x[0, 0], x[1, 0] = -200, 200  # past where exp overflows
    head = x[:REFERENCE_ROWS]
    closeness = require_close(operation(head.clone()), expected(float64(head)))
    return f"{closeness}; {require_independent_rows(operation, x)}"
