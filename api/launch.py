"""Runs `mmserve serve`: binds the port, starts the engine, serves, and cleans up.

`mmserve run-batch` starts its engine in the same way.
"""

import contextlib
import gc
import resource
import signal
import socket
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING

from mmserve.config import ConfigError, EngineOptions
from mmserve.distributed.torchrun import torchrun_place
from mmserve.engine.client import EngineClient, ProcessClient
from mmserve.engine.frontend import Frontend
from mmserve.engine.heap import limit_cached_memory

from .options import ServerOptions
from .tls import tls_context

if TYPE_CHECKING:
    from .tracing import Tracer


def serve(engine_options: EngineOptions, options: ServerOptions) -> None:
    """Returns after SIGINT or SIGTERM, and raises EngineError if the engine dies."""
    set_up_process(engine_options, options)
    host, port, tls = options.host, options.port, tls_context(options)

    with (
        contextlib.suppress(KeyboardInterrupt),
        _bind(host, port) as listener,
        _tracing(options.otlp_traces_endpoint) as tracer,
        started_frontend(engine_options, options) as frontend,
    ):
        # Imported late, so that the engine's process need not wait for FastAPI's import.
        from .server import HttpServer

        server = HttpServer(frontend, engine_options, options, tls, tracer)
        _drop_stalled_readers(listener, options.client_timeout)
        # Until now connections were refused, which every health check reads as "not ready".
        with _explaining_address_errors(host, port):
            listener.listen()
        resume_gc()
        server.serve_until_stopped(listener)


def set_up_process(engine_options: EngineOptions, options: ServerOptions) -> None:
    """Under torchrun, every rank but the first becomes a worker here, and never returns."""
    if (place := torchrun_place(engine_options)) and options.replicas:
        raise ConfigError("replicas are placed by Ray: start the server without torchrun")
    if place and place[0]:
        from mmserve.engine.worker import run_worker

        run_worker(*place)
    # Until an event loop takes over the signals, both unwind the stack and so end the engine.
    for stop_signal in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop_signal, signal.default_int_handler)
    _allow_many_connections()


@contextlib.contextmanager
def started_frontend(engine_options: EngineOptions, options: ServerOptions) -> Iterator[Frontend]:
    """Loads the model. The caller must call `resume_gc` once its own imports are done."""
    gc.disable()  # Imports make many objects, and little garbage.
    client = _engine_client(engine_options, options)
    with contextlib.closing(Frontend(engine_options, client)) as frontend:
        import torch

        frontend.admin.start_fingerprints(frontend.info)
        # Otherwise each image thread starts its own OpenMP pool, which spins on the engine's cores.
        torch.set_num_threads(1)
        limit_cached_memory()
        # A small request acquires the GIL hundreds of times, and may wait this long for each.
        sys.setswitchinterval(0.001)
        yield frontend


def resume_gc() -> None:
    # A full garbage collection over torch's and transformers' objects would stall all clients.
    gc.freeze()
    gc.enable()


def _engine_client(engine_options: EngineOptions, options: ServerOptions) -> EngineClient:
    if options.replicas is None:
        return ProcessClient()
    from .replicas.pool import ReplicaPool

    return ReplicaPool(engine_options, options)


def _tracing(endpoint: str | None) -> contextlib.AbstractContextManager["Tracer | None"]:
    if endpoint is None:
        return contextlib.nullcontext()
    try:
        from .tracing import Tracer

        return contextlib.closing(Tracer(endpoint))
    except ModuleNotFoundError as error:
        message = f"otlp_traces_endpoint needs `pip install 'mmserve[otel]'`: {error}"
        raise ConfigError(message) from None


def _allow_many_connections() -> None:
    """The usual soft limit of 1,024 open files would be reached long before the queue is full."""
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))


def _drop_stalled_readers(listener: socket.socket, seconds: float) -> None:
    """Has Linux close a connection whose client stops reading. It then looks like a disconnect."""
    if hasattr(socket, "TCP_USER_TIMEOUT"):
        milliseconds = min(int(seconds * 1000) + 1, 2**31 - 1)
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, milliseconds)


def _bind(host: str, port: int) -> socket.socket:
    with _explaining_address_errors(host, port):
        addresses = socket.getaddrinfo(
            host or None, port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE
        )
        # IPv4 sorts first, so that "localhost" also serves clients of 127.0.0.1.
        family, kind, protocol, _, address = min(addresses, key=lambda entry: entry[0])
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    return listener


@contextlib.contextmanager
def _explaining_address_errors(host: str, port: int) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ConfigError(
            f"cannot listen on {host}:{port}: {error.strerror}. Choose another --host or --port."
        ) from None
