"""Incrementally splits a chat answer's text into reasoning, content and tool calls."""

import hashlib
import json
import re
from array import array
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from mmserve.finish import reply_finish_reason
from mmserve.outputs import unclosed_reasoning, xml_call
from mmserve.outputs.scanner import NOT_A_TAG, SPACES, Reading, Scanner
from mmserve.reply_format import XML, CallFormat
from mmserve.request import Delta, ReplyFinishReason, ReplyPiece, Request, ToolCallPiece

_PROSE = re.compile(r"([^<]*[^<\s])?")  # Stops where a tag, or the space before one, may begin.
_IN_STRING, _IN_OBJECT = re.compile(r'[^"\\]*'), re.compile(r'[^"{}<]*')


@dataclass(slots=True)
class TextPiece:
    kind: Literal["reasoning", "content"]
    text: str


ReplyEvent = TextPiece | ToolCallPiece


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
        self._scanner = Scanner()
        self._choice = self._calls_begun = self._calls_ended = 0
        # Output that has not become events yet.
        self._content: list[str] = []
        self._reasoning: list[str] = []
        self._arguments: list[str] = []
        self._events: list[ReplyEvent] = []
        self._reading: Reading[None] | None = self._read()

    def events(self, delta: Delta) -> tuple[list[ReplyEvent], ReplyFinishReason | None]:
        """Returns what the delta adds, in the order in which the model wrote it."""
        params = self._request.params
        # A delta does not say whether EOS or one of the client's own stops ended the answer.
        is_whole = delta.finish_reason == "stop" and not (
            params.stop_strings or params.stop_token_ids
        )
        self._scanner.append(delta.text, delta.finish_reason is not None, is_whole)
        self._choice = delta.index
        if self._reading is None or next(self._reading, True):
            self._reading = None
            self._content.append(self._scanner.take(len(self._scanner.text)))
        self._flush()
        events, self._events = self._events, []
        reason = reply_finish_reason(delta.finish_reason, self._calls_begun, self._calls_ended)
        return events, reason

    def feed(self, delta: Delta) -> ReplyPiece:
        """Like `events`, but sorted into the fields of a chat message."""
        events, reason = self.events(delta)
        texts: dict[str, list[str]] = {"content": [], "reasoning": []}
        calls: list[ToolCallPiece] = []
        for event in events:
            if isinstance(event, TextPiece):
                texts[event.kind].append(event.text)
            else:
                calls.append(event)
        return ReplyPiece("".join(texts["content"]), "".join(texts["reasoning"]), calls, reason)

    def _read(self) -> Reading[None]:
        if self._format.thinking != "never":
            yield from self._read_reasoning()
        if self._format.calls:
            yield from self._read_text_and_calls(self._format.calls)

    def _read_reasoning(self) -> Reading[None]:
        if self._format.thinking == "optional":
            spaces: list[str] = []
            yield from self._scanner.read_while(SPACES, spaces)
            if not (yield from self._scanner.skip("<think>")):
                self._scanner.put_back("".join(spaces))
                return
        held: list[str] = []  # From the first call on, as only the end tells if that was meant.
        while (yield from self._scanner.read_while(NOT_A_TAG, held or self._reasoning)):
            if (yield from self._scanner.skip("</think>")):
                self._reasoning += held
                # A blank line separates the reasoning from the content.
                if (yield from self._scanner.skip("\n")):
                    yield from self._scanner.skip("\n")
                return
            head: list[str] = []
            name = yield from unclosed_reasoning.read_head(self._scanner, self._format, head)
            (held if held or name else self._reasoning).extend(head or [self._scanner.take(1)])
        rest, calls = yield from unclosed_reasoning.split(
            "".join(held), self._format, self._scanner.is_whole
        )
        self._reasoning.append(rest)
        for call in calls:
            self._add_whole_call(*call)

    def _read_text_and_calls(self, calls: CallFormat) -> Reading[None]:
        after_call, separator = False, calls.separator.strip()
        while True:
            held: list[str] = []  # This is content, unless a call follows it.
            following = yield from self._scanner.read_while(SPACES, held)
            if after_call and (yield from self._scanner.skip(separator)):
                held.append(separator)
                following = yield from self._scanner.read_while(SPACES, held)
            if not following:
                self._content += [] if after_call else held
                return
            attempt: list[str] = []
            if calls == XML:
                after_call = yield from self._stream_xml_call(attempt)
            elif self._format.calls_are_constrained:
                after_call = yield from self._stream_call(calls)
            else:
                after_call = yield from self._read_whole_call(calls, attempt)
            if not after_call:
                self._content += [*held, "".join(attempt) or self._scanner.take(1)]
                if not self._format.calls_follow_text:
                    return
                self._content.append(self._scanner.take_match(_PROSE))

    def _stream_call(self, calls: CallFormat) -> Reading[bool]:
        name = yield from self._scanner.peek_name(calls.head("\0").partition("\0")[0], '"')
        if name is None or name not in self._format.function_names:
            return False
        if not (yield from self._scanner.skip(calls.head(name))):
            return False
        self._begin_call(name)
        self._calls_ended += yield from self._read_object(self._arguments)
        for char in calls.tail:
            yield from self._scanner.skip(char)
        return True

    def _stream_xml_call(self, read: list[str]) -> Reading[bool]:
        """A function's tag leaves no doubt that this is a call, so it streams without a grammar."""
        names, is_constrained = self._format.function_names, self._format.calls_are_constrained
        name = yield from xml_call.read_head(self._scanner, names, read)
        if name is None:
            return False
        while name is not None:
            self._begin_call(name)
            types = self._format.types[name]
            reader = xml_call.ArgumentsReader(
                self._scanner, types, is_constrained, self._arguments, self._content
            )
            self._calls_ended += yield from reader.read()
            if not reader.may_go_on:
                break
            name = yield from xml_call.read_function(self._scanner, names, [])
        return True

    def _read_whole_call(self, calls: CallFormat, read: list[str]) -> Reading[bool]:
        """Buffers an unconstrained call until it ends, since it may turn out to be content."""
        if not (yield from self._scanner.skip(calls.opening)):
            return False
        read.append(calls.opening)
        yield from self._scanner.read_while(SPACES, read)
        start = len(read)
        if not (yield from self._read_object(read)):
            return False
        call = _parse_call("".join(read[start:]))
        if call is None or call[0] not in self._format.function_names:
            return False
        if calls.closing:
            yield from self._scanner.read_while(SPACES, read)
            yield from self._scanner.skip(calls.closing)  # Optional, as small models often omit it.
        self._add_whole_call(*call)
        return True

    def _add_whole_call(self, name: str, arguments: str) -> None:
        self._begin_call(name)
        self._arguments.append(arguments)
        self._calls_ended += 1

    @cached_property
    def _prompt_digest(self) -> "hashlib._Hash":
        return hashlib.sha256(array("i", self._request.prompt.token_ids))

    def _begin_call(self, name: str) -> None:
        self._flush()
        # The id depends on the prompt, or a chat with a fixed seed would repeat ids across turns.
        digest = self._prompt_digest.copy()
        digest.update(f"{self._request.params.seed},{self._choice},{self._calls_begun}".encode())
        call_id = f"call_{digest.hexdigest()[:24]}"
        self._events.append(ToolCallPiece(self._calls_begun, call_id, name))
        self._calls_begun += 1

    def _flush(self) -> None:
        """It runs before each call, so what it finds was written in this order."""
        if text := _drain(self._reasoning):
            self._events.append(TextPiece("reasoning", text))
        if text := _drain(self._arguments):
            if self._events and isinstance(begun := self._events[-1], ToolCallPiece):
                begun.arguments = text
            else:
                self._events.append(ToolCallPiece(self._calls_begun - 1, arguments=text))
        if text := _drain(self._content):
            self._events.append(TextPiece("content", text))

    def _read_object(self, read: list[str]) -> Reading[bool]:
        """Reads one JSON object, and returns whether it closed. A "<" outside a string ends it."""
        if not (yield from self._scanner.peek("{")):
            return False
        depth, in_string = 0, False
        while char := (
            yield from self._scanner.read_while(_IN_STRING if in_string else _IN_OBJECT, read)
        ):
            if char == "<":
                break
            read.append(self._scanner.take(1))
            if char == "\\":
                read.append((yield from self._scanner.read_character()))
            elif char == '"':
                in_string = not in_string
            elif not (depth := depth + (1 if char == "{" else -1)):
                return True
        return False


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
