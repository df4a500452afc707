"""Loads compiled grammars on threads, while the engine goes on stepping."""

import threading
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from mmserve.request import Grammar

if TYPE_CHECKING:
    from mmserve.grammar.matcher import Matcher, Vocabulary

_CACHE_BYTES = 256 * 2**20
_CACHE_ENTRIES = 256
_THREADS = 4  # a large grammar can take seconds, and small ones should not wait for it


class Loaded(NamedTuple):
    new_matcher: "Callable[[], Matcher]"
    num_bytes: int


class MatcherLoader:
    def __init__(self, vocabulary: list[bytes]) -> None:
        self._token_bytes = vocabulary
        self._threads = ThreadPoolExecutor(_THREADS, "mmserve-grammar")
        self._vocabulary: Vocabulary | None = None
        self._vocabulary_lock = threading.Lock()
        self._cache: OrderedDict[bytes, Future[Loaded]] = OrderedDict()  # longest unused first

    def load(self, grammar: Grammar) -> Future[Loaded]:
        """Requests with the same grammar get the same future."""
        loading = self._cache.get(grammar.key)
        if loading is None or _has_failed(loading):
            self._trim()
            loading = self._cache[grammar.key] = self._threads.submit(self._load, grammar)
        self._cache.move_to_end(grammar.key)
        return loading

    def _trim(self) -> None:
        total = sum(map(_num_bytes, self._cache.values()))
        while len(self._cache) >= _CACHE_ENTRIES or total > _CACHE_BYTES:
            total -= _num_bytes(self._cache.popitem(last=False)[1])

    def _load(self, grammar: Grammar) -> Loaded:
        # Not at the top: an engine that meets no grammar needs no xgrammar.
        from mmserve.grammar.matcher import Matcher, Vocabulary

        with self._vocabulary_lock:
            vocabulary = self._vocabulary = self._vocabulary or Vocabulary(self._token_bytes)
        compiled = vocabulary.load(grammar.data)
        return Loaded(partial(Matcher, vocabulary, compiled), compiled.memory_size_bytes)


def _has_failed(loading: Future[Loaded]) -> bool:
    return loading.done() and (loading.cancelled() or loading.exception() is not None)


def _num_bytes(loading: Future[Loaded]) -> int:
    return loading.result().num_bytes if loading.done() and not _has_failed(loading) else 0
