"""Choosing the chat template, and rendering it with its own special tokens marked."""

import inspect
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mmserve.config import ConfigError, ModelConfig
from mmserve.inputs import reasoning
from mmserve.inputs.length import LengthCheck
from mmserve.inputs.messages import (
    RESULT_ROLES,
    Content,
    Message,
    check_unicode,
    concatenate,
    map_texts,
    text_part,
    texts,
)
from mmserve.inputs.tokenizer import Tokenizer, as_text
from mmserve.inputs.tools import (
    RESULT_TAGS,
    calls_as_text,
    one_call_a_turn,
    tool_guide,
    with_guide,
)
from mmserve.loading.folder import read_chat_template, read_json
from mmserve.models.family import TextFamily
from mmserve.models.registry import servable_families
from mmserve.request import HERMES, LLAMA, CallFormat, RequestError

# A model writes these itself, so they stay tokens in its replayed answers and in instructions.
_ANSWER_TAGS = {reasoning.OPENING, reasoning.CLOSING, HERMES.opening, HERMES.closing}
_MAX_ERROR_LENGTH = 400
_MANY_PARTS = 1024

_PROBE = "probe text"
_SYSTEM_PROBE = [{"role": "system", "content": _PROBE}, {"role": "user", "content": "?"}]
_CALL = {"id": "0", "type": "function", "function": {"name": "probe_call", "arguments": {}}}
CALL_PROBE: list[Message] = [
    {"role": "user", "content": "?"},
    {"role": "assistant", "content": "", "tool_calls": [_CALL]},
    {"role": "tool", "content": _PROBE, "tool_call_id": "0"},
]
PROBE_TOOL_NAME = "probe_tool"
PROBE_TOOL = {
    "type": "function",
    "function": {"name": PROBE_TOOL_NAME, "description": "", "parameters": {"properties": {}}},
}


class TemplateError(Exception):
    """The template raised. The text is short, and fit for a response."""


@dataclass(frozen=True)
class RenderOptions:
    tools: list[dict[str, Any]] = field(default_factory=list)
    variables: Mapping[str, Any] = field(default_factory=dict)
    add_generation_prompt: bool = True
    continue_final_message: bool = False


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
    family_names = [
        name.replace("_", "-")
        for family in servable_families().values()
        for name in (family.model_type, *family.template_aliases)
    ]
    if _letters_and_digits(choice) not in map(_letters_and_digits, family_names):
        names = ", ".join(family_names)
        raise ConfigError(f"chat_template {choice!r} is neither a file nor one of {names}")
    if (source := read_chat_template(config.path)) is None:
        raise ConfigError(f"chat_template {choice!r} means the model's own, but it has none")
    return source


def _letters_and_digits(name: str) -> str:
    return re.sub(r"[-_.]", "", name.lower())


class ChatTemplate:
    def __init__(self, source: str, tokenizer: Tokenizer, family: TextFamily) -> None:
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

        self._protect_role_markers(source, tokenizer)
        self.words = set(re.findall(r"\w+", source))  # it can read no other field or variable
        self.knows_thinking = "think>" in source
        self._shows_system = _PROBE in self._probe(self._fitted(_SYSTEM_PROBE))
        self._concatenates = self._reads_parts and self._concatenates_parts()
        own_format = self._own_call_format()
        self._shows_tools = own_format is not None
        self.call_format = own_format or family.call_format(source)

    def check_variables(self, variables: object, length: LengthCheck) -> Mapping[str, Any]:
        param = "chat_template_kwargs"
        variables = {} if variables is None else variables
        if not isinstance(variables, Mapping):
            raise RequestError(f"{param} must be an object", param)
        if reserved := sorted(name for name in self._reserved if name in variables):
            raise RequestError(f"{param} cannot set {reserved[0]}", param)
        length.add_json([value for name, value in variables.items() if name in self.words])
        check_unicode(variables, param, length.work)
        return variables

    def compact(self, message: Message) -> Message:
        """The same prompt from fewer parts, as a template spends time and memory on each."""
        content = message["content"]
        if self._concatenates and isinstance(content, list) and len(content) > _MANY_PARTS:
            return message | {"content": concatenate(content)}
        return message

    def escape(self, message: Message) -> Message:
        """Spells out the tags that the tokenizer would find unmarked, and this role may not use."""
        is_result = message["role"] in RESULT_ROLES
        if not (tags := self._escaped_in_results if is_result else self._escaped):
            return message
        return message | {"content": map_texts(message["content"], lambda t: as_text(t, tags))}

    def render(self, messages: list[Message], options: RenderOptions) -> str:
        tools, variables = options.tools, options.variables
        try:
            if self._shows_tools:
                variables = {**variables, "tools": tools} if tools else variables
                if self.call_format.one_call_per_message:
                    messages = one_call_a_turn(messages)
            elif tools or any("tool_calls" in message for message in messages):
                messages = self.calls_as_text(messages)
                if tools:
                    guide = tool_guide(tools, self.call_format, self._result_tags[0])
                    messages = with_guide(messages, guide, self._shows_system)
            return self._render(self._fitted(messages), variables, options.add_generation_prompt)
        except Exception as error:  # a template is a program, and may raise anything
            raise TemplateError(_printable(error)) from error

    def calls_as_text(self, messages: list[Message]) -> list[Message]:
        return calls_as_text(messages, self.call_format, self._result_tags)

    def _protect_role_markers(self, source: str, tokenizer: Tokenizer) -> None:
        """For those that are added tokens but not special, such as DeepSeek's.

        One that the template writes whole is made to count only where it is marked. One that it
        builds from pieces cannot be marked, so `escape` spells it out in the messages.
        """
        tags = tokenizer.tags - _ANSWER_TAGS
        written = {tag for tag in tags if tag in source or tag in RESULT_TAGS}
        self._source = as_text(source, sorted(written))  # so that the probes show only the rest
        probes = (_SYSTEM_PROBE, CALL_PROBE[:2], CALL_PROBE)
        rendered = "".join(self._probe(self._fitted(messages)) for messages in probes)
        pieced = {tag for tag in tags if tag in rendered}
        tokenizer.reserve(written - pieced)
        self._source = tokenizer.mark(source)
        self._escaped = sorted(pieced)
        self._escaped_in_results = sorted(pieced | (_ANSWER_TAGS & tokenizer.tags))
        opening, closing = (tokenizer.mark(tag) if tag in tags else tag for tag in RESULT_TAGS)
        self._result_tags = opening, closing

    def _concatenates_parts(self) -> bool:
        def render(*texts: str) -> str:
            content = [text_part(text) for text in texts]
            roles = ("system", "user", "assistant", "user")[not self._shows_system :]
            return self._probe([{"role": role, "content": content} for role in roles])

        whole = render(f" a  {_PROBE} ")
        return _PROBE in whole and render(" a ", "", f" {_PROBE} ") == whole

    def _own_call_format(self) -> CallFormat | None:
        """The format of its calls, if the template shows tools, calls and their results."""
        text = self._probe(self._fitted(CALL_PROBE), tools=[PROBE_TOOL])
        if PROBE_TOOL_NAME not in text or _PROBE not in text:
            return None
        return next((known for known in (HERMES, LLAMA) if known.head("probe_call") in text), None)

    def _fitted(self, messages: list[Message]) -> list[Message]:
        return [message | {"content": self._fit(message["content"])} for message in messages]

    def _fit(self, content: Content) -> Content:
        """The content in a form that this template reads."""
        if isinstance(content, str):
            return content if self._reads_strings else [text_part(content)]
        if self._reads_parts:
            return content
        return "\n".join(texts(content))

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
    return str(error)[:_MAX_ERROR_LENGTH].encode(errors="ignore").decode()
