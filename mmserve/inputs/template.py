"""Finds the chat template, probes what it supports, and renders it with special tokens marked."""

import inspect
import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mmserve.config import ConfigError, ModelConfig
from mmserve.inputs import reasoning
from mmserve.inputs.conversation import (
    TOOL_RESULT_ROLES,
    Content,
    MediaPart,
    Message,
    Part,
    TextPart,
    ToolCall,
    as_parts,
    concatenate,
    map_texts,
    texts_in,
)
from mmserve.inputs.length import LengthCheck
from mmserve.inputs.messages import STANDARD_CALL_FIELDS, STANDARD_MESSAGE_FIELDS
from mmserve.inputs.surrogates import refuse_surrogates
from mmserve.inputs.tokenizer import Tokenizer, as_text
from mmserve.inputs.tools import (
    RESULT_TAGS,
    broken_calls_as_text,
    calls_as_text,
    split_parallel_calls,
    tool_prompt,
    with_tool_prompt,
)
from mmserve.loading.folder import read_chat_template, read_json
from mmserve.models.family import TextFamily
from mmserve.models.registry import servable_families
from mmserve.reply_format import HERMES, LLAMA, XML, CallFormat
from mmserve.request_errors import RequestError

logger = logging.getLogger("mmserve")

# The model generates these tags, so they stay tokens in earlier answers and in instructions.
_ANSWER_TAGS = {reasoning.OPENING, reasoning.CLOSING, HERMES.opening, HERMES.closing}
_MAX_ERROR_LENGTH = 400
_MANY_PARTS = 1024

_PROBE = "probe text"
_SYSTEM_PROBE = [Message("system", _PROBE), Message("user", "?")]
_VIDEO_PROBE = [Message("user", (MediaPart("video", "", ""),))]
_CALL_ID = "probe0001"  # Some templates insist on nine letters and digits.
_CALL = ToolCall("probe_call", {}, {"id": _CALL_ID, "type": "function"})
CALL_PROBE = [
    Message("user", "?"),
    Message("assistant", tool_calls=(_CALL,)),
    Message("tool", _PROBE, extra={"tool_call_id": _CALL_ID}),
]
PROBE_TOOL_NAME = "probe_tool"
PROBE_TOOL = {
    "type": "function",
    "function": {"name": PROBE_TOOL_NAME, "description": "", "parameters": {"properties": {}}},
}


class TemplateError(Exception):
    """The template raised. The message is short and safe to put in a response."""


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
            return file.read_text(encoding="utf-8-sig")  # This drops any byte-order mark.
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
    def __init__(
        self, source: str, tokenizer: Tokenizer, family: TextFamily, video_token: str = ""
    ) -> None:
        """`video_token` is the model's marked placeholder for a video, if it has one."""
        self._apply = tokenizer.pretrained.apply_chat_template
        self._source = tokenizer.mark(source)
        self._token_variables = {
            name: tokenizer.mark(token)
            for name, token in tokenizer.pretrained.special_tokens_map.items()
            if isinstance(token, str)
        }
        # A client's variables must not override the arguments of apply_chat_template.
        self._reserved = {*inspect.signature(self._apply).parameters, *self._token_variables}
        self._reserved = self._reserved - {"tools", "documents"} | {"messages"}

        # A template can read only the fields and variables whose names appear in its source.
        self.identifiers = set(re.findall(r"\w+", source))

        as_string = self._probe([Message("user", _PROBE)])
        as_list = self._probe([Message("user", (TextPart(_PROBE),))])
        self._reads_strings = _PROBE in as_string
        self._reads_parts = _PROBE in as_list and repr(_PROBE) not in as_list
        if not (self._reads_strings or self._reads_parts):
            raise ConfigError(f"the chat template does not show a user's message: {as_string!r}")
        rendered = as_string if self._reads_strings else as_list
        if pieced := tokenizer.unmarked_special_tokens(rendered):
            raise ConfigError(
                f"the chat template builds {pieced[0]} from pieces, as a client's text could: "
                "give a template that writes each special token whole"
            )

        self._protect_role_markers(source, tokenizer)
        # Many templates know only images. For those, a video stands in an image's place.
        self.shows_video = bool(video_token)  # The probe below reads it.
        self.shows_video &= video_token in self._probe(_VIDEO_PROBE)
        self.supports_thinking = "think>" in source
        self._supports_system = _PROBE in self._probe(self._adapted(_SYSTEM_PROBE))
        self._concatenates = self._reads_parts and self._concatenates_parts()
        family_format = family.call_format(source)
        with_tools = self._probe(self._adapted(CALL_PROBE), tools=[PROBE_TOOL])
        own_format = _call_format_in(with_tools, [HERMES, LLAMA, XML, family_format])
        if not own_format and PROBE_TOOL_NAME in with_tools:
            logger.warning(
                "the chat template writes tool calls in a format that is not supported, so tools "
                "are described in a generic prompt, which the model may follow less well"
            )
        self._supports_tools = own_format is not None
        self.call_format = own_format or family_format
        # The values of reasoning_effort that it takes, with thinking on and off.
        self.efforts = {thinks: self._efforts(thinks) for thinks in (True, False)}

    def check_variables(self, variables: object, length: LengthCheck) -> Mapping[str, Any]:
        param = "chat_template_kwargs"
        variables = {} if variables is None else variables
        if not isinstance(variables, Mapping):
            raise RequestError(f"{param} must be an object", param)
        if reserved := sorted(name for name in self._reserved if name in variables):
            raise RequestError(f"{param} cannot set {reserved[0]}", param)
        length.add_json([value for name, value in variables.items() if name in self.identifiers])
        refuse_surrogates(variables, param, length.check_cancelled)
        return variables

    def compact(self, message: Message) -> Message:
        """Merges text parts if that gives the same prompt, as each costs time and memory."""
        content = message.content
        if self._concatenates and isinstance(content, tuple) and len(content) > _MANY_PARTS:
            return message.with_content(concatenate(content))
        return message

    def escape(self, message: Message) -> Message:
        """Makes the tags that this role may not use tokenise as plain text."""
        is_result = message.role in TOOL_RESULT_ROLES
        if not (tags := self._escaped_in_results if is_result else self._escaped):
            return message
        return message.with_content(map_texts(message.content, lambda text: as_text(text, tags)))

    def render(self, messages: list[Message], options: RenderOptions) -> str:
        tools, variables = options.tools, options.variables
        try:
            if self._supports_tools:
                variables = {**variables, "tools": tools} if tools else variables
                if self.call_format.one_call_per_message:
                    messages = split_parallel_calls(messages)
                if self.call_format == XML:
                    messages = broken_calls_as_text(messages, XML)
            elif tools or any(message.tool_calls for message in messages):
                messages = self.calls_as_text(messages)
                if tools:
                    text = tool_prompt(tools, self.call_format, self._result_tags[0])
                    messages = with_tool_prompt(messages, text, self._supports_system)
            return self._render(self._adapted(messages), variables, options.add_generation_prompt)
        except Exception as error:  # A template is a program, and may raise anything.
            raise TemplateError(_printable(error)) from error

    def calls_as_text(self, messages: list[Message]) -> list[Message]:
        return calls_as_text(messages, self.call_format, self._result_tags)

    def _protect_role_markers(self, source: str, tokenizer: Tokenizer) -> None:
        """Stops clients from forging role markers that are not special tokens, as DeepSeek's are.

        A marker that appears whole in the template is treated as a special token. One that the
        template builds from pieces cannot be marked, so `escape` breaks it up in the messages.
        """
        tags = tokenizer.tags - _ANSWER_TAGS
        written = {tag for tag in tags if tag in source or tag in RESULT_TAGS}
        # Break up the tags that are written whole, so any left in a probe was built from pieces.
        self._source = as_text(source, sorted(written))
        probes = (_SYSTEM_PROBE, CALL_PROBE[:2], CALL_PROBE)
        rendered = "".join(self._probe(self._adapted(messages)) for messages in probes)
        pieced = {tag for tag in tags if tag in rendered}
        tokenizer.reserve(written - pieced)
        self._source = tokenizer.mark(source)
        self._escaped = sorted(pieced)
        self._escaped_in_results = sorted(pieced | (_ANSWER_TAGS & tokenizer.tags))
        opening, closing = (tokenizer.mark(tag) if tag in tags else tag for tag in RESULT_TAGS)
        self._result_tags = opening, closing

    def _efforts(self, enable_thinking: bool) -> list[str]:
        def takes(effort: str) -> bool:
            variables = {"reasoning_effort": effort, "enable_thinking": enable_thinking}
            return _PROBE in self._probe(self._adapted([Message("user", _PROBE)]), **variables)

        reads_effort = "reasoning_effort" in self.identifiers
        return [effort for effort in reasoning.EFFORTS if not reads_effort or takes(effort)]

    def _concatenates_parts(self) -> bool:
        def render(*texts: str) -> str:
            content = tuple(map(TextPart, texts))
            roles = ("system", "user", "assistant", "user")[not self._supports_system :]
            return self._probe([Message(role, content) for role in roles])

        whole = render(f" a  {_PROBE} ")
        return _PROBE in whole and render(" a ", "", f" {_PROBE} ") == whole

    def _adapted(self, messages: list[Message]) -> list[Message]:
        return [message.with_content(self._adapt(message.content)) for message in messages]

    def _adapt(self, content: Content) -> Content:
        """Converts content to a string or to parts, whichever this template reads."""
        if isinstance(content, str):
            return content if self._reads_strings else as_parts(content)
        if self._reads_parts:
            return content
        return "\n".join(texts_in(content))

    def _probe(self, messages: list[Message], **variables: Any) -> str:
        """Returns the rendered messages, or the error's text if the template raises."""
        try:
            return self._render(messages, variables, True)
        except Exception as error:
            return _printable(error).replace(_PROBE, "...")

    def _render(
        self, messages: list[Message], variables: Mapping[str, Any], add_generation_prompt: bool
    ) -> str:
        text: str = self._apply(
            [self._as_dict(message) for message in messages],
            chat_template=self._source,
            add_generation_prompt=add_generation_prompt,
            tokenize=False,
            **self._token_variables,
            **variables,
        )
        return text

    def _as_dict(self, message: Message) -> dict[str, Any]:
        """Returns the message in the form that transformers' chat templates read."""
        fields = {"role": message.role, **self._readable(message.extra, STANDARD_MESSAGE_FIELDS)}
        if message.reasoning is not None:
            fields["reasoning_content"] = message.reasoning
        if message.tool_calls:
            fields["tool_calls"] = [
                self._readable(call.extra, STANDARD_CALL_FIELDS)
                | {"function": {"name": call.name, "arguments": call.arguments}}
                for call in message.tool_calls
            ]
        if isinstance(message.content, str):
            return fields | {"content": message.content}
        return fields | {"content": list(self._parts_as_dicts(message.content))}

    def _parts_as_dicts(self, parts: Sequence[Part]) -> Iterator[dict[str, str]]:
        for index, part in enumerate(parts):
            if not isinstance(part, MediaPart):
                assert isinstance(part, TextPart)
                yield {"type": "text", "text": part.text}
            elif part.modality == "video" and not self.shows_video:
                if index == 0:  # SmolVLM2 has a space before a leading video, but not an image.
                    yield {"type": "text", "text": ""}
                yield {"type": "image"}
            else:
                yield {"type": part.modality}

    def _readable(self, extra: Mapping[str, Any], standard: frozenset[str]) -> dict[str, Any]:
        return {k: v for k, v in extra.items() if k in standard or k in self.identifiers}


def _call_format_in(text: str, formats: list[CallFormat]) -> CallFormat | None:
    """Returns the format of the rendered CALL_PROBE, if that shows the tool, call and result."""
    if PROBE_TOOL_NAME not in text or _PROBE not in text:
        return None
    return next((known for known in formats if known.head("probe_call") in text), None)


def _printable(error: Exception) -> str:
    """Drops the tokenizer's marks, which are lone surrogates and cannot be sent as JSON."""
    return str(error)[:_MAX_ERROR_LENGTH].encode(errors="ignore").decode()
