"""Decides what all replicas serve, and takes them through each change together."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from functools import partial
from typing import Any, Protocol

from mmserve.adapter import Adapter
from mmserve.config import ConfigError
from mmserve.engine.commands import (
    Command,
    CommitWeights,
    FlushCache,
    LoadAdapter,
    Pause,
    Resume,
    StageWeights,
    UnloadAdapter,
)
from mmserve.engine.messages import adapter_unloaded, unstarted_end
from mmserve.request import Delta, Event, Request
from mmserve.request_errors import EngineError

from .gate import RequestGate
from .served import ServedWeights, SharedAdapter, Staged


class Replicas(Protocol):
    """What is needed here of a Deployment, which cannot be imported without Ray."""

    def generate(
        self, request: Request, weights: ServedWeights, adapter: SharedAdapter | None
    ) -> AsyncGenerator[list[Delta], None]: ...

    async def broadcast(self, method: str, *arguments: object) -> list[Any]: ...

    def share(self, adapter: Adapter) -> Awaitable[Adapter]: ...

    def announce(self, weights: ServedWeights) -> None: ...


class Coordinator:
    """Use it from one event loop."""

    def __init__(self, replicas: Replicas, weights: ServedWeights) -> None:
        self._replicas, self._weights = replicas, weights
        self._staged: ServedWeights | None = None
        self._adapters: dict[str, SharedAdapter] = {}  # by name
        self.gate = RequestGate()

    def submit(self, requests: Sequence[Request], on_event: Callable[[Event], None]) -> None:
        """Every attempt gets the adapter that its name means now."""
        adapter = self._adapters.get(name := requests[0].adapter)
        if name and not adapter:
            for request in requests:
                on_event(unstarted_end(request, 0, adapter_unloaded(name)))
        else:
            self.gate.submit(requests, on_event, partial(self._attempt, adapter))

    async def run(self, command: Command) -> None:
        if isinstance(command, FlushCache):
            await self._replicas.broadcast("flush_cache")
        elif isinstance(command, LoadAdapter):
            await self._load_adapter(command.name, command.adapter)
        elif isinstance(command, UnloadAdapter):
            del self._adapters[command.name]
            await self._drop_unused_adapters()
        elif isinstance(command, Pause):
            await self.gate.pause(command.abort)
        elif isinstance(command, Resume):
            self.gate.resume()
        elif isinstance(command, StageWeights):
            await self._stage_weights(command)
        elif isinstance(command, CommitWeights):
            await self._commit_weights()
        else:
            await self._discard_weights()

    def _attempt(
        self, adapter: SharedAdapter | None, request: Request
    ) -> AsyncGenerator[list[Delta], None]:
        # The weights change only during a pause, when no answer is under way.
        return self._replicas.generate(request, self._weights, adapter)

    async def _load_adapter(self, name: str, adapter: Adapter) -> None:
        contents = await asyncio.to_thread(self._replicas.share, adapter)
        shared = SharedAdapter(adapter.digest.hex(), contents)
        try:
            _check(await self._replicas.broadcast("load_adapter", shared))
            self._adapters[name] = shared
        finally:
            await self._drop_unused_adapters()

    async def _drop_unused_adapters(self) -> None:
        keys = {adapter.key for adapter in self._adapters.values()}
        await self._replicas.broadcast("keep_adapters", keys)

    async def _stage_weights(self, source: StageWeights) -> None:
        results: list[Staged] = await self._replicas.broadcast("stage_weights", source)
        try:
            _check([result.problem for result in results])
            if len({result.digest for result in results}) > 1:
                raise ConfigError(f"the replicas found different weights in {source.folder}")
        except ConfigError:
            await self._discard_weights()
            raise
        self._staged = ServedWeights(self._weights.version + 1, source, results[0].digest)

    async def _commit_weights(self) -> None:
        """A replica that misses this catches up at its start or its next request, or exits."""
        assert self._staged, "no weights are staged"
        await asyncio.to_thread(self._replicas.announce, self._staged)
        self._weights, self._staged = self._staged, None
        await self._replicas.broadcast("catch_up", self._weights)

    async def _discard_weights(self) -> None:
        self._staged = None
        await self._replicas.broadcast("discard_weights")


def _check(problems: list[str]) -> None:
    """Takes each replica's problem, which is empty if it has none."""
    if not problems:
        raise EngineError("no replica is up")
    if problem := next(filter(None, problems), None):
        raise ConfigError(problem)
