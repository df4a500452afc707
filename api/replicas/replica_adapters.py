"""The adapters in one replica's engine. One that is missing is fetched when a request needs it."""

import asyncio

from mmserve.engine.client import EngineClient
from mmserve.engine.commands import LoadAdapter, UnloadAdapter

from .served import SharedAdapter


class ReplicaAdapters:
    def __init__(self, engine: EngineClient) -> None:
        self._engine = engine
        self._loaded: set[str] = set()
        self._lock = asyncio.Lock()

    async def load(self, adapter: SharedAdapter) -> None:
        """The adapter then stays until the caller's next `await`, so a request can be submitted."""
        while adapter.key not in self._loaded:
            # Shielded, or a hang-up could leave an adapter in the engine that is not listed here.
            await asyncio.shield(self._fetch(adapter))

    async def keep_only(self, keys: set[str]) -> None:
        async with self._lock:
            for key in self._loaded - keys:
                self._loaded.remove(key)
                await asyncio.wrap_future(self._engine.call(UnloadAdapter(key)))

    async def _fetch(self, adapter: SharedAdapter) -> None:
        async with self._lock:
            if adapter.key not in self._loaded:
                command = LoadAdapter(adapter.key, await adapter.contents)
                await asyncio.wrap_future(self._engine.call(command))
                self._loaded.add(adapter.key)
