"""Prometheus metrics under vLLM's names, and the log's periodic status line."""

import asyncio
import logging
import time
from collections.abc import Iterator, Sequence
from typing import get_args

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from mmserve.config import PAGE_SIZE
from mmserve.engine.client import EngineClient
from mmserve.engine.frontend import Frontend
from mmserve.request import Delta, FinishReason, Request, Usage

logger = logging.getLogger("mmserve")

PREFIX = "mmserve:"
STATUS_SECONDS = 5

_SECONDS = [round(step * 10.0**power, 6) for power in range(-3, 3) for step in (1, 2, 3, 5, 7.5)]
_TOKENS = [step * 10**power for power in range(6) for step in (1, 2, 5)]

# Each is a metric's name, its field of EngineStats, and its help.
_GAUGES = (
    ("num_requests_running", "num_running", "Choices in the running batch."),
    ("num_requests_waiting", "num_waiting", "Choices that wait for a place in the batch."),
    ("kv_cache_usage_perc", "kv_cache_usage", "Share of the KV pool in use, from 0 to 1."),
)
_COUNTERS = (
    ("engine_steps", "num_steps", "Engine steps."),
    (
        "num_preemptions",
        "num_preemptions",
        "Choices preempted for lack of KV pages or of a batch slot.",
    ),
    ("prompt_tokens", "prompt_tokens", "Prompt tokens, cached or not."),
    ("generation_tokens", "generation_tokens", "Generated tokens."),
    ("prefix_cache_queries", "prompt_tokens", "Prompt tokens looked up in the prefix cache."),
    ("prefix_cache_hits", "cached_tokens", "Prompt tokens found in the prefix cache."),
    ("spec_decode_num_drafts", "drafts", "Drafts verified: at most one a choice and step."),
    ("spec_decode_num_draft_tokens", "draft_tokens", "Drafted tokens."),
    ("spec_decode_num_accepted_tokens", "accepted_draft_tokens", "Drafted tokens that were right."),
)
_NOT_IN_VLLM = ("info", "num_requests_open", "engine_steps", "request_encode_time_seconds")
# vLLM has renamed these, and routers and dashboards still read the old names.
_OLDER_NAMES = {
    "kv_cache_usage_perc": ("gpu_cache_usage_perc",),
    "prefix_cache_queries": ("gpu_prefix_cache_queries",),
    "prefix_cache_hits": ("gpu_prefix_cache_hits",),
    "inter_token_latency_seconds": ("time_per_output_token_seconds",),
}


class Metrics:
    content_type = "text/plain; version=0.0.4; charset=utf-8"

    def __init__(self, frontend: Frontend, with_vllm_names: bool = False) -> None:
        self._model_name, self._with_vllm_names = frontend.model_name, with_vllm_names
        self._registry = CollectorRegistry()
        self._registry.register(_EngineCollector(frontend))
        self.time_to_first_token = self._histogram(
            "time_to_first_token_seconds", "From arrival to a choice's first token.", _SECONDS
        )
        self.inter_token_latency = self._histogram(
            "inter_token_latency_seconds", "Between two steps of a choice.", _SECONDS
        )
        self.time_per_output_token = self._histogram(
            "request_time_per_output_token_seconds", "A choice's mean after its first.", _SECONDS
        )
        self.e2e_latency = self._histogram(
            "e2e_request_latency_seconds", "From arrival to a choice's end.", _SECONDS
        )
        self.queue_time = self._histogram(
            "request_queue_time_seconds", "From reaching the engine to the first step.", _SECONDS
        )
        self.encode_time = self._histogram(
            "request_encode_time_seconds", "A prefill's time in the vision encoder.", _SECONDS
        )
        self.prefill_time = self._histogram(
            "request_prefill_time_seconds", "From the first step to the first token.", _SECONDS
        )
        self.decode_time = self._histogram(
            "request_decode_time_seconds", "From the first token to the last.", _SECONDS
        )
        self.inference_time = self._histogram(
            "request_inference_time_seconds", "From the first step to the end.", _SECONDS
        )
        self.prompt_tokens = self._histogram(
            "request_prompt_tokens", "Prompt tokens of a finished choice.", _TOKENS
        )
        self.generation_tokens = self._histogram(
            "request_generation_tokens", "Generated tokens of a finished choice.", _TOKENS
        )
        self.max_generation_tokens = self._histogram(
            "request_max_num_generation_tokens", "Tokens of a prompt's longest choice.", _TOKENS
        )
        self.open_requests = Gauge(
            PREFIX + "num_requests_open",
            "HTTP requests being prepared, queued or answered.",
            ["model_name"],
            registry=self._registry,
        ).labels(self._model_name)
        finished = Counter(
            PREFIX + "request_success",
            "Choices that ended, by reason.",
            ["model_name", "finished_reason"],
            registry=self._registry,
        )
        self.finished = {
            reason: finished.labels(self._model_name, reason) for reason in get_args(FinishReason)
        }

    def render(self) -> bytes:
        registry = self._registry
        return generate_latest(_WithVllmNames(registry) if self._with_vllm_names else registry)

    def _histogram(self, name: str, description: str, buckets: Sequence[float]) -> Histogram:
        histogram = Histogram(
            PREFIX + name, description, ["model_name"], buckets=buckets, registry=self._registry
        )
        return histogram.labels(self._model_name)


class PromptTimer:
    """Feeds the histograms from the deltas of one prompt's choices, unless they are aborted."""

    def __init__(self, metrics: Metrics, arrival: float, request: Request) -> None:
        self._metrics, self._arrival = metrics, arrival
        self._num_prompt_tokens = len(request.prompt.token_ids)
        self._num_open_choices, self._max_tokens = request.params.n, 0
        self._first_times: dict[int, float] = {}  # These two have the choices in progress.
        self._last_times: dict[int, float] = {}

    def has_started(self, index: int) -> bool:
        return index in self._first_times

    def observe(self, delta: Delta, now: float) -> None:
        metrics, index, usage = self._metrics, delta.index, delta.usage
        if index in self._first_times:
            metrics.inter_token_latency.observe(now - self._last_times[index])
        else:
            self._first_times[index] = now
            if not usage or usage.completion_tokens:  # A prompt that is only scored has no token.
                metrics.time_to_first_token.observe(now - self._arrival)
        self._last_times[index] = now
        if delta.finish_reason:
            metrics.finished[delta.finish_reason].inc()
        if usage:
            self._observe_end(usage, self._first_times.pop(index), self._last_times.pop(index))

    def _observe_end(self, usage: Usage, first: float, last: float) -> None:
        metrics, count = self._metrics, usage.completion_tokens
        metrics.e2e_latency.observe(last - self._arrival)
        metrics.prompt_tokens.observe(self._num_prompt_tokens)
        metrics.generation_tokens.observe(count)
        metrics.queue_time.observe(usage.queue_seconds)
        metrics.prefill_time.observe(usage.prefill_seconds)
        metrics.inference_time.observe(usage.prefill_seconds + usage.decode_seconds)
        # A phase that a choice did not have would pull the quantiles to zero.
        if usage.encode_seconds:
            metrics.encode_time.observe(usage.encode_seconds)
        if count:
            metrics.decode_time.observe(usage.decode_seconds)
        if count > 1:
            metrics.time_per_output_token.observe((last - first) / (count - 1))
        self._num_open_choices -= 1
        self._max_tokens = max(self._max_tokens, count)
        if not self._num_open_choices:
            metrics.max_generation_tokens.observe(self._max_tokens)


class _WithVllmNames(Collector):
    def __init__(self, registry: CollectorRegistry) -> None:
        self._registry = registry

    def collect(self) -> Iterator[Metric]:
        for metric in self._registry.collect():
            yield metric
            name = metric.name.removeprefix(PREFIX)
            for vllm_name in () if name in _NOT_IN_VLLM else (name, *_OLDER_NAMES.get(name, ())):
                twin = Metric(f"vllm:{vllm_name}", metric.documentation, metric.type)
                twin.samples = [
                    sample._replace(name=sample.name.replace(metric.name, twin.name))
                    for sample in metric.samples
                ]
                yield twin


class _EngineCollector(Collector):
    """Reads the engine's stats at scrape time, so that they add no cost to a step."""

    def __init__(self, frontend: Frontend) -> None:
        self._frontend = frontend

    def collect(self) -> Iterator[Metric]:
        model_name, stats = self._frontend.model_name, self._frontend.engine.stats
        for family, table in ((GaugeMetricFamily, _GAUGES), (CounterMetricFamily, _COUNTERS)):
            for name, field, description in table:
                metric = family(PREFIX + name, description, labels=["model_name"])
                metric.add_metric([model_name], getattr(stats, field))
                yield metric

        info = self._frontend.info
        labels = ["model_name", "device", "kernels", "dtype", "products"]
        gauge = GaugeMetricFamily(PREFIX + "info", "How the engine runs.", labels=labels)
        gauge.add_metric([model_name, info.device, info.kernels, info.dtype, info.products], 1)
        yield gauge

        labels = ["model_name", "block_size", "num_gpu_blocks"]
        gauge = GaugeMetricFamily(PREFIX + "cache_config_info", "The KV pool.", labels=labels)
        gauge.add_metric([model_name, str(PAGE_SIZE), str(info.max_total_tokens // PAGE_SIZE)], 1)
        yield gauge


async def log_status(engine: EngineClient) -> None:
    """Logs a line every few seconds, unless the engine was idle throughout."""
    before, then = engine.stats, time.monotonic()
    while True:
        await asyncio.sleep(STATUS_SECONDS)
        stats, now = engine.stats, time.monotonic()
        if stats.num_steps > before.num_steps or stats.num_running or stats.num_waiting:
            prompt_rate = (stats.prompt_tokens - before.prompt_tokens) / (now - then)
            output_rate = (stats.generation_tokens - before.generation_tokens) / (now - then)
            logger.info(
                f"Running: {stats.num_running}, waiting: {stats.num_waiting}, "
                f"prompt: {prompt_rate:.1f} tokens/s, generation: {output_rate:.1f} tokens/s, "
                f"KV pool: {stats.kv_cache_usage:.1%}, "
                f"prefix cache hits: {stats.cached_tokens / max(stats.prompt_tokens, 1):.1%}, "
                f"preemptions: {stats.num_preemptions}"
            )
        before, then = stats, now
