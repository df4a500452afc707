"""An answer as a sequence of blocks, each of reasoning, content or one tool call.

OpenAI's responses call them output items, and Anthropic's messages call them content blocks.
"""

from abc import abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Literal

from mmserve.engine.frontend import Frontend
from mmserve.inputs.reasoning import CLOSING
from mmserve.outputs.reply import ReplyEvent, ReplyParser, TextPiece
from mmserve.request import Delta, ReplyFinishReason, Request

from ..json_text import Json, to_json
from .answer import Answer

BlockKind = Literal["reasoning", "content", "call"]

_CLOSING = CLOSING.encode()


@dataclass(slots=True)
class Block:
    kind: BlockKind
    index: int
    call_id: str | None = None
    name: str | None = None
    pieces: list[str] = field(default_factory=list)  # Of its text, or of a call's arguments.

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class BlockAnswer(Answer):
    """The blocks do not depend on how the tokens are grouped into deltas."""

    def __init__(self, request: Request, frontend: Frontend, is_stream: bool) -> None:
        super().__init__([request], frontend, is_stream)
        self._request_id = request.id
        self._parser = ReplyParser(request)
        self._blocks: list[Block] = []
        self._finish_reason: ReplyFinishReason | None = None
        self._stop_reason: str | int | None = None
        self._has_started = False
        # The tokens up to the end of the reasoning, and their last bytes until that is found.
        self._tokens_to_closing = 0
        self._tail: bytes | None = b""

    @property
    def _reasoning_tokens(self) -> int:
        has_reasoning = self._blocks and self._blocks[0].kind == "reasoning"
        return self._tokens_to_closing if has_reasoning else 0

    def collect(self, index: int, delta: Delta) -> None:
        for _ in self._advance(delta):
            pass

    def stream(self, index: int, delta: Delta) -> Iterator[str]:
        return map(self._event, self._advance(delta))

    def _advance(self, delta: Delta) -> Iterator[Json]:
        # A stream starts with its first token: benchmarks time the first event, whatever it holds.
        yield from self._start_once()
        self._count(delta)
        events, reason = self._parser.events(delta)
        for event in events:
            yield from self._extend(event)
        if reason:
            if not self._blocks:  # Clients read the first block without looking.
                yield from self._open("content")
            self._finish_reason, self._stop_reason = reason, delta.stop_reason
            yield from self._block_ended(self._blocks[-1])

    def _start_once(self) -> Iterator[Json]:
        if not self._has_started:
            self._has_started = True
            yield from self._started()

    def _count(self, delta: Delta) -> None:
        self._counts.add(delta)
        for token in delta.tokens:
            if self._tail is not None:
                self._tokens_to_closing += 1
                tail = self._tail + token.data
                self._tail = None if _CLOSING in tail else tail[-len(_CLOSING) :]

    def _extend(self, event: ReplyEvent) -> Iterator[Json]:
        if isinstance(event, TextPiece):
            text = event.text
            if not self._blocks or self._blocks[-1].kind != event.kind:
                yield from self._open(event.kind)
        else:
            text = event.arguments
            if event.id:
                yield from self._open("call", event.id, event.name)
        if text:
            self._blocks[-1].pieces.append(text)
            yield self._block_grew(self._blocks[-1], text)

    def _open(
        self, kind: BlockKind, call_id: str | None = None, name: str | None = None
    ) -> Iterator[Json]:
        if self._blocks:
            yield from self._block_ended(self._blocks[-1])
        self._blocks.append(Block(kind, len(self._blocks), call_id, name))
        yield from self._block_started(self._blocks[-1])

    def _event(self, payload: Json) -> str:
        return f"event: {payload['type']}\ndata: {to_json(payload)}\n\n"

    @abstractmethod
    def _started(self) -> Iterable[Json]: ...

    @abstractmethod
    def _block_started(self, block: Block) -> Iterable[Json]: ...

    @abstractmethod
    def _block_grew(self, block: Block, text: str) -> Json: ...

    @abstractmethod
    def _block_ended(self, block: Block) -> Iterable[Json]: ...
