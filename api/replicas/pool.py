"""An EngineClient that spreads requests over Ray Serve replicas."""

import asyncio
import contextlib
import importlib.util
import logging
import threading
from collections.abc import Callable, Coroutine, Sequence
from concurrent.futures import Future
from dataclasses import fields
from typing import Any, TypeVar

from mmserve.config import ConfigError, EngineOptions
from mmserve.engine.commands import Command
from mmserve.request import EngineInfo, EngineStats, Event, Request

from ..options import ServerOptions
from .cluster import join_cluster, start_private_cluster
from .config import read_config
from .coordinator import Coordinator
from .replica import Report

logger = logging.getLogger("mmserve")

Result = TypeVar("Result")

REPORT_SECONDS = 1
REPORT_TIMEOUT_SECONDS = 10
_GAUGES = ("num_running", "num_waiting", "kv_cache_usage")


class ReplicaPool:
    """Ray is called from a private event loop, which runs on its own thread."""

    def __init__(self, engine_options: EngineOptions, options: ServerOptions) -> None:
        if importlib.util.find_spec("ray") is None:
            raise ConfigError("replicas need Ray: pip install 'mmserve[ray]'")
        self._engine_options, self._server_options = engine_options, options
        self.pid, self.stats, self.alive = 0, EngineStats(), False
        self._config = read_config(options.replica_config)
        self._setup: list[object] = []  # The start-up messages, replayed to each new replica.
        self._latest: dict[str, EngineStats] = {}  # By replica, including dead ones.
        self._cleanup = contextlib.ExitStack()
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, name="mmserve-pool", daemon=True).start()
        self._cleanup.callback(self._loop.call_soon_threadsafe, self._loop.stop)

    def send(self, message: object) -> None:
        self._setup.append(message)

    def wait_until_ready(self) -> EngineInfo:
        if self._config.address is None:
            start_private_cluster()
        else:
            join_cluster(self._config.address)
        import ray

        from .deployment import Deployment

        self._cleanup.callback(ray.shutdown)
        self._replicas = Deployment(self._engine_options, self._server_options, self._config)
        self._cleanup.callback(self._replicas.close)
        self._replicas.start(self._setup)
        while not (reports := self._wait_for(self._gather_reports(None))):
            self._wait_for(asyncio.sleep(REPORT_SECONDS))
        weights = reports[0].weights
        if any(report.weights != weights for report in reports):
            raise ConfigError(f"the replicas found different weights in {weights.source.folder}")
        self._replicas.announce(weights)
        self._coordinator = Coordinator(self._replicas, weights)
        watcher = asyncio.run_coroutine_threadsafe(self._watch(), self._loop)
        self._cleanup.callback(watcher.cancel)
        smallest = min(reports, key=lambda report: report.info.max_total_tokens)
        self.pid = smallest.engine_pid
        return smallest.info

    def submit(self, requests: Sequence[Request], on_event: Callable[[Event], None]) -> None:
        self._loop.call_soon_threadsafe(self._coordinator.submit, requests, on_event)

    def abort(self, request_id: str) -> None:
        self._loop.call_soon_threadsafe(self._coordinator.gate.abort, request_id)

    def call(self, command: Command) -> Future[None]:
        return asyncio.run_coroutine_threadsafe(self._coordinator.run(command), self._loop)

    def on_death(self, callback: Callable[[], None]) -> None:
        """Never calls back, since Ray replaces dead replicas. `alive` is false while none is up."""

    def close(self) -> None:
        self._cleanup.close()

    def _wait_for(self, work: Coroutine[Any, Any, Result]) -> Result:
        return asyncio.run_coroutine_threadsafe(work, self._loop).result()

    async def _watch(self) -> None:
        while True:
            await asyncio.sleep(REPORT_SECONDS)
            with contextlib.suppress(TimeoutError):  # Ray's health check replaces a frozen one.
                await self._gather_reports(REPORT_TIMEOUT_SECONDS)
                self.stats.num_waiting += self._coordinator.gate.num_held_choices

    async def _gather_reports(self, timeout: float | None) -> list[Report]:
        reports: list[Report] = await self._replicas.broadcast("report", timeout=timeout)
        for report in reports:
            if report.name not in self._latest:
                logger.info(f"Replica pid {report.pid} is up, with engine pid {report.engine_pid}")
            self._latest[report.name] = report.stats
        self.stats = total_stats([report.stats for report in reports], [*self._latest.values()])
        self.alive = bool(reports)
        return reports


def total_stats(living: list[EngineStats], ever: list[EngineStats]) -> EngineStats:
    """Counters include dead replicas, because Prometheus would read a drop as a reset."""
    totals = {
        item.name: sum(
            getattr(one, item.name) for one in (living if item.name in _GAUGES else ever)
        )
        for item in fields(EngineStats)
    }
    totals["kv_cache_usage"] /= max(1, len(living))
    return EngineStats(**totals)
