"""Runs each check and timing within one time limit, and keeps what came of it."""

import gc
import math
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any, Literal

import torch

FORMAT_VERSION = 1
OURS = "mmserve"

Status = Literal["passed", "failed", "skipped", "not run"]


class Mismatch(Exception):
    """The result is wrong."""


class Skip(Exception):
    """This does not apply here."""


class OutOfTime(Skip):
    pass


@dataclass(frozen=True)
class Check:
    name: str
    status: Status
    detail: str


@dataclass(frozen=True)
class Timing:
    name: str
    requests: int
    implementation: str
    seconds: float | None
    note: str = ""  # why there are no seconds


class Report:
    def __init__(self, seconds: float = math.inf) -> None:
        self.setup: dict[str, Any] = {}
        self.checks: list[Check] = []
        self.timings: list[Timing] = []
        self._started, self._limit = time.monotonic(), seconds

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self._started

    @property
    def result(self) -> Literal["passed", "failed", "incomplete"]:
        statuses = {check.status for check in self.checks}
        if "failed" in statuses:
            return "failed"
        return "incomplete" if "not run" in statuses else "passed"

    def need_time(self, seconds: float = 0) -> None:
        if self.elapsed + seconds >= self._limit:
            raise OutOfTime("out of time")

    def describe(self, **facts: Any) -> None:
        self.setup |= facts
        for name, value in facts.items():
            print(f"{name.replace('_', ' '):22}{value}", flush=True)

    def check(self, name: str, test: Callable[..., str], *arguments: Any) -> None:
        """`test` returns what it saw, or raises."""
        try:
            self.need_time()
            torch.manual_seed(0)
            check = Check(name, "passed", test(*arguments))
        except OutOfTime as reason:
            check = Check(name, "not run", str(reason))
        except Skip as reason:
            check = Check(name, "skipped", str(reason))
        except Exception as error:  # one kernel that crashes must not hide the others
            check = Check(name, "failed", _one_line(error))
        self._add(check)

    def time(
        self,
        name: str,
        requests: int,
        implementation: str,
        measure: Callable[..., float],
        *arguments: Any,
    ) -> None:
        """`measure` returns seconds. A crash in our own code counts as a failed check."""
        seconds, note = None, ""
        try:
            self.need_time()
            seconds = measure(*arguments)
        except Skip as reason:
            note = str(reason)
        except Exception as error:
            note = _one_line(error)
            if implementation == OURS and not isinstance(error, torch.OutOfMemoryError):
                self._add(Check(f"timing {name} at {requests} requests", "failed", note))
        self.timings.append(Timing(name, requests, implementation, seconds, note))

    def timing_table(self) -> str:
        ours = {(t.name, t.requests): t for t in self.timings if t.implementation == OURS}
        lines = [f"{'':30}{'requests':>9}{OURS:>12}{'other':>12}{'ratio':>8}"]
        for key, mine in ours.items():
            for other in self.timings:
                if (other.name, other.requests) != key or other is mine:
                    continue
                ratio = mine.seconds and other.seconds and f"{mine.seconds / other.seconds:.2f}"
                notes = "; ".join(dict.fromkeys(filter(None, [mine.note, other.note])))
                lines.append(
                    f"{mine.name:30}{mine.requests:9}{_duration(mine.seconds):>12}"
                    f"{_duration(other.seconds):>12}{ratio or '-':>8}  {other.implementation}"
                    + (notes and f" ({notes})")
                )
        return "\n".join(lines)

    def as_json(self) -> dict[str, Any]:
        return {
            "format_version": FORMAT_VERSION,
            "result": self.result,
            "seconds": self.elapsed,
            "setup": self.setup,
            "checks": [asdict(check) for check in self.checks],
            "timings": [asdict(timing) for timing in self.timings],
        }

    def _add(self, check: Check) -> None:
        self.checks.append(check)
        status = "FAILED" if check.status == "failed" else check.status
        print(f"{status:9}{check.name:50}{check.detail}", flush=True)


def release_memory() -> None:
    """Free what the last engine or model held, cycles included, before the next is made."""
    gc.collect()
    torch.cuda.empty_cache()


def _one_line(error: Exception) -> str:
    text = " ".join(str(error).split())[:300]
    return text if isinstance(error, Mismatch) else f"{type(error).__name__}: {text}"


def _duration(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    return f"{seconds * 1e6:.1f} us" if seconds < 1e-3 else f"{seconds * 1e3:.2f} ms"
