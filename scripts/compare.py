"""Runs the same workloads against each contender, and prints mmserve's ratios to the best peer.

A name that starts with "mmserve" is ours, and any other is a peer. A name that contains "int8" or
"q8" has 8-bit weights, and such a peer is compared only with an 8-bit mmserve. The contenders take
turns in each round, so that drift affects them alike. Each figure is the median of all rounds,
saved ones included, with their range. Run it on an idle machine.
"""

import argparse
import asyncio
import contextlib
import json
import secrets
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from urllib.parse import urlsplit

from compare_servers import HOST, Server, read_servers, running
from compare_table import by_round, is_8_bit, is_ours, report
from compare_workloads import (
    GROUPS,
    LARGE_ONE_STREAM,
    TILES,
    WORKLOADS,
    Contender,
    headings,
    measure_server,
    one_round,
)

from mmserve.api.bench.client import Target
from mmserve.api.bench.command import read_sources, save
from mmserve.api.bench.options import BenchOptions
from mmserve.api.bench.results import Run, read_runs
from mmserve.check.machine import processor_name
from mmserve.config import ConfigError

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
ONE_TILE = {"do_image_splitting": False}


@dataclass(frozen=True)
class Entrant:
    name: str
    workloads: set[str]
    start: Callable[[], contextlib.AbstractContextManager[Contender]]  # for one turn
    against: str | None = None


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


@contextlib.contextmanager
def launched(server: Server) -> Iterator[Contender]:
    with running(server) as target:
        yield partial(measure_server, target)


def gather_entrants(
    args: argparse.Namespace, targets: list[Target], stack: contextlib.ExitStack
) -> list[Entrant]:
    asked = headings(args.workloads or ["one-tile"])
    servers = read_servers(args.servers, args.only, args.workloads) if args.servers else []
    for draft in args.serve:
        server = local_server(args.model, draft, args.mm_processor_kwargs)
        targets = [*targets, stack.enter_context(server)]
    always_up: list[tuple[str, Contender]] = [(t.name, partial(measure_server, t)) for t in targets]
    if args.transformers:
        from compare_transformers import TransformersBaseline

        baseline = TransformersBaseline(args.model, args.mm_processor_kwargs)
        always_up.append(("transformers", baseline.measure))
    return [
        *(Entrant(name, asked, partial(contextlib.nullcontext, each)) for name, each in always_up),
        *(Entrant(s.name, s.workloads, partial(launched, s), s.against) for s in servers),
    ]


def memory_floor(name: str) -> dict[str, float]:
    """In a process of its own, whose threads and memory are gone before the next workload."""
    script = Path(__file__).with_name("memory_floor.py")
    command = [sys.executable, script, "--quantization", "int8" if is_8_bit(name) else "none"]
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode:
        raise ConfigError(f"{name}: {script.name} failed\n{result.stderr}")
    return json.loads(result.stdout)


async def take_turn(
    entrant: Entrant,
    contender: Contender,
    workloads: set[str],
    args: argparse.Namespace,
    runs: list[Run],
) -> None:
    """What the table needs goes in each run's settings, where the format allows any key."""
    turn = secrets.token_hex(8)
    async for finished in one_round(contender, workloads, args.max_tokens):
        for run in finished:
            run.settings |= {"turn": turn, "against": entrant.against}
            # A server on another host may have another processor.
            if urlsplit(run.url).hostname in (None, HOST, "localhost", "::1"):
                run.settings["processor"] = processor_name()
                if run.dataset == LARGE_ONE_STREAM and is_ours(run.name):
                    run.settings["memory_floor"] = memory_floor(run.name)
        runs += finished
        save_whole(runs, args.json)


def save_whole(runs: list[Run], file: Path | None) -> None:
    """An interruption while writing must not cost the earlier rounds."""
    if file:
        draft = file.with_name(f"{file.name}.part")
        save(runs, BenchOptions(json=draft))
        draft.replace(file)


def measure_all(entrants: list[Entrant], args: argparse.Namespace, runs: list[Run]) -> list[str]:
    """Returns the failures. One does not end the run, which may have an hour to go."""
    failures = []
    for index in range(args.rounds):
        for entrant in entrants:
            saved = by_round(runs) if args.resume else {}
            due = {w for w in entrant.workloads if len(saved.get((w, entrant.name), ())) <= index}
            if not due:
                continue
            started = time.perf_counter()
            try:
                with entrant.start() as contender:
                    asyncio.run(take_turn(entrant, contender, due, args, runs))
            except ConfigError as error:
                failures.append(str(error))
                print(error, file=sys.stderr)
            names = ", ".join(name for name, heading in WORKLOADS.items() if heading in due)
            seconds = time.perf_counter() - started
            print(f"Round {index + 1}, {entrant.name} ({names}): {seconds:.0f} s", file=sys.stderr)
    return failures


def parse_arguments(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("sources", nargs="*", metavar="NAME=URL|FILE", help="running servers, or saved runs")
    add("--servers", type=Path, metavar="TOML", help="start each server of this file for its turn")
    add("--only", nargs="+", default=[], metavar="NAME", help="of those, only these")
    add("--serve", nargs="+", default=[], metavar="DRAFT", help="start mmserve with each --draft")
    add("--transformers", action="store_true", help="also time its `generate`, in float32")
    add("--model", default=MODEL, help="for --serve and --transformers (default: %(default)s)")
    add(
        "--mm-processor-kwargs",
        type=json.loads,
        metavar="JSON",
        help="for --serve and --transformers (default: one tile, for the default model)",
    )
    add(
        "--workloads",
        nargs="+",
        choices=[*WORKLOADS, *GROUPS],
        help="default: one-tile, or all that an entry of --servers lists",
    )
    add("--max-tokens", type=int, help="each answer's length (default: 128, and less at 2B)")
    add("--rounds", type=int, default=1, help="turns for each contender (default: %(default)s)")
    add("--json", type=Path, help="save the runs as they finish, to pass as FILE later")
    add("--resume", action="store_true", help="keep the runs in --json, and add what is missing")
    args = parser.parse_args(arguments)
    if not (args.sources or args.servers or args.serve or args.transformers):
        parser.error("give a server, a file, --servers, --serve or --transformers")
    if args.only and not args.servers:
        parser.error("--only needs --servers")
    if args.resume and not args.json:
        parser.error("--resume needs --json")
    if args.max_tokens is not None and args.max_tokens < 1:
        parser.error("--max-tokens must be positive")
    if args.transformers and TILES in headings(args.workloads or ()):
        parser.error("--transformers cannot run 17-tiles, which sets the splitting by request")
    if args.mm_processor_kwargs is None:
        args.mm_processor_kwargs = ONE_TILE if args.model == MODEL else {}
    return args


def main(arguments: list[str] | None = None) -> None:
    args = parse_arguments(arguments)
    BenchOptions(json=args.json)  # It refuses a bad path before any work is done.
    targets, runs = read_sources(args.sources)
    if args.resume and args.json.exists():
        runs = read_runs(args.json)  # These include the runs of the files given the first time.
    with contextlib.ExitStack() as stack:
        entrants = gather_entrants(args, targets, stack)
        try:
            failures = measure_all(entrants, args, runs)
        finally:
            if runs:
                print(report(runs))
                save_whole(runs, args.json)
    if failures:
        raise ConfigError("\n".join(["Some turns failed:", *(f.split("\n")[0] for f in failures)]))


if __name__ == "__main__":
    # The servers are in process groups of their own, so only unwinding stops them.
    for number in signal.SIGTERM, signal.SIGHUP:
        if signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, signal.default_int_handler)
    try:
        main()
    except ConfigError as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        sys.exit("interrupted")
