"""Feeds rows to the engine, and writes each result as it comes."""

import asyncio
import logging
import signal
from collections.abc import Callable, Iterable
from contextlib import suppress

from starlette.responses import Response

from mmserve.config import EngineOptions
from mmserve.engine.frontend import Frontend
from mmserve.request_errors import EngineError, RequestError

from ..errors import ApiError, as_api_error, drop_frames
from ..options import ServerOptions
from .local_client import LocalClient
from .progress import Progress
from .resume import FinishedRows
from .rows import BadRow, RequestRow, Row, RowResult, answered, refused, rejected
from .window import Window

logger = logging.getLogger("mmserve")


class BatchRunner:
    def __init__(
        self,
        frontend: Frontend,
        engine_options: EngineOptions,
        options: ServerOptions,
        write: Callable[[RowResult], None],
    ) -> None:
        self._engine, self._write = frontend.engine, write
        self._client = LocalClient(frontend, engine_options, options)
        if replicas := options.replicas:  # Their counts come too seldom to pace the rows.
            self._window = Window(lambda: engine_options.max_num_seqs * replicas)
        else:
            self._window = Window(lambda: self._engine.stats.num_running)
        self._main_task: asyncio.Task[None] | None = None
        self._stop_cause: BaseException | None = None

    def run(self, rows: Iterable[Row], finished: FinishedRows, progress: Progress) -> None:
        """Raises KeyboardInterrupt after a signal, and EngineError if the engine dies."""
        with suppress(asyncio.CancelledError):
            asyncio.run(self._run(rows, finished, progress))
        if self._stop_cause:
            raise self._stop_cause

    async def _run(self, rows: Iterable[Row], finished: FinishedRows, progress: Progress) -> None:
        loop, self._main_task = asyncio.get_running_loop(), asyncio.current_task()

        def on_death() -> None:
            with suppress(RuntimeError):  # The loop is closed once the batch is over.
                loop.call_soon_threadsafe(self._stop, EngineError("the engine's process died"))

        for stop_signal in (signal.SIGINT, signal.SIGTERM):
            loop.add_signal_handler(stop_signal, self._stop, KeyboardInterrupt())
        self._engine.on_death(on_death)
        display = asyncio.create_task(progress.show(self._engine))
        try:
            async with asyncio.TaskGroup() as tasks:
                try:
                    await self._feed(rows, finished, tasks)
                except Exception as error:  # The group would wrap it, and hide its type.
                    self._stop(error)
        finally:
            display.cancel()
            self._client.close()
            # A cancelled job waits for its thread, which `asyncio.run` would cut short.
            await asyncio.wait(asyncio.all_tasks() - {self._main_task} | {display})

    async def _feed(
        self, rows: Iterable[Row], finished: FinishedRows, tasks: asyncio.TaskGroup
    ) -> None:
        for row in rows:
            await asyncio.sleep(0)  # A long run of finished rows must not hold up the others.
            if row in finished:
                continue
            if isinstance(row, BadRow):
                self._record(rejected(row))
            elif isinstance(row, RequestRow):
                await self._window.admit(len(row.body) + row.media_bytes)
                tasks.create_task(self._answer(row))

    async def _answer(self, request: RequestRow) -> None:
        row = Row(id=request.id, custom_id=request.custom_id, place=request.place)
        try:
            response = await self._prepare(request)
            del request  # Its body may be megabytes, and the answer may take minutes.
            self._record(answered(row, await self._client.generate(response)))
        except Exception as error:
            self._handle_error(row, error)
        finally:
            self._window.finished()

    async def _prepare(self, row: RequestRow) -> Response:
        try:
            return await self._client.prepare(row.url, row.body)
        finally:
            self._window.prepared(len(row.body) + row.media_bytes)

    def _handle_error(self, row: Row, error: Exception) -> None:
        """Records the row's own faults. After any other, the row is left for the next run."""
        problem = as_api_error(error)
        if problem.status < 500:
            self._record(refused(row, problem))
        elif not isinstance(error, ApiError | RequestError | EngineError):
            logger.error("Left unfinished: %r", row.place, exc_info=error)
        elif self._engine.alive:  # Otherwise one message stands for all the rows in flight.
            logger.error("Left unfinished: %r", f"{row.place}: {problem}")
        drop_frames(error)

    def _record(self, result: RowResult) -> None:
        # A failed write may have left half a line, which must stay the last.
        if self._stop_cause is None:
            try:
                self._write(result)
            except Exception as error:
                self._stop(error)

    def _stop(self, cause: BaseException) -> None:
        if self._stop_cause is None and self._main_task:
            self._stop_cause = cause
            self._main_task.cancel()
