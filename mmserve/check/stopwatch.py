"""Replays and times device work, with no launch cost on a GPU."""

import statistics
import time
from collections.abc import Callable, Sequence
from typing import TypeVar

import torch

from mmserve.check.scale import SCALES

Result = TypeVar("Result")
Data = TypeVar("Data")


def replayable(device: torch.device, work: Callable[[], Result]) -> Callable[[], Result]:
    """On a GPU, `work` as a CUDA graph, whose every replay fills the same result."""
    work()  # compiles, which a capture cannot
    if device.type != "cuda":
        return work
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = work()

    def replay() -> Result:
        graph.replay()
        return result

    return replay


def median_seconds(device: torch.device, work: Callable[[], object]) -> float:
    replay = replayable(device, work)

    def timed(repeats: int) -> float:
        _wait_for(device)
        started = time.perf_counter()
        for _ in range(repeats):
            replay()
        _wait_for(device)
        return (time.perf_counter() - started) / repeats

    rounds, once = 3, timed(1)
    if once > 0.1:
        return once
    repeats = max(1, int(SCALES[device.type].timing_seconds / rounds / once))
    return statistics.median(timed(repeats) for _ in range(rounds))


def num_copies(device: torch.device, size: int) -> int:
    """A step reads each weight and key once, so a timing takes turns among copies of them."""
    scale = SCALES[device.type]
    return min(scale.most_copies, -(-scale.uncached_bytes // size))


def seconds_each(
    device: torch.device, operation: Callable[[Data], object], copies: Sequence[Data]
) -> float:
    def work() -> None:
        for copy in copies:
            operation(copy)

    return median_seconds(device, work) / len(copies)


def memory_bandwidth(device: torch.device) -> float:
    """Bytes a second, in a plain read."""
    values = torch.ones(SCALES[device.type].uncached_bytes // 4, device=device)
    return values.nbytes / median_seconds(device, values.sum)


def _wait_for(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize()
