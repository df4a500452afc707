"""Finds which runs belong to one sweep, and gives each sweep a label of its own."""

from collections.abc import Callable, Sequence

from .results import Run

# What may tell two sweeps of one server apart, best first.
_QUALIFIERS: tuple[Callable[[Run], str], ...] = (
    lambda run: run.file.name if run.file else "new",
    lambda run: run.dataset,
    lambda run: run.model,
    lambda run: f"{run.started:%Y-%m-%d %H:%M:%S %Z}".strip(),
)


def labels(runs: Sequence[Run]) -> list[str]:
    """Labels each run by its server's name, plus whatever tells that server's sweeps apart."""
    sweeps = _find_sweeps(runs)
    result: list[str] = []
    for index, sweep in enumerate(sweeps):
        name = sweep[0].name
        namesakes = [i for i, other in enumerate(sweeps) if other[0].name == name]
        texts = _tell_apart(name, [sweeps[i][0] for i in namesakes])
        result += [texts[namesakes.index(index)]] * len(sweep)
    return result


def _find_sweeps(runs: Sequence[Run]) -> list[list[Run]]:
    """A file may hold several benchmarks. A repeated load starts the next sweep."""
    sweeps: list[list[Run]] = []
    for run in runs:
        last = sweeps[-1] if sweeps else []
        if last and all(_setup(other) == _setup(run) and other.load != run.load for other in last):
            last.append(run)
        else:
            sweeps.append([run])
    return sweeps


def _setup(run: Run) -> tuple[object, ...]:
    return run.file, run.name, run.url, run.model, run.dataset, run.settings


def _tell_apart(name: str, runs: list[Run]) -> list[str]:
    texts = [name] * len(runs)
    for qualifier in _QUALIFIERS:
        longer = [f"{text}, {qualifier(run)}" for text, run in zip(texts, runs, strict=True)]
        if len(set(longer)) > len(set(texts)):
            texts = longer
    if len(set(texts)) < len(texts):
        texts = [f"{text} #{count}" for count, text in enumerate(texts, 1)]
    return texts
