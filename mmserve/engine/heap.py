"""Makes glibc's allocator give freed memory back to the system. Elsewhere it does nothing."""

import ctypes
import platform

from mmserve.config import MIB

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from malloc.h
_glibc = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def limit_cached_memory() -> None:
    """Fix two thresholds that otherwise rise until each thread's heap keeps 64 MiB unused."""
    if _glibc:
        _glibc.mallopt(_M_MMAP_THRESHOLD, 8 * MIB)
        _glibc.mallopt(_M_TRIM_THRESHOLD, 16 * MIB)


def trim_heap() -> None:
    """Give back free pages, including those that lie between blocks in use."""
    if _glibc:
        _glibc.malloc_trim(0)
