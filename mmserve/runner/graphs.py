"""Records each stage of a decoding step once, and replays it without Python."""

from collections.abc import Callable, Hashable
from typing import Any, Protocol, TypeVar

import torch

from mmserve.runner.orders import Group, Needs

T = TypeVar("T")


class Recorder(Protocol):
    def record(self, stage: Callable[[], T]) -> tuple[Callable[[], None], T]:
        """A replay of the stage's kernels on the same tensors, and the result that it fills."""


class CudaRecorder:
    def __init__(self) -> None:
        # One pool for all: a step's stages are recorded in order, and only one step runs at a time.
        self._pool = torch.cuda.graph_pool_handle()

    def record(self, stage: Callable[[], T]) -> tuple[Callable[[], None], T]:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool=self._pool, capture_error_mode="thread_local"):
            result = stage()
        return graph.replay, result


class Graphs:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._graphs: dict[Hashable, tuple[Callable[[], None], Any]] = {}

    def run(self, key: Hashable, stage: Callable[[], T]) -> T:
        if key not in self._graphs:
            self._graphs[key] = self._recorder.record(stage)
        replay, result = self._graphs[key]
        replay()
        return result  # type: ignore[no-any-return]


def padded_size(count: int) -> int:
    """1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, and on in steps of 32."""
    step = min(32, 1 << max(0, (count - 1).bit_length() - 2))
    return -(-count // step) * step


def padded(group: Group, dummy_row: int, longest: int) -> Group:
    """The group in one of few sizes and with one of few needs, so that few graphs serve all."""
    size, needs = padded_size(len(group.rows)), group.needs
    top = needs.top_logprobs and padded_size(needs.top_logprobs)
    needs = Needs(size if needs.steered else 0, needs.penalties, top, needs.grammar)
    return Group(group.rows + [dummy_row] * (size - len(group.rows)), longest, needs)
