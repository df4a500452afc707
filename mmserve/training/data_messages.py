"""Reads the conversation on a data file's line, in OpenAI's, LLaMA-Factory's or ShareGPT's form."""

import json
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from mmserve.inputs.conversation import (
    Conversation,
    MediaPart,
    Message,
    Part,
    TextPart,
    as_parts,
    texts_in,
)
from mmserve.inputs.media_parts import dataset_source
from mmserve.inputs.messages import MessageParser
from mmserve.request_errors import RequestError

MESSAGE_FIELDS = {"messages", "conversations", "system", "images", "image"}

_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}
_IMAGE_TAG = "<image>"
_PLACEHOLDER = MediaPart("image", source="", param="")
_MAX_PATH_SHOWN = 300


def read_conversation(
    body: dict[str, Any], folder: Path, parser: MessageParser
) -> tuple[Conversation, str]:
    """Returns the conversation to answer, and the key that groups it with similar lines.

    The key is the first image's path or URL as written, or else the messages as written.
    """
    turns = _one_of(body, "messages", "conversations")
    if not isinstance(turns, list):
        raise RequestError('each line must be an object with a list of "messages"')
    turns = [_from_sharegpt(turn) for turn in turns]
    answers: list[dict[str, Any]] = []
    if not body.get("continue_final_message"):
        while turns and turns[-1].get("role") == "assistant":
            answers.insert(0, turns.pop())  # The model must give its own answer.
    if not turns:
        raise RequestError("there is no message to answer")

    conversation = parser.parse(turns)
    for index, turn in enumerate(turns):
        _check_nothing_is_lost(turn, f"messages[{index}]")
    if (images := _one_of(body, "images", "image")) is not None:
        # The line's images also fill the placeholders of the answers that were dropped.
        dropped = [{"role": "assistant", "content": answer.get("content")} for answer in answers]
        whole = parser.parse(turns + dropped) if dropped else conversation
        whole = _place_images(whole, images if isinstance(images, list) else [images])
        conversation = Conversation(whole.messages[: len(turns)])
    first_image = str(conversation.media[0].source) if conversation.media else None
    conversation = conversation.with_sources(lambda part: _resolve(part, folder))

    messages = conversation.messages
    if system := body.get("system"):
        turns.insert(0, {"role": "system", "content": system})
        messages = (parser.parse_message(turns[0], "system"), *messages)
    conversation = Conversation(tuple(_renumbered(one, i) for i, one in enumerate(messages)))
    return conversation, first_image or json.dumps(turns, sort_keys=True)


def _one_of(body: dict[str, Any], name: str, synonym: str) -> Any:
    if body.get(name) and body.get(synonym):
        raise RequestError(f'it has both "{name}" and "{synonym}": keep one')
    return body.get(synonym) or body.get(name)


def _from_sharegpt(turn: dict[str, Any]) -> dict[str, Any]:
    if turn.get("role") is not None or "from" not in turn:
        return turn
    speaker, text = turn.pop("from"), turn.pop("value", turn.get("content"))
    return turn | {"role": _SHAREGPT_ROLES.get(speaker, speaker), "content": text}


def _check_nothing_is_lost(turn: dict[str, Any], param: str) -> None:
    """A server would ignore text or images under the wrong key, and so would training."""
    if not turn.keys() & {"content", "tool_calls", "refusal"}:
        raise RequestError(f'{param} has no "content"')
    if turn.get("images") or turn.get("image"):
        raise RequestError(f'{param} has pictures beside its content: put "images" on the line')


def _place_images(conversation: Conversation, images: list[Any]) -> Conversation:
    """Each image fills the next <image> tag or empty image part.

    If the messages have no image at all, the images go at the start of the first user message.
    """
    sources = [dataset_source(image) for image in images]
    messages = [_split_at_image_tags(message) for message in conversation.messages]
    conversation = Conversation(tuple(messages))
    if conversation.media and [part.source for part in conversation.media] == sources:
        return conversation  # The list only repeats what the messages hold.
    user = next((i for i, message in enumerate(messages) if message.role == "user"), None)
    if sources and user is not None and not conversation.media:
        content = as_parts(messages[user].content or ())
        messages[user] = messages[user].with_content((_PLACEHOLDER,) * len(sources) + content)
        conversation = Conversation(tuple(messages))
    if (count := sum(not part.source for part in conversation.media)) != len(sources):
        raise RequestError(
            f'the messages have {count} of {_IMAGE_TAG}, but "images" has {len(sources)}'
        )
    unplaced = iter(sources)
    return conversation.with_sources(lambda part: part.source or next(unplaced))


def _split_at_image_tags(message: Message) -> Message:
    if not any(_IMAGE_TAG in text for text in texts_in(message.content)):
        return message
    parts: list[Part] = []
    for part in as_parts(message.content):
        if isinstance(part, TextPart) and _IMAGE_TAG in part.text:
            for index, text in enumerate(part.text.split(_IMAGE_TAG)):
                parts += [_PLACEHOLDER] if index else []
                parts += [TextPart(text)] if text else []
        else:
            parts.append(part)
    return message.with_content(tuple(parts))


def _resolve(part: MediaPart, folder: Path) -> str:
    """Resolves a path against the data file's folder, and leaves a URL as it is."""
    source, noun = str(part.source), "picture" if part.modality == "image" else part.noun
    if not source:
        raise RequestError(f"a {noun} must be given as a path or a URL")
    if source.startswith(("data:", "file:", "http:", "https:")):
        return source
    path = str(folder / Path(source).expanduser())
    if not os.path.isfile(path):  # Path.is_file raises on a name that is too long.
        raise RequestError(f"there is no {noun} at {path[:_MAX_PATH_SHOWN]!r}")
    return path


def _renumbered(message: Message, index: int) -> Message:
    """Names each media part by its final position, which is what later errors report."""
    if isinstance(message.content, str):
        return message
    parts = (
        replace(p, param=f"messages[{index}].content[{i}]") if isinstance(p, MediaPart) else p
        for i, p in enumerate(message.content)
    )
    return message.with_content(tuple(parts))
