"""Runs each check and timing within its section's time limit, and records the outcome."""

import gc
import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch

from mmserve.check.results import (
    OURS,
    Check,
    Result,
    Results,
    Status,
    Timing,
    check_line,
    fact_line,
    summary,
)
from mmserve.check.results_file import ResultsFile
from mmserve.config import ConfigError


class Mismatch(Exception):
    """A check found a wrong result."""


class Skip(Exception):
    """A check does not apply to this machine or model."""


class OutOfTime(Skip):
    pass


class Report:
    """Prints each result as it arrives, and saves all results so far to `file`."""

    def __init__(self, file: ResultsFile | None = None, sections: Sequence[str] = ()) -> None:
        self.setup: dict[str, Any] = {}
        self.checks: list[Check] = []
        self.timings: list[Timing] = []
        self._file, self._sections = file, list(sections)
        self._started, self._deadline = time.monotonic(), math.inf
        self._section = self._label = ""

    @property
    def result(self) -> Result:
        statuses = {check.status for check in self.checks}
        if "failed" in statuses:
            return "failed"
        return "incomplete" if "not run" in statuses else "passed"

    def need_time(self, seconds: float = 0) -> None:
        """Raises OutOfTime unless the section has this many seconds left."""
        if time.monotonic() + seconds >= self._deadline:
            raise OutOfTime("out of time")

    def start_section(self, name: str, seconds: float) -> None:
        self._section, self._deadline = name, time.monotonic() + seconds

    @contextmanager
    def labelled(self, label: str) -> Iterator[None]:
        """Appends `label` to the checks' names, to tell one check on several models apart."""
        self._label = label and f" [{label}]"
        try:
            yield
        finally:
            self._label = ""

    @contextmanager
    def guard(self, name: str) -> Iterator[None]:
        """Wraps work between checks, such as loading a model. It is reported only if it raises."""
        try:
            yield
        except ConfigError:  # The user can correct this, so it ends the command.
            raise
        except Exception as error:
            self._add(name, *_outcome(error))

    def describe(self, **facts: Any) -> None:
        self.setup |= facts
        for name, value in facts.items():
            print(fact_line(name, value), flush=True)
        self._save()

    def check(self, name: str, test: Callable[..., str], *arguments: Any) -> None:
        """Runs one check. `test` returns a detail to print, or raises."""
        outcome: tuple[Status, str]
        try:
            self.need_time()
            torch.manual_seed(0)
            outcome = "passed", test(*arguments)
        except Exception as error:  # One crashing kernel must not hide the others.
            outcome = _outcome(error)
        self._add(name, *outcome)

    def time(
        self,
        name: str,
        requests: int,
        implementation: str,
        measure: Callable[..., float],
        *arguments: Any,
    ) -> None:
        """Runs one timing. `measure` returns seconds, and a crash in mmserve fails the run."""
        seconds, note = None, ""
        try:
            self.need_time()
            seconds = measure(*arguments)
        except Exception as error:
            status, note = _outcome(error)
            is_our_fault = implementation == OURS and not isinstance(error, torch.OutOfMemoryError)
            if status == "failed" and is_our_fault:
                self._add(f"timing {name} at {requests} requests", status, note)
        self.timings.append(Timing(name, requests, implementation, seconds, note, self._section))
        self._save()

    def finish(self) -> None:
        results = self._results()
        print(summary(results), flush=True)
        if self._file:
            self._file.write(results, is_final=True)

    def _results(self) -> Results:
        seconds = time.monotonic() - self._started
        return Results(self.result, seconds, self.setup, self.checks, self.timings, self._sections)

    def _add(self, name: str, status: Status, detail: str) -> None:
        previous = self.checks[-1] if self.checks else None
        self.checks.append(Check(name + self._label, status, detail, self._section))
        self._save()
        print(check_line(self.checks[-1], previous), flush=True)

    def _save(self) -> None:
        if self._file:
            # A partial file never says "passed", since the run may be killed before it ends.
            result: Result = "failed" if self.result == "failed" else "incomplete"
            self._file.write(replace(self._results(), result=result), is_final=False)


def release_memory() -> None:
    """Frees the previous engine or model, including reference cycles, before the next loads."""
    gc.collect()
    torch.cuda.empty_cache()


def _outcome(error: Exception) -> tuple[Status, str]:
    text = " ".join(str(error).split())[:300]
    if isinstance(error, Skip):
        return "not run" if isinstance(error, OutOfTime) else "skipped", text
    return "failed", text if isinstance(error, Mismatch) else f"{type(error).__name__}: {text}"
