"""Runs the routes under uvicorn until a signal comes or the engine dies."""

import asyncio
import logging
import signal
import socket
import ssl
import time
from types import FrameType
from typing import TYPE_CHECKING

import uvicorn
from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from mmserve.config import EngineOptions
from mmserve.engine.frontend import Frontend
from mmserve.request_errors import EngineError

from .access_log import log_request
from .admin_routes import AdminRoutes
from .admission import AdmissionMiddleware
from .async_engine import AsyncEngine
from .metrics import Metrics, log_status
from .options import ServerOptions
from .recording import ANTHROPIC_ID_HEADER, ID_HEADER, RecordingMiddleware
from .request_record import RequestRecord
from .routes import Routes, create_app

if TYPE_CHECKING:
    from .tracing import Tracer

logger = logging.getLogger("mmserve")

# Clients reuse a connection for up to 60 s. A server that closes first races their next request.
KEEP_ALIVE_SECONDS = 75
# How long the exit waits for clients that do not read their last error.
SHUTDOWN_SECONDS = 5
MAX_HEAD_BYTES = 64 * 1024


class HttpServer(uvicorn.Server):
    def __init__(
        self,
        frontend: Frontend,
        engine_options: EngineOptions,
        options: ServerOptions,
        tls: ssl.SSLContext | None = None,
        tracer: "Tracer | None" = None,
    ) -> None:
        self._frontend, self._tracer, self._logs_requests = frontend, tracer, options.access_log
        self._engine_died = False
        self._drain_timeout = options.drain_timeout
        self._drain_deadline: float | None = None
        metrics = Metrics(frontend, options.vllm_metric_names)
        self._async_engine = AsyncEngine(frontend.engine, metrics, options.max_unread_chunks)
        self._routes = Routes(frontend, self._async_engine, metrics, engine_options, options)
        admin = AdminRoutes(frontend, options) if options.enable_admin_routes else None
        self._admin_routes, app = admin, create_app(self._routes, admin)
        self._admission = AdmissionMiddleware(app, options, admin.bodies if admin else ())
        metrics.open_requests.set_function(lambda: self._admission.num_open_requests)
        config = uvicorn.Config(
            RecordingMiddleware(_with_cors(self._admission, options), self._report),
            http=_BoundedHeadProtocol,
            lifespan="off",
            ws="none",
            log_config=None,
            access_log=False,
            server_header=False,
            timeout_keep_alive=KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=SHUTDOWN_SECONDS,
        )
        config.load()
        config.ssl = tls
        super().__init__(config)

    def serve_until_stopped(self, listener: socket.socket) -> None:
        # uvicorn raises a signal again once it has stopped. With its own handler that is harmless.
        for stop_signal in (signal.SIGINT, signal.SIGTERM):
            signal.signal(stop_signal, self.handle_exit)
        self._frontend.engine.on_death(self._on_engine_death)
        self.run([listener])
        if self._engine_died:
            raise EngineError("the engine's process died")

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        self._status_task = asyncio.create_task(log_status(self._frontend.engine))
        engine, info = self._frontend.engine, self._frontend.info
        kernels = f"{info.kernels} kernels"
        if info.instruction_set:
            threads = f"{info.threads} thread{'s' * (info.threads > 1)}"
            kernels += f" ({info.instruction_set} build, {threads})"
        logger.info(
            f"Engine pid {engine.pid}: {info.device}, {kernels}, {info.dtype}, "
            f"{info.products} matmuls, context of {info.max_model_len} tokens, "
            f"KV pool of {info.max_total_tokens} tokens"
        )
        logger.info(f"The system fingerprint is {self._frontend.admin.fingerprint()}")
        logger.info(f"An idle connection is kept for {self.config.timeout_keep_alive} s")
        for listener in sockets or ():
            url = _url("https" if self.config.ssl else "http", listener)
            logger.info(f"Ready: serving {self._frontend.model_name} at {url}")

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        # A second SIGTERM changes nothing: a wrapper may pass on one that also came directly.
        if sig == signal.SIGTERM:
            self._admission.is_draining = True
        else:
            super().handle_exit(sig, frame)

    async def on_tick(self, counter: int) -> bool:
        if self._admission.is_draining:
            now, num_open = time.monotonic(), self._admission.num_open_requests
            if self._drain_deadline is None:
                logger.info(
                    f"Draining {num_open} open requests for up to {self._drain_timeout:g} s"
                )
                self._drain_deadline = now + self._drain_timeout
            if not num_open or now >= self._drain_deadline:
                self.should_exit = True
        return await super().on_tick(counter)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        logger.info("Shutting down")
        self._status_task.cancel()
        self._async_engine.close()
        self._routes.close()
        if self._admin_routes:
            self._admin_routes.close()
        await super().shutdown(sockets)

    def _report(self, record: RequestRecord, headers: Headers) -> None:
        if self._logs_requests:
            log_request(record, self._frontend.model_name)
        if self._tracer:
            self._tracer.trace(record, headers, self._frontend.model_name)

    def _on_engine_death(self) -> None:
        self._engine_died = True
        self.should_exit = True


class _BoundedHeadProtocol(HttpToolsProtocol):
    """Limits a request's headers, which uvicorn buffers without bound before authentication."""

    _head_bytes: int | None = 0  # None within a body

    def data_received(self, data: bytes) -> None:
        if self._head_bytes is not None:
            self._head_bytes += len(data)
        super().data_received(data)
        if (self._head_bytes or 0) > MAX_HEAD_BYTES and not self.transport.is_closing():
            self.send_400_response(f"The request's headers have over {MAX_HEAD_BYTES} bytes.")

    def on_headers_complete(self) -> None:
        self._head_bytes = None
        super().on_headers_complete()

    def on_message_complete(self) -> None:
        self._head_bytes = 0
        super().on_message_complete()


def _with_cors(app: ASGIApp, options: ServerOptions) -> ASGIApp:
    """It goes outside admission, since a preflight has no key and a page must read a refusal."""
    if not options.allowed_origins:
        return app
    return CORSMiddleware(
        app,
        allow_origins=options.allowed_origins,
        allow_methods=["*"],
        allow_headers=["*"],
        allow_credentials=options.allow_credentials,
        expose_headers=[ID_HEADER, ANTHROPIC_ID_HEADER, "retry-after"],
    )


def _url(scheme: str, listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"{scheme}://[{host}]:{port}" if ":" in host else f"{scheme}://{host}:{port}"
