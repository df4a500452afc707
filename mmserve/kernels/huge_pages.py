"""Host memory for weights and the KV cache, which are read faster through 2 MiB pages."""

import contextlib
import math
import mmap

import torch
from torch import Tensor

_CHUNK_BYTES = 64 * 2**20
_CACHE_LINE = 64


class HugePages:
    """Cuts tensors from large chunks. A chunk is freed with the last of its tensors."""

    def __init__(self) -> None:
        self._free = torch.empty(0, dtype=torch.uint8)

    def empty(self, *shape: int, dtype: torch.dtype) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        if size >= len(self._free):
            chunk = mmap.mmap(-1, max(size, _CHUNK_BYTES), flags=mmap.MAP_PRIVATE)
            with contextlib.suppress(AttributeError, OSError):  # not every system has them
                chunk.madvise(mmap.MADV_HUGEPAGE)
            self._free = torch.frombuffer(chunk, dtype=torch.uint8)
        taken, self._free = self._free[:size], self._free[size + -size % _CACHE_LINE :]
        return taken.view(dtype).view(shape)
