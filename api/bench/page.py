"""One HTML page of plots, with no script and nothing to fetch. Jinja escapes all of its text."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import jinja2

from .options import Load
from .results import Run
from .sweeps import labels
from .table import LATENCIES, notes, number, tables

Point = tuple[float, float]

_COLOURS = ("#3b6fe0", "#d06c0c", "#168a68", "#c2479b", "#737882", "#94820a", "#128aa8", "#d1453b")
_GOLDEN_ANGLE = 137.5  # steps of it keep any number of hues apart


@dataclass(frozen=True)
class Series:
    """A run as the page shows it. Its number and colour are the same in every plot."""

    run: Run
    number: int
    sweep: str

    @property
    def label(self) -> str:
        return f"{self.sweep}, {self.run.load}"

    @property
    def colour(self) -> str:
        if self.number <= len(_COLOURS):
            return _COLOURS[self.number - 1]
        return f"hsl({self.number * _GOLDEN_ANGLE % 360:g} 55% {35 + self.number % 3 * 6}%)"


@dataclass(frozen=True)
class Bar:
    series: Series
    value: float
    tail: float | None = None  # drawn paler, behind the value


@dataclass(frozen=True)
class Line:
    colour: str
    label: str
    points: list[Point]


@dataclass(frozen=True)
class Plot:
    title: str
    x_title: str
    y_title: str
    lines: list[Line]
    dots: list[tuple[Series, Point]]

    def ticks(self, axis: int) -> list[float]:
        """Round values from zero to past the largest."""
        points = [p for line in self.lines for p in line.points] + [p for _, p in self.dots]
        top = max(abs(point[axis]) for point in points) or 1
        power = 10.0 ** math.floor(math.log10(top / 5))
        step = next((power * f for f in (1, 2, 5) if top <= 5 * power * f), 10 * power)
        return [step * count for count in range(math.ceil(top / step) + 1)]


def render_page(runs: Sequence[Run]) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["number"] = number
    series = list(map(Series, runs, range(1, len(runs) + 1), labels(runs)))
    plots = (_latency_plot(series), _first_token_plot(series))
    return environment.get_template("page.html").render(
        all_series=series,
        tables=tables(runs),
        notes=notes(runs),
        bar_charts={title: bars for title, bars in _bar_charts(series) if bars},
        plots=[plot for plot in plots if plot.lines or len(plot.dots) > 1],
    )


def _bar_charts(series: list[Series]) -> Iterator[tuple[str, list[Bar]]]:
    # Runs under the same load are the ones to compare, so they are placed together.
    loads = list(dict.fromkeys((s.run.dataset, s.run.load) for s in series))
    series = sorted(series, key=lambda s: loads.index((s.run.dataset, s.run.load)))
    yield "Output tokens a second", [Bar(s, s.run.figures.tokens_per_second) for s in series]
    yield "Requests a second", [Bar(s, s.run.figures.requests_per_second) for s in series]
    for name, title in LATENCIES.items():
        spreads = ((s, getattr(s.run.figures, name)) for s in series)
        bars = [Bar(s, 1000 * spread.p50, 1000 * spread.p99) for s, spread in spreads if spread]
        yield f"{title}, ms: median and p99", bars


def _latency_plot(series: list[Series]) -> Plot:
    """A dot for each run. A line joins those of a sweep, from the lightest load up."""
    dots = [
        (s, (s.run.figures.tokens_per_second, latency.p50))
        for s in sorted(series, key=_load_order)
        if (latency := s.run.figures.end_to_end)
    ]
    lines: dict[str, Line] = {}
    for s, point in dots:
        label = _line_label(s, series)
        lines.setdefault(label, Line(s.colour, label, [])).points.append(point)
    joined = [line for line in lines.values() if len(line.points) > 1]
    titles = "Latency against throughput", "Output tokens a second", "Median end to end, s"
    return Plot(*titles, joined, dots)


def _line_label(one: Series, series: list[Series]) -> str:
    """A sweep of both the rate and the concurrency has a line for each rate."""
    rates = [s.run.load.request_rate for s in series if s.sweep == one.sweep]
    if len(set(rates)) in (1, len(rates)):
        return one.sweep
    return f"{one.sweep}, {Load(request_rate=one.run.load.request_rate)}"


def _load_order(series: Series) -> tuple[float, float]:
    return series.run.load.request_rate or math.inf, series.run.load.max_concurrency or math.inf


def _first_token_plot(series: list[Series]) -> Plot:
    lines = [Line(s.colour, s.label, _ttft_cdf(s.run)) for s in series if s.run.figures.ttft]
    return Plot("First tokens, a line for each run", "TTFT, s", "Requests, %", lines, [])


def _ttft_cdf(run: Run) -> list[Point]:
    """The cumulative distribution of TTFT. It stops short of 100% if requests failed."""
    waits = sorted(r.first_token or 0 for r in run.requests if r.error is None)
    return [
        (wait, 100 * count / len(run.requests))
        for before, wait in enumerate(waits)
        for count in (before, before + 1)
    ]
