"""Refuses a prompt that cannot fit, before all of it is rendered or tokenised."""

import re
from collections.abc import Iterator, Mapping
from itertools import chain

from mmserve.inputs.context import PreprocessContext
from mmserve.inputs.messages import ParseLimits
from mmserve.inputs.tokenizer import Tokenizer
from mmserve.request_errors import RequestError, context_exceeded

SAMPLE_CHARACTERS = 64  # How much of each text is tokenised before the template is rendered.

_PIECE = 2**15  # Characters tokenised at a time.
_SHORT = 2**17  # A prompt of up to this many characters is cheap enough to need no estimate.
# Each cut between pieces adds a few tokens to the estimate. Every piece has hundreds of tokens,
# so the estimate for a prompt that fits stays well below this factor.
_MARGIN = 1.25
# All lone surrogates but the tokenizer's two markers. The tokenizer would raise on them.
_UNENCODABLE = re.compile("[\ud802-\udfff]")


class LengthCheck(ParseLimits):
    """Estimates the tokens of the text that it is given, and raises once they are far too many.

    The estimate is only used to refuse. An accepted prompt is then tokenised as a whole.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        max_prompt_tokens: int | None,
        param: str,
        ctx: PreprocessContext,
        raw: bool = False,
    ) -> None:
        """`raw` is for a completion's prompt, in which unmarked special tokens are tokens too."""
        self._raw = raw
        self._tokenizer, self._max_prompt_tokens, self._param = tokenizer, max_prompt_tokens, param
        self._ctx = ctx
        self._num_characters = self._num_tokens = 0
        self._uncounted = ""

    def check_cancelled(self) -> None:
        self._ctx.check_cancelled()

    def add_prompt(self, text: str) -> None:
        self.add_text(text, num_sampled=len(text) if len(text) > _SHORT else 0)

    def add_text(self, text: str, num_sampled: int = SAMPLE_CHARACTERS) -> None:
        """Counts the characters of `text`, and the tokens of its first `num_sampled`.

        Before rendering, a sample is enough: a template is slow on many texts, not on long ones.
        """
        self.check_cancelled()
        if self._max_prompt_tokens is None:
            return
        self._num_characters += len(text)
        if self._num_characters > self._max_prompt_tokens * (self._tokenizer.longest_token + 1):
            raise self._too_long(f"at least {self._num_characters} characters")
        for start in range(0, min(num_sampled, len(text)), _PIECE):
            self._uncounted += text[start : min(start + _PIECE, num_sampled)]
            if len(self._uncounted) >= _PIECE:
                self._count_piece()
                if self._num_tokens > _MARGIN * self._max_prompt_tokens:
                    raise self._too_long(f"about {self._num_tokens} tokens in a part of it alone")

    def add_json(self, value: object) -> None:
        """Counts a lower bound on the size of `value` as JSON."""
        pending: list[Iterator[object]] = [iter([value])]
        while pending:
            for item in pending[-1]:
                self.add_text(",")
                if isinstance(item, Mapping):
                    item = chain.from_iterable(item.items())
                if isinstance(item, chain | list | tuple):
                    pending.append(iter(item))
                    break
                self.add_text(item if isinstance(item, str) else "0")
            else:
                pending.pop()

    def check_json_text(self, text: str) -> None:
        """Refuses before json.loads, which holds the GIL and takes many times the text's size."""
        if len(text) > _SHORT:
            # Parsing drops spaces and escapes, but the commas and brackets reach the prompt.
            alone = LengthCheck(self._tokenizer, self._max_prompt_tokens, self._param, self._ctx)
            alone.add_prompt("".join(mark * text.count(mark) for mark in ",[{"))

    def check_num_messages(self, count: int) -> None:
        if self._max_prompt_tokens is not None and count > self._max_prompt_tokens:
            raise self._too_long(f"{count} messages")

    def _count_piece(self) -> None:
        self.check_cancelled()
        piece, self._uncounted = _UNENCODABLE.sub("", self._uncounted), ""
        piece = self._tokenizer.mark(piece) if self._raw else piece
        self._num_tokens += len(self._tokenizer.encode(piece))

    def _too_long(self, size: str) -> RequestError:
        assert self._max_prompt_tokens is not None
        return context_exceeded(self._max_prompt_tokens, f"the prompt has {size}", self._param)
