"""Checks the kernels that work row by row, at the model's shapes."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from mmserve.check import noise, reference
from mmserve.check.compare import (
    coarser,
    product_precision,
    require_close,
    require_close_in_int8,
    require_independent_rows,
    require_same_bits,
)
from mmserve.check.pool import int32, normal
from mmserve.check.reference import float64
from mmserve.check.report import Mismatch, Report
from mmserve.check.scale import LOADS, SCALES
from mmserve.config import DecoderConfig, ModelConfig
from mmserve.kernels.interface import Filters, Kernels, Matrix, Noise

_EPS = 1e-2  # large enough to matter
_REFERENCE_ROWS, _REFERENCE_COLUMNS = 130, 512  # float64 on the host is slow
# temperature, top_k, top_p and min_p
_SAMPLING = [(0.0, 0, 1.0, 0.0), (0.7, 0, 1.0, 0.0), (2.0, 20, 1.0, 0.0), (1.5, 0, 0.3, 0.0)]
_SAMPLING += [(2.0, 0, 1.0, 0.4), (3.0, 30, 0.6, 0.1)]


def matrix_shapes(config: DecoderConfig) -> dict[str, tuple[int, int]]:
    """(out features, in features)."""
    hidden, inner = config.hidden_size, config.intermediate_size
    return {
        "qkv": ((config.num_heads + 2 * config.num_kv_heads) * config.head_dim, hidden),
        "output": (hidden, config.num_heads * config.head_dim),
        "gate_up": (2 * inner, hidden),
        "down": (hidden, inner),
        "lm_head": (config.vocab_size, hidden),
    }


def random_weight(kernels: Kernels, out_features: int, in_features: int) -> Tensor:
    """In bfloat16, as checkpoints are, and made on the device."""
    weight = torch.empty(out_features, in_features, dtype=torch.bfloat16, device=kernels.device)
    return weight.normal_(std=in_features**-0.5)


def check_row_kernels(
    report: Report, kernels: Kernels, config: ModelConfig, with_int8: bool = False
) -> None:
    hidden, inner = config.decoder.hidden_size, config.decoder.intermediate_size
    shapes = matrix_shapes(config.decoder)
    if vision := config.vision:  # a tower's MLP may be as poorly aligned as Qwen2.5-VL's 3,420
        shapes["tower down"] = vision.hidden_size, vision.intermediate_size
    for name, shape in shapes.items():
        line = f"matmul {name}, {shape[0]} x {shape[1]}"
        report.check(line, _matmul, kernels, *shape)
        if with_int8:
            report.check(f"{line}, int8", _int8_matmul, kernels, *shape)
    report.check("rms_norm", _rms_norm, kernels, hidden)
    report.check("add_rms_norm", _add_rms_norm, kernels, hidden)
    report.check("silu_mul", _activation, kernels, kernels.silu_mul, reference.silu_mul, 2 * inner)
    width = config.vision.intermediate_size if config.vision else inner
    for name, expected in reference.ACTIVATIONS.items():
        operation = partial(kernels.activate, activation=name)
        report.check(f"activate {name}", _activation, kernels, operation, expected, width)
    for test in (_sample, _perturb, _log_sum_exp, _top_k):
        report.check(test.__name__.lstrip("_"), test, kernels, config.decoder.vocab_size)


def _inputs(kernels: Kernels, width: int) -> Tensor:
    return normal(kernels, SCALES[kernels.device.type].rows, width)


def _matmul(kernels: Kernels, out_features: int, in_features: int) -> str:
    weight, bias = random_weight(kernels, out_features, in_features), torch.randn(out_features)
    matrix, x = kernels.pack(weight, bias), _inputs(kernels, in_features)
    columns = torch.linspace(0, out_features - 1, _REFERENCE_COLUMNS).long()
    head = x[:_REFERENCE_ROWS]
    expected = float64(head) @ float64(weight[columns]).T + float64(bias[columns])
    precision = product_precision(kernels)
    require_close(kernels.logits(head, matrix)[:, columns], expected, precision)
    result = kernels.linear(head, matrix)[:, columns]
    closeness = require_close(result, expected, coarser(precision, result.dtype))
    return f"{closeness}; {_matmul_bits(kernels, matrix, x)}"


def _int8_matmul(kernels: Kernels, out_features: int, in_features: int) -> str:
    """Rows and columns differ in size, so that a scale read from the wrong place shows."""
    weight, x = random_weight(kernels, out_features, in_features), _inputs(kernels, in_features)
    row_sizes, column_sizes = (2.0 ** torch.randint(-1, 2, (len(t), 1)) for t in (x, weight))
    x *= row_sizes.to(x)
    weight *= column_sizes.to(weight)
    bias = torch.randn(out_features) * column_sizes[:, 0]
    matrix, head = kernels.pack(weight, bias, quantize=True), x[:_REFERENCE_ROWS]
    columns = torch.linspace(0, out_features - 1, _REFERENCE_COLUMNS).long()
    expected = reference.int8_matmul(kernels, head, weight[columns]) + float64(bias[columns])
    sizes = row_sizes[:_REFERENCE_ROWS] * column_sizes[columns].T
    logits = kernels.logits(head, matrix)[:, columns]
    closeness = require_close_in_int8(float64(logits) / sizes, expected / sizes)
    require_close(kernels.linear(head, matrix)[:, columns], logits)
    return f"{closeness}; {_matmul_bits(kernels, matrix, x)}"


def _matmul_bits(kernels: Kernels, matrix: Matrix, x: Tensor) -> str:
    # `logits` keeps every bit of a sum, where `linear` rounds most differences away.
    sameness = require_independent_rows(lambda x: kernels.logits(x, matrix), x)
    if kernels.dtype != torch.float32:
        require_independent_rows(lambda x: kernels.linear(x, matrix), x)
    return sameness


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


def _activation(
    kernels: Kernels,
    operation: Callable[[Tensor], Tensor],
    expected: Callable[[Tensor], Tensor],
    width: int,
) -> str:
    x = _inputs(kernels, width) * 3
    x[0, 0], x[1, 0] = -200, 200  # past where exp overflows
    head = x[:_REFERENCE_ROWS]
    closeness = require_close(operation(head.clone()), expected(float64(head)))
    return f"{closeness}; {require_independent_rows(operation, x)}"


def _logits(kernels: Kernels, vocab: int) -> Tensor:
    rows = min(SCALES[kernels.device.type].rows, max(LOADS) + 4)
    return normal(kernels, rows, vocab, dtype=torch.float32) * 2


def _sampling_columns(kernels: Kernels, rows: int) -> list[Tensor]:
    """The tensors of `Noise`, then those of `Filters`."""
    settings = torch.tensor(_SAMPLING)[torch.arange(rows) % len(_SAMPLING)]
    temperatures, top_k, top_p, min_p = settings.T.contiguous()
    streams, steps = torch.randint(-(2**62), 2**62, (rows,)), torch.arange(rows).int()
    columns = temperatures, streams, steps, top_k.int(), top_p, min_p
    return [column.to(kernels.device, copy=True) for column in columns]


def _sample(kernels: Kernels, vocab: int) -> str:
    def sample(logits: Tensor, *columns: Tensor) -> Tensor:
        return kernels.sample(logits, Noise(*columns[:3]), Filters(*columns[3:]))

    logits = _logits(kernels, vocab)
    logits[:, 1::3] = -torch.inf
    columns, count = _sampling_columns(kernels, len(logits)), 4 * len(_SAMPLING)
    tokens, settings = sample(logits, *columns).tolist(), [column.tolist() for column in columns]
    for row in range(count):
        expected = noise.sample(float64(logits[row]).numpy(), *(each[row] for each in settings))
        if tokens[row] != expected:
            raise Mismatch(f"row {row} gave token {tokens[row]}, not {expected}")
    return f"{count} tokens agree; {require_independent_rows(sample, logits, *columns)}"


def _perturb(kernels: Kernels, vocab: int) -> str:
    def perturb(logits: Tensor, *columns: Tensor) -> Tensor:
        return kernels.perturb(logits, Noise(*columns), on_device)

    token_ids = torch.randperm(vocab)[:32000]  # as many as a draft head has
    logits, on_device = _logits(kernels, len(token_ids)), int32(kernels, token_ids)
    columns = _sampling_columns(kernels, len(logits))[:3]
    expected = float64(logits).numpy()
    for row, temperature, stream, step in zip(
        expected, *(column.tolist() for column in columns), strict=True
    ):
        if temperature:
            np.add(row / temperature, noise.gumbel(stream, step, token_ids.numpy()), out=row)
    closeness = require_close(perturb(logits, *columns), torch.from_numpy(expected))
    return f"{closeness}; {require_independent_rows(perturb, logits, *columns)}"


def _log_sum_exp(kernels: Kernels, vocab: int) -> str:
    logits = _logits(kernels, vocab)
    logits[1] += 500
    closeness = require_close(kernels.log_sum_exp(logits)[:16], float64(logits[:16]).logsumexp(-1))
    return f"{closeness}; {require_independent_rows(kernels.log_sum_exp, logits)}"


def _top_k(kernels: Kernels, vocab: int) -> str:
    logits, k = _logits(kernels, vocab), 8
    logits[1] = logits[1].round()  # many ties
    expected = float64(logits[:16]).sort(dim=-1, descending=True, stable=True).indices[:, :k]
    if not torch.equal(kernels.top_k(logits, k)[:16].cpu(), expected):
        raise Mismatch("the ids are not those of a stable sort")
    return f"as a stable sort; {require_independent_rows(lambda x: kernels.top_k(x, k), logits)}"
