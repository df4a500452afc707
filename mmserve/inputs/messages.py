"""Checks OpenAI-style messages, and parts the images from what the chat template sees."""

import json
import re
from collections.abc import Callable, Container, Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from PIL import Image

from mmserve.inputs.length import LengthCheck
from mmserve.inputs.work import Work
from mmserve.request import RequestError, excerpt

Message = dict[str, Any]
Part = dict[str, str]
Content = str | list[Part]

RESULT_ROLES = ("tool", "function", "ipython")

_ROLES = ("system", "developer", "user", "assistant", *RESULT_ROLES)
_MESSAGE_FIELDS = {"role", "content", "name", "refusal", "tool_calls", "tool_call_id"}
_MESSAGE_FIELDS |= {"function_call", "reasoning_content", "reasoning", "thinking"}
_CALL_FIELDS = {"id", "type", "index"}
_IMAGE_OPTIONS = ("min_pixels", "max_pixels", "resized_height", "resized_width")
_SURROGATE = re.compile("[\ud800-\udfff]")
_SLICE = 2**18  # characters searched at a time, as a search holds the GIL


@dataclass(frozen=True)
class ImagePart:
    name: str  # such as messages[0].content[1]
    source: Image.Image | bytes | str
    options: dict[str, Any]
    low_detail: bool


def parse_messages(
    messages: object, template_words: Container[str], length: LengthCheck
) -> tuple[list[Message], list[ImagePart]]:
    """Each content comes back as a string, or as a list of text parts and bare image parts.

    A field that is not OpenAI's is kept if it is in `template_words`: the template may read it.
    """
    if not isinstance(messages, list | tuple) or not messages:
        raise _invalid("messages", "must be a list of at least one message")
    length.check_num_messages(len(messages))
    parsed: list[Message] = []
    images: list[ImagePart] = []
    for index, message in enumerate(messages):
        name = f"messages[{index}]"
        try:
            parsed.append(_parse_message(message, name, images, template_words, length))
        except RecursionError:
            raise _invalid(name, "is nested too deep") from None
    return parsed, images


def text_part(text: str) -> Part:
    return {"type": "text", "text": text}


def texts(content: Content) -> list[str]:
    return [content] if isinstance(content, str) else [p["text"] for p in content if "text" in p]


def count_images(content: Content) -> int:
    return 0 if isinstance(content, str) else sum(part["type"] == "image" for part in content)


def map_texts(content: Content, change: Callable[[str], str]) -> Content:
    if isinstance(content, str):
        return change(content)
    return [text_part(change(part["text"])) if "text" in part else part for part in content]


def append_text(content: Content, text: str) -> Content:
    if isinstance(content, str):
        return content + text
    return content[:-1] + concatenate(content[-1:], text)


def concatenate(*contents: Content) -> list[Part]:
    """As parts, with neighbouring texts in one: a template may put something between two."""
    flat = (p for c in contents for p in ([text_part(c)] if isinstance(c, str) else c))
    parts: list[Part] = []
    for is_text, group in groupby(flat, lambda part: "text" in part):
        run = list(group)
        parts += [text_part("".join(texts(run)))] if is_text else run
    return parts


def check_unicode(value: object, name: str, work: Work) -> None:
    """Refuse a lone surrogate anywhere in `value`: it is not text, and could forge a MARK."""
    pending = [value]
    while pending:
        work.check()
        item = pending.pop()
        if isinstance(item, Mapping):
            pending += [*item.keys(), *item.values()]
        elif isinstance(item, list | tuple):
            pending += item
        elif isinstance(item, str) and not item.isascii():
            for start in range(0, len(item), _SLICE):
                if found := _SURROGATE.search(item, start, start + _SLICE):
                    problem = f"is not valid Unicode: it has the lone surrogate {found[0]!a}"
                    raise _invalid(name, problem)


def _replace_surrogates(value: Any, work: Work) -> Any:
    """A client that cuts its history by UTF-16 units leaves half an emoji behind."""
    work.check()
    if isinstance(value, str):
        if value.isascii():
            return value
        slices = (value[start : start + _SLICE] for start in range(0, len(value), _SLICE))
        return "".join(_SURROGATE.sub("\ufffd", text) for text in slices)
    if isinstance(value, Mapping):
        return dict(_replace_surrogates(item, work) for item in value.items())
    if isinstance(value, list | tuple):
        return [_replace_surrogates(item, work) for item in value]
    return value


def _parse_message(
    message: object, name: str, images: list[ImagePart], words: Container[str], length: LengthCheck
) -> Message:
    if not isinstance(message, Mapping):
        raise _invalid(name, "must be an object")
    # Templates ask whether a field such as tool_calls is there, not whether it is null.
    fields = {
        key: value
        for key, value in message.items()
        if value is not None and (key in _MESSAGE_FIELDS or key in words)
    }
    role, content = fields.get("role"), fields.pop("content", "")
    if role not in _ROLES:
        raise _invalid(f"{name}.role", f"must be one of {', '.join(_ROLES)}, not {excerpt(role)}")
    for key in ("reasoning_content", "refusal"):
        if not isinstance(fields.get(key, ""), str):
            raise _invalid(f"{name}.{key}", "must be a string")
    if "function_call" in fields:
        raise _invalid(f"{name}.function_call", "is not supported: send it in tool_calls")
    if isinstance(fields.get("reasoning"), str):  # vLLM's newer name
        fields.setdefault("reasoning_content", fields["reasoning"])

    def shown(text: str) -> str:
        # Templates may trim a text, and drop the reasoning in it.
        length.add((text.rpartition("</think>")[2] if role == "assistant" else text).strip())
        return str(_replace_surrogates(text, length.work))

    if isinstance(content, str):
        content = shown(content)
    elif isinstance(content, list | tuple):
        parts, thoughts = [], []
        for index, part in enumerate(content):
            length.work.check()
            kind, text = _parse_part(part, f"{name}.content[{index}]", images)
            if kind == "thinking" and role == "assistant":
                thoughts.append(text)
            else:
                parts.append({"type": "image"} if kind == "image" else text_part(shown(text)))
        content = parts or ""
        if thoughts:
            given = fields.get("reasoning_content")
            if given and given not in thoughts:
                thoughts.insert(0, given)
            fields["reasoning_content"] = "\n".join(thoughts)
    else:
        raise _invalid(f"{name}.content", "must be a string, a list of parts or null")
    if (refusal := fields.pop("refusal", "")) and refusal not in texts(content):
        content = append_text(content, ("\n" if content else "") + shown(refusal))
    calls = _parse_calls(fields.pop("tool_calls", []), f"{name}.tool_calls", words, length)
    _count_containers(fields, length)
    if calls:
        fields["tool_calls"] = calls
    # Last, as a call's arguments may spell a surrogate in JSON.
    parsed: Message = _replace_surrogates(fields, length.work)
    return parsed | {"role": "system" if role == "developer" else role, "content": content}


def _count_containers(fields: Message, length: LengthCheck) -> None:
    """A string is cheap to render, and may be reasoning that the template drops."""
    for value in fields.values():
        if not isinstance(value, str):
            length.add_json(value)


def _parse_calls(
    calls: object, name: str, words: Container[str], length: LengthCheck
) -> list[dict[str, Any]]:
    """Templates expect each call's arguments as an object, where OpenAI sends JSON text."""
    if not isinstance(calls, list | tuple):
        raise _invalid(name, "must be a list")
    parsed = []
    for index, call in enumerate(calls):
        function = call.get("function") if isinstance(call, Mapping) else None
        if not (isinstance(function, Mapping) and isinstance(function.get("name"), str)):
            raise _invalid(f"{name}[{index}]", "needs a function with a name")
        arguments = function.get("arguments") or {}
        if isinstance(arguments, str):
            length.check_json_text(arguments)
            with suppress(ValueError, RecursionError):  # a call that was cut short stays text
                arguments = json.loads(arguments)
        fields = {key: value for key, value in call.items() if key in _CALL_FIELDS or key in words}
        parsed.append(fields | {"function": {"name": function["name"], "arguments": arguments}})
        _count_containers(parsed[-1], length)
    return parsed


def _parse_part(part: object, name: str, images: list[ImagePart]) -> tuple[str, str]:
    """The part's type and its text. An image has none, and goes to `images`."""
    if not isinstance(part, Mapping):
        raise _invalid(name, "must be an object with a type")
    kind = part.get("type")
    if kind in ("image", "image_url"):
        images.append(_parse_image(part, name))
        return "image", ""
    if kind not in ("text", "refusal", "thinking"):
        raise _invalid(name, f"has the type {excerpt(kind)}; only text and image_url are supported")
    if not isinstance(part.get(kind), str):
        raise _invalid(name, f"needs a string in {kind}")
    return kind, part[kind]


def _parse_image(part: Mapping[str, Any], name: str) -> ImagePart:
    source, detail = part.get(part["type"]), part.get("detail")
    if isinstance(source, Mapping):
        detail = source.get("detail", detail)
        source = source.get("url")
    if not isinstance(source, Image.Image | bytes | str):
        raise _invalid(name, f"needs a data URL in {part['type']}")
    if detail not in (None, "auto", "low", "high", "original"):
        raise _invalid(name, f"has the detail {excerpt(detail)}, which is not auto, low or high")
    options = {key: part[key] for key in _IMAGE_OPTIONS if key in part}
    return ImagePart(name, source, options, detail == "low")


def _invalid(name: str, problem: str) -> RequestError:
    return RequestError(f"{name} {problem}", name)
