"""The results of `mmserve check`, as plain data and as text. This module needs no torch."""

from dataclasses import dataclass, field
from typing import Any, Literal

OURS = "mmserve"  # The implementation that the others are compared with.
FLOOR = "bandwidth floor"  # The time that it takes only to move the bytes.

Status = Literal["passed", "failed", "skipped", "not run"]
Result = Literal["passed", "failed", "incomplete"]


@dataclass(frozen=True)
class Check:
    name: str
    status: Status
    detail: str
    section: str = ""


@dataclass(frozen=True)
class Timing:
    name: str
    requests: int
    implementation: str
    seconds: float | None
    note: str = ""  # Why `seconds` is missing.
    section: str = ""


@dataclass(frozen=True)
class Results:
    result: Result
    seconds: float
    setup: dict[str, Any]
    checks: list[Check]
    timings: list[Timing]
    sections: list[str] = field(default_factory=list)  # The sections that were requested.


def fact_line(name: str, value: Any) -> str:
    return f"{name.replace('_', ' '):22}{value}"


def check_line(check: Check, previous: Check | None) -> str:
    """Formats a check, under a heading if it is the first of its section."""
    heading = ""
    if not previous or previous.section != check.section:
        heading = f"\n[{check.section}]\n" if check.section else "\n"
    status = "FAILED" if check.status == "failed" else check.status
    return f"{heading}{status:9}{check.name:63} {check.detail}"


def timing_table(timings: list[Timing]) -> str:
    ours = {(t.name, t.requests): t for t in timings if t.implementation == OURS}
    width = max((len(name) for name, _ in ours), default=0)
    lines = [f"{'':{width}}{'requests':>9}{OURS:>12}{'other':>12}{'ratio':>8}"]
    for key, mine in ours.items():
        others = [t for t in timings if (t.name, t.requests) == key and t is not mine]
        # A run that was killed may have timed only mmserve.
        for other in others or [Timing(*key, "", None)]:
            ratio = mine.seconds and other.seconds and f"{mine.seconds / other.seconds:.2f}"
            notes = "; ".join(dict.fromkeys(filter(None, [mine.note, other.note])))
            lines.append(
                f"{mine.name:{width}}{mine.requests:9}{_duration(mine.seconds):>12}"
                f"{_duration(other.seconds):>12}{ratio or '-':>8}  {other.implementation}"
                + (notes and f" ({notes})")
            )
    return "\n".join(lines)


def summary(results: Results) -> str:
    table = f"\n{timing_table(results.timings)}\n" if results.timings else ""
    sections = f" ({', '.join(results.sections)})" if results.sections else ""
    return f"{table}\n{results.result} in {results.seconds:.0f} s{sections}"


def as_text(results: Results) -> str:
    """Reproduces everything that the run printed."""
    facts = [fact_line(name, value) for name, value in results.setup.items()]
    checks = map(check_line, results.checks, [None, *results.checks])
    return "\n".join([*facts, *checks, summary(results)])


def _duration(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    return f"{seconds * 1e6:.1f} us" if seconds < 1e-3 else f"{seconds * 1e3:.2f} ms"
