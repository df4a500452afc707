"""Follows a compiled grammar token by token. Only this and the compiler's process use xgrammar."""

import math
import time
import zlib
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import xgrammar
from numpy.typing import NDArray

from mmserve.finish import GrammarState

# An ambiguous grammar gets slower with each token, and every other request waits for its masks.
# It is cut off past this much processor time, which is more than it takes to try every token.
_SECONDS_AT_FIRST = 2.0
_SECONDS_PER_MASK, _SECONDS_PER_MASK_BIT = 0.01, 1e-6

Bitmask = NDArray[np.int32]  # token t is bit t % 32 of word t // 32
Drafts = tuple[int, ...]  # the tokens on a path down a draft tree, after its root


class Vocabulary:
    def __init__(self, token_bytes: list[bytes]) -> None:
        """A token with no bytes is never allowed as text."""
        self.size = len(token_bytes)
        has_text = np.zeros(32 * (self.size // 32 + 1), np.bool_)
        has_text[: self.size] = [bool(data) for data in token_bytes]
        self.has_text = np.packbits(has_text, bitorder="little").view(np.int32)
        # One more token stands for "the text may end here": each request has its own stop ids.
        self.info = xgrammar.TokenizerInfo([*token_bytes, b""], stop_token_ids=[len(token_bytes)])

    def compile(self, structural_tag: str) -> xgrammar.CompiledGrammar:
        compiler = xgrammar.GrammarCompiler(self.info, max_threads=1, cache_enabled=False)
        return compiler.compile_structural_tag(structural_tag)

    def load(self, data: bytes) -> xgrammar.CompiledGrammar:
        """From a serialised grammar, or from the structural tag of one that has many rules."""
        text = zlib.decompress(data).decode()
        if text.startswith('{"type": "structural_tag"'):
            return self.compile(text)
        return xgrammar.CompiledGrammar.deserialize_json(text, self.info)


@dataclass(frozen=True)
class _Choices:
    text: Bitmask  # the tokens that can follow as text
    may_end: bool


class Matcher:
    """One choice's place in its grammar, and the masks that it has made from there on."""

    def __init__(self, vocabulary: Vocabulary, grammar: xgrammar.CompiledGrammar) -> None:
        self._vocabulary = vocabulary
        self._matcher = xgrammar.GrammarMatcher(grammar)
        self._seconds_left, self._recent_seconds = _SECONDS_AT_FIRST, 0.0
        self._choices: dict[Drafts, _Choices] = {}

    def bitmask(
        self, stop_ids: Collection[int], banned: Collection[int], drafts: Drafts = ()
    ) -> Bitmask:
        """Which tokens may come next, or after explored drafts.

        `banned` gives way where the grammar has no other token.
        """
        choices = self._choices_after(drafts)
        started, allowed = time.thread_time(), choices.text.copy()
        if choices.may_end:
            np.bitwise_or.at(allowed, *_words_and_bits(stop_ids))
        _clear(allowed, banned)
        self._recent_seconds += time.thread_time() - started  # there may be thousands of stop ids
        return allowed if allowed.any() else choices.text

    def allowed(self, stop_ids: Collection[int], banned: Collection[int]) -> NDArray[np.bool_]:
        """`bitmask`, with a boolean for each token."""
        data = self.bitmask(stop_ids, banned).view(np.uint8)
        return np.unpackbits(data, count=self._vocabulary.size, bitorder="little").view(np.bool_)

    def explore(self, paths: Collection[Drafts], start: Drafts = ()) -> list[Drafts]:
        """Make the masks after each path that the grammar allows, and return those paths."""
        text, explored = self._choices_after(start).text, [start]
        for path in paths:
            if path and path[:-1] == start and _has(text, path[-1]) and self._accept(path[-1]):
                explored += self.explore(paths, path)
                self._take_back()
        return explored

    def rules_out(self, token_id: int) -> bool:
        """Check a sampled token, and take it out of the mask if the mask was wrong to allow it.

        xgrammar's masks allow too much inside a long counted repeat, such as a minLength of 200.
        """
        text = self._choices_after(()).text
        if not _has(text, token_id):
            return False
        if self._accept(token_id):
            self._take_back()
            return False
        _clear(text, [token_id])
        return True

    def advance(self, token_id: int) -> GrammarState:
        ahead = self._choices.items()
        self._choices = {path[1:]: choices for path, choices in ahead if path[:1] == (token_id,)}
        if not self._accept(token_id):
            self._choices = {(): _Choices(np.zeros_like(self._vocabulary.has_text), False)}
        return self.look_ahead()

    def look_ahead(self) -> GrammarState:
        choices = self._choices_after(())
        if choices.text.any():
            return "open" if self._seconds_left > 0 else "too slow"
        return "finished" if choices.may_end else "stuck"

    def take_seconds(self) -> float:
        """The processor time that it has used since the last call."""
        seconds, self._recent_seconds = self._recent_seconds, 0.0
        return seconds

    def _choices_after(self, drafts: Drafts) -> _Choices:
        """Unless they are known, the matcher must have just accepted these drafts."""
        if drafts not in self._choices:
            has_text, size = self._vocabulary.has_text, self._vocabulary.size
            self._seconds_left += _SECONDS_PER_MASK + _SECONDS_PER_MASK_BIT * size
            bits = np.zeros((1, len(has_text)), np.int32)
            with self._guarded():
                self._matcher.fill_next_token_bitmask(bits)
            self._choices[drafts] = _Choices(bits[0] & has_text, _has(bits[0], size))
        return self._choices[drafts]

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        started = time.thread_time()
        try:
            yield
        except Exception:  # this choice's trouble must not become the engine's
            self._seconds_left = -math.inf
        seconds = time.thread_time() - started
        self._seconds_left -= seconds
        self._recent_seconds += seconds

    def _accept(self, token_id: int) -> bool:
        with self._guarded():
            # Given a stop token, xgrammar would refuse it too, but with a warning in the log.
            has_text = _has(self._vocabulary.has_text, token_id)
            return has_text and self._matcher.accept_token(token_id)
        return False

    def _take_back(self) -> None:
        with self._guarded():
            self._matcher.rollback(1)


def _has(bitmask: Bitmask, token_id: int) -> bool:
    return bool(int(bitmask[token_id // 32]) >> token_id % 32 & 1)


def _clear(bitmask: Bitmask, token_ids: Collection[int]) -> None:
    words, bits = _words_and_bits(token_ids)
    np.bitwise_and.at(bitmask, words, ~bits)


def _words_and_bits(token_ids: Collection[int]) -> tuple[NDArray[np.int32], Bitmask]:
    words, places = np.divmod(np.fromiter(token_ids, np.int32), 32)
    return words, np.int32(1) << places
