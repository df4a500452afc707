"""An LRU cache that bounds both the size of its values and their number."""

import threading
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Generic, TypeVar

if TYPE_CHECKING:
    from cachetools import LRUCache

Value = TypeVar("Value")


class BoundedCache(Generic[Value]):
    """Thread-safe. A value that is larger than the whole cache is not stored."""

    def __init__(self, max_bytes: int, max_entries: int, size_of: Callable[[Value], int]) -> None:
        self._max_bytes, self._max_entries, self._size_of = max_bytes, max_entries, size_of
        self._entries: LRUCache[Hashable, Value] | None = None
        self._lock = threading.Lock()

    def get(self, key: Hashable) -> Value | None:
        with self._lock:
            return self._entries.get(key) if self._entries else None

    def put(self, key: Hashable, value: Value) -> None:
        with self._lock:
            if self._entries is None:
                # Imported late, so that an engine that sees no grammar does not need cachetools.
                from cachetools import LRUCache

                self._entries = LRUCache(self._max_bytes, self._size_of)
            if self._size_of(value) <= self._max_bytes:
                self._entries[key] = value
            if len(self._entries) > self._max_entries:
                self._entries.popitem()

    def pop(self, key: Hashable) -> Value | None:
        with self._lock:
            return self._entries.pop(key, None) if self._entries else None

    def clear(self) -> None:
        with self._lock:
            self._entries = None
