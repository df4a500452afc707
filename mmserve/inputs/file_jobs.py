"""Runs the jobs that decode videos and PDFs within one budget, and caches their results."""

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from mmserve.bounded_cache import BoundedCache
from mmserve.config import MIB
from mmserve.cores import usable_cores
from mmserve.inputs.budget import Budget, SizeClass
from mmserve.inputs.context import PreprocessContext
from mmserve.inputs.pending_media import salted
from mmserve.vision.decode_pool import DecodePool
from mmserve.vision.preprocess import PreparedImage

File = bytes | str | Path  # A string is a data URL.

_CACHE_BYTES, _CACHE_ENTRIES = 256 * MIB, 64


class FileJobs:
    """It is thread-safe."""

    def __init__(self, timeout: float) -> None:
        self._pool = DecodePool(timeout)
        # These are kept apart from images, which one video would otherwise evict.
        self.cache: BoundedCache[Sequence[PreparedImage]] = BoundedCache(
            _CACHE_BYTES, _CACHE_ENTRIES, lambda prepared: sum(one.num_bytes for one in prepared)
        )
        # At least two, so that a file that hangs its decoder does not hold up the next.
        jobs = min(8, max(2, usable_cores() // 2))
        self._budget = Budget(SizeClass(4 * MIB, jobs), SizeClass(math.inf, jobs))
        # The memory for their resized pixels is held while they wait for a decoder. It is not the
        # images' budget, so that slow files cannot hold up photos.
        sizes = 16 * MIB, math.inf
        self.pixel_budget = Budget(*(SizeClass(size, capacity=64 * MIB * jobs) for size in sizes))

    @contextmanager
    def slot(self, file_bytes: int, ctx: PreprocessContext) -> Iterator[None]:
        ctx.move_to_waiting_budget()
        with ctx.hold_slot(self._budget, file_bytes):
            yield

    def run(
        self, function: str, file: File, *arguments: object, ctx: PreprocessContext
    ) -> "closing[Any]":
        """Gives an iterator of the job's results. The caller holds a slot."""
        return closing(self._pool.run(function, file, *arguments, check=ctx.check_cancelled))

    def load(
        self,
        key: Hashable | None,
        prepare: Callable[[], Sequence[PreparedImage]],
        file_bytes: int,
        salt: bytes,
        ctx: PreprocessContext,
    ) -> Sequence[PreparedImage]:
        with self.slot(file_bytes, ctx):
            # An earlier part, or another request, may have brought the same file.
            if cached := self.cache.get(key):
                return cached
            prepared = [salted(one, salt) for one in prepare()]
            if key:
                self.cache.put(key, prepared)
            return prepared

    def close(self) -> None:
        self._pool.close()


def file_size(file: File) -> int:
    """A data URL is taken to be plain base64."""
    if isinstance(file, str):
        return (len(file) - file.find(",") - 1 - file[-2:].count("=")) * 3 // 4
    return file.stat().st_size if isinstance(file, Path) else len(file)
