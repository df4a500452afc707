"""compare.py's report: each server's figures, and under them our ratios to the best peer."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from statistics import mean, median

from compare_workloads import LARGE_ONE_STREAM, LATENCIES, ONE_STREAM, WORKLOADS

from mmserve.api.bench.results import Run
from mmserve.api.bench.table import aligned, number

_PROMPT_GAP = 1.2  # Chat templates differ by a few tokens, which is less than this.

Rounds = list[list[Run]]  # of one server at one workload
Results = dict[tuple[str, str], Rounds]  # by the workload's heading and the server's name


@dataclass(frozen=True)
class Figure:
    middle: float
    low: float
    high: float

    def over(self, other: "Figure") -> "Figure":
        """The range pairs the two sides' extremes, so it holds the ratio of any two rounds."""
        return Figure(self.middle / other.middle, self.low / other.high, self.high / other.low)

    def text(self, style: Callable[[float], str] = number) -> str:
        spread = f" ({style(self.low)} to {style(self.high)})" if self.low < self.high else ""
        return style(self.middle) + spread


def is_ours(name: str) -> bool:
    return name.startswith("mmserve")


def is_8_bit(name: str) -> bool:
    return "int8" in name or "q8" in name


def by_round(runs: Iterable[Run]) -> Results:
    """A run that was saved without its turn counts as a round of its own."""
    turns: dict[tuple[str, str], dict[object, list[Run]]] = {}
    for index, run in enumerate(runs):
        own = turns.setdefault((run.dataset, run.name), {})
        own.setdefault(run.settings.get("turn", index), []).append(run)
    return {key: list(own.values()) for key, own in turns.items()}


def report(runs: list[Run]) -> str:
    results = by_round(runs)
    workloads = [w for w in WORKLOADS.values() if any(run.dataset == w for run in runs)]
    figures = [["", "Median (range)", "Rounds", "Prompt tokens", "Answer tokens"]]
    for workload in workloads:
        figures += [[workload, "", "", "", ""], *_server_rows(workload, results)]
    parts = [_processors(runs), aligned(figures), _ratios(runs, workloads, results)]
    return "\n".join(line.rstrip() for line in "\n\n".join(filter(None, parts)).split("\n"))


def _processors(runs: list[Run]) -> str:
    names = dict.fromkeys(run.settings.get("processor", "not recorded") for run in runs)
    warning = "\nRatios between different processors mean little." if len(names) > 1 else ""
    return f"Processor: {'; '.join(names)}{warning}"


def _speed(run: Run) -> float:
    figures = run.figures
    if run.dataset in LATENCIES and figures.ttft:
        return figures.ttft.p50
    # The answer is short, so its prefill would hide what is compared with the memory floor.
    if run.dataset == LARGE_ONE_STREAM and figures.tpot and figures.tpot.mean:
        return 1 / figures.tpot.mean
    return figures.tokens_per_second


def _figure(rounds: Rounds, value: Callable[[Run], float] = _speed) -> Figure:
    """A round's photographs become one value first, so that the range is that of the noise."""
    values = [median(map(value, runs)) for runs in rounds]
    return Figure(median(values), min(values), max(values))


def _server_rows(workload: str, results: Results) -> Iterator[list[str]]:
    for (heading, name), rounds in results.items():
        if heading != workload:
            continue
        requests = [request for runs in rounds for run in runs for request in run.requests]
        answers = mean(request.tokens for request in requests)
        sizes = [number(_prompt_tokens(rounds)), number(answers)]
        yield [f"  {name}", _figure(rounds).text(), str(len(rounds)), *sizes]
        if workload == ONE_STREAM and is_ours(name):
            steps = _figure(rounds, lambda run: run.figures.tokens_per_step or 1)
            yield ["    tokens a step", steps.text(), "", "", ""]
        if floored := _with_floor(rounds):
            bandwidth = _figure(
                floored, lambda run: run.settings["memory_floor"]["bandwidth"] / 1e9
            )
            yield ["    memory bandwidth, GB/s", bandwidth.text(), "", "", ""]


def _prompt_tokens(rounds: Rounds) -> float | None:
    counts = [request.prompt_tokens for runs in rounds for run in runs for request in run.requests]
    return mean(filter(None, counts)) if any(counts) else None


def _with_floor(rounds: Rounds) -> Rounds:
    return [runs for runs in rounds if "memory_floor" in runs[0].settings]


def _floor_share(run: Run) -> float:
    floor = run.settings["memory_floor"]
    return _speed(run) * floor["step_bytes"] / floor["bandwidth"]


def _ratios(runs: list[Run], workloads: list[str], results: Results) -> str:
    ours = {run.name: run.settings.get("against") for run in runs if is_ours(run.name)}
    table = []
    for workload in workloads:
        table.append([workload, *(_ratio(workload, *each, results) for each in ours.items())])
        if workload == LARGE_ONE_STREAM:
            floored = (_with_floor(results.get((workload, name), [])) for name in ours)
            cells = (_figure(f, _floor_share).text("{:.0%}".format) if f else "-" for f in floored)
            table.append(["  share of the memory floor", *cells])
    if all(cell == "-" for row in table for cell in row[1:]):
        return ""
    titles = (f"{name} over {peer or 'the best peer'}" for name, peer in ours.items())
    return aligned([["", *titles], *table])


def _ratio(workload: str, name: str, against: str | None, results: Results) -> str:
    def is_rival(peer: str) -> bool:
        if against:
            return peer == against
        return not is_ours(peer) and (is_8_bit(name) or not is_8_bit(peer))

    figures = {each: _figure(rounds) for (w, each), rounds in results.items() if w == workload}
    if name not in figures:
        return "-"
    ratios = {
        peer: theirs.over(figures[name]) if workload in LATENCIES else figures[name].over(theirs)
        for peer, theirs in figures.items()
        if is_rival(peer)
    }
    if not ratios:
        return "-"
    best = min(ratios, key=lambda peer: ratios[peer].middle)
    sizes = [size for each in (name, best) if (size := _prompt_tokens(results[workload, each]))]
    warning = ", UNEQUAL PROMPTS" if sizes and max(sizes) > _PROMPT_GAP * min(sizes) else ""
    return f"{ratios[best].text('{:.2f}x'.format)} {best}{warning}"
