"""The JSON Schema keywords that are known here, and reading them with errors that name them."""

from typing import Any

from mmserve.request import RequestError

Schema = dict[str, Any]

_ANNOTATIONS = {
    *("$schema", "$id", "$comment", "$defs", "definitions", "title", "description", "default"),
    *("examples", "example", "deprecated", "readOnly", "writeOnly", "discriminator", "nullable"),
    *("contentMediaType", "contentEncoding", "contentSchema", "propertyOrdering", "$anchor"),
    *("name", "optional", "strict", "externalDocs", "xml", "markdownDescription", "errorMessage"),
    *("enumNames", "enumDescriptions"),
}
BOUNDS = ("minimum", "exclusiveMinimum", "maximum", "exclusiveMaximum")
KEYWORDS_BY_TYPE = {
    "object": (
        *("properties", "required", "additionalProperties", "patternProperties"),
        *("propertyNames", "minProperties", "maxProperties"),
    ),
    "array": ("items", "prefixItems", "additionalItems", "minItems", "maxItems"),
    "string": ("minLength", "maxLength", "pattern", "format"),
    "number": (*BOUNDS, "multipleOf"),
    "integer": (),
    "boolean": (),
    "null": (),
}
WHOLE_VALUE = ("$ref", "allOf", "anyOf", "oneOf", "enum", "const")
TYPE_NAMES = {dict: "object", list: "array", str: "string", bool: "boolean", float: "number"}
TYPE_NAMES |= {int: "integer", type(None): "null"}
# Formats that name a use or a storage size, and ask nothing of the JSON.
_FREE_FORMATS = (
    *("password", "binary", "path", "file-path", "directory-path"),
    *("int32", "int64", "float", "double"),
)


def constraints(schema: Schema) -> Schema:
    """Without the keywords that rule out no value."""
    return {
        keyword: value
        for keyword, value in schema.items()
        if keyword not in _ANNOTATIONS
        and not keyword.startswith("x-")
        and not (keyword == "uniqueItems" and value is False)
        and not (keyword == "format" and value in _FREE_FORMATS)
    }


def declared_types(schema: Schema, at: str) -> list[str]:
    declared = schema.get("type", [])
    types = declared if isinstance(declared, list) else [declared]
    for kind in types:
        if not (isinstance(kind, str) and kind in KEYWORDS_BY_TYPE):
            raise refuse("type", at, f"must be one of {', '.join(KEYWORDS_BY_TYPE)}, not {kind!r}")
    return types


def read(schema: Schema, keyword: str, kind: Any, at: str, default: Any) -> Any:
    value = schema.get(keyword, default)
    if keyword in schema and (not isinstance(value, kind) or isinstance(value, bool)):
        raise refuse(keyword, at, f"cannot be a JSON {TYPE_NAMES[type(value)]}")
    return value


def read_count(schema: Schema, keyword: str, at: str) -> int | None:
    count: int | None = read(schema, keyword, int, at, None)
    if not 0 <= (count or 0) < 2**31:
        raise refuse(keyword, at, f"must be from 0 to {2**31 - 1}")
    return count


def present(**keywords: Any) -> Schema:
    return {keyword: value for keyword, value in keywords.items() if value is not None}


def place(keyword: str, at: str) -> str:
    return f'has "{keyword}" at {at}, which'


def refuse(keyword: str, at: str, problem: str = "cannot be enforced") -> RequestError:
    return RequestError(f"{place(keyword, at)} {problem}")
