"""EBNF for calls in the XML format, from the rewritten schemas of their tools.

xgrammar's own `qwen_xml` style lets a closing tag into a string of bounded length, ignores the
line breaks around a value, and cannot tell the parser which type a value was meant to have.
"""

import json
from typing import Any

from mmserve.grammar.pattern import Spelling, StringRule, literal
from mmserve.grammar.regex import CHARACTERS, complement, intersect, spans
from mmserve.grammar.schema import SchemaSet
from mmserve.grammar.schema_keywords import Schema
from mmserve.grammar.xml_values import ANY_OBJECT, XmlValues
from mmserve.reply_format import ParameterTypes, ValueTypes
from mmserve.request_errors import RequestError

_NOT_IN_NAMES = ((0, 0x1F), (ord("<"), ord("<")), (ord(">"), ord(">")), (0xD800, 0xDFFF))
_NAME = Spelling(intersect(CHARACTERS, complement(_NOT_IN_NAMES)), {}, literal(">\n"), "xml_name")
_NEWLINE, _NOTHING = literal("\n"), '""'


class XmlCalls:
    """The rules for calls to several tools. Equal rules are shared, and so are their masks."""

    def __init__(self, schemas: SchemaSet) -> None:
        self._schemas = schemas
        self._values = XmlValues(schemas, self._define, self._json_rule)
        self._rules: dict[str, str] = {}  # Names, by body.
        self._json_roots: dict[str, tuple[int, Schema]] = {}
        self._calls: list[str] = []
        # This is made first, since it is needed when the budget has run out.
        self._any_arguments = self._arguments(ANY_OBJECT, self._value_rules([ANY_OBJECT])[1][0])

    def add(self, head: str, schema: Schema, best_effort: bool) -> ParameterTypes | None:
        """Allows `head` and arguments for a rewritten schema. Returns how to read their values.

        That is None if any arguments are allowed, so that any reading of them is valid.
        """
        try:
            return self._add(head, self._schemas.resolved(schema))
        except RequestError:
            if not best_effort:
                raise
        self._calls.append(f"{literal(head)} {self._any_arguments}")
        return None

    def _add(self, head: str, schema: Schema) -> ParameterTypes | None:
        objects = [one for option in schema.get("anyOf", [schema]) for one in _objects(option)]
        types, rules = self._value_rules(objects)
        options = [self._arguments(one, own) for one, own in zip(objects, rules, strict=True)]
        if not any(options):
            raise RequestError("needs a parameter whose name cannot be written in an XML call")
        self._calls.append(f"{literal(head)} ({' | '.join(filter(None, options))})")
        return None if schema == ANY_OBJECT else types

    def tag(self) -> dict[str, Any]:
        fields = self._values.tag_fields()
        rules = fields["rules"] | {name: body for body, name in self._rules.items()}
        rules[_NAME.any_text] = f"{_NAME.closing} | [^{spans(_NOT_IN_NAMES)}] {_NAME.any_text}"
        rules["root"] = " | ".join(self._calls)
        roots = [schema for _, schema in self._json_roots.values()]
        return self._schemas.tag(roots or [{"type": "null"}]) | fields | {"rules": rules}

    def _value_rules(
        self, objects: list[Schema]
    ) -> tuple[ParameterTypes, list[dict[tuple[bool, str], str]]]:
        """Returns each object's rules for values, keyed as `_members` keys their schemas."""
        members = [_members(one) for one in objects]
        open_objects = [own for own in members if not all(is_declared for is_declared, _ in own)]
        # The parser knows only a value's name, so the schemas for one name share their types. A
        # name that some alternative takes as undeclared belongs with all the undeclared ones.
        groups: dict[str | None, list[tuple[int, tuple[bool, str]]]] = {}
        for index, own in enumerate(members):
            self._schemas.budget.spend(len(own) * (1 + len(open_objects) // 16))
            for key in own:
                has_own_types = key[0] and all(key in other for other in open_objects)
                groups.setdefault(key[1] if has_own_types else None, []).append((index, key))
        types: dict[str | None, ValueTypes] = {}
        rules: list[dict[tuple[bool, str], str]] = [{} for _ in objects]
        for name, places in groups.items():
            types[name], found = self._values.rules([members[i][key] for i, key in places])
            for (index, key), rule in zip(places, found, strict=True):
                rules[index][key] = rule
        declared = {name: found for name, found in types.items() if name is not None}
        return ParameterTypes(declared, types.get(None, ValueTypes()), are_enforced=True), rules

    def _arguments(self, schema: Schema, values: dict[tuple[bool, str], str]) -> str | None:
        """Declared parameters come in order, and then any others. None means that no call fits."""
        names, required = list(schema.get("properties", ())), {*schema.get("required", ())}
        low, high = schema.get("minProperties", 0), schema.get("maxProperties")
        others = [
            f"{literal('<parameter=')} {name} {value} {_NEWLINE}"
            for (is_declared, pattern), value in values.items()
            if not is_declared and (name := self._undeclared_name(pattern))
        ]
        # `rest[n]` matches the remaining parameters after n given ones. Without a maximum, counts
        # above the minimum are all alike.
        top = min(low if high is None else high, len(names))
        self._schemas.budget.spend((1 + len(names)) * (1 + top))
        rest = {n: self._undeclared(others, low - n, high and high - n) for n in range(top + 1)}
        for name in reversed(names):
            parameter = f"{literal(f'<parameter={name}>{chr(10)}')} {values[True, name]} {_NEWLINE}"
            before: dict[int, str | None] = {}
            for count, skipped in rest.items():
                given = rest.get(min(count + 1, top) if high is None else count + 1)
                options = [f"{parameter} {given}"] if given and "\n" not in name else []
                options += [skipped] if skipped and name not in required else []
                before[count] = self._define(" | ".join(options)) if options else None
            rest = before
        return rest[0]

    def _undeclared(self, parameters: list[str], low: int, high: int | None) -> str | None:
        if not parameters or high == 0:
            return _NOTHING if low <= 0 else None
        one = self._define(" | ".join(parameters))
        return self._define(f"{one}{{{max(low, 0)},{'' if high is None else high}}}")

    def _undeclared_name(self, pattern: str) -> str | None:
        if not pattern:
            return _NAME.any_text
        terminal = self._schemas.terminals[pattern]
        assert not isinstance(terminal, str)
        rule = terminal if isinstance(terminal, StringRule) else StringRule.of_length(*terminal)
        try:
            return self._define(rule.spelled(_NAME))
        except RequestError:  # Every such name has a character that would break the tag.
            return None

    def _define(self, body: str) -> str:
        self._schemas.budget.spend(1 + len(body) // 64)
        return self._rules.setdefault(body, f"xml_{len(self._rules)}")

    def _json_rule(self, schema: Schema) -> str:
        index, _ = self._json_roots.setdefault(json.dumps(schema), (len(self._json_roots), schema))
        return f"root_case_{index}"


def _objects(option: Schema) -> list[Schema]:
    """Turns an enum's objects into schemas, and leaves out what is not an object."""
    if "enum" not in option:
        return [option] if option.get("type") == "object" else []
    return [
        {"properties": {name: {"enum": [item]} for name, item in value.items()}, "required": value}
        for value in option["enum"]
        if isinstance(value, dict)
    ]


def _members(schema: Schema) -> dict[tuple[bool, str], Schema]:
    """Keys are (True, a declared name), (False, a terminal for names), or (False, "") for any."""
    members = {(True, name): value for name, value in schema.get("properties", {}).items()}
    members |= {(False, name): value for name, value in schema.get("patternProperties", {}).items()}
    if (additional := schema.get("additionalProperties", False)) is not False:
        members[False, ""] = additional
    return members
