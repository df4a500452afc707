"""EBNF for the value of an XML call's parameter, together with the types that its parser needs.

A string has no quotes there, so `5` could be a string or a number. The parser takes the number if
the parameter has that type. The rules allow only texts for which its choice is a valid value.
"""

import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import astuple, dataclass, field, replace
from typing import Any

from mmserve.grammar.lengths import Text, counted
from mmserve.grammar.pattern import Spelling, StringRule, literal
from mmserve.grammar.regex import CHARACTERS, Ranges, complement, intersect, spans
from mmserve.grammar.schema import SchemaSet
from mmserve.grammar.schema_keywords import Schema
from mmserve.reply_format import JSON_TYPES, XML, XML_WORDS, ValueTypes
from mmserve.request_errors import RequestError

ANY_OBJECT = {"type": "object", "additionalProperties": {}}  # As `SchemaSet` rewrites it.

_TAG = XML.value_end.lstrip()
_END, _CLOSING = literal(XML.value_end), literal(_TAG)
_TEXT_RULES = {
    "xml_any": f"TagDispatch(loop_after_dispatch=false, excludes=({_END}))",
    "xml_tagless": f"TagDispatch(loop_after_dispatch=false, excludes=({_CLOSING}))",
    "xml_free": f"xml_any {_END}",
    "xml_free_line": f"xml_tagless {_END}",  # For where a line break may precede it.
    "xml_text": f"xml_tagless {_CLOSING}",
    # What may follow "<" in counted text. Only ASCII, as each allowed token is checked anew.
    "xml_not_closing": r'"<"? [\n -.0-;=-~] | "/" [ -;=-oq-~] | "/p" [ -;=-`b-~]',
}
_LINES = Text("xml", r"[^<\ud800-\udfff]", '"<" xml_not_closing', _CLOSING, longest_escape=4)
_LINE_BREAK = {"\n": "\n"}
_ANY_STRING = (0, None)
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
        self, schemas: SchemaSet, define: Callable[[str], str], json_rule: Callable[[Schema], str]
    ) -> None:
        """`define` names a rule with the given body, and `json_rule` one for a schema's JSON."""
        self._schemas, self._define, self._json_rule = schemas, define, json_rule
        self._texts: dict[str, tuple[tuple[Any, ...], int, int | None]] = {}

    def tag_fields(self) -> dict[str, Any]:
        """What `json_rules` needs to define the fixed names that these rules use."""
        return {"rules": dict(_TEXT_RULES), "texts": self._texts}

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
            isinstance(string, StringRule) and not self._string(string, "")
            for case in cases
            for string in case.strings
        )
        strings = [string for case in cases for string in case.strings]
        bounded = [s for s in strings if isinstance(s, tuple) and s != _ANY_STRING]
        may_hold_tag = len(bounded) < len(strings) or not types.isdisjoint(("object", "array"))
        may_hold_tag |= any(_TAG in text for text in listed)
        # JSON's quotes can spell any string that would be misread without them.
        if is_ambiguous or is_unwritable or (bounded and may_hold_tag):
            allowed = ValueTypes(types, takes_quotes=True)
        else:
            allowed = ValueTypes(types, listed, ends_in_line=bool(bounded))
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
            return "xml_free"  # It includes the other values' JSON.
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
            if allowed.ends_in_line and isinstance(string, tuple):
                options += [*_one_line(*string, "", "\n<"), *self._counted_lines(*string)]
            else:
                options += self._string(string, barred)
        return self._define(" | ".join(options))

    def _counted_lines(self, low: int, high: int | None) -> list[str]:
        """Text of several lines, which ends at the first </parameter> even within a line.

        xgrammar counts a run quickly only if the literal after it is not in the run's class. So the
        line break before the closing tag is counted as text, and the grammar cannot demand it.
        """
        if high is not None and high <= low:
            return []
        self._texts[name := f"xml_lines_{low}_{high}"] = (astuple(_LINES), low + 1, high)
        return [name]

    def _string(self, string: StringRule | tuple[int, int | None], barred: str) -> list[str]:
        """Returns alternatives for a string without quotes that starts with none of `barred`.

        Only free text can exclude the closing tag as a whole. Anything else goes without line
        breaks or without "<", so that it cannot spell the tag either.
        """
        if not isinstance(string, StringRule):
            return _one_line(*string, barred, "\n")
        if intersect(string.first_characters(), tuple((ord(c), ord(c)) for c in barred)):
            return []
        in_line = Spelling(_without("\n"), {}, _END, "xml_free")
        # Counted repeats leave out what is escaped, and would be slow with the tag's line break.
        in_lines = Spelling(_without("\n<"), _LINE_BREAK, _END, "xml_free_line")
        options = []
        for spelling in (in_line, in_lines):
            with suppress(RequestError):  # The pattern needs a character that this spelling lacks.
                options.append(string.spelled(spelling))
                if options[0] == string.spelled(replace(in_line, escapes=_LINE_BREAK)):
                    break
        return options


def _one_line(low: int, high: int | None, barred: str, missing: str) -> list[str]:
    first, options = _other_than(missing + barred), [_END] * (low == 0)
    if (low, high) == _ANY_STRING:  # Free text may go on over several lines.
        return [*options, f"{first} xml_free", f"{literal(missing)} xml_free_line"]
    if not barred or high == 0:
        return [f"{counted(_other_than(missing), low, high)} {_END}"]
    rest = counted(_other_than(missing), max(low - 1, 0), high and high - 1)
    return [*options, f"{first} {rest} {_END}"]


def _starts_like(text: str, types: frozenset[str]) -> bool:
    """Whether the parser might take this string for a value of another of the types."""
    if text[:1].isalpha() and text not in XML_WORDS:
        return False
    return bool(text) and any(text[0] in _FIRST_CHARACTERS.get(name, "") for name in types)


def _without(characters: str) -> Ranges:
    return intersect(CHARACTERS, complement((ord(char), ord(char)) for char in characters))


def _other_than(characters: str) -> str:
    return f"[^{spans(complement(_without(characters)))}]"
