"""A conversation as typed, immutable data, independent of any wire format or chat template."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import groupby
from typing import Any

from PIL import Image

from mmserve.request import Modality

TOOL_RESULT_ROLES = ("tool", "function", "ipython")


@dataclass(frozen=True, slots=True)
class TextPart:
    text: str


@dataclass(frozen=True, slots=True)
class MediaPart:
    modality: Modality
    # A string is a URL or a path. Only data URLs may remain once the prompt is built.
    # It is empty in a data file's placeholder, which the file's reader fills in.
    source: Image.Image | bytes | str
    param: str  # Names the part in errors, such as messages[0].content[1].
    detail: str | None = None  # OpenAI's: auto, low, high or original.
    options: Mapping[str, Any] = field(default_factory=dict)  # For the processor: max_pixels, ...
    frame: int = 0  # The page of a TIFF.

    @property
    def low_detail(self) -> bool:
        return self.detail == "low"


@dataclass(frozen=True, slots=True)
class OpaquePart:
    """A part that we cannot serve, such as audio. Only `mmserve bench` keeps one, to send it on."""

    fields: Mapping[str, Any]


Part = TextPart | MediaPart | OpaquePart
# A string is kept as a string, because many templates render it differently from one text part.
Content = str | tuple[Part, ...]


@dataclass(frozen=True, slots=True)
class ToolCall:
    name: str
    arguments: Any  # Parsed JSON, or the original text if that is not valid JSON.
    extra: Mapping[str, Any] = field(default_factory=dict)  # Such as id and type.


@dataclass(frozen=True, slots=True)
class Message:
    role: str  # system, user, assistant, or one of TOOL_RESULT_ROLES.
    content: Content = ""
    reasoning: str | None = None
    tool_calls: tuple[ToolCall, ...] = ()
    # Fields that only the chat template reads, such as name and tool_call_id.
    extra: Mapping[str, Any] = field(default_factory=dict)

    def with_content(self, content: Content) -> "Message":
        return Message(self.role, content, self.reasoning, self.tool_calls, self.extra)


@dataclass(frozen=True)
class Conversation:
    """Validated messages. Their text must hold no lone surrogate: see tokenizer.MARK."""

    messages: tuple[Message, ...]

    @cached_property
    def media(self) -> tuple[MediaPart, ...]:
        """All media parts, in prompt order."""
        return tuple(part for message in self.messages for part in media_in(message.content))

    def with_sources(self, source_of: Callable[[MediaPart], Any]) -> "Conversation":
        """Returns a copy in which each media part has the source that `source_of` gives it."""
        return self.expand_media(lambda part: [replace(part, source=source_of(part))])

    def expand_media(self, expand: Callable[[MediaPart], Iterable[MediaPart]]) -> "Conversation":
        """Returns a copy in which each media part, in order, is replaced by `expand(part)`."""

        def expanded(message: Message) -> Message:
            if isinstance(message.content, str):
                return message
            parts: list[Part] = []
            for part in message.content:
                parts += expand(part) if isinstance(part, MediaPart) else [part]
            return message.with_content(tuple(parts))

        return Conversation(tuple(map(expanded, self.messages))) if self.media else self


def as_parts(content: Content) -> tuple[Part, ...]:
    return (TextPart(content),) if isinstance(content, str) else content


def texts_in(content: Content) -> list[str]:
    return [part.text for part in as_parts(content) if isinstance(part, TextPart)]


def media_in(content: Content) -> list[MediaPart]:
    return [] if isinstance(content, str) else [p for p in content if isinstance(p, MediaPart)]


def map_texts(content: Content, change: Callable[[str], str]) -> Content:
    if isinstance(content, str):
        return change(content)
    return tuple(TextPart(change(p.text)) if isinstance(p, TextPart) else p for p in content)


def append_text(content: Content, text: str) -> Content:
    if isinstance(content, str):
        return content + text
    return content[:-1] + concatenate(content[-1:], text)


def concatenate(*contents: Content) -> tuple[Part, ...]:
    """Adjacent texts become one part, because a template may put a separator between parts."""
    flat = (part for content in contents for part in as_parts(content))
    parts: list[Part] = []
    for is_text, group in groupby(flat, lambda part: isinstance(part, TextPart)):
        run = tuple(group)
        parts += [TextPart("".join(texts_in(run)))] if is_text else run
    return tuple(parts)
