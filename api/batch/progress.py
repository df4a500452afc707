"""Shows progress on stderr: as a bar on a terminal, and as plain lines in a log."""

import asyncio
import logging
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

from tqdm import tqdm
from tqdm.contrib.logging import logging_redirect_tqdm

from mmserve.engine.client import EngineClient

from .resume import Counts
from .rows import RowResult

logger = logging.getLogger("mmserve")

BAR_SECONDS, LOG_SECONDS = 0.5, 10.0
MAX_LOGGED_ERRORS = 10


class Progress:
    def __init__(self, counts: Counts) -> None:
        self._counts = counts
        self._num_kept = counts.finished
        self._num_errors = 0

    def add(self, result: RowResult) -> None:
        if result.error is None:
            self._counts.answered += 1
            return
        self._counts.failed += 1
        self._num_errors += 1
        if self._num_errors <= MAX_LOGGED_ERRORS:
            logger.warning("Error row: %r", result.error)
        elif self._num_errors == MAX_LOGGED_ERRORS + 1:
            logger.warning("Further error rows are only in the output")

    async def show(self, engine: EngineClient) -> None:
        """Runs until it is cancelled."""
        counts, start, first = self._counts, time.monotonic(), self._counts.finished
        with _terminal_bar(counts) as bar:
            while True:
                await asyncio.sleep(LOG_SECONDS if bar is None else BAR_SECONDS)
                stats, elapsed = engine.stats, time.monotonic() - start
                status = (
                    f"{counts.failed} failed, {stats.num_running} running, "
                    f"{stats.num_waiting} waiting, {stats.generation_tokens / elapsed:.0f} tokens/s"
                )
                if bar is None:
                    meter = tqdm.format_meter(
                        counts.finished,
                        counts.total,
                        elapsed,
                        ncols=0,
                        unit="row",
                        postfix=status,
                        initial=first,
                    )
                    logger.info(meter.strip())
                else:
                    bar.n = counts.finished
                    bar.set_postfix_str(status)

    def log_summary(self) -> None:
        counts = self._counts
        logger.info(
            f"{counts.total} rows: {counts.answered} answered, {counts.failed} failed, "
            f"{counts.remaining} remaining; {self._num_kept} were finished before this run"
        )


@contextmanager
def _terminal_bar(counts: Counts) -> Iterator["tqdm[NoReturn] | None"]:
    if not sys.stderr.isatty():
        yield None
        return
    bar = tqdm(total=counts.total, initial=counts.finished, unit="row", smoothing=0)
    with bar, logging_redirect_tqdm():
        try:
            yield bar
        finally:
            bar.n = counts.finished
