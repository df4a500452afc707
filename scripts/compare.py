"""Runs the same workloads against each contender, and prints mmserve's ratios to the best peer.

A name that starts with "mmserve" is ours, and any other is a peer. A name that contains "int8" or
"q8" has 8-bit weights, and such a peer is compared only with an 8-bit mmserve. The contenders take
turns in each round, so that drift affects them alike. Each figure is the median of all rounds,
saved ones included. Run it on an idle machine.
"""

import argparse
import asyncio
import contextlib
import json
import statistics
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from compare_workloads import (
    DEFAULT_WORKLOADS,
    FIRST_TOKEN,
    ONE_STREAM,
    WORKLOADS,
    Contender,
    measure_server,
    one_round,
)

from mmserve.api.bench.client import Target
from mmserve.api.bench.command import read_sources, save
from mmserve.api.bench.options import BenchOptions
from mmserve.api.bench.results import Run
from mmserve.api.bench.table import aligned, number
from mmserve.config import ConfigError

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
ONE_TILE = {"do_image_splitting": False}
TOKENS_PER_STEP = "Cached picture, tok/step"

Figures = dict[str, float]  # by column heading


@contextlib.contextmanager
def local_server(model: str, draft: str, processor_kwargs: dict[str, object]) -> Iterator[Target]:
    # Imported late, so that comparing servers by URL does not need the dev extra.
    sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
    from soak import resident_mib

    from support.server import running_server

    name, started = f"mmserve --draft {draft}", time.perf_counter()
    flags = ("--draft", draft, "--mm-processor-kwargs", json.dumps(processor_kwargs))
    with running_server(model, *flags) as server:
        seconds, gib = time.perf_counter() - started, resident_mib(server) / 1024
        print(f"{name}: ready in {seconds:.1f} s, {gib:.2f} GiB resident", flush=True)
        yield Target(name, server.url)


async def measure_all(
    contenders: list[Contender], args: argparse.Namespace, runs: list[Run]
) -> None:
    workloads = {WORKLOADS[name] for name in args.workloads}
    for contender in contenders * args.rounds:
        async for run in one_round(contender, workloads, args.max_tokens):
            runs.append(run)


def medians(runs: list[Run]) -> dict[str, Figures]:
    values: defaultdict[str, defaultdict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for run in runs:
        figures, own = run.figures, values[run.name]
        is_latency = run.dataset == FIRST_TOKEN
        own[run.dataset].append(
            figures.ttft.p50 if is_latency and figures.ttft else figures.tokens_per_second
        )
        if run.dataset == ONE_STREAM and is_ours(run.name) and figures.tokens_per_step:
            own[TOKENS_PER_STEP].append(figures.tokens_per_step)
    return {
        name: {column: statistics.median(samples) for column, samples in own.items()}
        for name, own in values.items()
    }


def is_ours(name: str) -> bool:
    return name.startswith("mmserve")


def is_8_bit(name: str) -> bool:
    return "int8" in name or "q8" in name


def report(runs: list[Run]) -> str:
    results = medians(runs)
    measured = {column for figures in results.values() for column in figures}
    columns = [column for column in (*WORKLOADS.values(), TOKENS_PER_STEP) if column in measured]
    table = [["", *columns]]
    table += [[name, *(number(own.get(c)) for c in columns)] for name, own in results.items()]
    for name in filter(is_ours, results):
        peers = {
            peer: figures
            for peer, figures in results.items()
            if not is_ours(peer) and (is_8_bit(name) or not is_8_bit(peer))
        }
        if peers:
            cells = (speedup(column, results[name], peers) for column in columns)
            table.append([f"{name} over the best peer", *cells])
    return aligned(table)


def speedup(column: str, ours: Figures, peers: dict[str, Figures]) -> str:
    power = -1 if column == FIRST_TOKEN else 1
    ratios = [
        ((ours[column] / theirs[column]) ** power, peer)
        for peer, theirs in peers.items()
        if column in ours and column in theirs
    ]
    return "{:.2f}x {}".format(*min(ratios)) if ratios else "-"


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("sources", nargs="*", metavar="NAME=URL|FILE", help="running servers, or saved runs")
    add("--serve", nargs="+", default=[], metavar="DRAFT", help="start mmserve with each --draft")
    add("--transformers", action="store_true", help="also time its `generate`, in float32")
    add("--model", default=MODEL, help="for --serve and --transformers (default: %(default)s)")
    add(
        "--mm-processor-kwargs",
        type=json.loads,
        metavar="JSON",
        help="for --serve and --transformers (default: one tile, for the default model)",
    )
    add("--workloads", nargs="+", choices=WORKLOADS, default=DEFAULT_WORKLOADS)
    add("--max-tokens", type=int, default=128, help="each answer's length (default: %(default)s)")
    add("--rounds", type=int, default=1, help="turns for each contender (default: %(default)s)")
    add("--json", type=Path, help="save the runs, to pass as FILE later")
    args = parser.parse_args()
    if not (args.sources or args.serve or args.transformers):
        parser.error("give a server, a file, --serve or --transformers")
    if args.mm_processor_kwargs is None:
        args.mm_processor_kwargs = ONE_TILE if args.model == MODEL else {}
    return args


def main() -> None:
    args = parse_arguments()
    output = BenchOptions(json=args.json, max_tokens=args.max_tokens)
    targets, runs = read_sources(args.sources)
    with contextlib.ExitStack() as stack:
        for draft in args.serve:
            server = local_server(args.model, draft, args.mm_processor_kwargs)
            targets.append(stack.enter_context(server))
        contenders: list[Contender] = [partial(measure_server, target) for target in targets]
        if args.transformers:
            from compare_transformers import TransformersBaseline

            contenders.append(TransformersBaseline(args.model, args.mm_processor_kwargs).measure)
        try:
            asyncio.run(measure_all(contenders, args, runs))
        finally:
            if runs:
                print(report(runs))
                save(runs, output)


if __name__ == "__main__":
    try:
        main()
    except ConfigError as error:
        sys.exit(str(error))
