"""Tracks a sequence's state in a compiled grammar, and makes its token masks.

This module imports xgrammar, so the engine imports it only when the first grammar arrives.
"""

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

# An ambiguous grammar gets slower with each token, and the whole batch waits for its masks. So each
# matcher has a budget of CPU time, which grows with every mask by more than it takes to try every
# token. A sequence that exhausts it is aborted.
_INITIAL_SECONDS = 2.0
_SECONDS_PER_MASK, _SECONDS_PER_MASK_BIT = 0.01, 1e-6

Bitmask = NDArray[np.int32]  # Token t is bit t % 32 of word t // 32.
DraftPath = tuple[int, ...]  # The tokens on a path down a draft tree, without its root.


class Vocabulary:
    def __init__(self, token_bytes: list[bytes]) -> None:
        """A token with no bytes is never allowed as text."""
        self.size = len(token_bytes)
        has_text = np.zeros(32 * (self.size // 32 + 1), np.bool_)
        has_text[: self.size] = [bool(data) for data in token_bytes]
        self.has_text = np.packbits(has_text, bitorder="little").view(np.int32)
        # Each request has its own stop ids, so xgrammar gets one extra token that stands for all of
        # them.
        self.info = xgrammar.TokenizerInfo([*token_bytes, b""], stop_token_ids=[len(token_bytes)])

    def compile(self, structural_tag: str) -> xgrammar.CompiledGrammar:
        compiler = xgrammar.GrammarCompiler(self.info, max_threads=1, cache_enabled=False)
        return compiler.compile_structural_tag(structural_tag)

    def load(self, data: bytes) -> xgrammar.CompiledGrammar:
        """Loads a serialised grammar, or compiles one that was too large to serialise."""
        text = zlib.decompress(data).decode()
        if text.startswith('{"type": "structural_tag"'):
            return self.compile(text)
        return xgrammar.CompiledGrammar.deserialize_json(text, self.info)


@dataclass(frozen=True)
class _Mask:
    text: Bitmask  # The tokens that can follow as text.
    may_end: bool


class Matcher:
    """One sequence's state in its grammar, with cached masks for the draft paths ahead of it."""

    def __init__(self, vocabulary: Vocabulary, grammar: xgrammar.CompiledGrammar) -> None:
        self._vocabulary = vocabulary
        self._matcher = xgrammar.GrammarMatcher(grammar)
        self._seconds_left, self._recent_seconds = _INITIAL_SECONDS, 0.0
        self._masks: dict[DraftPath, _Mask] = {}

    def bitmask(
        self, stop_ids: Collection[int], banned: Collection[int], drafts: DraftPath = ()
    ) -> Bitmask:
        """Returns the tokens that may come next, or after a path that `explore` returned.

        `banned` is ignored if it would leave no token.
        """
        mask = self._mask_after(drafts)
        started, allowed = time.thread_time(), mask.text.copy()
        if mask.may_end:
            np.bitwise_or.at(allowed, *_words_and_bits(stop_ids))
        _clear(allowed, banned)
        # There may be thousands of stop ids.
        self._recent_seconds += time.thread_time() - started
        return allowed if allowed.any() else mask.text

    def allowed(self, stop_ids: Collection[int], banned: Collection[int]) -> NDArray[np.bool_]:
        """Returns `bitmask` as one boolean for each token."""
        data = self.bitmask(stop_ids, banned).view(np.uint8)
        return np.unpackbits(data, count=self._vocabulary.size, bitorder="little").view(np.bool_)

    def explore(self, paths: Collection[DraftPath], start: DraftPath = ()) -> list[DraftPath]:
        """Computes a mask after each draft path that the grammar allows. Returns those paths."""
        text, explored = self._mask_after(start).text, [start]
        for path in paths:
            if path and path[:-1] == start and _has(text, path[-1]) and self._accept(path[-1]):
                explored += self.explore(paths, path)
                self._rollback()
        return explored

    def rules_out(self, token_id: int) -> bool:
        """Whether the mask wrongly allowed a sampled token. If so, it is removed from the mask.

        xgrammar's masks allow too much inside a long counted repeat, such as a minLength of 200.
        """
        text = self._mask_after(()).text
        if not _has(text, token_id):
            return False
        if self._accept(token_id):
            self._rollback()
            return False
        _clear(text, [token_id])
        return True

    def advance(self, token_id: int) -> GrammarState:
        ahead = self._masks.items()
        self._masks = {path[1:]: mask for path, mask in ahead if path[:1] == (token_id,)}
        if not self._accept(token_id):
            self._masks = {(): _Mask(np.zeros_like(self._vocabulary.has_text), False)}
        return self.look_ahead()

    def look_ahead(self) -> GrammarState:
        mask = self._mask_after(())
        if mask.text.any():
            return "open" if self._seconds_left > 0 else "too slow"
        return "finished" if mask.may_end else "stuck"

    def take_seconds(self) -> float:
        """Returns the CPU time used since the last call."""
        seconds, self._recent_seconds = self._recent_seconds, 0.0
        return seconds

    def _mask_after(self, drafts: DraftPath) -> _Mask:
        """Unless the mask is cached, xgrammar's matcher must have just accepted these drafts."""
        if drafts not in self._masks:
            has_text, size = self._vocabulary.has_text, self._vocabulary.size
            self._seconds_left += _SECONDS_PER_MASK + _SECONDS_PER_MASK_BIT * size
            bits = np.zeros((1, len(has_text)), np.int32)
            with self._metered():
                self._matcher.fill_next_token_bitmask(bits)
            self._masks[drafts] = _Mask(bits[0] & has_text, _has(bits[0], size))
        return self._masks[drafts]

    @contextmanager
    def _metered(self) -> Iterator[None]:
        started = time.thread_time()
        try:
            yield
        except Exception:  # This fails one sequence, not the engine.
            self._seconds_left = -math.inf
        seconds = time.thread_time() - started
        self._seconds_left -= seconds
        self._recent_seconds += seconds

    def _accept(self, token_id: int) -> bool:
        with self._metered():
            # xgrammar would reject a stop token too, but would log a warning.
            has_text = _has(self._vocabulary.has_text, token_id)
            return has_text and self._matcher.accept_token(token_id)
        return False

    def _rollback(self) -> None:
        with self._metered():
            self._matcher.rollback(1)


def _has(bitmask: Bitmask, token_id: int) -> bool:
    return bool(int(bitmask[token_id // 32]) >> token_id % 32 & 1)


def _clear(bitmask: Bitmask, token_ids: Collection[int]) -> None:
    words, bits = _words_and_bits(token_ids)
    np.bitwise_and.at(bitmask, words, ~bits)


def _words_and_bits(token_ids: Collection[int]) -> tuple[NDArray[np.int32], Bitmask]:
    words, offsets = np.divmod(np.fromiter(token_ids, np.int32), 32)
    return words, np.int32(1) << offsets
