"""Rewrites a regular expression in the few constructs that xgrammar enforces exactly.

Left to itself it skips anchors in the middle, lets `.` match a newline, and matches a schema's
pattern against the JSON text, where a quote or a backslash breaks the string.
"""

import importlib
import json
import re
import warnings
from collections.abc import Iterable
from typing import Any

from mmserve.request import RequestError

_parser = importlib.import_module("re._parser")  # the standard library has no public one
# The parser warns of what [[ or -- may one day mean. `catch_warnings` is not thread-safe.
warnings.filterwarnings("ignore", "Possible (nested set|set [a-z ]+) at position", FutureWarning)

_Ranges = list[tuple[int, int]]  # of code points, both ends included

_CHARACTERS = [(0, 0xD7FF), (0xE000, 0x10FFFF)]
_UNESCAPED = [(0x20, 0x21), (0x23, 0x5B), (0x5D, 0x10FFFF)]
_JSON_ESCAPES = {'"': r'\\"', "\\": r"\\\\", "\n": r"\\n", "\r": r"\\r", "\t": r"\\t"}
_LINE_ENDS = [(0x0A, 0x0A), (0x0D, 0x0D), (0x2028, 0x2029)]
_SPACES = " \xa0\u1680\u202f\u205f\u3000"
_DISPUTED_SPACES = [(0x1C, 0x1F), (0x85, 0x85), (0xFEFF, 0xFEFF)]  # Python and ECMAScript differ
_CATEGORIES = {  # as in ECMAScript, which JSON Schema follows
    "DIGIT": [(0x30, 0x39)],
    "WORD": [(0x30, 0x39), (0x41, 0x5A), (0x5F, 0x5F), (0x61, 0x7A)],
    "SPACE": [(0x09, 0x0D), (0x2000, 0x200A), *_LINE_ENDS, *((ord(c), ord(c)) for c in _SPACES)],
}
_ONE_CHARACTER = ("LITERAL", "NOT_LITERAL", "ANY", "IN")
_REPEATS = ("MAX_REPEAT", "MIN_REPEAT")


def whole_text_regex(pattern: str) -> str:
    return _Writer(in_json=False).sequence(_parse(pattern), True, True)


def json_string_regex(pattern: str, shortest: int = 0, longest: int | None = None) -> str:
    """For the JSON spelling of strings that match `pattern` and have a length in the bounds."""
    # A pattern may match anywhere in a string. One with no anchor is nearly always meant for the
    # whole of it, but one with a single anchor is a prefix or a suffix, and one of a single
    # character is something to contain.
    items = _parse(pattern)
    starts, ends = (len(items) > 0 and items[i][0].name == "AT" for i in (0, -1))
    if starts != ends and "$" not in pattern[:-1] and not re.search(r"[(|]\^", pattern):
        items.insert(len(items) if starts else 0, _parse(".*")[0])
    elif items[:].getwidth()[1] <= 1 and "AT_" not in repr(items):  # a copy: widths are cached
        items.append(_parse(r"[\s\S]*")[0])
        # A length can be bounded only with one repeat, so then the character comes first.
        if items[0][0].name in _ONE_CHARACTER and shortest <= 1 and longest is None:
            items.insert(0, _all_before(items[0]))
    low, high = items.getwidth()
    if low < shortest or (longest is not None and high > longest):
        _bound_length(items, shortest, longest)
    return _Writer(in_json=True).sequence(items, True, True)


def as_ebnf(regex: str) -> str | None:
    """The same as a result of `json_string_regex`, if that has groups; None if it has none."""
    if "(?:" not in regex:
        return None
    for char, spelling in _JSON_ESCAPES.items():
        regex = re.sub(
            rf"(?<=[(|]){re.escape(spelling)}(?=[|)])",
            json.dumps(json.dumps(char)[1:-1]).replace("\\", r"\\"),
            regex,
        )
    return regex.replace("(?:", "(")


def _parse(pattern: str) -> Any:
    try:
        items = _parser.parse(pattern)
    except (re.error, OverflowError, ValueError) as error:
        raise RequestError(f"is not a regular expression that can be read: {error}") from error
    if items.state.flags != re.UNICODE:
        raise RequestError("has flags, which are not supported")
    return items


def _all_before(character: Any) -> Any:
    """The text up to its first occurrence: with .* there would be many ways to match."""
    others = _complement(_ranges(character[0].name, character[1]))
    spans = "".join(f"{_point(low)}-{_point(high)}" for low, high in others)
    return _parse(rf"[\n{spans}]*")[0]  # with a newline, as a class cannot be empty


def _bound_length(items: Any, shortest: int, longest: int | None) -> None:
    """Possible where one repeated character is all that varies, as in ^id-[a-z]+$."""
    widths = [items[i : i + 1].getwidth() for i in range(len(items))]
    varying = [i for i, (low, high) in enumerate(widths) if low != high]
    if len(varying) == 1 and items[varying[0]][0].name in _REPEATS:
        kind, (low, high, body) = items[varying[0]]
        others = sum(width for width, _ in widths) - low
        low = max(low, shortest - others)
        high = high if longest is None else min(high, longest - others)
        if body.getwidth() == (1, 1) and low <= high:
            items[varying[0]] = (kind, (low, high, body))
            return
    raise RequestError("cannot be enforced together with this minLength or maxLength")


class _Writer:
    def __init__(self, in_json: bool) -> None:
        self._in_json = in_json

    def sequence(self, items: Any, at_start: bool, at_end: bool) -> str:
        last = len(items) - 1
        text = "".join(
            self._item(kind.name, value, at_start and i == 0, at_end and i == last)
            for i, (kind, value) in enumerate(items)
        )
        return text or "()"

    def _item(self, kind: str, value: Any, at_start: bool, at_end: bool) -> str:
        if kind in _ONE_CHARACTER:
            return self._character(_ranges(kind, value))
        if kind == "BRANCH":
            return f"(?:{'|'.join(self.sequence(items, at_start, at_end) for items in value[1])})"
        if kind == "SUBPATTERN" and not (value[1] or value[2]):
            return f"(?:{self.sequence(value[3], at_start, at_end)})"
        if kind in _REPEATS:
            return self._repeat(*value)
        anchor = value.name.removesuffix("_STRING") if kind == "AT" else ""
        if (anchor == "AT_BEGINNING" and at_start) or (anchor == "AT_END" and at_end):
            return ""
        raise RequestError(
            "has a lookaround, back reference, flag, word boundary or inner anchor, "
            "which cannot be enforced"
        )

    def _repeat(self, low: int, high: int, body: Any) -> str:
        is_endless = high == _parser.MAXREPEAT
        text = f"({self.sequence(body, False, False)})"
        if len(body) != 1 or body[0][0].name not in _ONE_CHARACTER:
            return f"(?:{text}){{{low},{'' if is_endless else high}}}"
        if (is_endless and low <= 1) or (low, high) == (0, 1):
            return text + ("*+"[low] if is_endless else "?")
        # It follows braces quickly only after a bare class, so JSON's escapes have to go.
        bare = self._character(_ranges(body[0][0].name, body[0][1]), with_escapes=False)
        return f"{bare}{{{low}}}{text}*" if is_endless else f"{bare}{{{low},{high}}}"

    def _character(self, ranges: _Ranges, with_escapes: bool = True) -> str:
        plain = _intersect(ranges, _CHARACTERS)
        escapes = []
        if self._in_json:
            plain = _intersect(plain, _UNESCAPED)
            if with_escapes or not plain:
                escapes = [
                    spelling
                    for char, spelling in _JSON_ESCAPES.items()
                    if any(low <= ord(char) <= high for low, high in ranges)
                ]
        spans = (_point(low) + f"-{_point(high)}" * (high > low) for low, high in plain)
        options = [f"[{''.join(spans)}]"] * bool(plain) + escapes
        if not options:
            raise RequestError("needs a character that cannot be written")
        return f"({'|'.join(options)})" if escapes else options[0]


def _ranges(kind: str, value: Any) -> _Ranges:
    if kind == "ANY":
        return _complement(_LINE_ENDS)
    if kind == "IN":
        members = [r for k, v in value if k.name != "NEGATE" for r in _ranges(k.name, v)]
        unwanted = members if value[0][0].name == "NEGATE" else _complement(members)
        has_spaces = any("SPACE" in str(v) for _, v in value)
        return _complement(unwanted + _DISPUTED_SPACES * has_spaces)
    if kind == "CATEGORY":
        ranges = _CATEGORIES[value.name.rpartition("_")[2]]
    else:
        ranges = [value if kind == "RANGE" else (value, value)]
    return _complement(ranges) if "NOT_" in f"{kind}{value}" else ranges


def _complement(ranges: Iterable[tuple[int, int]]) -> _Ranges:
    gaps, start = [], 0
    for low, high in [*sorted(ranges), (0x110000, 0x110000)]:
        if start < low:
            gaps.append((start, low - 1))
        start = max(start, high + 1)
    return gaps


def _intersect(a: _Ranges, b: _Ranges) -> _Ranges:
    return _complement(_complement(a) + _complement(b))


def _point(code: int) -> str:
    return chr(code) if chr(code).isalnum() or code > 0xFFFF else f"\\u{code:04x}"
