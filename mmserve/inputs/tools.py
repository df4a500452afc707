"""Checks a request's tools, and writes them into the messages for a template that cannot."""

import json
import re
from collections.abc import Mapping
from itertools import groupby
from typing import Any

from mmserve.inputs.messages import Content, Message, check_unicode, concatenate
from mmserve.inputs.work import Work
from mmserve.request import CallFormat, RequestError, Tools, excerpt

Functions = dict[str, dict[str, Any]]  # OpenAI's definitions, by name

RESULT_TAGS = ("<tool_response>", "</tool_response>")

_NAME = re.compile(r"[\w .:/-]{1,256}")  # nothing that JSON would escape


def parse_functions(tools: object, work: Work | None = None) -> Functions:
    if not isinstance(tools, list | tuple | None):
        raise RequestError("tools must be a list", "tools")
    check_unicode(tools, "tools", work or Work())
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
    """What `tool_choice` leaves the answer to call. The prompt shows every tool regardless."""
    if choice in (None, "auto", "none", "required"):
        if choice == "required" and not functions:
            raise RequestError("tool_choice is required, but there are no tools", "tool_choice")
        if choice == "none" or not functions:
            return None
        return Tools(functions, call_format, choice == "required", parallel is not False)
    if not isinstance(name := _function_name(choice), str):
        raise RequestError("tool_choice must be auto, none, required or a function", "tool_choice")
    if name not in functions:
        problem = f"names {excerpt(name)}, which is not in tools"
        raise RequestError(f"tool_choice {problem}", "tool_choice")
    return Tools({name: functions[name]}, call_format, required=True, parallel=False)


def one_call_a_turn(messages: list[Message]) -> list[Message]:
    """Llama's templates refuse a message with more."""
    return [
        turn
        for message in messages
        for turn in [message | {"tool_calls": [call]} for call in message.get("tool_calls", ())]
        or [message]
    ]


def calls_as_text(
    messages: list[Message], call_format: CallFormat, result_tags: tuple[str, str]
) -> list[Message]:
    """The conversation with its calls as the assistant's text, and their results as the user's."""
    opening, closing = result_tags
    turns: list[Message] = []
    for are_results, group in groupby(messages, lambda message: message["role"] == "tool"):
        if are_results:
            results: list[Content] = []
            for result in group:
                content = _with_calls_as_text(result, call_format)["content"]
                results += ["\n", f"{opening}\n", content, f"\n{closing}"]
            turns.append({"role": "user", "content": concatenate(*results[1:])})
        else:
            turns += [_with_calls_as_text(message, call_format) for message in group]
    return turns


def with_guide(messages: list[Message], guide: str, has_system: bool) -> list[Message]:
    first, *rest = messages
    if first["role"] == "system":
        return [first | {"content": concatenate(first["content"], "\n\n", guide)}, *rest]
    if has_system:
        return [{"role": "system", "content": guide}, *messages]
    return [first | {"content": concatenate(guide, "\n\n", first["content"])}, *rest]


def _function_name(tool: object) -> object:
    is_function = isinstance(tool, Mapping) and tool.get("type", "function") == "function"
    function = tool.get("function") if isinstance(tool, Mapping) and is_function else None
    return function.get("name") if isinstance(function, Mapping) else None


def tool_guide(tools: list[dict[str, Any]], call_format: CallFormat, result_tag: str) -> str:
    listing = "\n".join(json.dumps(tool, ensure_ascii=False) for tool in tools)
    example = call_format.head("NAME") + '{"PARAMETER": VALUE}' + call_format.tail
    return (
        f"These functions are available to you:\n<tools>\n{listing}\n</tools>\n\n"
        f"When one would help, call it by answering in exactly this form:\n{example}\n"
        f"Its result will come back inside {result_tag} tags."
    )


def _with_calls_as_text(message: Message, call_format: CallFormat) -> Message:
    if "tool_calls" not in message:
        return message
    calls = call_format.separator.join(
        call_format.head(call["function"]["name"])
        + json.dumps(call["function"]["arguments"], ensure_ascii=False)
        + call_format.tail
        for call in message["tool_calls"]
    )
    content = concatenate(message["content"], "\n", calls) if message["content"] else calls
    return {key: message[key] for key in message.keys() - {"tool_calls"}} | {"content": content}
