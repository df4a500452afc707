"""Matches a schema's `pattern` against strings, and converts it to EBNF for strings.

xgrammar would apply the pattern to the JSON text, where a quote or a backslash breaks the string.
Its automata also get groups wrong: (ab+)? matches a lone b.
"""

import bisect
import json
import math
import string
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import groupby

from mmserve.grammar.regex import (
    Alternation,
    Anchor,
    CharClass,
    Item,
    Ranges,
    Regex,
    Repeat,
    complement,
    intersect,
    parse,
    spans,
    width,
    without_anchors,
)
from mmserve.grammar.schema_keywords import Budget
from mmserve.request_errors import RequestError

ANY_TEXT_RULE = "json_text"  # Any text and the closing quote. `json_rules` defines it.

_QUOTE = r'"\""'
_UNESCAPED = ((0x20, 0x21), (0x23, 0x5B), (0x5D, 0xD7FF), (0xE000, 0x10FFFF))
_ESCAPES = {char: json.dumps(char)[1:-1] for char in '"\\\n\r\t'}
_ANY = CharClass(((0, 0x10FFFF),))
_ANY_TEXT = Repeat((_ANY,), 0, None)
_NAME_CHARACTERS = (
    (0x24, 0x24),
    (0x2D, 0x3A),
    (0x40, 0x5A),
    (0x5F, 0x5F),
    (0x61, 0x7A),
)  # $-./:@ and \w
_PUNCTUATION = {CharClass(((ord(char), ord(char)),)) for char in string.punctuation}
_STEPS_PER_CHARACTER, _STEPS_PER_CLASS = 6, 40
# These limit repeat counts, since each unrolled repetition adds compile time.
_MAX_UNROLLED, _MAX_SHARE, _MAX_GROUP_REPEATS = 16, 64, 32


@dataclass(frozen=True)
class Spelling:
    """How a string is written after its opening delimiter."""

    plain: Ranges  # The characters that stand for themselves.
    escapes: Mapping[str, str]  # How some others are written.
    closing: str  # EBNF for the closing delimiter.
    any_text: str  # A rule for any text and the closing delimiter.


_JSON = Spelling(_UNESCAPED, _ESCAPES, _QUOTE, ANY_TEXT_RULE)


@dataclass(frozen=True)
class StringRule:
    """The strings that match `regex` or, if that is None, all but the `excluded` ones."""

    as_json: str  # EBNF, with the quotes.
    regex: Regex | None = None
    excluded: tuple[str, ...] = ()

    @classmethod
    def matching(cls, regex: Regex) -> "StringRule":
        return cls(f"{_QUOTE} {_with_closing(regex, _JSON)}", regex)

    @classmethod
    def of_length(cls, min_length: int, max_length: int | None) -> "StringRule":
        return cls.matching((Repeat((_ANY,), min_length, max_length),))

    def spelled(self, spelling: Spelling) -> str:
        """Returns EBNF for one of the strings and the closing delimiter."""
        if self.regex is None:
            return _other_than(list(self.excluded), _ANY.ranges, spelling)
        return _with_closing(self.regex, spelling)

    def first_characters(self) -> Ranges:
        return _ANY.ranges if self.regex is None else _starts(self.regex)


def pattern_rule(
    pattern: str, min_length: int, max_length: int | None, budget: Budget
) -> StringRule:
    """Returns a rule for the strings that match `pattern` and have a length within the bounds."""
    regex = _padded(
        _parse(pattern, budget, portable=True), min_length > 1 or max_length is not None
    )
    regex = _fit_length(
        without_anchors(regex), min_length, math.inf if max_length is None else max_length, budget
    )
    return StringRule.matching(regex)


def literals_rule(texts: Collection[str]) -> StringRule:
    as_json = " | ".join(literal(json.dumps(text, ensure_ascii=False)) for text in texts)
    options = (tuple(CharClass(((ord(char), ord(char)),)) for char in text) for text in texts)
    return StringRule(as_json, (Alternation(tuple(options)),))


def other_than_rule(texts: Collection[str], budget: Budget) -> StringRule:
    """Returns a rule for any string except these.

    xgrammar's own rule lets an excluded string through if it is spelled with escapes.
    """
    budget.spend(_STEPS_PER_CHARACTER * sum(map(len, texts)))
    excluded = sorted(texts)
    as_json = f"{_QUOTE} {_other_than(excluded, _ANY.ranges, _JSON)}"
    return StringRule(as_json, excluded=tuple(excluded))


def matches_anything(pattern: str) -> bool:
    return pattern in ("", "^", ".*", "^.*", ".*$")


def search(pattern: str, text: str, budget: Budget) -> bool:
    """Like `re.search`, which can take exponential time and holds the GIL meanwhile."""
    return bool(_match_ends(_parse(pattern, budget), text, set(range(len(text) + 1)), budget))


def may_overlap(pattern: str, other: str, budget: Budget) -> bool:
    """Returns False only if the leading characters prove that no string matches both."""
    starts = (_first_characters(_parse(each, budget)) for each in (pattern, other))
    return all(intersect(ours, theirs) for ours, theirs in zip(*starts, strict=False))


def _parse(pattern: str, budget: Budget, portable: bool = False) -> Regex:
    classes = sum(map(pattern.count, ("[", r"\D", r"\W", r"\S", r"\s")))
    budget.spend(_STEPS_PER_CHARACTER * len(pattern) + _STEPS_PER_CLASS * classes)
    return parse(pattern, portable)


def _first_characters(regex: Regex) -> Iterator[Ranges]:
    for item in regex[1:] if regex[:1] == (Anchor(True),) else ():
        first = item.body[0] if isinstance(item, Repeat) and item.low and item.body else item
        if isinstance(first, CharClass):
            yield first.ranges
        if not isinstance(item, CharClass):
            return


def _starts(regex: Regex) -> Ranges:
    """Returns the characters that a full match can start with."""
    ranges: Ranges = ()
    for item in regex:
        if isinstance(item, CharClass):
            ranges += item.ranges
        elif isinstance(item, Alternation):
            ranges += tuple(span for option in item.options for span in _starts(option))
        elif isinstance(item, Repeat):
            ranges += _starts(item.body)
        if item.width[0]:
            break
    return ranges


def _match_ends(regex: Regex, text: str, positions: set[int], budget: Budget) -> set[int]:
    """Returns where a match can end if it starts at one of `positions`."""
    for item in regex:
        budget.spend(
            1 + len(positions) * (len(item.ranges) if isinstance(item, CharClass) else 1) // 8
        )
        if isinstance(item, CharClass):
            positions = {i + 1 for i in positions if i < len(text) and _has(item, text[i])}
        elif isinstance(item, Anchor):
            positions = positions & {0 if item.is_start else len(text)}
        elif isinstance(item, Alternation):
            positions = {
                i for option in item.options for i in _match_ends(option, text, positions, budget)
            }
        else:
            # Any further repetitions can only match the empty string.
            for _ in range(min(item.low, len(text) + 1)):
                positions = _match_ends(item.body, text, positions, budget)
            new, positions = positions, set(positions)
            for _ in range(len(text) if item.high is None else item.high - item.low):
                if not (new := _match_ends(item.body, text, new, budget) - positions):
                    break
                positions |= new
    budget.spend()
    return positions


def _has(chars: CharClass, char: str) -> bool:
    return any(low <= ord(char) <= high for low, high in chars.ranges)


def _padded(regex: Regex, has_lengths: bool) -> Regex:
    """Adds free text at unanchored ends, since a pattern may match anywhere in a string.

    Text may always follow. It may precede only a suffix, a single character, or punctuation as in
    \\.png. Other patterns nearly always describe a value from its start, and a model that began
    with something else would be stuck.
    """
    if len(regex) == 1 and isinstance(regex[0], Alternation) and _is_anchored(regex):
        return (Alternation(tuple(_padded(option, has_lengths) for option in regex[0].options)),)
    padded = _pad_edge(regex, -1)
    if _is_anchored(regex, 0) or not regex:
        return _pad_edge(padded, 0)
    first = regex[0]
    if _is_anchored(regex, -1):
        return _pad_edge(padded, 0)
    if isinstance(first, CharClass) and not has_lengths:
        if len(regex) == 1:  # Padding stops at its first occurrence, which avoids ambiguity.
            return (Repeat((CharClass(complement(first.ranges)),), 0, None), *padded)
        if first in _PUNCTUATION:
            return (_ANY_TEXT, *padded)
    return padded


def _is_anchored(regex: Regex, edge: int | None = None) -> bool:
    """Whether any alternative is anchored at `edge`: 0 is the start, -1 the end, None either."""
    if edge is None:
        return _is_anchored(regex, 0) or _is_anchored(regex, -1)
    if regex and isinstance(item := regex[edge], Alternation):
        return any(_is_anchored(option, edge) for option in item.options)
    return bool(regex) and regex[edge] == Anchor(edge == 0)


def _pad_edge(regex: Regex, edge: int) -> Regex:
    inward = 1 if edge == 0 else -1
    items = list(regex[::inward])
    if not _is_anchored(regex, edge):
        # The padding also matches a repeat's optional part, so drop that to avoid ambiguity.
        while items and isinstance(items[0], Repeat) and items[0].low == 0:
            del items[0]
        if items and isinstance(item := items[0], Repeat):
            items[0] = Repeat(item.body, item.low, item.low)
        items.insert(0, _ANY_TEXT)
    elif isinstance(item := items[0], Alternation):
        items[0] = Alternation(tuple(_pad_edge(option, edge) for option in item.options))
    return tuple(items[::inward])


def _fit_length(regex: Regex, min_length: float, max_length: float, budget: Budget) -> Regex:
    """Narrows a regex so that every match has a length within the bounds.

    The result is exact if only one repeated character varies in length. Otherwise the repeats share
    the available length.
    """
    budget.spend(len(regex))
    low, high = width(regex)
    if min_length <= low and high <= max_length:
        return regex
    varying = [i for i, item in enumerate(regex) if item.width[0] != item.width[1]]
    if len(varying) == 1 and isinstance(choice := regex[i := varying[0]], Alternation):
        options, others = [], low - choice.width[0]
        for option in choice.options:
            with suppress(_CannotFit):
                options.append(
                    _fit_length(option, min_length - others, max_length - others, budget)
                )
        if options:
            return (*regex[:i], Alternation(tuple(options)), *regex[i + 1 :])
    regex = _lengthened(regex, int(min_length - low))
    if high > max_length:
        is_alone = sum(item.width[1] > _MAX_UNROLLED for item in regex) == 1
        is_alone &= all(
            _repeats_one_character(item) for item in regex if item.width[1] > _MAX_UNROLLED
        )
        shares = range(int(max_length if is_alone else min(max_length, _MAX_SHARE)) + 1)
        fitting = bisect.bisect(
            shares, max_length, key=lambda n: width(_capped(regex, n, budget))[1]
        )
        regex = _capped(regex, max(fitting - 1, 0), budget)
    if not min_length <= width(regex)[0] <= width(regex)[1] <= max_length:
        raise _CannotFit("cannot be enforced together with this minLength or maxLength")
    return regex


class _CannotFit(RequestError):
    pass


def _repeats_one_character(item: Item) -> bool:
    """Whether the item repeats a single character."""
    return isinstance(item, Repeat) and width(item.body) == (1, 1)


def _lengthened(regex: Regex, missing: int) -> Regex:
    items = list(regex)
    for i in sorted(range(len(items)), key=lambda i: not _repeats_one_character(items[i])):
        if missing > 0 and isinstance(item := items[i], Repeat) and (size := width(item.body)[0]):
            low = item.low + math.ceil(missing / size)
            items[i] = Repeat(
                item.body, low if item.high is None else min(low, item.high), item.high
            )
            missing -= int(items[i].width[0] - item.width[0])
    return tuple(items)


def _capped(regex: Regex, share: int, budget: Budget) -> Regex:
    """Caps character repeats at `share`, and group repeats at a quarter of that."""
    budget.spend(1 + len(regex) // 4)
    items = list(regex)
    for i, item in enumerate(items):
        if isinstance(item, Alternation):
            items[i] = Alternation(tuple(_capped(option, share, budget) for option in item.options))
        elif isinstance(item, Repeat):
            cap = (
                share
                if _repeats_one_character(item)
                else min(math.ceil(share / 4), _MAX_GROUP_REPEATS)
            )
            high = max(item.low, cap if item.high is None else min(cap, item.high))
            items[i] = Repeat(_capped(item.body, share, budget), item.low, high)
    return tuple(items)


def _other_than(texts: list[str], allowed: Ranges, spelling: Spelling) -> str:
    """Builds a trie of the excluded strings, and matches any string that leaves it.

    Each node needs a mask, which is slow to compute if most tokens are allowed there. So after its
    first character, a string can leave the trie only through a character in `_NAME_CHARACTERS`.
    """
    rests = {
        first: [text[1:] for text in group]
        for first, group in groupby(filter(None, texts), key=lambda text: text[0])
    }
    if not texts:
        return spelling.any_text
    options = [spelling.closing] * ("" not in texts)
    others = intersect(allowed, complement((ord(char), ord(char)) for char in rests))
    options += [f"{_character(others, spelling)} {spelling.any_text}"] if others else []
    for first, rest in rests.items():
        for written in _spellings(((ord(first), ord(first)),), spelling):
            options.append(f"{written} {_other_than(rest, _NAME_CHARACTERS, spelling)}")
    return f"({' | '.join(options)})"


def _with_closing(regex: Regex, spelling: Spelling) -> str:
    """xgrammar counts a repeat quickly only if a literal follows it in the same sequence."""
    if regex[-1:] == (_ANY_TEXT,):
        return f"{_sequence(regex[:-1], spelling)} {spelling.any_text}"
    if regex and isinstance(last := regex[-1], Alternation):
        options = " | ".join(_with_closing(option, spelling) for option in last.options)
        return f"{_sequence(regex[:-1], spelling)} ({options})"
    return f"{_sequence(regex, spelling)} {spelling.closing}"


def _sequence(regex: Regex, spelling: Spelling) -> str:
    return " ".join(_item(item, spelling) for item in regex) or '""'


def _item(item: Item, spelling: Spelling) -> str:
    if isinstance(item, CharClass):
        return _character(item.ranges, spelling)
    if isinstance(item, Alternation):
        return f"({' | '.join(_sequence(option, spelling) for option in item.options)})"
    assert isinstance(item, Repeat)
    low, high, body = item.low, item.high, item.body
    chars = body[0] if len(body) == 1 and isinstance(body[0], CharClass) else None
    if high == 0 or (chars and not low and not _spellings(chars.ranges, spelling)):
        return '""'
    text = f"({_sequence(body, spelling)})"
    if (low, high) == (1, 1):
        return text
    if (high is None and low <= 1) or (low, high) == (0, 1):
        return text + ("?" if high else "*+"[low])
    if not (chars and (plain := intersect(chars.ranges, spelling.plain))):
        return f"{text}{{{low},{'' if high is None else high}}}"
    # xgrammar handles {m,n} quickly only after a bare character class, so escapes are left out
    # here. It counts a negated class, and unrolls any other.
    is_long = (high or low) > _MAX_UNROLLED
    bare = f"[^{spans(complement(plain))}]" if is_long else f"[{spans(plain)}]"
    return f"{bare}{{{low}}} {text}*" if high is None else f"{bare}{{{low},{high}}}"


def _character(ranges: Ranges, spelling: Spelling) -> str:
    if not (options := _spellings(ranges, spelling)):
        raise RequestError("needs a character that cannot be written")
    return f"({' | '.join(options)})" if len(options) > 1 else options[0]


def _spellings(ranges: Ranges, spelling: Spelling) -> list[str]:
    plain = intersect(ranges, spelling.plain)
    options = [
        literal(text) for char, text in spelling.escapes.items() if _has(CharClass(ranges), char)
    ]
    if len(plain) == 1 and plain[0][0] == plain[0][1]:
        options.append(literal(chr(plain[0][0])))
    elif plain:
        options.append(f"[{spans(plain)}]")
    return options


def literal(text: str) -> str:
    # "[" is escaped so that `json_rules` cannot mistake it for the start of a character class.
    return json.dumps(text, ensure_ascii=False).replace("[", r"\u005b")
