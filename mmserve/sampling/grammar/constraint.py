"""From a request's format and tools to one grammar, in xgrammar's language of structural tags."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from mmserve.config import EngineOptions
from mmserve.request import ReplyFormat, RequestError, SamplingParams, Thinking, Tools
from mmserve.sampling.blame import blame
from mmserve.sampling.grammar.regex import whole_text_regex
from mmserve.sampling.grammar.schema import enforceable_schema

Tag = dict[str, Any]

_MAX_WHITESPACE = 16
_KINDS = ("json", "json_object", "regex", "choice", "grammar")
_ANY_OBJECT = {"type": "object"}  # xgrammar's own JSON grammar allows arrays and endless spaces


@dataclass(frozen=True)
class Constraint:
    """What an answer is held to. Making one checks the request and compiles nothing."""

    answer: Tag | None
    tools: Tools | None
    calls: list[Tag]  # one for each function, or none if the model is left to write them
    param: str  # to blame if it does not compile

    def reply_format(self, thinking: Thinking) -> ReplyFormat:
        if not self.tools:
            return ReplyFormat(thinking)
        amid_text = bool(self.tools.format.opening) and not (self.answer or self.tools.required)
        return ReplyFormat(
            thinking,
            self.tools.format,
            tuple(self.tools.functions),
            calls_follow_text=amid_text,
            calls_are_sure=self.tools.required or (amid_text and bool(self.calls)),
        )

    def source(self, thinking: Thinking) -> str | None:
        """A reasoning model thinks freely first, and is held to the grammar from then on."""
        if (tag := self._calls_or_answer()) is None:
            return None
        if thinking != "never":
            opening = "<think>" if thinking == "optional" else ""
            thought = _between(opening, {"type": "any_text"}, "</think>")
            thought = {"type": "sequence", "elements": [thought, _literal("\n\n")]}
            if thinking == "optional":
                thought = {"type": "optional", "content": thought}
            tag = {"type": "sequence", "elements": [thought, tag]}
        return json.dumps(tag, ensure_ascii=False)

    def _calls_or_answer(self) -> Tag | None:
        if not (self.tools and self.calls):
            return self.answer
        form, required = self.tools.format, self.tools.required
        calls = {"tags": self.calls, "stop_after_first": not self.tools.parallel}
        if form.opening and not (self.answer or required):
            return calls | {"type": "triggered_tags", "triggers": [form.opening]}
        calls |= {"type": "tags_with_separator", "separator": form.separator, "at_least_one": True}
        if required:
            return calls
        prose = {"type": "regex", "pattern": whole_text_regex(r"[^{\s][\s\S]*")}
        return {"type": "or", "elements": [calls, self.answer or prose]}


def needs_grammar(params: SamplingParams, tools: Tools | None) -> bool:
    """Quick, where `constrain` takes as long as the schemas are large."""
    has_format = params.response_format not in (None, {"type": "text"})
    return has_format or params.structured_outputs is not None or _holds_calls(tools)


def constrain(params: SamplingParams, tools: Tools | None, options: EngineOptions) -> Constraint:
    answer, param = None, "tools"
    for name, read in (("response_format", _openai_format), ("structured_outputs", _vllm_format)):
        with blame(name, name):
            if (asked := getattr(params, name)) is not None and (found := read(asked)):
                if answer:
                    raise RequestError("cannot be used together with response_format")
                answer, param = _answer_tag(*found, options), name
    calls = []
    if tools and (answer or _holds_calls(tools)):
        for name, function in tools.functions.items():
            # A tool that is only offered, and not strict, is never refused for its schema.
            schema: dict[str, Any] = _ANY_OBJECT
            if tools.required or function.get("strict"):
                parameters = dict(function.get("parameters") or {"properties": {}})
                schema = _ANY_OBJECT | parameters | {"nullable": False}  # arguments are an object
            with blame(f"the schema of the tool {name!r}", "tools"):
                if schema["type"] != "object":
                    raise RequestError('must have the "type" object')
                arguments = _answer_tag("json", schema, options)
            calls.append(_between(tools.format.head(name), arguments, tools.format.tail))
    return Constraint(answer, tools, calls, "tools" if tools and tools.required else param)


def _holds_calls(tools: Tools | None) -> bool:
    return tools is not None and (
        tools.required
        or not tools.parallel
        or any(function.get("strict") for function in tools.functions.values())
    )


def _openai_format(asked: object) -> tuple[str, Any] | None:
    if not isinstance(asked, Mapping):
        raise RequestError("must be an object")
    if (kind := asked.get("type")) == "text":
        return None
    if kind == "json_object":  # llama.cpp's clients send a schema with it
        return "json", _ANY_OBJECT if asked.get("schema") in (None, {}) else asked["schema"]
    if kind != "json_schema":
        raise RequestError("must have the type text, json_object or json_schema")
    details = asked.get("json_schema")
    if not isinstance(details, Mapping) or details.get("schema") is None:
        raise RequestError("needs a schema in json_schema.schema")
    return "json", details["schema"]


def _vllm_format(asked: object) -> tuple[str, Any]:
    items = asked.items() if isinstance(asked, Mapping) else ()
    given = {kind: value for kind, value in items if value is not None and value is not False}
    if unknown := [kind for kind in given if kind not in _KINDS]:
        raise RequestError(f"has {unknown[0]!r}, which is not supported")
    if len(given) != 1:
        raise RequestError(f"needs exactly one of {', '.join(_KINDS)}")
    kind, value = given.popitem()
    return ("json", _ANY_OBJECT) if kind == "json_object" else (kind, value)


def _answer_tag(kind: str, value: Any, options: EngineOptions) -> Tag:
    try:
        if kind == "json" and isinstance(value, str):
            value = json.loads(value)
        encoded = json.dumps(value, ensure_ascii=False, allow_nan=False).encode()
    except (TypeError, ValueError) as error:
        raise RequestError(f"is not valid JSON: {error}") from error
    if len(encoded) > (most := options.max_schema_bytes):
        raise RequestError(f"has {len(encoded)} bytes, more than {most} (max_schema_bytes)")
    value = json.loads(encoded)  # in JSON's own types, whatever a Python caller passed
    if kind == "json":
        schema = enforceable_schema(value, options.max_schema_depth)
        return {"type": "json_schema", "json_schema": schema, "max_whitespace_cnt": _MAX_WHITESPACE}
    if kind == "choice":
        if not (isinstance(value, list) and value and all(isinstance(c, str) and c for c in value)):
            raise RequestError("needs a list of strings in choice, none of them empty")
        return {"type": "or", "elements": [_literal(choice) for choice in value]}
    if not (isinstance(value, str) and value):
        raise RequestError(f"needs a string in {kind}")
    if kind == "regex":
        return {"type": "regex", "pattern": whole_text_regex(value)}
    return {"type": "grammar", "grammar": value}


def _literal(text: str) -> Tag:
    return {"type": "const_string", "value": text}


def _between(begin: str, content: Tag, end: str) -> Tag:
    return {"type": "tag", "begin": begin, "content": content, "end": end}
