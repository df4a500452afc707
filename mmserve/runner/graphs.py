"""Records each stage of a step once, and replays it without Python."""

from collections.abc import Callable, Hashable
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor

T = TypeVar("T")


class Recorder(Protocol):
    def record(self, stage: Callable[[], T]) -> tuple[Callable[[], None], T]:
        """A replay of the stage's kernels on the same tensors, and the result that it fills."""


class CudaRecorder:
    def __init__(self) -> None:
        # One pool for all. A graph may overwrite the results of any that was recorded after it, so
        # a step must not replay it while it still needs those.
        self._pool = torch.cuda.graph_pool_handle()

    def record(self, stage: Callable[[], T]) -> tuple[Callable[[], None], T]:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool=self._pool, capture_error_mode="thread_local"):
            result = stage()
        return graph.replay, result


class Graphs:
    def __init__(self, recorder: Recorder, max_rows: int) -> None:
        self._recorder, self._max_rows = recorder, max_rows
        self._graphs: dict[Hashable, tuple[Callable[[], None], Any]] = {}
        self._buffers: dict[str, Tensor] = {}

    def keep(self, name: str, rows: Tensor) -> Tensor:
        """Copy rows to the buffer of this name, which all graphs share. Their own results would
        add up to a gigabyte. The first use of a name must be outside a recording.
        """
        if name not in self._buffers:
            self._buffers[name] = rows.new_empty(self._max_rows, *rows.shape[1:])
        return self._buffers[name][: len(rows)].copy_(rows)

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


def token_buckets(most: int) -> list[int]:
    """The padded sizes of a pass with prefills: steps of 32 to 256, then of a quarter at most."""
    buckets = [0]
    while buckets[-1] < most:
        buckets.append(buckets[-1] + max(32, 1 << max(0, buckets[-1].bit_length() - 3)))
    return buckets[1:]
