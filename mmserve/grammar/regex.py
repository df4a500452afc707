"""Parses a regular expression into the few constructs that xgrammar enforces exactly.

Given the raw pattern, xgrammar would skip inner anchors and let `.` match a newline.
"""

import functools
import importlib
import math
import re
import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from mmserve.request_errors import RequestError

_parser = importlib.import_module("re._parser")  # The standard library has no public parser.
# The parser warns that [[ and -- may change meaning. The filter is global because `catch_warnings`
# is not thread-safe.
warnings.filterwarnings("ignore", "Possible (nested set|set [a-z ]+) at position", FutureWarning)

Ranges = tuple[tuple[int, int], ...]  # Inclusive ranges of code points.

CHARACTERS = ((0, 0xD7FF), (0xE000, 0x10FFFF))
_LINE_ENDS = ((0x0A, 0x0A), (0x0D, 0x0D), (0x2028, 0x2029))
_SPACES = " \xa0\u1680\u202f\u205f\u3000"
# Python and ECMAScript disagree on whether these are whitespace.
_DISPUTED_SPACES = ((0x1C, 0x1F), (0x85, 0x85), (0xFEFF, 0xFEFF))
_CATEGORIES = {  # As in ECMAScript, which JSON Schema follows.
    "DIGIT": ((0x30, 0x39),),
    "WORD": ((0x30, 0x39), (0x41, 0x5A), (0x5F, 0x5F), (0x61, 0x7A)),
    "SPACE": ((0x09, 0x0D), (0x2000, 0x200A), *_LINE_ENDS, *((ord(c), ord(c)) for c in _SPACES)),
}
_UNSUPPORTED = (
    "has a lookaround, back reference, flag, word boundary or inner anchor, "
    "which cannot be enforced"
)


@dataclass(frozen=True)
class CharClass:
    ranges: Ranges
    width = (1, 1)


@dataclass(frozen=True)
class Anchor:
    is_start: bool
    width = (0, 0)


@dataclass(frozen=True)
class Alternation:
    options: "tuple[Regex, ...]"

    @functools.cached_property
    def width(self) -> tuple[float, float]:
        lows, highs = zip(*map(width, self.options), strict=True)
        return min(lows), max(highs)


@dataclass(frozen=True)
class Repeat:
    body: "Regex"
    low: int
    high: int | None

    @functools.cached_property
    def width(self) -> tuple[float, float]:
        low, high = width(self.body)
        max_repeats = math.inf if self.high is None else self.high
        return min(low * self.low, 2**32), float(high) * max_repeats if high and max_repeats else 0


Item = CharClass | Anchor | Alternation | Repeat
Regex = tuple[Item, ...]  # A concatenation.


def whole_text_regex(pattern: str) -> str:
    return _write(without_anchors(parse(pattern)))


def parse(pattern: str, portable: bool = False) -> Regex:
    r"""With `portable`, \D and \W exclude anything that a Unicode-aware \d or \w might match."""
    try:
        items = _parser.parse(re.sub(r"(?<![\\[])\(\?<(?=\w+>)", "(?P<", pattern))
    except (re.error, OverflowError, ValueError) as error:
        problem = str(error)[:100]
        raise RequestError(f"is not a regular expression that can be read: {problem}") from error
    if items.state.flags != re.UNICODE:
        raise RequestError("has flags, which are not supported")
    return _convert(items, portable)


def width(regex: Regex) -> tuple[float, float]:
    """Returns the lengths of the shortest and the longest match."""
    return sum(item.width[0] for item in regex), sum(item.width[1] for item in regex)


def without_anchors(regex: Regex, at_start: bool = True, at_end: bool = True) -> Regex:
    """Drops the outer anchors, which a full match makes redundant, and refuses inner ones."""
    result: list[Item] = []
    for i, item in enumerate(regex):
        is_first, is_last = at_start and i == 0, at_end and i == len(regex) - 1
        if isinstance(item, Alternation):
            result.append(
                Alternation(tuple(without_anchors(o, is_first, is_last) for o in item.options))
            )
        elif isinstance(item, Repeat):
            result.append(Repeat(without_anchors(item.body, False, False), item.low, item.high))
        elif isinstance(item, CharClass):
            result.append(item)
        elif not (is_first if item.is_start else is_last):
            raise RequestError(_UNSUPPORTED)
    return tuple(result)


def complement(ranges: Iterable[tuple[int, int]]) -> Ranges:
    gaps, start = [], 0
    for low, high in [*sorted(ranges), (0x110000, 0x110000)]:
        if start < low:
            gaps.append((start, low - 1))
        start = max(start, high + 1)
    return tuple(gaps)


def intersect(a: Ranges, b: Ranges) -> Ranges:
    return complement(complement(a) + complement(b))


def spans(ranges: Ranges) -> str:
    """Formats ranges as the inside of a character class, for a regex or EBNF."""
    return "".join(
        _code_point(low) + f"-{_code_point(high)}" * (high > low) for low, high in ranges
    )


def _convert(items: Any, portable: bool) -> Regex:
    regex: list[Item] = []
    for operation, value in items:
        kind = operation.name
        if kind in ("LITERAL", "NOT_LITERAL", "ANY", "IN"):
            ranges = _ranges(kind, value, False)
            if portable and kind == "IN":
                ranges = intersect(ranges, _ranges(kind, value, True))
            regex.append(CharClass(ranges))
        elif kind == "BRANCH":
            regex.append(Alternation(tuple(_convert(option, portable) for option in value[1])))
        elif kind == "SUBPATTERN" and not (value[1] or value[2]):
            regex += _convert(value[3], portable)
        elif kind in ("MAX_REPEAT", "MIN_REPEAT"):
            high = None if value[1] == _parser.MAXREPEAT else value[1]
            regex.append(Repeat(_convert(value[2], portable), value[0], high))
        elif kind == "AT" and value.name.startswith(("AT_BEGINNING", "AT_END")):
            regex.append(Anchor("BEGINNING" in value.name))
        else:
            raise RequestError(_UNSUPPORTED)
    return tuple(regex)


def _ranges(kind: str, value: Any, as_unicode: bool) -> Ranges:
    if kind == "ANY":
        return complement(_LINE_ENDS)
    if kind == "IN":
        members = [
            r for k, v in {*value} if k.name != "NEGATE" for r in _ranges(k.name, v, as_unicode)
        ]
        unwanted = tuple(members) if value[0][0].name == "NEGATE" else complement(members)
        has_spaces = any("SPACE" in str(v) for _, v in value)
        return complement(unwanted + _DISPUTED_SPACES * has_spaces)
    if kind == "CATEGORY":
        name = value.name.rpartition("_")[2]
        ranges = _CATEGORIES[name] + (_beyond_ascii(name) if as_unicode else ())
    else:
        ranges = (value if kind == "RANGE" else (value, value),)
    return complement(ranges) if "NOT_" in f"{kind}{value}" else ranges


@functools.cache
def _beyond_ascii(category: str) -> Ranges:
    """What Unicode adds to a category. Letters have too many ranges, so they get a superset."""
    if category == "DIGIT":
        return complement(complement((c, c) for c in range(0x80, 0x20000) if chr(c).isdecimal()))
    return ((0xAA, 0x10FFFF),) if category == "WORD" else ()


def _write(regex: Regex) -> str:
    return "".join(map(_write_item, regex)) or "()"


def _write_item(item: Item) -> str:
    if isinstance(item, Alternation):
        return f"(?:{'|'.join(map(_write, item.options))})"
    if isinstance(item, Repeat):
        low, high, body = item.low, item.high, _write(item.body)
        if len(item.body) != 1 or not isinstance(item.body[0], CharClass):
            return f"(?:({body})){{{low},{'' if high is None else high}}}"
        if (high is None and low <= 1) or (low, high) == (0, 1):
            return f"({body})" + ("?" if high else "*+"[low])
        # xgrammar handles {m,n} quickly only after a bare character class.
        return f"{body}{{{low}}}({body})*" if high is None else f"{body}{{{low},{high}}}"
    assert isinstance(item, CharClass)
    if not (ranges := intersect(item.ranges, CHARACTERS)):
        raise RequestError("needs a character that cannot be written")
    return f"[{spans(ranges)}]"


def _code_point(code: int) -> str:
    return chr(code) if chr(code).isalnum() or code > 0xFFFF else f"\\u{code:04x}"
