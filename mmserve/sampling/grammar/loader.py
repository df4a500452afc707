"""Loads compiled grammars in a thread, while the engine goes on stepping."""

from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import TYPE_CHECKING, Any

from mmserve.request import Grammar

if TYPE_CHECKING:
    from mmserve.sampling.grammar.matcher import Matcher, Vocabulary

_CACHE_BYTES = 256 * 2**20
_CACHE_ENTRIES = 256


class MatcherLoader:
    def __init__(self, vocabulary: list[bytes]) -> None:
        self._token_bytes = vocabulary
        self._thread = ThreadPoolExecutor(1, "mmserve-grammar")  # the only one to touch the rest
        self._vocabulary: Vocabulary | None = None
        self._cache: OrderedDict[bytes, tuple[Any, int]] = OrderedDict()  # with each one's size

    def load(self, grammar: Grammar) -> "Future[Callable[[], Matcher]]":
        return self._thread.submit(self._load, grammar)

    def _load(self, grammar: Grammar) -> "Callable[[], Matcher]":
        # Not at the top: an engine that meets no grammar needs no xgrammar.
        from mmserve.sampling.grammar.matcher import Matcher, Vocabulary

        self._vocabulary = self._vocabulary or Vocabulary(self._token_bytes)
        if grammar.key not in self._cache:
            compiled = self._vocabulary.load(grammar.data)
            self._cache[grammar.key] = compiled, compiled.memory_size_bytes
        self._cache.move_to_end(grammar.key)
        compiled, _ = self._cache[grammar.key]
        while (
            len(self._cache) > _CACHE_ENTRIES
            or sum(size for _, size in self._cache.values()) > _CACHE_BYTES
        ):
            self._cache.popitem(last=False)
        return partial(Matcher, self._vocabulary, compiled)
