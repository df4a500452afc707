"""The only place that ends an answer. It also owns the text, since stop strings hold text back."""

import codecs
from bisect import bisect_right
from collections import deque
from collections.abc import Collection, Mapping, Sequence
from typing import Literal

from mmserve.request import FinishReason, ReplyFinishReason, Token
from mmserve.request_errors import RequestError, context_exceeded
from mmserve.sampling_params import SamplingParams

# After a token, a grammar allows more text, is complete and allows no more, can never be completed,
# or has used up its processor time.
GrammarState = Literal["open", "finished", "stuck", "too slow"]


def token_limit(params: SamplingParams, prompt_tokens: int, context: int, pool: int) -> int:
    """How many tokens an answer may have. Refuses a request that could never be given them."""
    limits = {
        "max_tokens": params.max_tokens,
        "max_completion_tokens": params.max_completion_tokens,
    }
    asked = {name: limit for name, limit in limits.items() if limit is not None}
    capacity = min(context, pool)
    note = "" if context <= pool else f" (the KV pool is smaller than the context of {context})"
    limit = capacity - prompt_tokens
    if 0 in asked.values():  # The prompt is only scored, so it may fill the context.
        if limit < 0:
            raise context_exceeded(capacity, f"the prompt has {prompt_tokens}{note}", "prompt")
    elif limit < 1:
        problem = f"the prompt's {prompt_tokens} tokens leave no room for an answer{note}"
        raise context_exceeded(capacity, problem, "prompt")
    if asked:
        name = min(asked, key=asked.__getitem__)
        if asked[name] > limit:
            problem = (
                f"the prompt's {prompt_tokens} tokens and {name} of {asked[name]} make "
                f"{prompt_tokens + asked[name]}{note}"
            )
            raise context_exceeded(capacity, problem, name)
        limit = asked[name]
    if params.min_tokens > limit:
        raise RequestError(
            f"min_tokens of {params.min_tokens} is above the limit of {limit} tokens", "min_tokens"
        )
    return limit


def reply_finish_reason(
    reason: FinishReason | None, calls_begun: int, calls_ended: int
) -> ReplyFinishReason | None:
    """The reason is "tool_calls" if the answer stopped by itself, with all its calls complete."""
    return "tool_calls" if reason == "stop" and 0 < calls_begun == calls_ended else reason


class StopCriteria:
    """What ends a request's answers and what text they show. All its choices share one."""

    def __init__(
        self,
        params: SamplingParams,
        eos_token_ids: Collection[int],
        token_bytes: Sequence[bytes],
        special_tokens: Mapping[int, bytes],
    ) -> None:
        """`token_bytes` is empty for a special token, whose name is in `special_tokens`."""
        self.min_tokens, self.shows_stop = params.min_tokens, params.include_stop_str_in_output
        strings = {stop.encode(errors="surrogatepass") for stop in params.stop_strings}
        self.strings = tuple(sorted(strings))
        self._token_bytes, self._shown_names = token_bytes, special_tokens
        named: Mapping[int, bytes] = {}
        if params.skip_special_tokens:
            # A skipped token never reaches the text, so a stop string that names one stops by id.
            named = {i: name for i, name in special_tokens.items() if strings and name in strings}
            self._shown_names = named
        eos_ids = () if params.ignore_eos else eos_token_ids
        self.token_ids = frozenset((*params.stop_token_ids, *eos_ids, *named))
        # What `stop_reason` reports for a stop token. As in vLLM, the model's own end has none.
        self.reasons: dict[int, str | int] = {i: name.decode() for i, name in named.items()}
        self.reasons |= {i: i for i in params.stop_token_ids}

    def text_of(self, token_id: int) -> bytes:
        return self._token_bytes[token_id] or self._shown_names.get(token_id, b"")

    def find(self, data: bytes, num_old: int) -> tuple[int, str] | None:
        """Where to cut `data` and for which stop string, if one ends after `num_old` bytes."""
        spans = [
            (end - len(stop), end)
            for end in range(num_old + 1, len(data) + 1)
            if data.endswith(self.strings, 0, end)
            for stop in self.strings
            if data.endswith(stop, 0, end)
        ]
        if not spans:
            return None
        start, end = min(spans)
        return end if self.shows_stop else start, data[start:end].decode(errors="surrogatepass")

    def possible_start(self, data: bytes, earliest: int) -> int:
        """Where the longest tail that could still grow into a stop string starts."""
        for start in range(earliest, len(data)) if self.strings else ():
            tail = data[start:]
            after = bisect_right(self.strings, tail)  # the only candidate, as they are sorted
            if after < len(self.strings) and self.strings[after].startswith(tail):
                return start
        return len(data)


class Finisher:
    """One choice's finish criteria: a pure state machine, fed one token at a time.

    A token is held back while a stop string could still hide its bytes. It is then released whole,
    with its logprobs. A character that spans tokens is released with the last of them.
    """

    def __init__(self, stops: StopCriteria, max_tokens: int) -> None:
        self.reason: FinishReason | None = None
        self.problem = ""  # why it was aborted, unless its caller asked for that
        self.stop_reason: str | int | None = None
        self.num_tokens = 0
        self.stop_ids = stops.token_ids
        self._stops, self._max_tokens = stops, max_tokens
        self._held: deque[Token] = deque()
        self._held_data = b""
        # The held bytes that no stop string can start in. Skipping them keeps the search linear.
        self._num_certain = 0
        self._released: list[Token] = []
        self._partial = b""  # the first bytes of a character whose last token has not been taken

    @property
    def remaining(self) -> int:
        return self._max_tokens - self.num_tokens

    def banned(self, ahead: int = 0) -> Collection[int]:
        """The token ids that `min_tokens` forbids for the next token, or `ahead` tokens later."""
        return self.stop_ids if self.num_tokens + ahead < self._stops.min_tokens else ()

    def feed(self, token: Token, grammar: GrammarState = "open") -> None:
        """Count one token. Tokens after the end change nothing."""
        if self.reason:
            return
        stops = self._stops
        may_stop = self.num_tokens >= stops.min_tokens
        is_stop_id = may_stop and token.id in self.stop_ids
        new = b"" if is_stop_id and not stops.shows_stop else stops.text_of(token.id)
        self.num_tokens += 1
        may_end = is_stop_id or stops.strings or grammar != "open"
        if not (may_end or self._held) and self.num_tokens < self._max_tokens and new.isascii():
            # This fast path gives the same result as the code below, and most tokens take it.
            self._released.append(token.with_data(new))
            return
        self._held.append(token.with_data(new))
        data = self._held_data = self._held_data + new
        if is_stop_id:
            self.stop_reason = stops.reasons.get(token.id)
            self._finish("stop", data)
        elif may_stop and (found := stops.find(data, len(data) - len(new))):
            cut, self.stop_reason = found
            self._finish("stop", data[:cut])
        elif grammar == "finished":  # Nothing can follow, despite min_tokens or ignore_eos.
            self._finish("stop", data)
        elif grammar == "stuck" or not self.remaining:
            self._finish("length", data)
        elif grammar == "too slow":
            # This depends on timing, so it must be an error and never look like a normal answer.
            self.abort("the grammar is too slow to follow: make it less ambiguous")
        else:
            self._num_certain = stops.possible_start(data, self._num_certain)
            self._release()

    def end_unanswered(self) -> None:
        """For max_tokens=0, once the prompt has been scored."""
        self._finish("length", b"")

    def abort(self, problem: str = "") -> None:
        if not self.reason:
            self.problem = problem
            self._finish("abort", self._held_data)

    def take(self) -> tuple[str, list[Token]]:
        """The text and tokens released since the last call."""
        tokens, self._released = self._released, []
        data = self._partial + _join(tokens)
        text, used = codecs.utf_8_decode(data, "replace", self.reason is not None)
        self._partial = data[used:]
        return text, tokens

    def _release(self) -> None:
        """Release the tokens that are certain to be shown, up to the last whole character."""
        num_bytes, used = _whole_characters(self._held_data[: self._num_certain]), 0
        while self._held and used + len(self._held[0].data) <= num_bytes:
            used += len(self._held[0].data)
            self._released.append(self._held.popleft())
        self._held_data, self._num_certain = self._held_data[used:], self._num_certain - used

    def _finish(self, reason: FinishReason, shown: bytes) -> None:
        self.reason = reason
        num_bytes = _whole_characters(shown)
        for token in self._held:
            self._released.append(token.with_data(token.data[:num_bytes]))
            num_bytes = max(0, num_bytes - len(token.data))
        self._held.clear()


def _join(tokens: list[Token]) -> bytes:
    return tokens[0].data if len(tokens) == 1 else b"".join([token.data for token in tokens])


def _whole_characters(data: bytes) -> int:
    """The length of `data` without a last character whose bytes have not all come."""
    return codecs.utf_8_decode(data, "replace", False)[1]
