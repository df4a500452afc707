"""Choosing the chat template, and rendering it with its own special tokens marked."""

import inspect
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mmserve.config import ConfigError, ModelConfig
from mmserve.model.checkpoint import FAMILIES
from mmserve.model.folder import read_chat_template, read_json
from mmserve.prompt.messages import Message
from mmserve.prompt.tokenizer import Tokenizer
from mmserve.prompt.tools import HERMES, LLAMA, one_call_a_turn, spell_out_tools
from mmserve.request import CallFormat, RequestError

_FAMILY_NAMES = (*(family.replace("_", "-") for family in FAMILIES), "smolvlm", "llama-3")
_PROBE = "probe text"
_SYSTEM_PROBE = [{"role": "system", "content": _PROBE}, {"role": "user", "content": "?"}]
_CALL = {"id": "0", "type": "function", "function": {"name": "probe_call", "arguments": {}}}
_CALL_PROBE: list[Message] = [
    {"role": "user", "content": "?"},
    {"role": "assistant", "content": "", "tool_calls": [_CALL]},
    {"role": "tool", "content": _PROBE, "tool_call_id": "0"},
]


def find_template(config: ModelConfig, choice: str | None) -> str | None:
    """`choice` is a Jinja file, a chat_template.json, or a family's name for the model's own."""
    if choice is None:
        return read_chat_template(config.path)
    file = Path(choice).expanduser()
    try:
        if file.is_file():
            if file.suffix == ".json":
                return str(read_json(file.parent, file.name)["chat_template"])
            return file.read_text(encoding="utf-8-sig")  # or a byte-order mark joins each prompt
    except (OSError, UnicodeError, KeyError) as error:
        raise ConfigError(f"cannot read a chat template from {choice}: {error!r}") from error
    if _letters_and_digits(choice) not in map(_letters_and_digits, _FAMILY_NAMES):
        names = ", ".join(_FAMILY_NAMES)
        raise ConfigError(f"chat_template {choice!r} is neither a file nor one of {names}")
    if (source := read_chat_template(config.path)) is None:
        raise ConfigError(f"chat_template {choice!r} means the model's own, but it has none")
    return source


def _letters_and_digits(name: str) -> str:
    return re.sub(r"[-_.]", "", name.lower())


class ChatTemplate:
    def __init__(self, source: str, tokenizer: Tokenizer) -> None:
        self._apply = tokenizer.pretrained.apply_chat_template
        self._source = tokenizer.mark(source)
        self._token_variables = {
            name: tokenizer.mark(token)
            for name, token in tokenizer.pretrained.special_tokens_map.items()
            if isinstance(token, str)
        }
        # A client's variables share a namespace with the arguments that steer the rendering.
        self._reserved = {*inspect.signature(self._apply).parameters, *self._token_variables}
        self._reserved = self._reserved - {"tools", "documents"} | {"messages"}

        as_string = self._probe([{"role": "user", "content": _PROBE}])
        as_parts = self._probe([{"role": "user", "content": [{"type": "text", "text": _PROBE}]}])
        self._reads_strings = _PROBE in as_string
        self._reads_parts = _PROBE in as_parts and repr(_PROBE) not in as_parts
        if not (self._reads_strings or self._reads_parts):
            raise ConfigError(f"the chat template does not show a user's message: {as_string!r}")
        rendered = as_string if self._reads_strings else as_parts
        if pieced := tokenizer.unmarked_special_tokens(rendered):
            raise ConfigError(
                f"the chat template builds {pieced[0]} from pieces, as a client's text could: "
                "give a template that writes each special token whole"
            )

        self.knows_thinking = "think>" in source
        self._shows_system = _PROBE in self._probe(self._fitted(_SYSTEM_PROBE))
        own_format = self._own_call_format()
        self._shows_tools = own_format is not None
        self.call_format = own_format or (LLAMA if "<|start_header_id|>" in source else HERMES)

    def render(
        self,
        messages: list[Message],
        tools: list[dict[str, Any]],
        variables: Mapping[str, Any],
        add_generation_prompt: bool,
    ) -> str:
        if reserved := sorted(self._reserved & variables.keys()):
            param = "chat_template_kwargs"
            raise RequestError(f"{param} cannot set {reserved[0]}", param)
        try:
            if not self._shows_tools:
                messages = spell_out_tools(messages, tools, self.call_format, self._shows_system)
            elif self.call_format is LLAMA:
                messages = one_call_a_turn(messages)
            if tools and self._shows_tools:
                variables = {**variables, "tools": tools}
            return self._render(self._fitted(messages), variables, add_generation_prompt)
        except Exception as error:  # a template is a program, and may raise anything
            message = f"the chat template refused the messages: {_printable(error)}"
            raise RequestError(message, "messages") from error

    def _own_call_format(self) -> CallFormat | None:
        """The format of its calls, if the template shows tools, calls and their results."""
        function = {"name": "probe_tool", "description": "", "parameters": {"properties": {}}}
        text = self._probe(
            self._fitted(_CALL_PROBE), tools=[{"type": "function", "function": function}]
        )
        if "probe_tool" not in text or _PROBE not in text:
            return None
        return next((known for known in (HERMES, LLAMA) if known.head("probe_call") in text), None)

    def _fitted(self, messages: list[Message]) -> list[Message]:
        return [message | {"content": self._fit(message["content"])} for message in messages]

    def _fit(self, content: str | list[dict[str, Any]]) -> str | list[dict[str, Any]]:
        """The content in a form that this template reads."""
        if isinstance(content, str):
            return content if self._reads_strings else [{"type": "text", "text": content}]
        if self._reads_parts:
            return content
        return "\n".join(part["text"] for part in content if part["type"] == "text")

    def _probe(self, messages: list[Message], **variables: Any) -> str:
        """The messages, rendered; or the error's text."""
        try:
            return self._render(messages, variables, True)
        except Exception as error:
            return _printable(error).replace(_PROBE, "...")

    def _render(
        self, messages: list[Message], variables: Mapping[str, Any], add_generation_prompt: bool
    ) -> str:
        text: str = self._apply(
            messages,
            chat_template=self._source,
            add_generation_prompt=add_generation_prompt,
            tokenize=False,
            **self._token_variables,
            **variables,
        )
        return text


def _printable(error: Exception) -> str:
    """Without the marks, which no JSON response could carry."""
    return str(error).encode(errors="ignore").decode()
