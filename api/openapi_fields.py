"""JSON schemas for the fields that pydantic leaves to later stages. They give the usual forms."""

import math

from mmserve.inputs.reasoning import EFFORTS
from mmserve.sampling_params import RANGES

from .json_text import Json

STRING, _OBJECT, _BOOLEAN = {"type": "string"}, {"type": "object"}, {"type": "boolean"}


def object_with(optional: Json | None = None, /, **required: Json) -> Json:
    properties = required | (optional or {})
    return {"type": "object", "properties": properties, "required": list(required)}


def _one_of(*names: str) -> Json:
    return {"type": "string", "enum": list(names)}


def _typed(kind: str, optional: Json | None = None, /, **required: Json) -> Json:
    return object_with(optional, type=_one_of(kind), **required)


def _either(*schemas: Json) -> Json:
    return {"anyOf": list(schemas)}


def _list(*items: Json) -> Json:
    return {"type": "array", "items": _either(*items)}


def _text_or(*parts: Json) -> Json:
    return _either(STRING, _list(*parts))


_TEXT, _NAMED = _typed("text", text=STRING), object_with(name=STRING)
_MODES, _EFFORT = _one_of("auto", "none", "required"), _one_of(*EFFORTS)
_FUNCTION = {"description": STRING, "parameters": _OBJECT, "strict": _BOOLEAN}
_PLAIN_FORMATS = _typed("text"), _typed("json_object")
_SCHEMA_FORMAT = _typed("json_schema", schema=_OBJECT)

_CHAT_CONTENT = _text_or(
    _TEXT,
    _typed("image_url", image_url=_either(STRING, object_with(url=STRING))),
    _typed("video_url", video_url=_either(STRING, object_with(url=STRING))),
    _typed("file", file=object_with({"pages": STRING}, file_data=STRING)),
)
_CHAT_MESSAGE = object_with(
    {
        "content": _either(_CHAT_CONTENT, {"type": "null"}),
        "reasoning_content": STRING,
        "tool_calls": _list(object_with(function=object_with(name=STRING, arguments=STRING))),
        "tool_call_id": STRING,
    },
    role=_one_of("user", "assistant", "system", "developer", "tool"),
)
_CHAT = {
    "messages": _list(_CHAT_MESSAGE) | {"minItems": 1},
    "tools": _list(_typed("function", function=object_with(_FUNCTION, name=STRING))),
    "tool_choice": _either(_MODES, _typed("function", function=_NAMED)),
    "reasoning_effort": _EFFORT,
    "response_format": _either(
        *_PLAIN_FORMATS, _typed("json_schema", json_schema=object_with(schema=_OBJECT))
    ),
}

_ITEM_CONTENT = _text_or(
    object_with(type=_one_of("input_text", "output_text", "text"), text=STRING),
    _typed("input_image", image_url=STRING),
    _typed("input_video", video_url=STRING),
    _typed("input_file", {"file_data": STRING, "file_url": STRING}),
)
_THOUGHTS = _list(object_with(text=STRING))
_RESPONSES = {
    "input": _text_or(
        object_with(
            role=_one_of("user", "assistant", "system", "developer"), content=_ITEM_CONTENT
        ),
        _typed("reasoning", {"content": _THOUGHTS, "summary": _THOUGHTS}),
        _typed("function_call", call_id=STRING, name=STRING, arguments=STRING),
        _typed("function_call_output", call_id=STRING, output=_ITEM_CONTENT),
        _typed("item_reference", id=STRING),
    ),
    "tools": _list(_typed("function", _FUNCTION, name=STRING)),
    "tool_choice": _either(_MODES, _typed("function", name=STRING)),
    "text": object_with({"format": _either(*_PLAIN_FORMATS, _SCHEMA_FORMAT)}),
    "reasoning": object_with({"effort": _EFFORT}),
}

_SOURCES = _typed("base64", data=STRING), _typed("url", url=STRING)
_DOCUMENT_SOURCES = _typed("text", data=STRING), _typed("content", content=_text_or(_TEXT))
_BLOCKS = (
    _TEXT,
    _typed("image", source=_either(*_SOURCES)),
    _typed("document", {"title": STRING}, source=_either(*_SOURCES, *_DOCUMENT_SOURCES)),
)
_RESULT = _typed(
    "tool_result", {"content": _text_or(*_BLOCKS), "is_error": _BOOLEAN}, tool_use_id=STRING
)
_USE = _typed("tool_use", id=STRING, name=STRING, input=_OBJECT)
_MESSAGES = {
    "system": _text_or(_TEXT),
    "messages": _list(
        object_with(role=_one_of("user", "system"), content=_text_or(*_BLOCKS, _RESULT)),
        object_with(
            role=_one_of("assistant"),
            content=_text_or(_TEXT, _typed("thinking", thinking=STRING), _USE),
        ),
    )
    | {"minItems": 1},
    "tools": _list(object_with({"description": STRING}, name=STRING, input_schema=_OBJECT)),
    "tool_choice": _either(
        object_with({"disable_parallel_tool_use": _BOOLEAN}, type=_one_of("auto", "any", "none")),
        _typed("tool", name=STRING),
    ),
    "thinking": object_with(type=_one_of("enabled", "adaptive", "disabled")),
    "output_config": object_with({"effort": _EFFORT, "format": _SCHEMA_FORMAT}),
}


def _number(kind: type, low: float, high: float) -> Json:
    bounds = {"minimum": low} | ({"maximum": high} if high < math.inf else {})
    return {"type": "integer" if kind is int else "number", **bounds}


def with_field_schemas(name: str, body: Json) -> Json:
    """`body` is pydantic's schema of the model that is called `name`."""
    known = {field: _number(*limits) for field, limits in RANGES.items()} | _CHAT
    known |= {"ResponsesBody": _RESPONSES, "MessagesBody": _MESSAGES}.get(name, {})
    fields = body.get("properties", {})
    return body | {"properties": {field: known.get(field, fields[field]) for field in fields}}
