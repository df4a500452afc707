"""The pool of KV pages, which is also the prefix cache."""

from collections import OrderedDict
from collections.abc import Iterable


class PagePool:
    """A page that nobody holds keeps its key, and can be found again, until the pool needs it."""

    def __init__(self, num_pages: int) -> None:
        self.num_pages = num_pages
        self._holders = [0] * num_pages
        self._blank = list(reversed(range(num_pages)))
        self._evictable: OrderedDict[int, None] = OrderedDict()  # longest unused first
        self._page_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}

    @property
    def num_free(self) -> int:
        return len(self._blank) + len(self._evictable)

    def lookup(self, keys: Iterable[bytes]) -> list[int]:
        """The pages of the leading keys that are cached."""
        pages = []
        for key in keys:
            if key not in self._page_of:
                break
            pages.append(self._page_of[key])
        return pages

    def shortfall(self, num_new: int, cached: Iterable[int] = ()) -> int:
        """How many more pages would have to be free for `acquire`."""
        return max(0, num_new + sum(page in self._evictable for page in cached) - self.num_free)

    def num_unshared(self, pages: Iterable[int]) -> int:
        return sum(self._holders[page] == 1 for page in pages)

    def acquire(self, num_new: int, cached: Iterable[int] = ()) -> list[int] | None:
        """Hold the `cached` pages and `num_new` more, or nothing if there are too few."""
        pages = list(cached)
        if self.shortfall(num_new, pages):
            return None
        for page in pages:
            self._evictable.pop(page, None)
        pages += [self._blank.pop() if self._blank else self._evict() for _ in range(num_new)]
        for page in pages:
            self._holders[page] += 1
        return pages

    def release(self, pages: list[int]) -> None:
        # Last page first: a prefix is of use without its continuation, but not the reverse.
        for page in reversed(pages):
            self._holders[page] -= 1
            if self._holders[page]:
                continue
            if page in self._key_of:
                self._evictable[page] = None
            else:
                self._blank.append(page)

    def publish(self, page: int, key: bytes) -> None:
        """Make a full page findable, unless another already has its content."""
        if key not in self._page_of:
            self._page_of[key], self._key_of[page] = page, key

    def forget_keys(self) -> None:
        self._blank += self._evictable
        self._evictable.clear()
        self._page_of.clear()
        self._key_of.clear()

    def _evict(self) -> int:
        page, _ = self._evictable.popitem(last=False)
        del self._page_of[self._key_of.pop(page)]
        return page
