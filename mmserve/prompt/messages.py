"""Checks OpenAI-style messages, and parts the images from what the chat template sees."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from PIL import Image

from mmserve.request import RequestError

Message = dict[str, Any]

_ROLES = ("system", "developer", "user", "assistant", "tool", "function", "ipython")
_IMAGE_OPTIONS = ("min_pixels", "max_pixels", "resized_height", "resized_width")
_SURROGATE = re.compile("[\ud800-\udfff]")


@dataclass(frozen=True)
class ImagePart:
    name: str  # such as messages[0].content[1]
    source: Image.Image | bytes | str
    options: dict[str, Any]
    low_detail: bool


def parse_messages(messages: object) -> tuple[list[Message], list[ImagePart]]:
    """Each content comes back as a string, or as a list of text parts and bare image parts."""
    if not isinstance(messages, list | tuple) or not messages:
        raise _invalid("messages", "must be a list of at least one message")
    parsed: list[Message] = []
    images: list[ImagePart] = []
    for index, message in enumerate(messages):
        name = f"messages[{index}]"
        if not isinstance(message, Mapping):
            raise _invalid(name, "must be an object")
        role, content = message.get("role"), message.get("content")
        if role not in _ROLES:
            raise _invalid(f"{name}.role", f"must be one of {', '.join(_ROLES)}, not {role!r}")
        if isinstance(content, list | tuple):
            content = [
                _parse_part(part, f"{name}.content[{i}]", images) for i, part in enumerate(content)
            ]
        elif not isinstance(content, str | None):
            raise _invalid(f"{name}.content", "must be a string, a list of parts or null")
        # Templates ask whether a field such as tool_calls is there, not whether it is null.
        fields = {key: value for key, value in message.items() if value is not None}
        fields |= {"role": "system" if role == "developer" else role, "content": content or ""}
        if not isinstance(fields.get("reasoning_content", ""), str):
            raise _invalid(f"{name}.reasoning_content", "must be a string")
        if "function_call" in fields:
            raise _invalid(f"{name}.function_call", "is not supported: send it in tool_calls")
        if calls := _parse_calls(fields.pop("tool_calls", []), f"{name}.tool_calls"):
            fields["tool_calls"] = calls
        check_unicode(fields, name)  # last, as a call's arguments may spell a surrogate in JSON
        parsed.append(fields)
    return parsed, images


def check_unicode(value: object, name: str) -> None:
    """Refuse a lone surrogate anywhere in `value`: it is not text, and could forge a MARK."""
    pending = [value]
    while pending:
        item = pending.pop()
        if isinstance(item, Mapping):
            pending += [*item.keys(), *item.values()]
        elif isinstance(item, list | tuple):
            pending += item
        elif isinstance(item, str) and (found := _SURROGATE.search(item)):
            raise _invalid(name, f"is not valid Unicode: it has the lone surrogate {found[0]!a}")


def _parse_calls(calls: object, name: str) -> list[dict[str, Any]]:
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
            with suppress(ValueError, RecursionError):  # a call that was cut short stays text
                arguments = json.loads(arguments)
        parsed.append({**call, "function": {"name": function["name"], "arguments": arguments}})
    return parsed


def _parse_part(part: object, name: str, images: list[ImagePart]) -> dict[str, str]:
    if not isinstance(part, Mapping):
        raise _invalid(name, "must be an object with a type")
    kind = part.get("type")
    if kind in ("image", "image_url"):
        images.append(_parse_image(part, name))
        return {"type": "image"}
    if kind not in ("text", "refusal"):
        raise _invalid(name, f"has the type {kind!r}; only text and image_url are supported")
    if not isinstance(part.get(kind), str):
        raise _invalid(name, f"needs a string in {kind}")
    check_unicode(part[kind], name)
    return {"type": "text", "text": part[kind]}


def _parse_image(part: Mapping[str, Any], name: str) -> ImagePart:
    source, detail = part.get(part["type"]), part.get("detail")
    if isinstance(source, Mapping):
        detail = source.get("detail", detail)
        source = source.get("url")
    if not isinstance(source, Image.Image | bytes | str):
        raise _invalid(name, f"needs a data URL in {part['type']}")
    if detail not in (None, "auto", "low", "high", "original"):
        raise _invalid(name, f"has the detail {detail!r}, which is not auto, low or high")
    options = {key: part[key] for key in _IMAGE_OPTIONS if key in part}
    return ImagePart(name, source, options, detail == "low")


def _invalid(name: str, problem: str) -> RequestError:
    return RequestError(f"{name} {problem}", name)
