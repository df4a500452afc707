"""Times work on a device. On a GPU it replays a CUDA graph, to leave out launch overhead."""

import statistics
import time
from collections.abc import Callable, Sequence
from typing import TypeVar

import torch

from mmserve.check.scale import SCALES

Result = TypeVar("Result")
Data = TypeVar("Data")


def replayable(device: torch.device, work: Callable[[], Result]) -> Callable[[], Result]:
    """On a GPU, captures `work` in a CUDA graph. Every replay writes to the same result."""
    work()  # Kernels cannot compile during capture, so this warms them up.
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
        _synchronize(device)
        started = time.perf_counter()
        for _ in range(repeats):
            replay()
        _synchronize(device)
        return (time.perf_counter() - started) / repeats

    rounds, once = 3, timed(1)
    if once > 0.1:
        return once
    repeats = max(1, int(SCALES[device.type].timing_seconds / rounds / once))
    return statistics.median(timed(repeats) for _ in range(rounds))


def num_copies(device: torch.device, size: int) -> int:
    """How many copies of `size` bytes a timing must cycle through to miss the device's caches.

    A real step reads each weight and key only once, so a cached copy would flatter the kernel.
    """
    scale = SCALES[device.type]
    return min(scale.max_copies, -(-scale.uncached_bytes // size))


def seconds_each(
    device: torch.device, operation: Callable[[Data], object], copies: Sequence[Data]
) -> float:
    def work() -> None:
        for copy in copies:
            operation(copy)

    return median_seconds(device, work) / len(copies)


def memory_bandwidth(device: torch.device) -> float:
    """Returns the bytes a second of a plain read."""
    values = torch.ones(SCALES[device.type].uncached_bytes // 4, device=device)
    return values.nbytes / median_seconds(device, values.sum)


def _synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize()
