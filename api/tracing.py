"""Sends an OpenTelemetry span for each request. Importing it needs mmserve[otel]."""

import logging
import os
import threading
import time
from collections.abc import Mapping
from importlib import import_module
from typing import Any
from urllib.parse import urlsplit

from opentelemetry.sdk.resources import SERVICE_NAME, OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter
from opentelemetry.trace import SpanKind, StatusCode
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from mmserve.config import ConfigError

from .request_record import RequestRecord

logger = logging.getLogger("mmserve")

FLUSH_SECONDS = 3  # how long the exit waits for the collector
PROTOCOL_VARIABLE = "OTEL_EXPORTER_OTLP_TRACES_PROTOCOL"
_EXPORTERS = {
    "grpc": "opentelemetry.exporter.otlp.proto.grpc.trace_exporter",
    "http/protobuf": "opentelemetry.exporter.otlp.proto.http.trace_exporter",
}


class Tracer:
    def __init__(self, endpoint: str) -> None:
        # The OTEL_* variables override our name for the service.
        resource = Resource.create({SERVICE_NAME: "mmserve"}).merge(OTELResourceDetector().detect())
        # As the global provider, it would turn on FastAPI's own spans, which hold URLs' queries.
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(_exporter(endpoint)))
        self._tracer = self._provider.get_tracer("mmserve")

    def trace(self, record: RequestRecord, headers: Mapping[str, str], model_name: str) -> None:
        """Queues the span of a request that has just ended. Another thread sends it."""
        end = time.time_ns()
        span = self._tracer.start_span(
            "llm_request" if record.generation else record.method,  # The first is vLLM's name.
            TraceContextTextMapPropagator().extract(headers),
            SpanKind.SERVER,
            {key: v for key, v in _attributes(record, model_name).items() if v is not None},
            start_time=end - int(record.seconds * 1e9),
        )
        if _error_type(record):
            span.set_status(StatusCode.ERROR)
        span.end(end)

    def close(self) -> None:
        # The SDK would wait 30 s for a collector that is down, and takes no shorter limit.
        flush = threading.Thread(target=self._provider.shutdown, daemon=True)
        flush.start()
        flush.join(FLUSH_SECONDS)
        if flush.is_alive():
            logger.warning("The last spans are lost, since the collector does not answer")


def _exporter(endpoint: str) -> SpanExporter:
    """gRPC is vLLM's default. Its endpoints have no path, so one with a path means HTTP."""
    try:
        url = urlsplit(endpoint if "://" in endpoint else f"//{endpoint}")
    except ValueError as error:
        raise ConfigError(f"otlp_traces_endpoint is no URL: {error}") from None
    has_path = bool(url.path.strip("/"))
    protocol = os.environ.get(PROTOCOL_VARIABLE) or ("http/protobuf" if has_path else "grpc")
    if protocol not in _EXPORTERS:
        raise ConfigError(f"${PROTOCOL_VARIABLE} must be grpc or http/protobuf: {protocol!r}")
    if protocol != "grpc" and not (url.scheme in ("http", "https") and has_path):
        raise ConfigError(
            "over HTTP, otlp_traces_endpoint must be a whole URL, such as "
            "http://collector:4318/v1/traces"
        )
    exporter: SpanExporter = import_module(_EXPORTERS[protocol]).OTLPSpanExporter(endpoint)
    logger.info(f"Traces go to {url.hostname} by {protocol}")  # The URL may hold a password.
    return exporter


def _error_type(record: RequestRecord) -> str | None:
    """By OpenTelemetry's convention, a 4xx is no error of the server's."""
    return record.error or (str(record.status) if record.status >= 500 else None)


def _attributes(record: RequestRecord, model_name: str) -> dict[str, Any]:
    attributes: dict[str, Any] = {
        "http.request.method": record.method,
        "http.response.status_code": record.status,
        "url.path": record.path,
        "error.type": _error_type(record),
        "gen_ai.request.id": record.id,
    }
    if not (generation := record.generation):
        return attributes
    seconds = generation.seconds
    return attributes | {
        "gen_ai.request.n": generation.n,
        "gen_ai.request.max_tokens": generation.max_tokens,
        "gen_ai.request.temperature": generation.temperature,
        "gen_ai.request.top_p": generation.top_p,
        "gen_ai.response.model": generation.adapter or model_name,
        "gen_ai.response.finish_reasons": sorted(generation.finish_reasons),
        "gen_ai.usage.prompt_tokens": generation.counts.prompt,
        "gen_ai.usage.completion_tokens": generation.counts.completion,
        "gen_ai.latency.e2e": record.seconds,
        "gen_ai.latency.time_to_first_token": record.time_to_first_token,
        "gen_ai.latency.time_in_queue": seconds.get("queue"),
        "gen_ai.latency.time_in_model_encode": seconds.get("encode"),  # vLLM lacks this one.
        "gen_ai.latency.time_in_model_prefill": seconds.get("prefill"),
        "gen_ai.latency.time_in_model_decode": seconds.get("decode"),
        "gen_ai.latency.time_in_model_inference": (
            seconds["prefill"] + seconds["decode"] if seconds else None
        ),
    }
