"""Follows a compiled grammar token by token. Only this and the compiler's process use xgrammar."""

import math
import time
import zlib
from collections.abc import Collection, Iterator
from contextlib import contextmanager

import numpy as np
import xgrammar
from numpy.typing import NDArray

from mmserve.finish import GrammarState

# An ambiguous grammar gets slower with each token, and every other request waits for its masks.
# It is cut off past this much processor time, which is more than it takes to try every token.
_SECONDS_AT_FIRST = 2.0
_SECONDS_PER_MASK, _SECONDS_PER_MASK_BIT = 0.01, 1e-6


class Vocabulary:
    def __init__(self, token_bytes: list[bytes]) -> None:
        """A token with no bytes is never allowed as text."""
        self.has_text = np.array([bool(data) for data in token_bytes])
        # One more token stands for "the text may end here": each request has its own stop ids.
        self.info = xgrammar.TokenizerInfo([*token_bytes, b""], stop_token_ids=[len(token_bytes)])

    def load(self, data: bytes) -> xgrammar.CompiledGrammar:
        return xgrammar.CompiledGrammar.deserialize_json(zlib.decompress(data).decode(), self.info)


class Matcher:
    """One choice's place in its grammar. It only ever moves forward: the runner follows the
    accepted path of a draft tree node by node, so each gets the mask of its own path.
    """

    def __init__(self, vocabulary: Vocabulary, grammar: xgrammar.CompiledGrammar) -> None:
        self._has_text = vocabulary.has_text
        self._matcher = xgrammar.GrammarMatcher(grammar)
        self._bits = np.zeros((1, len(self._has_text) // 32 + 1), np.int32)
        self._seconds_left = _SECONDS_AT_FIRST
        self._next: NDArray[np.bool_] | None = None  # the tokens that can follow as text
        self._may_end = False

    def allowed(self, stop_ids: Collection[int], banned: Collection[int]) -> NDArray[np.bool_]:
        """Which tokens may come next. `banned` gives way where the grammar has no other token."""
        if self._next is None:
            self.look_ahead()
        assert self._next is not None
        allowed = self._next.copy()
        allowed[list(stop_ids)] |= self._may_end
        allowed[list(banned)] = False
        return allowed if allowed.any() else self._next

    def rules_out(self, token_id: int) -> bool:
        """Check a sampled token, and take it out of the mask if the mask was wrong to allow it.

        xgrammar's masks allow too much inside a long counted repeat, such as a minLength of 200.
        """
        if self._next is None or not self._next[token_id]:
            return False
        with self._guarded():
            if self._matcher.accept_token(token_id):
                self._matcher.rollback(1)
            else:
                self._next[token_id] = False
        return not self._next[token_id]

    def advance(self, token_id: int) -> GrammarState:
        self._seconds_left += _SECONDS_PER_MASK + _SECONDS_PER_MASK_BIT * len(self._has_text)
        return self.look_ahead(token_id)

    def look_ahead(self, after_token_id: int | None = None) -> GrammarState:
        self._bits[:] = 0
        with self._guarded():
            if after_token_id is None or self._accept(after_token_id):
                self._matcher.fill_next_token_bitmask(self._bits)
        bits = np.unpackbits(self._bits.view(np.uint8), bitorder="little").view(np.bool_)
        size = len(self._has_text)
        self._next, self._may_end = bits[:size] & self._has_text, bool(bits[size])
        if self._next.any():
            return "open" if self._seconds_left > 0 else "too slow"
        return "finished" if self._may_end else "stuck"

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        started = time.thread_time()
        try:
            yield
        except Exception:  # this choice's trouble must not become the engine's
            self._seconds_left = -math.inf
        self._seconds_left -= time.thread_time() - started

    def _accept(self, token_id: int) -> bool:
        # Given a stop token, xgrammar would refuse it too, but with a warning in the log.
        return bool(self._has_text[token_id]) and self._matcher.accept_token(token_id)
