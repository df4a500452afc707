"""One replica: an engine's process, and the calls that Ray Serve passes to it."""

import asyncio
import os
import threading
import uuid
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from mmserve.config import ConfigError
from mmserve.engine.client import ProcessClient
from mmserve.engine.commands import FlushCache, StageWeights
from mmserve.engine.watchdog import exit_with_error
from mmserve.finish import token_limit
from mmserve.request import Delta, EngineInfo, EngineStats, Event, Request
from mmserve.request_errors import EngineError

from .cluster import keep_replica_on_loopback
from .replica_adapters import ReplicaAdapters
from .replica_weights import ReplicaWeights, load_and_digest
from .served import ServedWeights, SharedAdapter, Staged

# A message through Ray costs far more than a token does. Under load, each carries more of them.
MESSAGES_PER_SECOND = 500


@dataclass(frozen=True)
class Report:
    name: str
    pid: int
    engine_pid: int
    info: EngineInfo
    stats: EngineStats
    weights: ServedWeights


class _Inbox:
    """Passes events from the reader thread to the event loop, with one wake-up for each batch."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._lock = threading.Lock()
        self._events: list[Event] = []
        self._wakeup = asyncio.Event()

    def post(self, event: Event) -> None:
        with self._lock:
            self._events.append(event)
            is_first = len(self._events) == 1
        if is_first:
            self._loop.call_soon_threadsafe(self._wakeup.set)

    async def take(self) -> list[Event]:
        await self._wakeup.wait()
        self._wakeup.clear()
        with self._lock:
            events, self._events = self._events, []
        return events


class Replica:
    def __init__(
        self, setup: list[Any], read_announced: Callable[[], ServedWeights | None] | None
    ) -> None:
        """`setup` holds the start-up messages that Frontend sends to an engine.

        `read_announced` gives the weights that the others serve. It is None if they cannot change.
        """
        keep_replica_on_loopback()
        self._name = uuid.uuid4().hex
        self._num_requests = 0
        self._engine = ProcessClient()
        options, config = setup[0]
        digest, start = "", partial(self._start_engine, setup)
        if read_announced and options.load_format != "dummy":
            digest = load_and_digest(config.path, start)
        else:
            start()
        source = StageWeights(options.model, config.path, options.download_dir)
        first = ServedWeights(0, source, digest)
        self._weights = ReplicaWeights(self._engine, first)
        self._adapters = ReplicaAdapters(self._engine)
        if read_announced and (announced := read_announced()):
            self._weights.catch_up(announced)
        # Exit with the engine, or Ray would keep routing here until the next health check.
        self._engine.on_death(partial(os._exit, 1))

    def _start_engine(self, setup: list[Any]) -> None:
        for message in setup:
            self._engine.send(message)
        self._info = self._engine.wait_until_ready()

    async def generate(
        self, request: Request, weights: ServedWeights, adapter: SharedAdapter | None
    ) -> AsyncIterator[list[Delta]]:
        """Cancelling it aborts the request."""
        request = self._localize(request)
        inbox = _Inbox()
        self._num_requests += 1
        try:
            await self.catch_up(weights)
            if adapter:
                await self._adapters.load(adapter)
                request = replace(request, adapter=adapter.key)
            if weights != self._weights.current:
                return  # It is from before a reload, so the front end has cancelled it.
            self._engine.submit([request], inbox.post)
            num_open_choices = request.params.n
            while num_open_choices:
                batch = await inbox.take()
                deltas = [event for event in batch if isinstance(event, Delta)]
                if len(deltas) < len(batch):
                    return  # The engine died. The front end retries after an early end.
                num_open_choices -= sum(delta.num_finished for delta in deltas)
                yield deltas
                if num_open_choices:
                    await asyncio.sleep(self._num_requests / MESSAGES_PER_SECOND)
        except EngineError:
            return
        finally:
            self._num_requests -= 1
            self._engine.abort(request.id)

    async def report(self) -> Report:
        engine, weights = self._engine, self._weights.current
        return Report(self._name, os.getpid(), engine.pid, self._info, engine.stats, weights)

    async def flush_cache(self) -> None:
        await asyncio.wrap_future(self._engine.call(FlushCache()))

    async def load_adapter(self, adapter: SharedAdapter) -> str:
        """Returns the problem, if there is one."""
        try:
            await self._adapters.load(adapter)
        except ConfigError as error:
            return str(error)
        return ""

    async def keep_adapters(self, keys: set[str]) -> None:
        await self._adapters.keep_only(keys)

    async def stage_weights(self, source: StageWeights) -> Staged:
        return await asyncio.to_thread(self._weights.stage, source)

    async def discard_weights(self) -> None:
        await asyncio.to_thread(self._weights.discard)

    async def catch_up(self, weights: ServedWeights) -> None:
        if weights != self._weights.current:
            try:
                await asyncio.to_thread(self._weights.catch_up, weights)
            except ConfigError as error:
                exit_with_error(str(error))  # Ray sends nothing to a replica that cannot start.

    async def check_health(self) -> None:
        if not self._engine.alive:
            raise EngineError("the engine has stopped")

    def _localize(self, request: Request) -> Request:
        # A replica that started later may have a smaller KV cache than the front end assumes.
        limit = token_limit(
            request.params,
            len(request.prompt.token_ids),
            self._info.max_model_len,
            self._info.max_total_tokens,
        )
        # It gets a new id, since after a broken connection an earlier attempt may still run here.
        return replace(request, id=uuid.uuid4().hex, max_tokens=min(limit, request.max_tokens))
