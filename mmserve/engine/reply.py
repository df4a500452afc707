"""Parts the text of a chat answer into reasoning, content and tool calls, as it arrives."""

import hashlib
import json
from array import array
from collections.abc import Generator
from typing import TypeVar

from mmserve.finish import reply_finish_reason
from mmserve.request import CallFormat, Delta, ReplyPiece, Request, ToolCallPiece

_Result = TypeVar("_Result")
_Reading = Generator[None, None, _Result]  # yields whenever it needs more text


class ReplyParser:
    """For one choice. It reads as if it had the whole text, and pauses where that runs out, so
    the grouping of the tokens cannot matter. What is left when the reading ends is content.
    """

    def __init__(self, request: Request) -> None:
        self._request, self._format = request, request.reply_format
        self._text, self._at, self._has_ended = "", 0, False
        self._choice = self._calls_begun = self._calls_ended = 0
        self._piece = ReplyPiece()
        self._reading: _Reading[None] | None = self._read()

    def feed(self, delta: Delta) -> ReplyPiece:
        piece = self._piece = ReplyPiece()
        if self._reading is None:
            piece.content = delta.text
        else:
            self._text += delta.text
            self._choice, self._has_ended = delta.index, delta.finish_reason is not None
            try:
                next(self._reading)
            except StopIteration:
                self._reading = None
                piece.content += self._text[self._at :]
        piece.finish_reason = reply_finish_reason(
            delta.finish_reason, self._calls_begun, self._calls_ended
        )
        return piece

    def _read(self) -> _Reading[None]:
        if self._format.thinking != "never":
            yield from self._read_reasoning()
        if self._format.calls:
            yield from self._read_text_and_calls(self._format.calls)

    def _read_reasoning(self) -> _Reading[None]:
        if self._format.thinking == "optional":
            yield from self._skip_spaces()
            if not (yield from self._skip("<think>")):
                self._at = 0
                return
        while not (yield from self._skip("</think>")) and (char := (yield from self._peek())):
            self._piece.reasoning_content += char
            self._at += 1
        if (yield from self._skip("\n")):  # a blank line parts the reasoning from the answer
            yield from self._skip("\n")

    def _read_text_and_calls(self, calls: CallFormat) -> _Reading[None]:
        read_call = self._stream_call if self._format.calls_are_sure else self._read_whole_call
        after_call = False
        while True:
            start = self._at
            yield from self._skip_spaces()
            if after_call and (yield from self._skip(calls.separator.strip())):
                yield from self._skip_spaces()
            if not (yield from self._peek()):
                self._at = self._at if after_call else start
                return
            attempt = self._at
            after_call = yield from read_call(calls)
            if not after_call:
                self._at = max(self._at, attempt + 1)
                self._piece.content += self._text[start : self._at]
                if not self._format.calls_follow_text:
                    return

    def _stream_call(self, calls: CallFormat) -> _Reading[bool]:
        if not (yield from self._comes(calls.opening)):
            return False
        for name in self._format.function_names:
            if (yield from self._skip(calls.head(name))):
                break
        else:
            return False
        self._begin_call(name)
        self._calls_ended += yield from self._skip_object(as_arguments=True)
        for char in calls.tail:
            yield from self._skip(char)
        return True

    def _read_whole_call(self, calls: CallFormat) -> _Reading[bool]:
        """Nothing of it is shown before its end, since it may yet turn out to be content."""
        if not (yield from self._skip(calls.opening)):
            return False
        yield from self._skip_spaces()
        start = self._at
        if not (yield from self._skip_object()):
            return False
        call = _parse_call(self._text[start : self._at])
        if call is None or call[0] not in self._format.function_names:
            return False
        if calls.closing:
            yield from self._skip_spaces()
            yield from self._skip(calls.closing)  # small models often leave it out
        self._begin_call(call[0])
        self._add_arguments(call[1])
        self._calls_ended += 1
        return True

    def _begin_call(self, name: str) -> None:
        # With the prompt, or a conversation that keeps one seed would repeat its ids.
        digest = hashlib.sha256(array("i", self._request.prompt.token_ids))
        digest.update(f"{self._request.params.seed},{self._choice},{self._calls_begun}".encode())
        call_id = f"call_{digest.hexdigest()[:24]}"
        self._piece.tool_calls.append(ToolCallPiece(self._calls_begun, call_id, name))
        self._calls_begun += 1

    def _add_arguments(self, text: str) -> None:
        if not self._piece.tool_calls:
            self._piece.tool_calls.append(ToolCallPiece(self._calls_begun - 1))
        self._piece.tool_calls[-1].arguments += text

    def _skip_object(self, as_arguments: bool = False) -> _Reading[bool]:
        """Move to the brace that closes a JSON object. A tag outside a string ends it early."""
        if not (yield from self._comes("{")):
            return False
        depth, in_string, is_escaped = 0, False, False
        while (char := (yield from self._peek())) and (in_string or char != "<"):
            self._at += 1
            if as_arguments:
                self._add_arguments(char)
            if in_string:
                in_string, is_escaped = is_escaped or char != '"', char == "\\" and not is_escaped
            elif char == '"':
                in_string = True
            elif not (depth := depth + (char == "{") - (char == "}")):
                return True
        return False

    def _peek(self) -> _Reading[str]:
        """The next character, or "" at the end."""
        while self._at == len(self._text) and not self._has_ended:
            yield
        return self._text[self._at : self._at + 1]

    def _comes(self, literal: str) -> _Reading[bool]:
        while (seen := self._text[self._at : self._at + len(literal)]) != literal:
            if self._has_ended or not literal.startswith(seen):
                return False
            yield
        return True

    def _skip(self, literal: str) -> _Reading[bool]:
        if found := (yield from self._comes(literal)):
            self._at += len(literal)
        return found

    def _skip_spaces(self) -> _Reading[None]:
        while (yield from self._peek()).isspace():
            self._at += 1


def _parse_call(text: str) -> tuple[str, str] | None:
    """Its name, and its arguments as JSON text."""
    try:
        call = json.loads(text)
        name = call.pop("name", None)
        arguments = call.get("arguments", call.get("parameters")) if call else {}
        # Encoding refuses the lone surrogates that JSON can spell.
        encoded = json.dumps(arguments, ensure_ascii=False, allow_nan=False).encode()
    except (ValueError, RecursionError):
        return None
    return (name, encoded.decode()) if isinstance(arguments, dict) else None
