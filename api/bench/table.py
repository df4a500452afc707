"""Runs side by side, as the rows that both the terminal and the page show."""

from collections.abc import Iterator, Sequence

from .results import Run, Spread
from .sweeps import labels

LATENCIES = {
    "ttft": "TTFT",
    "tpot": "TPOT",
    "inter_token": "Inter-token",
    "end_to_end": "End to end",
}
_RUNS_ACROSS = 4
_MAX_ERRORS = 5


def number(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:,.0f}" if value >= 99.95 else f"{value:.3g}"


def tables(runs: Sequence[Run]) -> Iterator[tuple[int, list[list[str]]]]:
    """A few runs at a time, with the first one's index. A row is a heading and a cell for each."""
    every_column = list(map(_cells, runs, labels(runs)))
    for start in range(0, len(runs), _RUNS_ACROSS):
        columns = every_column[start : start + _RUNS_ACROSS]
        table = [[heading, *(cells[heading] for cells in columns)] for heading in columns[0]]
        yield start, [row for row in table if set(row[1:]) != {"-"}]


def notes(runs: Sequence[Run]) -> Iterator[str]:
    labelled = list(zip(labels(runs), runs, strict=True))
    yield from dict.fromkeys(f"{label}: {run.model} on {run.dataset}" for label, run in labelled)
    for label, run in labelled:
        errors = run.errors()
        for error, count in errors[:_MAX_ERRORS]:
            yield f"{label}, {run.load}: {count} failed with {error}"
        if rest := sum(count for _, count in errors[_MAX_ERRORS:]):
            yield f"{label}, {run.load}: {rest} failed in other ways"
        if count := run.figures.without_usage:
            yield f"{label}, {run.load}: {count} came with no usage, so chunks count as tokens"


def as_text(runs: Sequence[Run]) -> str:
    texts = [aligned(rows) for _, rows in tables(runs)]
    return "\n\n".join([*texts, "\n".join(map(_printable, notes(runs)))])


def aligned(table: Sequence[Sequence[str]]) -> str:
    table = [[_printable(cell) for cell in row] for row in table]
    first, *widths = (max(map(len, column)) for column in zip(*table, strict=True))
    return "\n".join(
        "   ".join([row[0].ljust(first), *map(str.rjust, row[1:], widths)]) for row in table
    )


def _cells(run: Run, label: str) -> dict[str, str]:
    figures, replay = run.figures, run.repeatability
    good = [request for request in run.requests if request.error is None]
    prompts = [request.prompt_tokens for request in good if request.prompt_tokens is not None]
    share = figures.cached_share
    return {
        "Server": label,
        "Load": str(run.load),
        "Requests": str(len(run.requests)),
        "Failed": str(figures.failed),
        "Over the token limit": str(figures.over_limit),
        "Different when alone": f"{replay.differing} of {replay.replayed}" if replay else "-",
        "Duration, s": number(figures.duration),
        "Requests a second": number(figures.requests_per_second),
        "Output tokens a second": number(figures.tokens_per_second),
        "Tokens a step": number(figures.tokens_per_step),
        "Peak running": str(figures.peak_running),
        "Prompt tokens, mean": _mean(prompts),
        "Prompt tokens cached": "-" if share is None else f"{share:.0%}",
        "Output tokens, mean": _mean([request.tokens for request in good]),
        **{
            f"{title} p50 / p90 / p99, ms": _percentiles(getattr(figures, name))
            for name, title in LATENCIES.items()
        },
    }


def _mean(values: list[int]) -> str:
    return number(sum(values) / len(values) if values else None)


def _percentiles(spread: Spread | None) -> str:
    if spread is None:
        return "-"
    return " / ".join(number(1000 * value) for value in (spread.p50, spread.p90, spread.p99))


def _printable(text: str) -> str:
    """Escapes control characters, so that a server's text cannot control the terminal."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
