"""Touches a CPU's KV pool ahead of its use, while the engine is idle.

The system gives the pool its memory at the first write, and has to clear it then, which stalls a
step. Touching all of it at the start would take gigabytes that a quiet server never needs.
"""

from mmserve.config import MIB, PAGE_SIZE
from mmserve.kernels.interface import KVCache
from mmserve.scheduler.pages import PagePool

_TOKENS_AHEAD, _BYTES_AHEAD = 8192, 256 * MIB  # whichever is less
_PAGES_AT_ONCE = 16  # few, so that a request that arrives meanwhile hardly waits


class Prefaulter:
    def __init__(self, cache: KVCache, pool: PagePool) -> None:
        self._cache, self._pool, self._num_touched = cache, pool, 0
        page_bytes = max(1, 2 * cache.keys[:, 0].nbytes)
        ahead = min(_TOKENS_AHEAD // PAGE_SIZE, _BYTES_AHEAD // page_bytes)
        self._pages_ahead = ahead if cache.keys.is_cpu else 0

    def touch_more(self) -> bool:
        """Touch a few pages that have never been used. False if enough are ready already."""
        first = max(self._num_touched, self._pool.num_ever_used)
        goal = min(self._pool.num_ever_used + self._pages_ahead, self._pool.num_pages)
        if first >= goal:
            return False
        self._num_touched = min(goal, first + _PAGES_AT_ONCE)
        for tensor in (self._cache.keys, self._cache.values):
            tensor[:, first : self._num_touched].zero_()
        return True
