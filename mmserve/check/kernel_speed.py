"""Times our matmul and attention beside cuBLAS (or torch's CPU library), SDPA and FlashInfer."""

import importlib.util
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mmserve.check.compare import require_close
from mmserve.check.pool import Pool, Query, normal
from mmserve.check.report import OURS, Report, Skip
from mmserve.check.row_kernels import matrix_shapes, random_weight
from mmserve.check.scale import LOADS, SCALES
from mmserve.check.stopwatch import median_seconds
from mmserve.config import DecoderConfig
from mmserve.kernels.interface import Kernels

_FLASHINFER_BUILD_SECONDS = 180  # allowed for nvcc, which cannot be interrupted


def time_kernels(report: Report, kernels: Kernels, config: DecoderConfig) -> None:
    library = "cuBLAS" if kernels.device.type == "cuda" else "torch"
    for name, shape in matrix_shapes(config).items():
        for load in LOADS:
            for implementation in (OURS, library):
                arguments = kernels, shape, load, implementation == OURS
                report.time(f"matmul {name}", load, implementation, _matmul, *arguments)
    for load in LOADS:
        name = _attention_name(kernels)
        report.time(name, load, OURS, _paged_attention, kernels, config, load)
        report.time(name, load, "SDPA", _dense_attention, kernels, config, load)


def time_flashinfer(report: Report, kernels: Kernels, config: DecoderConfig) -> None:
    def measure(load: int) -> float:
        if kernels.dtype == torch.float32 or not importlib.util.find_spec("flashinfer"):
            raise Skip("needs mmserve[flashinfer] and a 16-bit dtype")
        from mmserve.kernels.flashinfer.backend import FlashInferKernels

        if not any(t.seconds for t in report.timings if t.implementation == "FlashInfer"):
            report.need_time(_FLASHINFER_BUILD_SECONDS)
        return _paged_attention(FlashInferKernels(kernels.device, kernels.dtype), config, load)

    if kernels.device.type == "cuda":
        for load in LOADS:
            report.time(_attention_name(kernels), load, "FlashInfer", measure, load)


def _attention_name(kernels: Kernels) -> str:
    return f"attention, {SCALES[kernels.device.type].context} keys"


def _copies(kernels: Kernels, size: int) -> int:
    """A step reads each weight and key once, so a timing takes turns among copies of them."""
    scale = SCALES[kernels.device.type]
    return min(scale.most_copies, -(-scale.uncached_bytes // size))


def _seconds_each(kernels: Kernels, operation: Callable[[Any], Tensor], copies: list[Any]) -> float:
    def work() -> None:
        for copy in copies:
            operation(copy)

    return median_seconds(kernels.device, work) / len(copies)


def _matmul(kernels: Kernels, shape: tuple[int, int], rows: int, ours: bool) -> float:
    weight, x = random_weight(kernels, *shape), normal(kernels, rows, shape[1])
    count = _copies(kernels, weight.nbytes)
    if ours:
        matrices = [kernels.pack(weight) for _ in range(count)]
        return _seconds_each(kernels, partial(kernels.linear, x), matrices)
    weights = [weight.to(kernels.dtype, copy=True) for _ in range(count)]
    return _seconds_each(kernels, partial(F.linear, x), weights)


def _kv_layers(kernels: Kernels, config: DecoderConfig, load: int) -> int:
    values = 2 * load * SCALES[kernels.device.type].context * config.num_kv_heads * config.head_dim
    return _copies(kernels, values * kernels.cache_dtype.itemsize)


def _sdpa(q: Tensor, keys_and_values: Tensor) -> Tensor:
    """Keys and values are dense: [2, requests, KV heads, keys, head_dim]."""
    keys, values = keys_and_values
    # A group's heads stand as the rows of one query, so that its keys are read once.
    by_group = q.view(len(q), keys.shape[1], -1, keys.shape[3])
    return F.scaled_dot_product_attention(by_group, keys, values).flatten(1)


def _paged_attention(kernels: Kernels, config: DecoderConfig, load: int) -> float:
    length, layers = SCALES[kernels.device.type].context, _kv_layers(kernels, config, load)
    shape = config.num_heads, config.num_kv_heads, config.head_dim
    pool = Pool(kernels, *shape, load, length, layers)
    qkv, q = normal(kernels, length, pool.width), normal(kernels, load, shape[0] * shape[2]) * 3
    for layer in range(layers):
        for sequence in range(load):
            pool.store(sequence, range(length), qkv, layer)
    batch = pool.batch([Query(i, q[i : i + 1], [length]) for i in range(load)])
    kernels.plan_attention(batch, pool.cache, pool.heads, replayed=True)

    def attend(layer: int) -> Tensor:
        return kernels.attention(q, pool.cache, layer, batch)

    # A time counts only for the work that SDPA is timed on.
    stored = torch.stack(pool.split(qkv)[1:]).to(kernels.cache_dtype).transpose(1, 2)[:, None]
    require_close(attend(0)[-1:], _sdpa(q[-1:].double(), stored.double()))
    return _seconds_each(kernels, attend, list(range(layers)))


def _dense_attention(kernels: Kernels, config: DecoderConfig, load: int) -> float:
    length, layers = SCALES[kernels.device.type].context, _kv_layers(kernels, config, load)
    q = normal(kernels, load, config.num_heads * config.head_dim)
    one = normal(kernels, 2, 1, config.num_kv_heads, length, config.head_dim)
    copies = [one.repeat(1, load, 1, 1, 1) for _ in range(layers)]
    return _seconds_each(kernels, partial(_sdpa, q), copies)
