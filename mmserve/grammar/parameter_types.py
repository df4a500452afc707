"""Finds the JSON types of a tool's parameters, which an XML call's text does not show.

This is for tools that no grammar enforces, so it takes any schema, however malformed.
"""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from mmserve.grammar.schema_keywords import KEYWORDS_BY_TYPE, Budget, Node, Schema
from mmserve.grammar.schema_references import References
from mmserve.reply_format import ANY_VALUE, JSON_TYPES, ParameterTypes, ValueTypes
from mmserve.request_errors import RequestError

# Hand-written schemas often have Python's names.
_ALIASES = {"str": "string", "int": "integer", "float": "number", "bool": "boolean"}
_ALIASES |= {"dict": "object", "list": "array", "tuple": "array"}
_NO_VALUE = ValueTypes(frozenset())


def parameter_types(functions: Mapping[str, Mapping[str, Any]]) -> dict[str, ParameterTypes]:
    """The functions share one budget. Those beyond it get parameters of any type."""
    types, budget = dict.fromkeys(functions, ParameterTypes()), Budget()
    for name, function in functions.items():
        with suppress(RequestError, RecursionError):
            types[name] = _TypeFinder(dict(function.get("parameters", {})), budget).parameters()
    return types


class _TypeFinder:
    def __init__(self, root: Schema, budget: Budget) -> None:
        self._root, self._budget = root, budget
        self._references = References(root, budget)
        self._found: dict[int, ValueTypes] = {}  # By the schema's id().

    def parameters(self) -> ParameterTypes:
        """A parameter has any type that some part of the schema gives it."""
        declared: dict[str, list[ValueTypes]] = {}
        others: list[ValueTypes] = []
        for schema in self._parts(self._root, set()):
            for name, member in _read(schema, "properties", dict).items():
                declared.setdefault(name, []).append(self._types(member))
            others += map(self._types, _read(schema, "patternProperties", dict).values())
            others.append(self._types(schema.get("additionalProperties")))
        return ParameterTypes(
            {name: _informative(found) for name, found in declared.items()}, _informative(others)
        )

    def _parts(self, schema: object, seen: set[int]) -> Iterator[Schema]:
        """Yields the schema, and the subschemas that describe the same object."""
        if not isinstance(schema, dict) or id(schema) in seen:
            return
        seen.add(id(schema))
        yield schema
        parts = [self._target(schema), schema.get("then"), schema.get("else")]
        parts += [p for key in ("allOf", "anyOf", "oneOf") for p in _read(schema, key, list)]
        parts += _read(schema, "dependentSchemas", dict).values()
        for part in parts:
            yield from self._parts(part, seen)

    def _target(self, schema: Schema) -> Schema | None:
        with suppress(RequestError, KeyError):
            return self._references.target(Node(schema)).schema if "$ref" in schema else None
        return None

    def _types(self, schema: object) -> ValueTypes:
        if not isinstance(schema, dict):
            return ANY_VALUE
        if id(schema) not in self._found:
            self._found[id(schema)] = ANY_VALUE  # This ends a cycle of references.
            self._found[id(schema)] = self._combined(schema)
        found = self._found[id(schema)]
        self._budget.spend(1 + len(found.strings))
        return found

    def _combined(self, schema: Schema) -> ValueTypes:
        parts = [_declared(schema), _listed(schema)]
        parts += map(self._types, [self._target(schema), *_read(schema, "allOf", list)])
        for keyword in ("anyOf", "oneOf"):
            if options := _read(schema, keyword, list):
                parts.append(_union([self._types(option) for option in options]))
        names = ANY_VALUE.names.intersection(*(part.names for part in parts))
        if names == ANY_VALUE.names:
            hinted = {kind for kind, words in KEYWORDS_BY_TYPE.items() if schema.keys() & words}
            names = frozenset(hinted) or names
        if schema.get("nullable") is True:
            names |= {"null"}
        return ValueTypes(names, _union(parts).strings)


def _declared(schema: Schema) -> ValueTypes:
    written = _read(schema, "type", list) or [schema.get("type")]
    names = {_ALIASES.get(name.lower(), name.lower()) for name in written if isinstance(name, str)}
    if not names or not names <= ANY_VALUE.names:
        return ANY_VALUE
    return _with_integers(names)


def _listed(schema: Schema) -> ValueTypes:
    values = [schema["const"]] if "const" in schema else _read(schema, "enum", list)
    if not values:
        return ANY_VALUE
    strings = frozenset(value for value in values if isinstance(value, str))
    names = {JSON_TYPES.get(type(value), "string") for value in values}
    return ValueTypes(_with_integers(names).names, strings)


def _with_integers(names: set[str]) -> ValueTypes:
    return ValueTypes(frozenset(names | {"integer"} if "number" in names else names))


def _union(options: list[ValueTypes]) -> ValueTypes:
    return ValueTypes(
        frozenset(name for option in options for name in option.names),
        frozenset(text for option in options for text in option.strings),
    )


def _informative(options: list[ValueTypes]) -> ValueTypes:
    """A part of the schema that names no type does not widen what the others say."""
    found = _union([option for option in options if option != ANY_VALUE])
    return ANY_VALUE if found == _NO_VALUE else found


def _read(schema: Schema, keyword: str, kind: type) -> Any:
    value = schema.get(keyword)
    return value if isinstance(value, kind) else kind()
