"""Host memory for weights and the KV cache, which are read faster through 2 MiB pages."""

import contextlib
import math
import mmap

import torch
from torch import Tensor

_CHUNK_BYTES = 64 * 2**20
_SLOT_CHUNK_BYTES = 16 * 2**20
_HUGE_PAGE = 2 * 2**20
_CACHE_LINE = 64


def _new_chunk(size: int) -> Tensor:
    chunk = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    with contextlib.suppress(AttributeError, OSError):  # not every system has them
        chunk.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(chunk, dtype=torch.uint8)


class HugePages:
    """Cuts tensors from large chunks. A chunk is freed with the last of its tensors."""

    def __init__(self) -> None:
        self._free = torch.empty(0, dtype=torch.uint8)

    def empty(self, *shape: int, dtype: torch.dtype) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        if size >= len(self._free):
            self._free = _new_chunk(max(size, _CHUNK_BYTES))
        taken, self._free = self._free[:size], self._free[size + -size % _CACHE_LINE :]
        return taken.view(dtype).view(shape)


class SlotPages:
    """Cuts [slots, size] tensors whose slots share no page, so an unused one takes no memory."""

    def __init__(self) -> None:
        self._free = torch.empty(0, 0, dtype=torch.uint8)

    def empty(self, slots: int, size: int, dtype: torch.dtype) -> Tensor:
        size *= dtype.itemsize
        if slots != len(self._free) or size >= self._free.shape[1]:
            stride = max(size + -size % _HUGE_PAGE, _SLOT_CHUNK_BYTES)
            chunk = _new_chunk(slots * stride + _HUGE_PAGE)
            start = -chunk.data_ptr() % _HUGE_PAGE
            self._free = chunk[start : start + slots * stride].view(slots, stride)
        taken, self._free = self._free[:, :size], self._free[:, size + -size % _CACHE_LINE :]
        return taken.view(dtype)
