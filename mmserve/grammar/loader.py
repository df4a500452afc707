"""Loads compiled grammars on background threads, so that the engine keeps stepping."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from mmserve.bounded_cache import BoundedCache
from mmserve.request import Grammar

if TYPE_CHECKING:
    from mmserve.grammar.matcher import Matcher, Vocabulary

_CACHE_BYTES = 256 * 2**20
_CACHE_ENTRIES = 256
_THREADS = 4  # A large grammar can take seconds, and small ones should not wait for it.


class Loaded(NamedTuple):
    new_matcher: "Callable[[], Matcher]"
    num_bytes: int


class MatcherLoader:
    def __init__(self, vocabulary: list[bytes]) -> None:
        self._token_bytes = vocabulary
        self._threads = ThreadPoolExecutor(_THREADS, "mmserve-grammar")
        self._vocabulary: Vocabulary | None = None
        self._vocabulary_lock = threading.Lock()
        # A grammar's size is known only once it has loaded, so it enters the cache only then.
        self._in_flight: dict[bytes, Future[Loaded]] = {}
        self._cache: BoundedCache[Future[Loaded]] = BoundedCache(
            _CACHE_BYTES, _CACHE_ENTRIES, lambda future: future.result().num_bytes
        )
        self._cache_lock = threading.Lock()

    def load(self, grammar: Grammar) -> Future[Loaded]:
        """Requests with the same grammar get the same future. A failed load is tried again."""
        with self._cache_lock:
            future = self._cache.get(grammar.key) or self._in_flight.get(grammar.key)
            if future and not _has_failed(future):
                return future
            future = self._in_flight[grammar.key] = self._threads.submit(self._load, grammar)
        future.add_done_callback(partial(self._move_to_cache, grammar.key))
        return future

    def _move_to_cache(self, key: bytes, future: Future[Loaded]) -> None:
        with self._cache_lock:
            if self._in_flight.get(key) is future:  # A retry may have replaced it.
                del self._in_flight[key]
            if not _has_failed(future):
                self._cache.put(key, future)

    def _load(self, grammar: Grammar) -> Loaded:
        # Imported late, so that an engine that sees no grammar does not need xgrammar.
        from mmserve.grammar.matcher import Matcher, Vocabulary

        with self._vocabulary_lock:
            vocabulary = self._vocabulary = self._vocabulary or Vocabulary(self._token_bytes)
        compiled = vocabulary.load(grammar.data)
        return Loaded(partial(Matcher, vocabulary, compiled), compiled.memory_size_bytes)


def _has_failed(future: Future[Loaded]) -> bool:
    return future.done() and (future.cancelled() or future.exception() is not None)
