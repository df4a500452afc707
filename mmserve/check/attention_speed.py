"""Times our attention beside SDPA and FlashInfer: decoding, prefill and the vision tower's."""

import importlib.util
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from mmserve.check import reference
from mmserve.check.compare import coarser, matmul_precision, require_close
from mmserve.check.pool import Pool, Query, int32, normal, span
from mmserve.check.report import Report, Skip
from mmserve.check.results import OURS
from mmserve.check.scale import LOADS, SCALES
from mmserve.check.stopwatch import num_copies, seconds_each
from mmserve.config import DecoderConfig, VisionConfig
from mmserve.kernels.interface import Kernels

_FLASHINFER_BUILD_SECONDS = 180  # allowed for nvcc, which cannot be interrupted
_WINDOW_PATCHES = 64  # Qwen2.5-VL's
_CHECKED_ROWS = 4  # at each end of a timed result
_CALLS = 4  # in one graph, so that the graph's own launch does not count for a short kernel


def time_decoding(report: Report, kernels: Kernels, config: DecoderConfig) -> None:
    for load in LOADS:
        name = _attention_name(kernels)
        report.time(name, load, OURS, _paged_attention, kernels, config, load)
        report.time(name, load, "SDPA", _dense_attention, kernels, config, load)


def time_prefill(report: Report, kernels: Kernels, config: DecoderConfig) -> None:
    for length in SCALES[kernels.device.type].prefill_tokens:
        for implementation in (OURS, "SDPA"):
            arguments = kernels, config, length, implementation == OURS
            name = f"prefill attention, {length} tokens"
            report.time(name, 1, implementation, _prefill, *arguments)


def time_tower(report: Report, kernels: Kernels, vision: VisionConfig) -> None:
    heads, dim = vision.num_heads, vision.hidden_size // vision.num_heads
    for patches in SCALES[kernels.device.type].image_patches:
        for window in (patches, _WINDOW_PATCHES):
            name = f"tower attention, {heads} x {dim}, {patches} patches"
            name += f" in windows of {window}" if window < patches else ""
            for implementation in (OURS, "SDPA"):
                arguments = kernels, heads, dim, patches, window, implementation == OURS
                report.time(name, 1, implementation, _tower, *arguments)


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


def _kv_layers(kernels: Kernels, config: DecoderConfig, load: int) -> int:
    values = 2 * load * SCALES[kernels.device.type].context * config.num_kv_heads * config.head_dim
    return num_copies(kernels.device, values * kernels.cache_dtype.itemsize)


def _sdpa(q: Tensor, keys_and_values: Tensor) -> Tensor:
    """Keys and values are dense: [2, requests, KV heads, keys, head_dim]."""
    keys, values = keys_and_values
    # A group's heads become the rows of one query, so that its keys are read once.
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

    # Check that this computes what SDPA is timed on.
    stored = torch.stack(pool.split(qkv)[1:]).to(kernels.cache_dtype).transpose(1, 2)[:, None]
    require_close(attend(0)[-1:], _sdpa(q[-1:].double(), stored.double()))
    return seconds_each(kernels.device, attend, list(range(layers)))


def _dense_attention(kernels: Kernels, config: DecoderConfig, load: int) -> float:
    length, layers = SCALES[kernels.device.type].context, _kv_layers(kernels, config, load)
    q = normal(kernels, load, config.num_heads * config.head_dim)
    one = normal(kernels, 2, 1, config.num_kv_heads, length, config.head_dim)
    copies = [one.repeat(1, load, 1, 1, 1) for _ in range(layers)]
    return seconds_each(kernels.device, partial(_sdpa, q), copies)


def _prefill(kernels: Kernels, config: DecoderConfig, length: int, ours: bool) -> float:
    pool = Pool(kernels, config.num_heads, config.num_kv_heads, config.head_dim, 1, length)
    qkv = normal(kernels, length, pool.width, dtype=kernels.cache_dtype).to(kernels.dtype)
    q, k, v = pool.split(qkv)
    q.mul_(3)  # sharp attention, or a long context would average errors away
    n = _CHECKED_ROWS
    expected = [reference.attention(q[:n], k[:n], v[:n]), reference.attention(q[-n:], k, v)]
    attend: Callable[[], Tensor]
    if ours:
        queries = pool.store(0, range(length), qkv)
        batch = pool.batch([span(0, queries, 0, length)])
        kernels.plan_attention(batch, pool.cache, pool.heads, replayed=False)
        attend = partial(kernels.attention, queries, pool.cache, 1, batch)
        result = attend()
    else:
        # Each head gets a copy of its keys and values, since not every fused back end takes groups.
        dense = [x.repeat_interleave(pool.heads // x.shape[1], dim=1) for x in (q, k, v)]
        q, k, v = (x[None].transpose(1, 2) for x in dense)
        attend = partial(F.scaled_dot_product_attention, q, k, v, is_causal=True)
        result = attend().transpose(1, 2).reshape(length, -1)
    return _checked_seconds(kernels, attend, result, expected, kernels.dtype)


def _tower(kernels: Kernels, heads: int, dim: int, patches: int, window: int, ours: bool) -> float:
    """Without rotary positions, which SDPA does not apply."""
    qkv, n = normal(kernels, patches, 3, heads, dim), _CHECKED_ROWS
    q, k, v = qkv.unbind(1)
    q.mul_(3)
    expected = [
        reference.attention(q[:n], k[:window], v[:window], causal=False),
        reference.attention(q[-n:], k[-window:], v[-window:], causal=False),
    ]
    attend: Callable[[], Tensor]
    if ours:
        starts = int32(kernels, list(range(0, patches + 1, window)))
        attend = partial(kernels.varlen_attention, qkv, None, starts, window)
        result = attend()
    else:
        by_window = [x.unflatten(0, (-1, window)).transpose(1, 2) for x in (q, k, v)]
        attend = partial(F.scaled_dot_product_attention, *by_window)
        result = attend().transpose(1, 2).reshape(patches, -1)
    precision = coarser(matmul_precision(kernels), kernels.dtype)
    return _checked_seconds(kernels, attend, result, expected, precision)


def _checked_seconds(
    kernels: Kernels,
    attend: Callable[[], Tensor],
    result: Tensor,
    expected: list[Tensor],
    precision: torch.dtype,
) -> float:
    """Time `attend` only if its result is right. `expected` is the first and the last rows."""
    ends = torch.cat([result[:_CHECKED_ROWS], result[-_CHECKED_ROWS:]])
    require_close(ends, torch.cat(expected), precision)
    return seconds_each(kernels.device, lambda _: attend(), range(_CALLS))
