"""Captures each stage of a step in a CUDA graph, which is then replayed without Python."""

from collections.abc import Callable, Hashable
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor

T = TypeVar("T")


class GraphCapturer(Protocol):
    def capture(self, stage: Callable[[], T]) -> tuple[Callable[[], None], T]:
        """Returns a function that replays the stage on the same tensors, and the stage's result."""


class CudaGraphCapturer:
    def __init__(self) -> None:
        # All graphs share one memory pool. A graph may therefore overwrite the results of any that
        # was captured after it, and a step must not replay it while it still needs those.
        self._pool = torch.cuda.graph_pool_handle()

    def capture(self, stage: Callable[[], T]) -> tuple[Callable[[], None], T]:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool=self._pool, capture_error_mode="thread_local"):
            result = stage()
        return graph.replay, result


class Graphs:
    def __init__(self, capturer: GraphCapturer, max_tokens: int) -> None:
        self._capturer, self._max_tokens = capturer, max_tokens
        self._graphs: dict[Hashable, tuple[Callable[[], None], Any]] = {}
        self._buffers: dict[str, Tensor] = {}

    def to_buffer(self, name: str, values: Tensor) -> Tensor:
        """Copy [tokens, ...] values to the static buffer of this name, which all graphs share.

        If each graph kept its own results, they would add up to a gigabyte. The first use of a
        name allocates the buffer, so it must be outside a capture.
        """
        if name not in self._buffers:
            self._buffers[name] = values.new_empty(self._max_tokens, *values.shape[1:])
        return self._buffers[name][: len(values)].copy_(values)

    def run(self, key: Hashable, stage: Callable[[], T]) -> T:
        if key not in self._graphs:
            self._graphs[key] = self._capturer.capture(stage)
        replay, result = self._graphs[key]
        replay()
        return result  # type: ignore[no-any-return]


def padded_size(batch_size: int) -> int:
    """Rounds up to 1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, or a multiple of 32."""
    multiple = min(32, 1 << max(0, (batch_size - 1).bit_length() - 2))
    return -(-batch_size // multiple) * multiple


def token_buckets(max_tokens: int) -> list[int]:
    """The padded token counts of batches with prefills.

    They are 32 apart up to 256. After that, each is at most a quarter more than the one before.
    """
    buckets = [0]
    while buckets[-1] < max_tokens:
        buckets.append(buckets[-1] + max(32, 1 << max(0, buckets[-1].bit_length() - 3)))
    return buckets[1:]
