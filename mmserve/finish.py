"""The only place that ends an answer. It also owns the text, since stop strings hold text back."""

import codecs
from collections.abc import Collection, Sequence
from typing import Literal

from mmserve.request import (
    FinishReason,
    ReplyFinishReason,
    Request,
    RequestError,
    SamplingParams,
    Token,
)

# After a token, a grammar allows more text, is matched and allows no more, or cannot be matched.
GrammarState = Literal["open", "finished", "stuck", "too slow"]


def token_limit(params: SamplingParams, prompt_tokens: int, context: int, pool: int) -> int:
    """How many tokens an answer may have. Refuses a request that could never be given them."""
    limits = {
        "max_tokens": params.max_tokens,
        "max_completion_tokens": params.max_completion_tokens,
    }
    asked = {name: limit for name, limit in limits.items() if limit is not None}
    capacity = min(context, pool)
    bound = f"the context of {context}" if context <= pool else f"the KV pool of {pool}"
    limit = capacity - prompt_tokens
    if limit < 1:
        raise RequestError(
            f"the prompt's {prompt_tokens} tokens leave no room for an answer in {bound} tokens",
            "prompt",
        )
    if asked:
        name = min(asked, key=asked.__getitem__)
        if asked[name] > limit:
            raise RequestError(
                f"the prompt's {prompt_tokens} tokens and {name} of {asked[name]} make "
                f"{prompt_tokens + asked[name]}, more than {bound} tokens",
                name,
            )
        limit = asked[name]
    if params.min_tokens > limit:
        raise RequestError(
            f"min_tokens of {params.min_tokens} is above the limit of {limit} tokens", "min_tokens"
        )
    return limit


def reply_finish_reason(
    reason: FinishReason | None, calls_begun: int, calls_ended: int
) -> ReplyFinishReason | None:
    """A chat answer that stops with its calls whole asks the client to run them."""
    return "tool_calls" if reason == "stop" and 0 < calls_begun == calls_ended else reason


class Finisher:
    """One choice's finish criteria: a pure state machine, fed one token at a time.

    Tokens are held until their bytes are certain to be shown, and then leave whole, with their
    logprobs. A character leaves with the token that ends it.
    """

    def __init__(
        self, request: Request, eos_token_ids: Collection[int], token_bytes: Sequence[bytes]
    ) -> None:
        params = request.params
        self.reason: FinishReason | None = None
        self.problem = ""  # why it was aborted, unless its caller asked for that
        self.num_tokens = 0
        self._max_tokens, self._min_tokens = request.max_tokens, params.min_tokens
        self.stop_ids = {*params.stop_token_ids, *(() if params.ignore_eos else eos_token_ids)}
        self._stops = [stop.encode(errors="surrogatepass") for stop in params.stop_strings]
        self._token_bytes = token_bytes
        self._held: list[Token] = []
        self._released: list[Token] = []
        self._partial = b""  # the start of a character, in tokens that were taken

    @property
    def remaining(self) -> int:
        return self._max_tokens - self.num_tokens

    def banned(self, ahead: int = 0) -> Collection[int]:
        """What must not be picked next, or `ahead` places later, so that `min_tokens` holds."""
        return self.stop_ids if self.num_tokens + ahead < self._min_tokens else ()

    def feed(self, token: Token, grammar: GrammarState = "open") -> None:
        """Count one token. Tokens after the end change nothing."""
        if self.reason:
            return
        may_stop = self.num_tokens >= self._min_tokens
        is_stop_id = may_stop and token.id in self.stop_ids
        new = b"" if is_stop_id else self._token_bytes[token.id]
        self.num_tokens += 1
        may_end = is_stop_id or self._stops or grammar != "open"
        if not (may_end or self._held) and self.num_tokens < self._max_tokens and new.isascii():
            self._released.append(token.with_data(new))  # as below, but most tokens come this way
            return
        self._held.append(token.with_data(new))
        data = _join(self._held)
        if is_stop_id:
            self._finish("stop", data)
        elif may_stop and (start := self._find_stop(data, len(new))) is not None:
            self._finish("stop", data[:start])
        elif grammar == "finished":  # whatever min_tokens and ignore_eos say: nothing can follow
            self._finish("stop", data)
        elif grammar == "stuck" or not self.remaining:
            self._finish("length", data)
        elif grammar == "too slow":
            # This follows the clock, so it must be an error and never pass for an answer.
            self.abort("the grammar is too slow to follow: make it less ambiguous")
        else:
            self._release(data[: self._possible_stop_start(data)])

    def abort(self, problem: str = "") -> None:
        if not self.reason:
            self.problem = problem
            self._finish("abort", _join(self._held))

    def take(self) -> tuple[str, list[Token]]:
        """The text and tokens released since the last call."""
        tokens, self._released = self._released, []
        data = self._partial + _join(tokens)
        text, used = codecs.utf_8_decode(data, "replace", self.reason is not None)
        self._partial = data[used:]
        return text, tokens

    def _find_stop(self, data: bytes, num_new: int) -> int | None:
        """Where the first stop string that ends in the new bytes starts."""
        old = len(data) - num_new
        starts = (data.find(stop, max(0, old - len(stop) + 1)) for stop in self._stops)
        return min((start for start in starts if start >= 0), default=None)

    def _possible_stop_start(self, data: bytes) -> int:
        """Where the longest tail that could still grow into a stop string starts."""
        earliest = len(data)
        for stop in self._stops:
            start = data.find(stop[0], max(0, len(data) - len(stop) + 1), earliest)
            while start >= 0 and not stop.startswith(data[start:]):
                start = data.find(stop[0], start + 1, earliest)
            if start >= 0:
                earliest = start
        return earliest

    def _release(self, certain: bytes) -> None:
        """Release the tokens that lie within the whole characters of `certain`."""
        room = _whole_characters(certain)
        while self._held and len(self._held[0].data) <= room:
            room -= len(self._held[0].data)
            self._released.append(self._held.pop(0))

    def _finish(self, reason: FinishReason, shown: bytes) -> None:
        self.reason = reason
        room = _whole_characters(shown)
        for token in self._held:
            self._released.append(token.with_data(token.data[:room]))
            room = max(0, room - len(token.data))
        self._held = []


def _join(tokens: list[Token]) -> bytes:
    return tokens[0].data if len(tokens) == 1 else b"".join([token.data for token in tokens])


def _whole_characters(data: bytes) -> int:
    """The length of `data` without a last character whose bytes have not all come."""
    return codecs.utf_8_decode(data, "replace", False)[1]
