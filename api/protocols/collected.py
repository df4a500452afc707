"""Holds a non-streaming answer in compact form until its last choice ends."""

import pickle
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import starmap

from mmserve.request import Delta, Token


@dataclass(slots=True)
class CollectedChoice:
    """Tokens are pickled, since with 20 top logprobs objects take several times the memory."""

    last: Delta | None = None
    _text: bytearray = field(default_factory=bytearray)
    _tokens: list[bytes] = field(default_factory=list)

    def add(self, delta: Delta, with_tokens: bool) -> None:
        self._text += delta.text.encode()
        if with_tokens:
            fields = [(t.id, t.logprob, t.top_logprobs, t.data) for t in delta.tokens]
            self._tokens.append(pickle.dumps(fields))
        if delta.finish_reason:
            self.last = Delta(delta.request_id, delta.index, "", [], delta.finish_reason)

    @property
    def text(self) -> str:
        return self._text.decode()

    def __iter__(self) -> Iterator[Token]:
        for packed in self._tokens:
            yield from starmap(Token, pickle.loads(packed))
