"""Validates a request's tools, and writes tools as text for templates without tool support."""

import json
import re
from collections.abc import Mapping
from dataclasses import replace
from itertools import groupby
from typing import Any

from mmserve.grammar.parameter_types import parameter_types
from mmserve.inputs.context import PreprocessContext
from mmserve.inputs.conversation import Content, Message, concatenate
from mmserve.inputs.surrogates import refuse_surrogates
from mmserve.reply_format import XML, CallFormat, Tools
from mmserve.request_errors import RequestError, excerpt

Functions = dict[str, dict[str, Any]]  # OpenAI's definitions, by name

RESULT_TAGS = ("<tool_response>", "</tool_response>")

_NAME = re.compile(r"[\w .:/-]{1,256}")  # No character that JSON would escape.


def parse_functions(tools: object, ctx: PreprocessContext | None = None) -> Functions:
    if not isinstance(tools, list | tuple | None):
        raise RequestError("tools must be a list", "tools")
    refuse_surrogates(tools, "tools", (ctx or PreprocessContext()).check_cancelled)
    functions: Functions = {}
    for index, tool in enumerate(tools or ()):
        if not isinstance(name := _function_name(tool), str) or not _NAME.fullmatch(name):
            problem = "must be a function with a name of letters, digits, _ and -"
        elif name in functions:
            problem = f"repeats the name {name!r}"
        elif not isinstance(tool["function"].get("parameters"), Mapping | None):
            problem = "needs a JSON schema object in parameters"
        else:
            functions[name] = {k: v for k, v in tool["function"].items() if v is not None}
            continue
        raise RequestError(f"tools[{index}] {problem}", "tools")
    return functions


def choose_tools(
    functions: Functions, choice: object, parallel: bool | None, call_format: CallFormat
) -> Tools | None:
    """Returns the tools that `tool_choice` lets the model call. The prompt lists all of them."""
    if choice in (None, "auto", "none", "required"):
        if choice == "required" and not functions:
            raise RequestError("tool_choice is required, but there are no tools", "tool_choice")
        if choice == "none" or not functions:
            return None
        return _tools(functions, call_format, choice == "required", parallel is not False)
    if not isinstance(name := _function_name(choice), str):
        raise RequestError("tool_choice must be auto, none, required or a function", "tool_choice")
    if name not in functions:
        problem = f"names {excerpt(name)}, which is not in tools"
        raise RequestError(f"tool_choice {problem}", "tool_choice")
    return _tools({name: functions[name]}, call_format, required=True, parallel=False)


def _tools(functions: Functions, call_format: CallFormat, required: bool, parallel: bool) -> Tools:
    types = parameter_types(functions) if call_format == XML else {}
    return Tools(functions, call_format, required, parallel, types)


def split_parallel_calls(messages: list[Message]) -> list[Message]:
    """Gives each call its own message, because Llama's templates refuse one with several."""
    return [
        split
        for message in messages
        for split in [replace(message, tool_calls=(call,)) for call in message.tool_calls]
        or [message]
    ]


def broken_calls_as_text(messages: list[Message], call_format: CallFormat) -> list[Message]:
    """XML templates take only a mapping of arguments, which a call that was cut short lacks."""
    return [
        message
        if all(isinstance(call.arguments, Mapping) for call in message.tool_calls)
        else _with_calls_as_text(message, call_format)
        for message in messages
    ]


def calls_as_text(
    messages: list[Message], call_format: CallFormat, result_tags: tuple[str, str]
) -> list[Message]:
    """Rewrites tool calls as assistant text, and tool results as user messages."""
    opening, closing = result_tags
    rewritten: list[Message] = []
    for are_results, group in groupby(messages, lambda message: message.role == "tool"):
        if are_results:
            results: list[Content] = []
            for result in group:
                content = _with_calls_as_text(result, call_format).content
                results += ["\n", f"{opening}\n", content, f"\n{closing}"]
            rewritten.append(Message("user", concatenate(*results[1:])))
        else:
            rewritten += [_with_calls_as_text(message, call_format) for message in group]
    return rewritten


def with_tool_prompt(messages: list[Message], text: str, supports_system: bool) -> list[Message]:
    """Adds `text` to the system message or, if the template has none, to the first message."""
    first, *rest = messages
    if first.role == "system":
        return [first.with_content(concatenate(first.content, "\n\n", text)), *rest]
    if supports_system:
        return [Message("system", text), *messages]
    return [first.with_content(concatenate(text, "\n\n", first.content)), *rest]


def _function_name(tool: object) -> object:
    is_function = isinstance(tool, Mapping) and tool.get("type", "function") == "function"
    function = tool.get("function") if isinstance(tool, Mapping) and is_function else None
    return function.get("name") if isinstance(function, Mapping) else None


def tool_prompt(tools: list[dict[str, Any]], call_format: CallFormat, result_tag: str) -> str:
    listing = "\n".join(json.dumps(tool, ensure_ascii=False) for tool in tools)
    arguments = _as_xml({"PARAMETER": "VALUE"}) if call_format == XML else '{"PARAMETER": VALUE}'
    example = call_format.head("NAME") + arguments + call_format.tail
    return (
        f"These functions are available to you:\n<tools>\n{listing}\n</tools>\n\n"
        f"When one would help, call it by answering in exactly this form:\n{example}\n"
        f"Its result will come back inside {result_tag} tags."
    )


def _with_calls_as_text(message: Message, call_format: CallFormat) -> Message:
    if not message.tool_calls:
        return message
    write = _as_xml if call_format == XML else _as_json
    calls = call_format.separator.join(
        call_format.head(call.name) + write(call.arguments) + call_format.tail
        for call in message.tool_calls
    )
    content = concatenate(message.content, "\n", calls) if message.content else calls
    return replace(message, content=content, tool_calls=())


def _as_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def _as_xml(arguments: object) -> str:
    def text(value: object) -> str:
        return value if isinstance(value, str) else _as_json(value)

    if not isinstance(arguments, Mapping):
        return f"{text(arguments)}\n"
    return "".join(f"<parameter={k}>\n{text(v)}{XML.value_end}\n" for k, v in arguments.items())
