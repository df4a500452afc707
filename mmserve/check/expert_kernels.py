"""Checks routing and the experts' matmuls, at the model's shapes."""

from collections.abc import Callable, Sequence
from operator import itemgetter

import torch
from torch import Tensor

from mmserve.check import reference
from mmserve.check.compare import (
    require_close,
    require_independent_rows,
    require_same_bits,
    rounded_precision,
)
from mmserve.check.pool import normal
from mmserve.check.quantized_layers import scheme_name
from mmserve.check.random_weights import random_quantized_weight, random_weight
from mmserve.check.report import Mismatch, Report
from mmserve.check.scale import SCALES
from mmserve.config import MoeConfig
from mmserve.kernels.interface import Kernels, Matrix, Routing
from mmserve.kernels.quantized import Scheme, Weight, map_weight

_REFERENCE_ROWS = 6  # Each row reads several experts' weights.


def check_expert_kernels(
    report: Report,
    kernels: Kernels,
    moe: MoeConfig,
    hidden: int,
    with_int8: bool = False,
    schemes: Sequence[Scheme] = (),
) -> None:
    report.check(f"route, {moe.experts_per_token} of {moe.num_experts}", _route, kernels, moe)
    inner = moe.intermediate_size
    for test, shape in (_experts_silu_mul, (2 * inner, hidden)), (_experts_sum, (hidden, inner)):
        line = f"{test.__name__.lstrip('_')}, {shape[0]} x {shape[1]}"
        report.check(line, test, kernels, moe, shape, False)
        if with_int8:
            report.check(f"{line}, int8", test, kernels, moe, shape, True)
        for scheme in schemes:
            report.check(f"{line}, {scheme_name(scheme)}", test, kernels, moe, shape, False, scheme)


def by_dense_kernel(
    kernels: Kernels,
    operation: Callable[[Tensor, Matrix], Tensor],
    parts: Tensor,
    experts: Tensor,
    weight: Weight,
    quantize: bool,
) -> Tensor:
    """[rows, k, out]: `operation` on each of [rows, k, in] parts, with its own expert's weight."""
    results = {}
    for expert in set(experts.flatten().tolist()):
        matrix = kernels.pack(map_weight(itemgetter(expert), weight), None, quantize)
        results[expert] = operation(parts[experts == expert], matrix)
    first = next(iter(results.values()))
    out = first.new_empty(*experts.shape, first.shape[1])
    for expert, result in results.items():
        out[experts == expert] = result
    return out


def require_ordered_sum(total: Tensor, terms: Tensor, weights: Tensor) -> None:
    """The interface leaves open whether a product is rounded before it is added."""
    rounded = fused = torch.zeros_like(terms[:, 0])
    for term, weight in zip(terms.unbind(1), weights[:, :, None].unbind(1), strict=True):
        rounded = rounded + term * weight
        fused = (fused.double() + term.double() * weight.double()).float()
    if not torch.equal(total, fused.to(total.dtype)):
        where = "from the dense kernel's results, added in the routing's order"
        require_same_bits(total, rounded.to(total.dtype), where)


def _router_logits(kernels: Kernels, moe: MoeConfig) -> Tensor:
    """Some experts are far more popular than others, so that their row counts reach every tile."""
    rows, count = SCALES[kernels.device.type].rows, moe.num_experts
    logits = normal(kernels, rows, count, dtype=torch.float32)
    return logits + normal(kernels, count, dtype=torch.float32)


def _routing(kernels: Kernels, moe: MoeConfig, logits: Tensor) -> Routing:
    return kernels.route(logits, moe.experts_per_token, moe.normalize)


def _random_experts(
    kernels: Kernels, count: int, shape: tuple[int, int], scheme: Scheme | None
) -> Weight:
    if scheme:
        return random_quantized_weight(kernels, scheme, count, *shape)
    return random_weight(kernels, count * shape[0], shape[1]).view(count, *shape)


def _route(kernels: Kernels, moe: MoeConfig) -> str:
    logits = _router_logits(kernels, moe)
    logits[::2].round_()  # ties
    logits[1] += 200  # past where exp overflows
    routing = _routing(kernels, moe, logits)
    experts, weights = reference.route(logits, moe.experts_per_token, moe.normalize)
    if routing.experts.tolist() != experts.tolist():
        raise Mismatch("the experts are not the best ones in order, with ties to the lowest")

    def both(logits: Tensor) -> Tensor:
        routing = _routing(kernels, moe, logits)
        return torch.cat([routing.experts.float(), routing.weights], dim=1)

    return f"{require_close(routing.weights, weights)}; {require_independent_rows(both, logits)}"


def _experts_silu_mul(
    kernels: Kernels,
    moe: MoeConfig,
    shape: tuple[int, int],
    quantize: bool,
    scheme: Scheme | None = None,
) -> str:
    weight = _random_experts(kernels, moe.num_experts, shape, scheme)
    logits = _router_logits(kernels, moe)
    packed, x = kernels.pack_experts(weight, quantize), normal(kernels, len(logits), shape[1])

    def run(x: Tensor, logits: Tensor) -> Tensor:
        return kernels.experts_silu_mul(x, _routing(kernels, moe, logits), packed)

    sameness = require_independent_rows(run, x, logits)
    x, logits = x[:_REFERENCE_ROWS], logits[:_REFERENCE_ROWS]
    result, experts = run(x, logits), _routing(kernels, moe, logits).experts
    parts = x[:, None].expand(-1, moe.experts_per_token, -1)
    dense = by_dense_kernel(kernels, kernels.linear_silu_mul, parts, experts, weight, quantize)
    require_same_bits(result, dense.flatten(1), "from the dense kernel's")
    if quantize:  # The matmuls' own lines hold the dense kernel to int8's reference.
        return f"the dense kernel's bits; {sameness}"
    expected = reference.experts_silu_mul(x, experts, weight)
    return f"{require_close(result, expected, rounded_precision(kernels))}; {sameness}"


def _experts_sum(
    kernels: Kernels,
    moe: MoeConfig,
    shape: tuple[int, int],
    quantize: bool,
    scheme: Scheme | None = None,
) -> str:
    weight = _random_experts(kernels, moe.num_experts, shape, scheme)
    logits = _router_logits(kernels, moe)
    packed = kernels.pack_experts(weight, quantize)
    x = normal(kernels, len(logits), moe.experts_per_token * shape[1])

    def run(x: Tensor, logits: Tensor) -> Tensor:
        return kernels.experts_sum(x, _routing(kernels, moe, logits), packed)

    sameness = require_independent_rows(run, x, logits)
    x, logits = x[:_REFERENCE_ROWS], logits[:_REFERENCE_ROWS]
    result, routing = run(x, logits), _routing(kernels, moe, logits)
    parts = x.view(len(x), moe.experts_per_token, -1)
    terms = by_dense_kernel(kernels, kernels.logits, parts, routing.experts, weight, quantize)
    require_ordered_sum(result, terms, routing.weights)
    if quantize:
        return f"the dense kernel's bits; {sameness}"
    expected = reference.experts_sum(x, routing.experts, routing.weights, weight)
    return f"{require_close(result, expected, rounded_precision(kernels))}; {sameness}"
