"""The pool of KV pages, which is also the prefix cache."""

from collections import OrderedDict
from collections.abc import Iterable


class PagePool:
    """Reference-counted pages. A freed page stays in the prefix cache until it is reused."""

    def __init__(self, num_pages: int, max_cached: int | None = None) -> None:
        """At most `max_cached` free pages stay in the prefix cache."""
        self.num_pages = num_pages
        self.num_ever_used = 0  # Pages are first used in order, so these are the lowest.
        self._max_cached = num_pages if max_cached is None else max_cached
        self._ref_counts = [0] * num_pages
        self._unkeyed = list(reversed(range(num_pages)))  # free, and not in the prefix cache
        self._evictable: OrderedDict[int, None] = OrderedDict()  # free and cached, in LRU order
        self._page_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}

    @property
    def num_free(self) -> int:
        return len(self._unkeyed) + len(self._evictable)

    def __contains__(self, key: bytes) -> bool:
        return key in self._page_of

    def lookup(self, keys: Iterable[bytes]) -> list[int]:
        """The pages of the longest cached prefix of these keys."""
        pages = []
        for key in keys:
            if key not in self._page_of:
                break
            pages.append(self._page_of[key])
        return pages

    def shortfall(self, num_new: int, cached: Iterable[int] = ()) -> int:
        """How many more pages would have to be free for `allocate` to succeed."""
        return max(0, num_new + sum(page in self._evictable for page in cached) - self.num_free)

    def num_unshared(self, pages: Iterable[int]) -> int:
        return sum(self._ref_counts[page] == 1 for page in pages)

    def allocate(self, num_new: int, cached: Iterable[int] = ()) -> list[int] | None:
        """Take the `cached` pages and `num_new` more. If too few are free, take none."""
        pages = list(cached)
        if self.shortfall(num_new, pages):
            return None
        for page in pages:
            self._evictable.pop(page, None)
        pages += [self._unkeyed.pop() if self._unkeyed else self._evict() for _ in range(num_new)]
        for page in pages:
            self._ref_counts[page] += 1
        if num_new:
            self.num_ever_used = max(self.num_ever_used, max(pages) + 1)
        return pages

    def free(self, pages: list[int]) -> None:
        # The last page is evicted first, since a page is useless without those before it.
        for page in reversed(pages):
            self._ref_counts[page] -= 1
            if self._ref_counts[page]:
                continue
            if page in self._key_of:
                self._evictable[page] = None
            else:
                self._unkeyed.append(page)
        while len(self._evictable) > self._max_cached:
            self._unkeyed.append(self._evict())  # It is then reused before any untouched page.

    def publish(self, page: int, key: bytes) -> None:
        """Add a full page to the prefix cache, unless another page already has this key."""
        if key not in self._page_of:
            self._page_of[key], self._key_of[page] = page, key

    def touch(self, key: bytes) -> int | None:
        """The page with this key, if there is one. It becomes the last to be evicted."""
        page = self._page_of.get(key)
        if page is not None and page in self._evictable:
            self._evictable.move_to_end(page)
        return page

    def discard(self, key: bytes) -> None:
        """Take a free page out of the prefix cache, so that it is reused first."""
        page = self._page_of.get(key)
        if page is not None and page in self._evictable:
            del self._evictable[page], self._page_of[key], self._key_of[page]
            self._unkeyed.append(page)

    def reset_prefix_cache(self) -> None:
        self._unkeyed += self._evictable
        self._evictable.clear()
        self._page_of.clear()
        self._key_of.clear()

    def _evict(self) -> int:
        page, _ = self._evictable.popitem(last=False)
        del self._page_of[self._key_of.pop(page)]
        return page
