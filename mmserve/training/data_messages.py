"""The conversation on a data file's line, from OpenAI's layout or ShareGPT's."""

import os
from pathlib import Path
from typing import Any

from mmserve.request import RequestError, excerpt

Message = dict[str, Any]
Part = dict[str, Any]

MESSAGE_FIELDS = {"messages", "conversations", "system", "images", "image"}

_ROLES = ("system", "developer", "user", "assistant", "tool", "function", "ipython")
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}
_PLACEHOLDER = "<image>"
_MAX_PATH_SHOWN = 300


def read_messages(body: dict[str, Any], folder: Path) -> tuple[list[Message], list[str]]:
    """The messages to answer, and their pictures' paths or URLs as they were written."""
    turns = _one_of(body, "messages", "conversations")
    if not isinstance(turns, list):
        raise RequestError('each line must be an object with a list of "messages"')
    messages = [_from_sharegpt(turn) for turn in turns]
    if (images := _one_of(body, "images", "image")) is not None:
        _place_images(messages, images if isinstance(images, list) else [images])
    if not body.get("continue_final_message"):
        while messages and messages[-1].get("role") == "assistant":
            messages.pop()  # the model must give its own answer
    if not messages:
        raise RequestError("there is no message to answer")
    pictures = [_anchor_picture(part, folder) for part in _parts(messages) if _is_picture(part)]
    for index, message in enumerate(messages):
        _check_message(message, f"messages[{index}]")
    if system := body.get("system"):
        messages.insert(0, {"role": "system", "content": system})
    return messages, pictures


def _one_of(body: dict[str, Any], name: str, synonym: str) -> Any:
    if body.get(name) and body.get(synonym):
        raise RequestError(f'it has both "{name}" and "{synonym}": keep one')
    return body.get(synonym) or body.get(name)


def _from_sharegpt(turn: Message) -> Message:
    if turn.get("role") is not None or "from" not in turn:
        return turn
    speaker, text = turn.pop("from"), turn.pop("value", turn.get("content"))
    return turn | {"role": _SHAREGPT_ROLES.get(speaker, speaker), "content": text}


def _check_message(message: Message, name: str) -> None:
    if (role := message.get("role")) not in _ROLES:
        raise RequestError(f"{name}.role must be one of {', '.join(_ROLES)}, not {excerpt(role)}")
    if "content" not in message and not message.keys() & {"tool_calls", "refusal"}:
        raise RequestError(f'{name} has no "content"')
    if message.get("images") or message.get("image"):
        raise RequestError(f'{name} has pictures beside its content: put "images" on the line')


def _place_images(messages: list[Message], images: list[Any]) -> None:
    """Each fills the next <image> or empty image part. With no such place, they lead the prompt."""
    for message in messages:
        if any(_PLACEHOLDER in (part.get("text") or "") for part in _as_parts(message)):
            message["content"] = [piece for part in _as_parts(message) for piece in _split(part)]
    pictures = list(filter(_is_picture, _parts(messages)))
    if pictures and [_location(_source(part)) for part in pictures] == list(map(_location, images)):
        return  # the list only repeats what the messages hold
    places = [part for part in pictures if not _source(part)]
    asking = next((message for message in messages if message.get("role") == "user"), None)
    if images and asking and not pictures:
        places = [{"type": "image"} for _ in images]
        asking["content"] = places + _as_parts(asking)
    if len(places) != len(images):
        raise RequestError(
            f'the messages have {len(places)} of {_PLACEHOLDER}, but "images" has {len(images)}'
        )
    for place, image in zip(places, images, strict=True):
        place["image"] = image


def _split(part: Part) -> list[Part]:
    if _PLACEHOLDER not in (part.get("text") or ""):
        return [part]
    pieces: list[Part] = []
    for text in part["text"].split(_PLACEHOLDER):
        pieces.append({"type": "image"})
        if text:
            pieces.append({"type": "text", "text": text})
    return pieces[1:]


def _as_parts(message: Message) -> list[Part]:
    content = message.get("content") or []
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def _parts(messages: list[Message]) -> list[Part]:
    return [part for m in messages if isinstance(m.get("content"), list) for part in m["content"]]


def _is_picture(part: Part) -> bool:
    # Qwen's messages may leave out a part's type.
    return part["type"] in ("image", "image_url") if "type" in part else bool(_source(part))


def _source(part: Part) -> Any:
    return part.get("image") or part.get("image_url")


def _location(source: Any) -> Any:
    """OpenAI wraps it as {"url": ...}, and Hugging Face's data sets as {"path": ...}."""
    return source.get("url") or source.get("path") if isinstance(source, dict) else source


def _anchor_picture(part: Part, folder: Path) -> str:
    """Make a picture's path start from the data file's folder. Returns it as it was written."""
    source = _source(part)
    if isinstance(source, dict) and "detail" in source:
        part["detail"] = source["detail"]
    if not isinstance(source := _location(source), str):
        raise RequestError("a picture must be given as a path or a URL")
    part.pop("image_url", None)
    part.update(type="image", image=source)
    if not source.startswith(("data:", "file:", "http:", "https:")):
        part["image"] = str(folder / Path(source).expanduser())
        if not os.path.isfile(part["image"]):  # Path.is_file raises on a name that is too long
            raise RequestError(f"there is no picture at {part['image'][:_MAX_PATH_SHOWN]!r}")
    return source
