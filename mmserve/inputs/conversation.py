"""A conversation as typed, immutable data, independent of any wire format or chat template."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import Any, Literal

from PIL import Image

TOOL_RESULT_ROLES = ("tool", "function", "ipython")


@dataclass(frozen=True, slots=True)
class TextPart:
    text: str


# A string is a URL or a path. Only data URLs may remain once the prompt is built. It is empty in a
# data file's placeholder, which the file's reader fills in. A Path is a video to read in place.
Source = Image.Image | bytes | str | Path


@dataclass(frozen=True, slots=True)
class MediaPart:
    modality: Literal["image", "video", "pdf"]
    source: Source | tuple[Source, ...]  # A tuple is a video's frames.
    param: str  # Names the part in errors, such as messages[0].content[1].
    detail: str | None = None  # OpenAI's: auto, low, high or original.
    options: Mapping[str, Any] = field(default_factory=dict)  # max_pixels, fps, pages, ...
    frame: int = 0  # The page of a TIFF.

    @property
    def low_detail(self) -> bool:
        return self.detail == "low"

    @property
    def noun(self) -> str:
        """What errors call it."""
        return "PDF" if self.modality == "pdf" else self.modality

    @property
    def files(self) -> tuple["MediaPart", ...]:
        """The part itself, or an image part for each of its frames."""
        if not isinstance(self.source, tuple):
            return (self,)
        return tuple(MediaPart("image", frame, self.param) for frame in self.source)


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
        """Returns a copy in which each file has the source that `source_of` gives it."""

        def replaced(part: MediaPart) -> list[MediaPart]:
            sources = tuple(map(source_of, part.files))
            return [replace(part, source=sources if isinstance(part.source, tuple) else sources[0])]

        return self.expand_media(replaced)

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
