"""Turns the text of an XML call's parameter into JSON of a type that its schema allows."""

import ast
import json
import re
import warnings

from mmserve.reply_format import JSON_TYPES, XML_WORDS, ValueTypes

_NUMERIC = re.compile(r"[-+.0-9eE]*")
_LONGEST_WORD = max(map(len, XML_WORDS))
_LONGEST_LITERAL = 2**14  # Python's parser is slow, and this runs on the event loop.


class ValueWriter:
    """Appends JSON to `output`. It holds text back only while that could change the type."""

    def __init__(self, allowed: ValueTypes, is_enforced: bool, output: list[str]) -> None:
        self._allowed, self._is_enforced, self._output = allowed, is_enforced, output
        self._held: list[str] = []
        self._start, self._is_numeric = "", True
        self._is_string = self._is_json = False

    def add(self, text: str) -> None:
        if not (self._is_string or self._is_json):
            self._held.append(text)
            self._start = (self._start + text[: _LONGEST_WORD + 1])[: _LONGEST_WORD + 1]
            self._is_numeric = self._is_numeric and bool(_NUMERIC.fullmatch(text))
            if "string" in self._allowed.names:
                self._is_string = bool(self._start) and not self._may_be_json()
            else:
                self._is_json = self._is_enforced and self._start.startswith(("{", "["))
            if not (self._is_string or self._is_json):
                return
            text, self._held = "".join(self._held), []
            self._output.append('"' * self._is_string)
        self._output.append(_quoted(text)[1:-1] if self._is_string else text)

    def close(self) -> None:
        if self._is_string:
            self._output.append('"')
        elif not self._is_json:
            self._output.append(self._typed("".join(self._held)))

    def break_off(self) -> None:
        self._output += self._held

    def _may_be_json(self) -> bool:
        names, first = self._allowed.names, self._start[0]
        return (
            (first == "{" and "object" in names)
            or (first == "[" and "array" in names)
            or (first == '"' and self._allowed.takes_quotes)
            or (self._is_numeric and not names.isdisjoint(("integer", "number")))
            or any(
                word.startswith(self._start) and _type_of(spelling) in names
                for word, spelling in XML_WORDS.items()
            )
        )

    def _typed(self, text: str) -> str:
        """The model's own spelling is kept, as parsing a number could round it."""
        allowed = self._allowed
        if "string" not in allowed.names:
            # A value of the wrong type is passed on, for the client's validation to report.
            spelling = XML_WORDS.get(text.strip().capitalize(), text.strip())
            if _type_of(spelling):
                return spelling
            return _from_python(spelling, allowed) or _quoted(text)
        kind = _type_of(spelling := XML_WORDS.get(text, text))
        if kind == "string":
            return spelling if allowed.takes_quotes else _quoted(text)
        is_allowed = kind in allowed.names or (kind == "integer" and "number" in allowed.names)
        return spelling if is_allowed and text not in allowed.strings else _quoted(text)


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _from_python(text: str, allowed: ValueTypes) -> str | None:
    """Returns the JSON for a list or dict in Python's spelling, if JSON can hold it unchanged."""
    kind = {"[": "array", "{": "object"}.get(text[:1])
    if kind not in allowed.names or len(text) > _LONGEST_LITERAL:
        return None
    try:
        with warnings.catch_warnings(action="ignore"):  # Python warns of an unknown escape.
            value = ast.literal_eval(text)
        # Encoding refuses lone surrogates.
        encoded = json.dumps(value, ensure_ascii=False, allow_nan=False).encode()
        # Tuples, and keys that are not strings, come back changed.
        return encoded.decode() if json.loads(encoded) == value else None
    except (ValueError, SyntaxError, TypeError, OverflowError, MemoryError, RecursionError):
        return None


def _type_of(text: str) -> str | None:
    """Returns the JSON type of the text, or None if it is not JSON."""
    try:
        # Integers are not converted, since Python refuses very long ones. `int` refuses NaN.
        value = json.loads(text, parse_int=lambda _: 0, parse_constant=int)
    except (ValueError, RecursionError):
        return None
    return JSON_TYPES[type(value)]
