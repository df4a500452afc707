"""Finds what a chat template drops, by rendering a copy with a unique number for each text."""

import re
from dataclasses import replace

from mmserve.inputs.conversation import Message, map_texts

# Digits survive whatever a template does to a text: trimming, a change of case, JSON encoding.
_PREFIX = "73190246858"
_SENTINEL = re.compile(rf"{_PREFIX}\d{{8}}")


class SentinelCopy:
    """`messages` is the conversation with a sentinel for each text and each tool call's name."""

    def __init__(self, messages: list[Message]) -> None:
        self._message_index: dict[str, int] = {}  # By sentinel.
        self.messages = [self._copy(message, index) for index, message in enumerate(messages)]

    def first_missing(self, rendered: str) -> int | None:
        """Returns the index of the first message with a text or call that was not rendered."""
        found = {match[0] for match in _SENTINEL.finditer(rendered)}
        return next((i for number, i in self._message_index.items() if number not in found), None)

    def _copy(self, message: Message, index: int) -> Message:
        def sentinel(text: str) -> str:
            if not text or text.isspace():
                return text[:1]
            number = f"{_PREFIX}{len(self._message_index):08}"
            self._message_index[number] = index
            return number

        copy = message.with_content(map_texts(message.content, sentinel))
        if not message.tool_calls:
            return copy
        calls = tuple(replace(call, name=sentinel("name")) for call in message.tool_calls)
        return replace(copy, tool_calls=calls)
