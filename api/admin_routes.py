"""The routes behind `--enable-admin-routes`. Their names are vLLM's, and SGLang's for a reload."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Annotated, Any

from fastapi import FastAPI, Response
from fastapi import Request as HttpRequest
from pydantic import BaseModel, ConfigDict, Field

from mmserve.config import ConfigError
from mmserve.engine.admin import UnknownAdapter
from mmserve.engine.frontend import Frontend
from mmserve.inputs.context import PreprocessContext
from mmserve.request_errors import RequestError, excerpt

from .admission import read_body
from .errors import ApiError, shutting_down
from .json_text import Json
from .options import ServerOptions
from .parsing import parse_body
from .spool import Spool
from .transport import JsonResponse

MAX_BODY_BYTES = 16 * 1024
MAX_OPEN_CALLS = 64

Text = Annotated[str, Field(min_length=1)]


class _AdminBody(BaseModel):
    # An ignored field could leave other weights serving than its sender thinks.
    model_config = ConfigDict(strict=True, extra="forbid")


class _LoadBody(_AdminBody):
    lora_name: Text
    lora_path: Text
    load_inplace: bool = False


class _UnloadBody(_AdminBody):
    lora_name: Text


class _PauseBody(_AdminBody):
    mode: str | None = None
    wait_for_inflight_requests: bool | None = None  # vLLM's older way to choose the mode
    clear_cache: bool = False


class _ReloadBody(_AdminBody):
    model_path: Text
    abort_all_requests: bool = False


class AdminRoutes:
    def __init__(self, frontend: Frontend, options: ServerOptions) -> None:
        self._frontend, self._admin = frontend, frontend.admin
        self._max_adapters = options.max_loaded_adapters
        self._options = replace(options, max_body_bytes=MAX_BODY_BYTES)
        self._jobs: dict[str, tuple[type[_AdminBody], Callable[[Any], Json]]] = {
            "/v1/load_lora_adapter": (_LoadBody, self._load_adapter),
            "/v1/unload_lora_adapter": (_UnloadBody, self._unload_adapter),
            "/pause": (_PauseBody, self._pause),
            "/resume": (_AdminBody, self._resume),
            "/update_weights_from_disk": (_ReloadBody, self._reload_weights),
        }
        self.bodies = {path: schema for path, (schema, _) in self._jobs.items()}
        self._turn = asyncio.Lock()  # Calls run in the order in which they came.
        self._num_open = 0
        self._running: asyncio.Future[Json] | None = None
        self._closed = False

    def add_to(self, app: FastAPI) -> None:
        for path, (schema, job) in self._jobs.items():
            app.add_route(path, partial(self._serve, schema, job), ["POST"], name=path)
        app.add_route("/is_paused", self._is_paused, ["GET"])

    def close(self) -> None:
        """Ends every open call with an error."""
        self._closed = True
        if self._running:
            self._running.cancel()

    async def _is_paused(self, http: HttpRequest) -> Response:
        return JsonResponse({"is_paused": self._admin.is_paused})

    def _load_adapter(self, body: _LoadBody) -> Json:
        loaded, most = self._admin.adapters, self._max_adapters
        if body.lora_name not in loaded and len(loaded) >= most:
            raise ConfigError(f"at most {most} adapters can be loaded (--max-loaded-adapters)")
        self._admin.load_adapter(body.lora_name, body.lora_path, body.load_inplace)
        return {"status": "loaded", "lora_name": body.lora_name}

    def _unload_adapter(self, body: _UnloadBody) -> Json:
        self._admin.unload_adapter(body.lora_name)
        return {"status": "unloaded", "lora_name": body.lora_name}

    def _pause(self, body: _PauseBody) -> Json:
        implied = "abort" if body.wait_for_inflight_requests is False else "wait"
        if body.wait_for_inflight_requests and body.mode == "abort":
            raise RequestError("wait_for_inflight_requests contradicts the mode abort", "mode")
        self._admin.pause(implied if body.mode is None else body.mode)
        if body.clear_cache:
            self._frontend.flush_cache().result()
        return {"status": "paused"}

    def _resume(self, body: _AdminBody) -> Json:
        self._admin.resume()
        return {"status": "resumed"}

    def _reload_weights(self, body: _ReloadBody) -> Json:
        version = self._admin.reload_weights(body.model_path, body.abort_all_requests)
        return {"success": True, "message": "the weights are reloaded", "weight_version": version}

    async def _serve(
        self, schema: type[_AdminBody], job: Callable[[Any], Json], http: HttpRequest
    ) -> Response:
        """A call runs to its end even if its client hangs up."""
        if self._num_open >= MAX_OPEN_CALLS:
            message = f"{MAX_OPEN_CALLS} admin calls are open already; try again"
            raise ApiError(429, message, code="rate_limit_exceeded")
        self._num_open += 1
        try:
            body = await self._read_fields(http, schema)
            async with self._turn:
                return JsonResponse(await self._run(partial(job, body)))
        except UnknownAdapter as error:
            raise ApiError(404, str(error), "lora_name", "model_not_found") from None
        except ConfigError as error:
            raise ApiError(400, str(error)) from None
        finally:
            self._num_open -= 1

    async def _read_fields(self, http: HttpRequest, schema: type[_AdminBody]) -> _AdminBody:
        """vLLM takes a pause's fields in the query, and SGLang in the body. Both work."""
        with closing(Spool()) as raw:
            await read_body(http, raw, self._options, "an admin route's limit")
            body = parse_body(lambda: raw.take() or b"{}", schema, PreprocessContext())
        for name, text in http.query_params.items():
            if schema is not _PauseBody or name not in schema.model_fields:
                raise RequestError(f"unknown query parameter {excerpt(name)}")
            try:
                setattr(body, name, getattr(schema.model_validate_strings({name: text}), name))
            except ValueError:
                raise RequestError(f"{name} must be true or false", name) from None
        return body

    async def _run(self, job: Callable[[], Json]) -> Json:
        if not self._closed:
            self._running = running = _in_daemon_thread(job)
            await asyncio.wait([running])
            if not running.cancelled():
                return running.result()
        raise shutting_down()


def _in_daemon_thread(job: Callable[[], Json]) -> asyncio.Future[Json]:
    """Not `asyncio.to_thread`, for which the server's exit would wait until a reload is over."""
    done: Future[Json] = Future()
    done.set_running_or_notify_cancel()

    def run() -> None:
        try:
            done.set_result(job())
        except Exception as error:
            done.set_exception(error)

    threading.Thread(target=run, name="mmserve-admin", daemon=True).start()
    return asyncio.wrap_future(done)
