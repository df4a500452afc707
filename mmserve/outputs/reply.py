"""Incrementally splits a chat answer's text into reasoning, content and tool calls."""

import hashlib
import json
import re
from array import array
from collections.abc import Generator
from functools import cached_property
from typing import TypeVar

from mmserve.finish import reply_finish_reason
from mmserve.request import CallFormat, Delta, ReplyPiece, Request, ToolCallPiece

_Result = TypeVar("_Result")
_Reading = Generator[None, None, _Result]  # It yields whenever it needs more text.

_SPACES = re.compile(r"\s*")
_PROSE = re.compile(r"([^<]*[^<\s])?")  # Stops where a tag, or the space before one, may begin.
_NOT_A_TAG = re.compile(r"[^<]*")
_IN_STRING, _IN_OBJECT = re.compile(r'[^"\\]*'), re.compile(r'[^"{}<]*')
_LONGEST_NAME = 256


class ReplyParser:
    """The streaming reasoning and tool-call parser for one choice.

    It is a recursive-descent parser made of generators, which pause when the text runs out. So the
    result does not depend on how the text is split into deltas. Text that remains once the parser
    has finished is content.

    It runs on the event loop, so it must take linear time: consumed text is dropped, and text that
    is held back is kept in a list.
    """

    def __init__(self, request: Request) -> None:
        self._request, self._format = request, request.reply_format
        self._text, self._position, self._has_ended = "", 0, False
        self._choice = self._calls_begun = self._calls_ended = 0
        # Output that the next ReplyPiece will carry.
        self._content: list[str] = []
        self._reasoning: list[str] = []
        self._arguments: list[str] = []
        self._calls: list[ToolCallPiece] = []
        self._reading: _Reading[None] | None = self._read()

    def feed(self, delta: Delta) -> ReplyPiece:
        self._text, self._position = self._text[self._position :] + delta.text, 0
        self._choice, self._has_ended = delta.index, delta.finish_reason is not None
        if self._reading is None or next(self._reading, True):
            self._reading = None
            self._content.append(self._take(len(self._text)))
        self._flush_arguments()
        calls, self._calls = self._calls, []
        reason = reply_finish_reason(delta.finish_reason, self._calls_begun, self._calls_ended)
        return ReplyPiece(_drain(self._content), _drain(self._reasoning), calls, reason)

    def _read(self) -> _Reading[None]:
        if self._format.thinking != "never":
            yield from self._read_reasoning()
        if self._format.calls:
            yield from self._read_text_and_calls(self._format.calls)

    def _read_reasoning(self) -> _Reading[None]:
        if self._format.thinking == "optional":
            spaces: list[str] = []
            yield from self._read_while(_SPACES, spaces)
            if not (yield from self._skip("<think>")):
                self._text, self._position = "".join(spaces) + self._text[self._position :], 0
                return
        while (yield from self._read_while(_NOT_A_TAG, self._reasoning)):
            if (yield from self._skip("</think>")):
                break
            self._reasoning.append(self._take(1))
        if (yield from self._skip("\n")):  # A blank line separates the reasoning from the content.
            yield from self._skip("\n")

    def _read_text_and_calls(self, calls: CallFormat) -> _Reading[None]:
        after_call, separator = False, calls.separator.strip()
        while True:
            held: list[str] = []  # This is content, unless a call follows it.
            following = yield from self._read_while(_SPACES, held)
            if after_call and (yield from self._skip(separator)):
                held.append(separator)
                following = yield from self._read_while(_SPACES, held)
            if not following:
                self._content += [] if after_call else held
                return
            attempt: list[str] = []
            if self._format.calls_are_constrained:
                after_call = yield from self._stream_call(calls)
            else:
                after_call = yield from self._read_whole_call(calls, attempt)
            if not after_call:
                self._content += [*held, "".join(attempt) or self._take(1)]
                if not self._format.calls_follow_text:
                    return
                self._content.append(self._take_match(_PROSE))

    def _stream_call(self, calls: CallFormat) -> _Reading[bool]:
        before_name = calls.head("\0").partition("\0")[0]
        if not (yield from self._peek(before_name)):
            return False
        while True:
            start = self._position + len(before_name)
            name, quote, _ = self._text[start : start + _LONGEST_NAME + 1].partition('"')
            if quote or self._has_ended or len(name) > _LONGEST_NAME:
                break
            yield
        if name not in self._format.function_names or not (yield from self._skip(calls.head(name))):
            return False
        self._begin_call(name)
        self._calls_ended += yield from self._read_object(self._arguments)
        for char in calls.tail:
            yield from self._skip(char)
        return True

    def _read_whole_call(self, calls: CallFormat, read: list[str]) -> _Reading[bool]:
        """Buffers an unconstrained call until it ends, since it may turn out to be content."""
        if not (yield from self._skip(calls.opening)):
            return False
        read.append(calls.opening)
        yield from self._read_while(_SPACES, read)
        start = len(read)
        if not (yield from self._read_object(read)):
            return False
        call = _parse_call("".join(read[start:]))
        if call is None or call[0] not in self._format.function_names:
            return False
        if calls.closing:
            yield from self._read_while(_SPACES, read)
            yield from self._skip(calls.closing)  # Optional, as small models often omit it.
        self._begin_call(call[0])
        self._arguments.append(call[1])
        self._calls_ended += 1
        return True

    @cached_property
    def _prompt_digest(self) -> "hashlib._Hash":
        return hashlib.sha256(array("i", self._request.prompt.token_ids))

    def _begin_call(self, name: str) -> None:
        self._flush_arguments()
        # The id depends on the prompt, or a chat with a fixed seed would repeat ids across turns.
        digest = self._prompt_digest.copy()
        digest.update(f"{self._request.params.seed},{self._choice},{self._calls_begun}".encode())
        call_id = f"call_{digest.hexdigest()[:24]}"
        self._calls.append(ToolCallPiece(self._calls_begun, call_id, name))
        self._calls_begun += 1

    def _flush_arguments(self) -> None:
        if text := _drain(self._arguments):
            self._calls = self._calls or [ToolCallPiece(self._calls_begun - 1)]
            self._calls[-1].arguments = text

    def _read_object(self, read: list[str]) -> _Reading[bool]:
        """Reads one JSON object, and returns whether it closed. A "<" outside a string ends it."""
        if not (yield from self._peek("{")):
            return False
        depth, in_string = 0, False
        while char := (yield from self._read_while(_IN_STRING if in_string else _IN_OBJECT, read)):
            if char == "<":
                break
            read.append(self._take(1))
            if char == "\\":
                while self._position == len(self._text) and not self._has_ended:
                    yield
                read.append(self._take(1))
            elif char == '"':
                in_string = not in_string
            elif not (depth := depth + (1 if char == "{" else -1)):
                return True
        return False

    def _read_while(self, characters: re.Pattern[str], read: list[str]) -> _Reading[str]:
        """Reads while `characters` matches. Returns the next character, or "" at the end."""
        while True:
            read.append(self._take_match(characters))
            if self._position < len(self._text) or self._has_ended:
                return self._text[self._position : self._position + 1]
            yield

    def _peek(self, literal: str) -> _Reading[bool]:
        while (seen := self._text[self._position : self._position + len(literal)]) != literal:
            if self._has_ended or not literal.startswith(seen):
                return False
            yield
        return True

    def _skip(self, literal: str) -> _Reading[bool]:
        if found := (yield from self._peek(literal)):
            self._position += len(literal)
        return found

    def _take(self, count: int) -> str:
        text = self._text[self._position : self._position + count]
        self._position += len(text)
        return text

    def _take_match(self, pattern: re.Pattern[str]) -> str:
        match = pattern.match(self._text, self._position)
        return self._take(len(match[0]) if match else 0)


def _drain(parts: list[str]) -> str:
    text = "".join(parts)
    parts.clear()
    return text


def _parse_call(text: str) -> tuple[str, str] | None:
    """Returns the call's name and its arguments as JSON text, or None if it is malformed."""
    try:
        call = json.loads(text)
        name = call.pop("name", None)
        arguments = call.get("arguments", call.get("parameters")) if call else {}
        # Encoding refuses the lone surrogates that JSON can spell.
        encoded = json.dumps(arguments, ensure_ascii=False, allow_nan=False).encode()
    except (ValueError, RecursionError):
        return None
    return (name, encoded.decode()) if isinstance(arguments, dict) else None
