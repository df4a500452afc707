"""Finds out what a template leaves out, by rendering a copy with a number in place of each text."""

import re

from mmserve.inputs.messages import Message, map_texts

# Digits survive whatever a template does to a text: trimming, a change of case, JSON.
_PREFIX = "73190246858"
_TRACER = re.compile(rf"{_PREFIX}\d{{8}}")


class Trace:
    def __init__(self, messages: list[Message]) -> None:
        self._message_index: dict[str, int] = {}  # by tracer
        self.messages = [self._traced(message, index) for index, message in enumerate(messages)]

    def first_missing(self, rendered: str) -> int | None:
        """The index of the first message with a text or a call that was not rendered."""
        found = {match[0] for match in _TRACER.finditer(rendered)}
        return next((i for tracer, i in self._message_index.items() if tracer not in found), None)

    def _traced(self, message: Message, index: int) -> Message:
        def tracer(text: str) -> str:
            if not text or text.isspace():
                return text[:1]
            number = f"{_PREFIX}{len(self._message_index):08}"
            self._message_index[number] = index
            return number

        traced = message | {"content": map_texts(message["content"], tracer)}
        if "tool_calls" in message:
            traced["tool_calls"] = [
                call | {"function": call["function"] | {"name": tracer("name")}}
                for call in message["tool_calls"]
            ]
        return traced
