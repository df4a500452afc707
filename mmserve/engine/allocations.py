"""Counts the bytes that meta tensors would take on a GPU."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

_BLOCK_BYTES = 512  # torch's allocator rounds up to a multiple of this.


@dataclass
class Growth:
    """The bytes allocated during a measurement: at their peak, and still held at its end."""

    peak: int = 0
    kept: int = 0


class AllocationCounter(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._sizes: dict[int, int] = {}  # by the id of a storage, while it lives
        self._live = self._peak = 0

    @contextmanager
    def measure(self) -> Iterator[Growth]:
        """An inner measurement's peak is not part of the outer one's."""
        growth, start, outer_peak = Growth(), self._live, self._peak
        self._peak = start
        yield growth
        growth.peak, growth.kept = self._peak - start, self._live - start
        self._peak = max(outer_peak, self._live)

    def __torch_dispatch__(
        self, operation: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = operation(*args, **kwargs or {})
        for tensor in result if isinstance(result, tuple | list) else [result]:
            if isinstance(tensor, Tensor) and tensor.is_meta:
                storage = tensor.untyped_storage()
                if id(storage) not in self._sizes:
                    size = -(-storage.nbytes() // _BLOCK_BYTES) * _BLOCK_BYTES
                    self._sizes[id(storage)] = size
                    self._live += size
                    self._peak = max(self._peak, self._live)
                    weakref.finalize(storage, self._free, id(storage))
        return result

    def _free(self, key: int) -> None:
        self._live -= self._sizes.pop(key)
