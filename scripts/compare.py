"""Runs four workloads against each server in turn, and prints mmserve's ratios to the best peer.

A name that starts with "mmserve" is ours, and any other is a peer. A name with "int8" or "q8" in it
has 8-bit weights, and only such a server of ours is compared with such a peer. Each figure is the
median of all the rounds, saved ones included. Run it on an idle machine.
"""

import argparse
import asyncio
import random
import secrets
import statistics
import sys
from collections import defaultdict
from collections.abc import AsyncIterator
from dataclasses import replace
from pathlib import Path

from mmserve.api.bench.client import Target, connect
from mmserve.api.bench.command import read_sources, save
from mmserve.api.bench.data import BUNDLED, DESCRIBE, Dataset, about_picture, load_dataset
from mmserve.api.bench.measure import measure, warm_up
from mmserve.api.bench.options import BenchOptions, Load
from mmserve.api.bench.pictures import Picture
from mmserve.api.bench.results import Run
from mmserve.api.bench.table import aligned, number
from mmserve.config import ConfigError

ONE_STREAM = "One stream, cached picture, tok/s"
MANY_STREAMS = "32 streams, tok/s"
FIRST_TOKEN = "First token for a new image, s"
ARENA = "Arena, 4 at a time, tok/s"
WORKLOADS = (ONE_STREAM, MANY_STREAMS, FIRST_TOKEN, ARENA)
PHOTOS = ("astronaut.png", "coffee.png", "rocket.jpg")
# Every server writes the same number of tokens, whatever its answers are.
OPTIONS = BenchOptions(ignore_eos=True, max_tokens=128)


def stories() -> Dataset:
    """The numbers keep one round's prompts out of the last one's cache."""
    prompts = (f"Story {n}: a sea voyage." for n in random.sample(range(10_000, 100_000), 32))
    turns = ({"role": "user", "content": [{"type": "text", "text": text}]} for text in prompts)
    return Dataset(MANY_STREAMS, [{"messages": [turn]} for turn in turns])


async def one_round(target: Target) -> AsyncIterator[Run]:
    arena, cache_buster = replace(load_dataset(None, 8, seed=0), name=ARENA), secrets.token_hex()
    async with (
        connect(target, OPTIONS) as whole,
        connect(target, replace(OPTIONS, max_tokens=1)) as first,
        connect(target, replace(OPTIONS, max_tokens=4)) as short,
    ):
        await warm_up(short, arena, cache_buster)
        await measure(short, stories(), Load(), cache_buster)
        for photo in PHOTOS:
            samples = [about_picture(Picture(BUNDLED / "photos" / photo, photo), DESCRIBE)]
            # Back to back, since some servers remember only the last picture.
            yield await measure(first, Dataset(FIRST_TOKEN, samples), Load(), cache_buster + photo)
            yield await measure(whole, Dataset(ONE_STREAM, samples), Load(), cache_buster + photo)
        yield await measure(whole, stories(), Load(), cache_buster)
        yield await measure(whole, arena, Load(max_concurrency=4), cache_buster)


async def measure_all(targets: list[Target], rounds: int, runs: list[Run]) -> None:
    for target in targets * rounds:
        async for run in one_round(target):
            wanted = run.settings["max_tokens"]
            for request in run.requests:
                if request.error or request.tokens != wanted:
                    problem = request.error or f"{request.tokens} tokens, not {wanted}"
                    raise ConfigError(f"{run.name}, {run.dataset}: {problem!r}")
            runs.append(run)


def is_8_bit(name: str) -> bool:
    return "int8" in name or "q8" in name


def report(runs: list[Run]) -> str:
    values: defaultdict[str, defaultdict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for run in runs:
        is_wait, figures = run.dataset == FIRST_TOKEN, run.figures
        values[run.name][run.dataset].append(
            figures.ttft.p50 if is_wait and figures.ttft else figures.tokens_per_second
        )
    medians = {
        name: {workload: statistics.median(own[workload]) for workload in WORKLOADS}
        for name, own in values.items()
        if own.keys() >= set(WORKLOADS)
    }
    table = [["", *WORKLOADS]]
    table += [[name, *map(number, own.values())] for name, own in medians.items()]
    ours = [name for name in medians if name.startswith("mmserve")]
    for name in ours:
        peers = {
            peer: figures
            for peer, figures in medians.items()
            if peer not in ours and (is_8_bit(name) or not is_8_bit(peer))
        }
        if peers:
            cells = (lead(workload, medians[name][workload], peers) for workload in WORKLOADS)
            table.append([f"{name} over the best peer", *cells])
    return aligned(table)


def lead(workload: str, ours: float, peers: dict[str, dict[str, float]]) -> str:
    power = -1 if workload == FIRST_TOKEN else 1
    ratio, best = min(((ours / theirs[workload]) ** power, peer) for peer, theirs in peers.items())
    return f"{ratio:.2f}x {best}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sources", nargs="+", metavar="NAME=URL|FILE")
    parser.add_argument("--rounds", type=int, default=1, help="the servers take turns")
    parser.add_argument("--json", type=Path, help="save the runs, to pass as FILE later")
    args = parser.parse_args()
    output = BenchOptions(json=args.json)
    targets, runs = read_sources(args.sources)
    try:
        asyncio.run(measure_all(targets, args.rounds, runs))
    finally:
        if runs:
            print(report(runs))
            save(runs, output)


if __name__ == "__main__":
    try:
        main()
    except ConfigError as error:
        sys.exit(str(error))
