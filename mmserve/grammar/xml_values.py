"""EBNF for the value of an XML call's parameter, together with the types that its parser needs.

A string has no quotes there, so `5` could be a string or a number. The parser takes the number if
the parameter has that type. The rules allow only texts for which its choice is a valid value.
"""

import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from mmserve.grammar.pattern import Spelling, StringRule, literal
from mmserve.grammar.regex import CHARACTERS, Ranges, complement, intersect, spans
from mmserve.grammar.schema import SchemaSet
from mmserve.grammar.schema_keywords import Schema
from mmserve.request import JSON_TYPES, XML, XML_WORDS, RequestError, ValueTypes

ANY_OBJECT = {"type": "object", "additionalProperties": {}}  # As `SchemaSet` rewrites it.

_END = literal(XML.value_end)
_ANY_STRING = (0, None)
_MAX_UNROLLED = 3  # Each character of a minLength that is spelled out needs a slow mask.
_WHOLE_TYPES: dict[str, Schema] = {
    "object": ANY_OBJECT,
    "array": {"type": "array", "items": {}},
    "number": {"type": "number"},
    "integer": {"type": "integer"},
}
_ANYTHING = [*_WHOLE_TYPES.values(), {"type": "string"}, {"enum": [True, False, None]}]
_FIRST_CHARACTERS = {"object": "{", "array": "[", "boolean": "tTfF", "null": "nN"}
_FIRST_CHARACTERS |= dict.fromkeys(("number", "integer"), "-0123456789")


@dataclass
class _Options:
    """One schema's alternatives."""

    schema: Schema
    listed: list[Any] = field(default_factory=list)  # The values of its enum.
    strings: list[StringRule | tuple[int, int | None]] = field(default_factory=list)
    others: list[Schema] = field(default_factory=list)  # Those that are written as JSON.
    types: set[str] = field(default_factory=set)

    @property
    def listed_strings(self) -> list[str]:
        return [value for value in self.listed if isinstance(value, str)]

    def clashes(self, types: frozenset[str]) -> set[str]:
        """The types that one of its strings could be taken for, and then be invalid."""
        whole = {"string", *(name for name, all in _WHOLE_TYPES.items() if all in self.others)}
        if "number" in whole:
            whole.add("integer")
        if None in self.listed:
            whole.add("null")
        if sum(isinstance(value, bool) for value in self.listed) == 2:
            whole.add("boolean")
        return set(types - whole) if self.strings else set()


class XmlValues:
    """Every rule here matches a value and its closing tag."""

    def __init__(
        self, schemas: SchemaSet, define: Callable[..., str], json_rule: Callable[[Schema], str]
    ) -> None:
        """`define` names a rule with the given body, and `json_rule` one for a schema's JSON."""
        self._schemas, self._define, self._json_rule = schemas, define, json_rule

    def rules(self, schemas: list[Schema]) -> tuple[ValueTypes, list[str]]:
        """Returns a rule for each of the schemas that the parser cannot tell apart by name."""
        cases = [self._options(schema) for schema in schemas]
        types = frozenset(name for case in cases for name in case.types)
        listed = frozenset(text for case in cases for text in case.listed_strings)
        is_uniform = all(case.schema == cases[0].schema for case in cases)
        is_ambiguous = any(case.clashes(types) for case in cases) or (
            not is_uniform and any(_starts_like(text, types) for text in listed)
        )
        is_unwritable = any(XML.value_end in text for text in listed) or any(
            isinstance(string, StringRule) and not self._string(string, ())
            for case in cases
            for string in case.strings
        )
        # JSON's quotes can spell any string that would be misread without them.
        takes_quotes = is_ambiguous or is_unwritable
        allowed = ValueTypes(types, frozenset() if takes_quotes else listed, takes_quotes)
        return allowed, [self._rule(case, allowed) for case in cases]

    def _options(self, schema: Schema) -> _Options:
        schema = self._schemas.resolved(schema)
        found = _Options(schema)
        self._schemas.budget.spend(1 + len(json.dumps(schema)) // 64)
        for option in schema.get("anyOf", [schema]) if schema else _ANYTHING:
            terminal = self._schemas.terminals.get(option.get("pattern", ""))
            if "enum" in option:
                found.listed += option["enum"]
                found.types.update(JSON_TYPES[type(value)] for value in option["enum"])
                others = [value for value in option["enum"] if not isinstance(value, str)]
                found.others += [{"enum": others}] * bool(others)
            elif option["type"] == "string" and not isinstance(terminal, str):
                found.strings.append(terminal or _ANY_STRING)
                found.types.add("string")
            else:
                found.others.append(option)
                found.types.add("number" if terminal else option["type"])
        return found

    def _rule(self, case: _Options, allowed: ValueTypes) -> str:
        if _ANY_STRING in case.strings and not allowed.takes_quotes:
            return self._text(None)  # It includes the other values' JSON.
        texts, barred = case.listed_strings, ""
        as_json = [{"anyOf": case.others}] if len(case.others) > 1 else case.others
        if allowed.takes_quotes:
            barred = '"' + "".join(_FIRST_CHARACTERS[name] for name in case.clashes(allowed.names))
            texts = [
                text
                for text in texts
                if not (text[:1] == '"' or _starts_like(text, allowed.names))
                and XML.value_end not in text
            ]
            as_json = [case.schema]
        words = [json.dumps(value) for value in case.listed if type(value) in (bool, type(None))]
        texts += [
            word for word, meaning in XML_WORDS.items() if meaning in words and word != meaning
        ]
        options = [literal(text + XML.value_end) for text in texts]
        options += [f"{self._json_rule(schema)} {_END}" for schema in as_json]
        for string in case.strings:
            options += self._string(string, _ranges(barred))
        return self._define(" | ".join(options))

    def _string(self, string: StringRule | tuple[int, int | None], barred: Ranges) -> list[str]:
        """Returns alternatives for a string without quotes that starts with none of `barred`.

        Only free text can exclude the closing tag as a whole. Any other part of a string goes
        without line breaks or without "<", so that it cannot spell the tag either.
        """
        if not isinstance(string, StringRule):
            return self._bounded(*string, barred)
        if intersect(string.first_characters(), barred):
            return []
        in_line = Spelling(_without("\n"), "", _END, self._text(None))
        in_lines = Spelling(_without("<"), "", _END, self._text(None, matched=1))
        options = []
        for spelling in (in_line, in_lines):
            with suppress(RequestError):  # The pattern needs a character that this spelling lacks.
                options.append(string.spelled(spelling))
                if options[0] == string.spelled(replace(in_line, plain=CHARACTERS)):
                    break
        return options

    def _bounded(self, low: int, high: int | None, barred: Ranges) -> list[str]:
        if not (low or barred):
            return [self._text(high)]
        options = [_END] * (low == 0)
        if high == 0:
            return options
        low = max(low, 1)
        # A run without "<" may end in a line break, which is the closing tag's first character.
        for missing, matched in ("\n", 0), ("<", 1):
            first = _character_class(intersect(_without(missing), complement(barred)))
            other = _character_class(_without(missing))
            if low <= _MAX_UNROLLED:
                rest = self._text(high and high - low, matched)
                options.append(" ".join([first, *[other] * (low - 1), rest]))
                continue
            # xgrammar counts a run quickly only if a literal follows it. So the text after a run
            # cannot know its length, and the two get half of the room each.
            start = f"{first} {other}{{{low - 1},"
            options.append(f"{start}{high - 1 if high else ''}}} {_END}")
            if high != low:
                room = high and (high - low) // 2
                rest = self._text(high and high - low - (room or 0) - 1, matched + 1)
                longest = "" if room is None else low - 1 + room
                options.append(f"{start}{longest}}} {literal(missing)} {rest}")
        return options

    def _text(self, max_length: int | None, matched: int = 0) -> str:
        """Free text, after what may be the first `matched` characters of the closing tag."""
        if max_length == 0:
            return _END
        if max_length is None:
            return self._define(f"xml_text_{matched} {_END}" if matched else f"xml_bytes {_END}")
        text = self._define(f"xml_text_{matched}", f"[max_chars={max_length}]")
        return self._define(f"{text} {_END}")


def text_rules() -> dict[str, str]:
    """Returns the rules for text without the closing tag.

    `xml_bytes` compiles far faster, but allows stray bytes, which a length would not count.
    """
    tag = XML.value_end
    rules = {"xml_bytes": f"TagDispatch(loop_after_dispatch=false, excludes=({literal(tag)}))"}
    for matched, expected in enumerate(tag):
        options = ['""', f"{_character_class(_without(tag[0] + expected))} xml_text_0"]
        options.append(f"{literal(tag[0])} xml_text_1")
        if 0 < matched < len(tag) - 1:
            options.append(f"{literal(expected)} xml_text_{matched + 1}")
        rules[f"xml_text_{matched}"] = " | ".join(options)
    return rules


def _starts_like(text: str, types: frozenset[str]) -> bool:
    """Whether the parser might take this string for a value of another of the types."""
    if text[:1].isalpha() and text not in XML_WORDS:
        return False
    return bool(text) and any(text[0] in _FIRST_CHARACTERS.get(name, "") for name in types)


def _ranges(characters: str) -> Ranges:
    return tuple((ord(character), ord(character)) for character in sorted({*characters}))


def _without(characters: str) -> Ranges:
    return intersect(CHARACTERS, complement(_ranges(characters)))


def _character_class(ranges: Ranges) -> str:
    return f"[^{spans(complement(ranges))}]"  # xgrammar counts only a negated class quickly.
