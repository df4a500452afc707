"""Combines a request's output format and tools into one xgrammar structural tag."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from threading import Event
from typing import Any

from mmserve.config import EngineOptions
from mmserve.grammar.regex import whole_text_regex
from mmserve.grammar.schema import SchemaSet, check_has_keywords
from mmserve.grammar.xml_calls import XmlCalls
from mmserve.reply_format import XML, ReplyFormat, Thinking, Tools
from mmserve.request_errors import RequestError, error_context, excerpt
from mmserve.sampling_params import SamplingParams

Tag = dict[str, Any]

_KINDS = ("json", "json_object", "regex", "choice", "grammar")
# xgrammar's own JSON grammar allows arrays and unbounded whitespace.
_ANY_OBJECT = {"type": "object"}


@dataclass(frozen=True)
class Constraint:
    """A request's validated constraint on its answer, not yet compiled."""

    answer: Tag | None
    tools: Tools | None
    call: Tag | None  # Matches a call to any tool. None leaves calls unconstrained.
    param: str  # The request field that a compile error names.

    def reply_format(self, thinking: Thinking) -> ReplyFormat:
        if not self.tools:
            return ReplyFormat(thinking)
        amid_text = bool(self.tools.format.opening) and not (self.answer or self.tools.required)
        is_constrained = self.tools.required or (amid_text and bool(self.call))
        if self.tools.format == XML:  # Its parser must read the values as the grammar wrote them.
            is_constrained = bool(self.call)
        return ReplyFormat(
            thinking,
            self.tools.format,
            tuple(self.tools.functions),
            calls_follow_text=amid_text,
            calls_are_constrained=is_constrained,
            types=self.tools.types,
        )

    def source(self, thinking: Thinking) -> str | None:
        """Returns the structural tag as JSON. A reasoning model is unconstrained until </think>."""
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
        if not (self.tools and self.call):
            return self.answer
        call_format, required = self.tools.format, self.tools.required
        calls = {"tags": [self.call], "stop_after_first": not self.tools.parallel}
        if call_format.opening and not (self.answer or required):
            return calls | {"type": "triggered_tags", "triggers": [call_format.opening]}
        calls |= {
            "type": "tags_with_separator",
            "separator": call_format.separator,
            "at_least_one": True,
        }
        if required:
            return calls
        prose = {"type": "regex", "pattern": whole_text_regex(r"[^{\s][\s\S]*")}
        return {"type": "or", "elements": [calls, self.answer or prose]}


def needs_grammar(params: SamplingParams, tools: Tools | None) -> bool:
    """A cheap test, whereas the cost of `constrain` grows with the schemas."""
    has_format = params.response_format not in (None, {"type": "text"})
    return has_format or params.structured_outputs is not None or _constrains_calls(tools)


def constrain(
    params: SamplingParams,
    tools: Tools | None,
    options: EngineOptions,
    cancelled: Event | None = None,
) -> Constraint:
    answer, param = None, "tools"
    for name, read in (("response_format", _openai_format), ("structured_outputs", _vllm_format)):
        with error_context(name, name):
            if (spec := getattr(params, name)) is not None and (found := read(spec)):
                if answer:
                    raise RequestError("cannot be used together with response_format")
                answer, param = _answer_tag(*found, options, cancelled), name
    call = None
    if tools and (answer or _constrains_calls(tools)):
        call, tools = _call_tag(tools, options, cancelled)
    return Constraint(answer, tools, call, "tools" if tools and tools.required else param)


def _call_tag(tools: Tools, options: EngineOptions, cancelled: Event | None) -> tuple[Tag, Tools]:
    """Builds one tag for all the tools, so that their schemas share rules.

    It also returns the tools, with the types that the grammar gives the parameters of XML calls.
    """
    schemas = SchemaSet(options.max_schema_depth, cancelled)
    xml_calls = XmlCalls(schemas) if tools.format == XML else None
    types = dict(tools.types)
    for name, function in tools.functions.items():
        head = tools.format.head(name).removeprefix(tools.format.opening)
        with error_context(f"the schema of the tool {excerpt(name)}", "tools"):
            _add_arguments(schemas, function, tools.required, head, options)
            if xml_calls:
                enforced = xml_calls.add(head, schemas.last, best_effort=not function.get("strict"))
                types[name] = enforced or types[name]
    content = xml_calls.tag() if xml_calls else schemas.tag()
    return _between(tools.format.opening, content, tools.format.tail), replace(tools, types=types)


def _add_arguments(
    schemas: SchemaSet, function: dict[str, Any], required: bool, head: str, options: EngineOptions
) -> None:
    if not (required or function.get("strict")):
        schemas.add(_ANY_OBJECT, head)
        return
    parameters = _as_json(dict(function.get("parameters") or {"properties": {}}), options)
    # Arguments are always an object.
    schema = _ANY_OBJECT | parameters | {"nullable": False}
    if schema["type"] != "object":
        raise RequestError('must have the "type" object')
    if function.get("strict"):
        check_has_keywords(parameters)
        schemas.add(schema, head)
    else:
        schemas.add_best_effort(schema, head)


def _constrains_calls(tools: Tools | None) -> bool:
    return tools is not None and (
        tools.required
        or not tools.parallel
        or any(function.get("strict") for function in tools.functions.values())
    )


def _openai_format(spec: object) -> tuple[str, Any] | None:
    if not isinstance(spec, Mapping):
        raise RequestError("must be an object")
    if (kind := spec.get("type")) == "text":
        return None
    if kind == "json_object":  # llama.cpp's clients send a schema with this type.
        return "json", _ANY_OBJECT if spec.get("schema") in (None, {}) else spec["schema"]
    if kind != "json_schema":
        raise RequestError("must have the type text, json_object or json_schema")
    details = spec.get("json_schema")
    if not isinstance(details, Mapping) or details.get("schema") is None:
        raise RequestError("needs a schema in json_schema.schema")
    return "json", details["schema"]


def _vllm_format(spec: object) -> tuple[str, Any]:
    items = spec.items() if isinstance(spec, Mapping) else ()
    given = {kind: value for kind, value in items if value is not None and value is not False}
    if unknown := [kind for kind in given if kind not in _KINDS]:
        raise RequestError(f"has {excerpt(unknown[0])}, which is not supported")
    if len(given) != 1:
        raise RequestError(f"needs exactly one of {', '.join(_KINDS)}")
    kind, value = given.popitem()
    return ("json", _ANY_OBJECT) if kind == "json_object" else (kind, value)


def _as_json(value: Any, options: EngineOptions, is_text: bool = False) -> Any:
    """Copies a value into plain JSON types, since a Python caller may pass others."""
    try:
        value = json.loads(value) if is_text else value
        encoded = json.dumps(value, ensure_ascii=False, allow_nan=False).encode()
    except (TypeError, ValueError) as error:
        raise RequestError(f"is not valid JSON: {error}") from error
    if len(encoded) > (limit := options.max_schema_bytes):
        raise RequestError(f"has {len(encoded)} bytes, more than {limit} (max_schema_bytes)")
    return json.loads(encoded)


def _answer_tag(kind: str, value: Any, options: EngineOptions, cancelled: Event | None) -> Tag:
    value = _as_json(value, options, is_text=kind == "json" and isinstance(value, str))
    if kind == "json":
        schemas = SchemaSet(options.max_schema_depth, cancelled)
        schemas.add(value)
        return schemas.tag()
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
