"""Lets the kernels' host code run on meta tensors, where it allocates and launches nothing."""

from collections.abc import Iterator
from contextlib import contextmanager

from triton.runtime.jit import KernelInterface


@contextmanager
def launches_skipped() -> Iterator[None]:
    """This affects every thread, so only start-up may use it. A flag would slow each launch."""
    launcher = KernelInterface.__getitem__
    KernelInterface.__getitem__ = lambda kernel, grid: lambda *arguments, **options: None
    try:
        yield
    finally:
        KernelInterface.__getitem__ = launcher
