"""One HTML page of plots, with no script and nothing to fetch. Jinja escapes all of its text."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import jinja2

from .results import Run
from .table import LATENCIES, notes, number, rows

Point = tuple[float, float]


@dataclass(frozen=True)
class Bar:
    run: Run
    value: float
    tail: float | None = None  # drawn paler, behind the value


@dataclass(frozen=True)
class Curves:
    title: str
    x_title: str
    y_title: str
    lines: list[tuple[Run, list[Point]]]  # the run gives a line its colour
    has_dots: bool = False

    def ticks(self, axis: int) -> list[float]:
        """Round values from zero to past the largest."""
        top = max(point[axis] for _, line in self.lines for point in line) or 1
        power = 10.0 ** math.floor(math.log10(abs(top) / 5))
        step = next(power * factor for factor in (1, 2, 5, 10) if top <= 5 * power * factor)
        return [step * count for count in range(math.ceil(abs(top) / step) + 1)]


def render_page(runs: Sequence[Run]) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["number"] = number
    return environment.get_template("page.html").render(
        servers=list(dict.fromkeys(run.name for run in runs)),
        rows=rows(runs),
        notes=notes(runs),
        bar_charts={title: bars for title, bars in _bar_charts(runs) if bars},
        curves=[curves for curves in _curves(runs) if curves.lines],
    )


def _bar_charts(runs: Sequence[Run]) -> Iterator[tuple[str, list[Bar]]]:
    # Those under the same load are the ones to compare, so they stand together.
    loads = list(dict.fromkeys((run.dataset, run.load) for run in runs))
    runs = sorted(runs, key=lambda run: loads.index((run.dataset, run.load)))
    yield "Output tokens a second", [Bar(run, run.figures.tokens_per_second) for run in runs]
    yield "Requests a second", [Bar(run, run.figures.requests_per_second) for run in runs]
    for name, title in LATENCIES.items():
        spreads = ((run, getattr(run.figures, name)) for run in runs)
        bars = [Bar(run, 1000 * s.p50, 1000 * s.p99) for run, s in spreads if s]
        yield f"{title}, ms: median and p99", bars


def _curves(runs: Sequence[Run]) -> Iterator[Curves]:
    sweeps: defaultdict[tuple[str, str], list[tuple[Run, Point]]] = defaultdict(list)
    for run in runs:
        if latency := run.figures.end_to_end:
            sweeps[run.name, run.dataset].append(
                (run, (run.figures.tokens_per_second, latency.p50))
            )
    yield Curves(
        "Latency against throughput",
        "Output tokens a second",
        "Median end to end, s",
        [(sweep[0][0], [point for _, point in sweep]) for sweep in sweeps.values() if sweep[1:]],
        has_dots=True,
    )
    lines = [(run, _share_within(run)) for run in runs if run.figures.ttft]
    yield Curves("First tokens, a line for each run", "TTFT, s", "Requests, %", lines)


def _share_within(run: Run) -> list[Point]:
    """A staircase, which stops short of 100% if requests failed."""
    waits = sorted(r.first_token or 0 for r in run.requests if r.error is None)
    return [
        (wait, 100 * count / len(run.requests))
        for before, wait in enumerate(waits)
        for count in (before, before + 1)
    ]
