"""Refuses a prompt that cannot fit, before all of it is rendered or tokenised."""

import re
from collections.abc import Iterator, Mapping
from itertools import chain

from mmserve.inputs.tokenizer import Tokenizer
from mmserve.inputs.work import Work
from mmserve.request import RequestError, context_exceeded

_PIECE = 2**15  # characters tokenised at a time
_SHORT = 2**17  # characters that are cheap enough to tokenise with no estimate first
_SAMPLE = 64  # characters
# A cut between two pieces adds a few tokens to the estimate. Even a piece made of a vocabulary's
# longest tokens has hundreds, so a prompt that fits stays well below this.
_MARGIN = 1.25
_UNENCODABLE = re.compile(
    "[\ud802-\udfff]"
)  # the lone surrogates that the tokenizer has no use for


class LengthCheck:
    """Estimates the tokens of the text that it is given, and raises once they are far too many.

    The estimate only refuses. The ids of a prompt that passes come from one pass over all of it.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        max_tokens: int | None,
        param: str,
        work: Work,
        raw: bool = False,
    ) -> None:
        """In `raw` text, special tokens count without their marks."""
        self._raw = raw
        self._tokenizer, self._max_tokens, self._param = tokenizer, max_tokens, param
        self.work = work
        self._num_characters = self._num_tokens = 0
        self._uncounted = ""

    def add_prompt(self, text: str) -> None:
        self.add(text, num_sampled=len(text) if len(text) > _SHORT else 0)

    def add(self, text: str, num_sampled: int = _SAMPLE) -> None:
        """Counts the characters of `text`, and the tokens of its first `num_sampled`.

        Before rendering a sample is enough: it is many small texts that make a template slow.
        """
        self.work.check()
        if self._max_tokens is None:
            return
        self._num_characters += len(text)
        if self._num_characters > self._max_tokens * (self._tokenizer.longest_token + 1):
            raise self._too_long(f"at least {self._num_characters} characters")
        for start in range(0, min(num_sampled, len(text)), _PIECE):
            self._uncounted += text[start : min(start + _PIECE, num_sampled)]
            if len(self._uncounted) >= _PIECE:
                self._count_piece()
                if self._num_tokens > _MARGIN * self._max_tokens:
                    raise self._too_long(f"about {self._num_tokens} tokens in a part of it alone")

    def add_json(self, value: object) -> None:
        """Counts less than any spelling of `value` as JSON has."""
        pending: list[Iterator[object]] = [iter([value])]
        while pending:
            for item in pending[-1]:
                self.add(",")
                if isinstance(item, Mapping):
                    item = chain.from_iterable(item.items())
                if isinstance(item, chain | list | tuple):
                    pending.append(iter(item))
                    break
                self.add(item if isinstance(item, str) else "0")
            else:
                pending.pop()

    def check_json_text(self, text: str) -> None:
        """Before it is parsed, which holds the GIL and takes many times its size in memory."""
        if len(text) > _SHORT:
            # Parsing drops spaces and escapes, but the commas and brackets reach the prompt.
            alone = LengthCheck(self._tokenizer, self._max_tokens, self._param, self.work)
            alone.add_prompt("".join(mark * text.count(mark) for mark in ",[{"))

    def check_num_messages(self, count: int) -> None:
        if self._max_tokens is not None and count > self._max_tokens:
            raise self._too_long(f"{count} messages")

    def _count_piece(self) -> None:
        self.work.check()
        piece, self._uncounted = _UNENCODABLE.sub("", self._uncounted), ""
        piece = self._tokenizer.mark(piece) if self._raw else piece
        self._num_tokens += len(self._tokenizer.encode(piece))

    def _too_long(self, size: str) -> RequestError:
        assert self._max_tokens is not None
        return context_exceeded(self._max_tokens, f"the prompt has {size}", self._param)
