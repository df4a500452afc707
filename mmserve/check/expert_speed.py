"""Times routing and both expert matmuls, by the number of experts in use and that exist."""

import functools
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from mmserve.check import reference
from mmserve.check.compare import require_close, rounded_precision
from mmserve.check.pool import normal
from mmserve.check.random_weights import random_weight
from mmserve.check.report import Report
from mmserve.check.results import FLOOR, OURS
from mmserve.check.scale import LOADS, SCALES
from mmserve.check.stopwatch import median_seconds, num_copies, seconds_each
from mmserve.check.tuning import tune_launched
from mmserve.config import MoeConfig
from mmserve.kernels.interface import Kernels

_SHARE = 4  # The layers that are compared have a quarter of the experts each.


def time_experts(
    report: Report, kernels: Kernels, moe: MoeConfig, hidden: int, bandwidth: float
) -> None:
    count, k = moe.num_experts, moe.experts_per_token
    fewer = replace(moe, num_experts=count // _SHARE)
    # Either way the weights take as much memory, so that a cache favours neither.
    whole = functools.cache(lambda: [_Layer(kernels, moe, hidden)])
    quarters = functools.cache(lambda: [_Layer(kernels, fewer, hidden) for _ in range(_SHARE)])
    one, some, many = LOADS
    cases = [(one, k), *((some, n) for n in (k, fewer.num_experts, count)), (many, count)]
    cases += [(rows, count) for rows in SCALES[kernels.device.type].prefill_tokens]
    for rows, in_use in sorted({(rows, min(max(n, k), rows * k)) for rows, n in cases}):
        name, requests = f"experts, {in_use} of {count} in use", rows
        if rows not in LOADS:  # a decoding request has one row, and a prefill has many
            name, requests = f"{name}, {rows} rows", 1
        report.time(name, requests, OURS, _seconds, whole, rows, in_use)
        if rows not in LOADS:
            report.time(name, requests, "a dense MLP of equal work", _dense, whole, rows)
        else:
            report.time(name, requests, FLOOR, _floor, whole, in_use, bandwidth)
        if in_use <= fewer.num_experts:
            other = "a quarter as many experts"
            report.time(name, requests, other, _seconds, quarters, rows, in_use)


class _Layer:
    """Every expert has a copy of the same weights, which is quick to make and no faster to run."""

    def __init__(self, kernels: Kernels, moe: MoeConfig, hidden: int) -> None:
        self.kernels, self.moe, self.hidden, inner = kernels, moe, hidden, moe.intermediate_size
        self._weights = [
            random_weight(kernels, *shape).expand(moe.num_experts, -1, -1)
            for shape in ((2 * inner, hidden), (hidden, inner))
        ]
        self._gate_up, self._down = map(kernels.pack_experts, self._weights)
        self.expert_bytes = 3 * inner * hidden * self._down.matrix.data.element_size()

    def logits(self, rows: int, first: int, in_use: int) -> Tensor:
        """These spread the rows evenly over `in_use` experts, from `first` on."""
        chosen = first + torch.arange(rows * self.moe.experts_per_token).view(rows, -1) % in_use
        logits = torch.zeros(rows, self.moe.num_experts).scatter_(1, chosen, 1.0)
        return logits.to(self.kernels.device)

    def run(self, x: Tensor, logits: Tensor) -> tuple[Tensor, Tensor]:
        routing = self.kernels.route(logits, self.moe.experts_per_token, True)
        gated = self.kernels.experts_silu_mul(x, routing, self._gate_up)
        return gated, self.kernels.experts_sum(gated, routing, self._down)

    def require_right_result(self, x: Tensor, logits: Tensor) -> None:
        gated, total = (result[[0, -1]] for result in self.run(x, logits))
        experts, weights = reference.route(logits[[0, -1]], self.moe.experts_per_token, True)
        (gate_up, down), precision = self._weights, rounded_precision(self.kernels)
        require_close(gated, reference.experts_silu_mul(x[[0, -1]], experts, gate_up), precision)
        require_close(total, reference.experts_sum(gated, experts, weights, down), precision)


# Makes the layers when a timing first needs them, so that a failure is that timing's.
_Layers = Callable[[], list[_Layer]]


def _floor(layers: _Layers, in_use: int, bandwidth: float) -> float:
    return in_use * layers()[0].expert_bytes / bandwidth


def _dense(layers: _Layers, rows: int) -> float:
    layer = layers()[0]
    kernels, hidden = layer.kernels, layer.hidden
    inner = layer.moe.experts_per_token * layer.moe.intermediate_size
    gate_up = kernels.pack(random_weight(kernels, 2 * inner, hidden))
    down = kernels.pack(random_weight(kernels, hidden, inner))
    x = normal(kernels, rows, hidden)

    def run() -> Tensor:
        return kernels.linear(kernels.linear_silu_mul(x, gate_up), down)

    run()
    tune_launched(kernels, rows)
    return median_seconds(kernels.device, run)


def _seconds(layers: _Layers, rows: int, in_use: int) -> float:
    """Each call uses other experts than the last, since a real step finds none in a cache."""
    first = layers()[0]
    kernels, x = first.kernels, normal(first.kernels, rows, first.hidden)
    starts = range(0, first.moe.num_experts - in_use + 1, in_use)
    places = [(layer, start) for layer in layers() for start in starts]
    places = places[: num_copies(kernels.device, in_use * first.expert_bytes)]
    calls = [(layer, layer.logits(rows, start, in_use)) for layer, start in places]
    first.run(x, calls[0][1])
    tune_launched(kernels, max(SCALES[kernels.device.type].prefill_tokens))
    first.require_right_result(x, calls[0][1])
    return seconds_each(kernels.device, lambda call: call[0].run(x, call[1]), calls)
