"""A schema's `pattern`: which strings match it, and EBNF for their spelling in JSON.

xgrammar would match the pattern against the JSON text, where a quote or a backslash breaks the
string, and its automata get groups wrong: (ab+)? matches a lone b.
"""

import bisect
import json
import math
import string
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from itertools import groupby

from mmserve.grammar.regex import (
    Anchor,
    Chars,
    Choice,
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
from mmserve.request import RequestError

ANY_TEXT_RULE = "json_text"  # any text and the closing quote; `json_rules` defines it

_QUOTE = r'"\""'
_UNESCAPED = ((0x20, 0x21), (0x23, 0x5B), (0x5D, 0xD7FF), (0xE000, 0x10FFFF))
_ESCAPED = '"\\\n\r\t'
_ANY = Chars(((0, 0x10FFFF),))
_ANY_TEXT = Repeat((_ANY,), 0, None)
_IN_NAMES = ((0x24, 0x24), (0x2D, 0x3A), (0x40, 0x5A), (0x5F, 0x5F), (0x61, 0x7A))  # $-./:@ and \w
_PUNCTUATION = {Chars(((ord(char), ord(char)),)) for char in string.punctuation}
_STEPS_PER_CHARACTER, _STEPS_PER_CLASS = 6, 40
# Each repetition up to these counts adds to the time to compile.
_LONGEST_UNROLLED, _LONGEST_SHARE, _MOST_GROUPS = 16, 64, 32


def pattern_rule(pattern: str, shortest: int, longest: int | None, budget: Budget) -> str:
    """For strings that match `pattern` and have a length in the bounds."""
    regex = _padded(_parse(pattern, budget, portable=True), shortest > 1 or longest is not None)
    regex = _fit(without_anchors(regex), shortest, math.inf if longest is None else longest, budget)
    return f"{_QUOTE} {_with_closing_quote(regex)}"


def literals_rule(texts: Iterable[str]) -> str:
    return " | ".join(_literal(json.dumps(text, ensure_ascii=False)) for text in texts)


def other_than_rule(texts: Collection[str], budget: Budget) -> str:
    """For strings other than these. xgrammar's own can repeat one, by spelling it with escapes."""
    budget.spend(_STEPS_PER_CHARACTER * sum(map(len, texts)))
    return f"{_QUOTE} {_other_than(sorted(texts), _ANY.ranges)}"


def matches_anything(pattern: str) -> bool:
    return pattern in ("", "^", ".*", "^.*", ".*$")


def search(pattern: str, text: str, budget: Budget) -> bool:
    """`re.search` can take exponential time, and holds up every thread meanwhile."""
    return bool(_ends(_parse(pattern, budget), text, set(range(len(text) + 1)), budget))


def may_overlap(pattern: str, other: str, budget: Budget) -> bool:
    """False only if no string matches both, as far as their first characters show."""
    starts = (_first_characters(_parse(each, budget)) for each in (pattern, other))
    return all(intersect(ours, theirs) for ours, theirs in zip(*starts, strict=False))


def _parse(pattern: str, budget: Budget, portable: bool = False) -> Regex:
    classes = sum(map(pattern.count, ("[", r"\D", r"\W", r"\S", r"\s")))
    budget.spend(_STEPS_PER_CHARACTER * len(pattern) + _STEPS_PER_CLASS * classes)
    return parse(pattern, portable)


def _first_characters(regex: Regex) -> Iterator[Ranges]:
    for item in regex[1:] if regex[:1] == (Anchor(True),) else ():
        first = item.body[0] if isinstance(item, Repeat) and item.low and item.body else item
        if isinstance(first, Chars):
            yield first.ranges
        if not isinstance(item, Chars):
            return


def _ends(regex: Regex, text: str, positions: set[int], budget: Budget) -> set[int]:
    """Where a match can end, if it starts at one of the positions."""
    for item in regex:
        budget.spend(1 + len(positions) * (len(item.ranges) if isinstance(item, Chars) else 1) // 8)
        if isinstance(item, Chars):
            positions = {i + 1 for i in positions if i < len(text) and _has(item, text[i])}
        elif isinstance(item, Anchor):
            positions = positions & {0 if item.is_start else len(text)}
        elif isinstance(item, Choice):
            positions = {
                i for option in item.options for i in _ends(option, text, positions, budget)
            }
        else:
            # Past this many, the repetitions that are added can only be empty.
            for _ in range(min(item.low, len(text) + 1)):
                positions = _ends(item.body, text, positions, budget)
            new, positions = positions, set(positions)
            for _ in range(len(text) if item.high is None else item.high - item.low):
                if not (new := _ends(item.body, text, new, budget) - positions):
                    break
                positions |= new
    budget.spend()
    return positions


def _has(chars: Chars, char: str) -> bool:
    return any(low <= ord(char) <= high for low, high in chars.ranges)


def _padded(regex: Regex, has_lengths: bool) -> Regex:
    """A pattern may match anywhere in a string, so any text may follow an end with no anchor.

    Text may come before a suffix, a lone character, or punctuation as in \\.png. Other patterns
    nearly always describe a value from its start, and a model that missed it would be stuck.
    """
    if len(regex) == 1 and isinstance(regex[0], Choice) and _is_anchored(regex):
        return (Choice(tuple(_padded(option, has_lengths) for option in regex[0].options)),)
    padded = _pad_edge(regex, -1)
    if _is_anchored(regex, 0) or not regex:
        return _pad_edge(padded, 0)
    first = regex[0]
    if _is_anchored(regex, -1):
        return _pad_edge(padded, 0)
    if isinstance(first, Chars) and not has_lengths:
        if len(regex) == 1:  # up to its first occurrence, so that there is one way to match
            return (Repeat((Chars(complement(first.ranges)),), 0, None), *padded)
        if first in _PUNCTUATION:
            return (_ANY_TEXT, *padded)
    return padded


def _is_anchored(regex: Regex, edge: int | None = None) -> bool:
    """Whether some option has an anchor at this edge (0 or -1), or at either."""
    if edge is None:
        return _is_anchored(regex, 0) or _is_anchored(regex, -1)
    if regex and isinstance(item := regex[edge], Choice):
        return any(_is_anchored(option, edge) for option in item.options)
    return bool(regex) and regex[edge] == Anchor(edge == 0)


def _pad_edge(regex: Regex, edge: int) -> Regex:
    inward = 1 if edge == 0 else -1
    items = list(regex[::inward])
    if not _is_anchored(regex, edge):
        # The padding covers a repeat's further matches, and there must be one way to match.
        while items and isinstance(items[0], Repeat) and items[0].low == 0:
            del items[0]
        if items and isinstance(item := items[0], Repeat):
            items[0] = Repeat(item.body, item.low, item.low)
        items.insert(0, _ANY_TEXT)
    elif isinstance(item := items[0], Choice):
        items[0] = Choice(tuple(_pad_edge(option, edge) for option in item.options))
    return tuple(items[::inward])


def _fit(regex: Regex, shortest: float, longest: float, budget: Budget) -> Regex:
    """Exact where one repeated character is all that varies. Else the repeats share the length."""
    budget.spend(len(regex))
    low, high = width(regex)
    if shortest <= low and high <= longest:
        return regex
    varying = [i for i, item in enumerate(regex) if item.width[0] != item.width[1]]
    if len(varying) == 1 and isinstance(choice := regex[i := varying[0]], Choice):
        options, others = [], low - choice.width[0]
        for option in choice.options:
            with suppress(_CannotFit):
                options.append(_fit(option, shortest - others, longest - others, budget))
        if options:
            return (*regex[:i], Choice(tuple(options)), *regex[i + 1 :])
    regex = _lengthened(regex, int(shortest - low))
    if high > longest:
        is_alone = sum(item.width[1] > _LONGEST_UNROLLED for item in regex) == 1
        is_alone &= all(_counts(item) for item in regex if item.width[1] > _LONGEST_UNROLLED)
        shares = range(int(longest if is_alone else min(longest, _LONGEST_SHARE)) + 1)
        fitting = bisect.bisect(shares, longest, key=lambda n: width(_capped(regex, n, budget))[1])
        regex = _capped(regex, max(fitting - 1, 0), budget)
    if not shortest <= width(regex)[0] <= width(regex)[1] <= longest:
        raise _CannotFit("cannot be enforced together with this minLength or maxLength")
    return regex


class _CannotFit(RequestError):
    pass


def _counts(item: Item) -> bool:
    """Whether it repeats one character."""
    return isinstance(item, Repeat) and width(item.body) == (1, 1)


def _lengthened(regex: Regex, missing: int) -> Regex:
    items = list(regex)
    for i in sorted(range(len(items)), key=lambda i: not _counts(items[i])):
        if missing > 0 and isinstance(item := items[i], Repeat) and (size := width(item.body)[0]):
            low = item.low + math.ceil(missing / size)
            items[i] = Repeat(
                item.body, low if item.high is None else min(low, item.high), item.high
            )
            missing -= int(items[i].width[0] - item.width[0])
    return tuple(items)


def _capped(regex: Regex, share: int, budget: Budget) -> Regex:
    """No character repeats more than `share` times, and no group more than a quarter of that."""
    budget.spend(1 + len(regex) // 4)
    items = list(regex)
    for i, item in enumerate(items):
        if isinstance(item, Choice):
            items[i] = Choice(tuple(_capped(option, share, budget) for option in item.options))
        elif isinstance(item, Repeat):
            most = share if _counts(item) else min(math.ceil(share / 4), _MOST_GROUPS)
            high = max(item.low, most if item.high is None else min(most, item.high))
            items[i] = Repeat(_capped(item.body, share, budget), item.low, high)
    return tuple(items)


def _other_than(texts: list[str], allowed: Ranges) -> str:
    """A trie. Each node needs a mask, which is slow to make if most tokens are allowed there.

    So past its first character, a string can leave the trie only by a character of ASCII names.
    """
    rests = {
        first: [text[1:] for text in group]
        for first, group in groupby(filter(None, texts), key=lambda text: text[0])
    }
    if not texts:
        return ANY_TEXT_RULE
    options = [_QUOTE] * ("" not in texts)
    others = intersect(allowed, complement((ord(char), ord(char)) for char in rests))
    options += [f"{_character(others)} {ANY_TEXT_RULE}"] if others else []
    for first, rest in rests.items():
        if first >= " " or first in _ESCAPED:
            literal = _literal(json.dumps(first, ensure_ascii=False)[1:-1])
            options.append(f"{literal} {_other_than(rest, _IN_NAMES)}")
    return f"({' | '.join(options)})"


def _with_closing_quote(regex: Regex) -> str:
    """xgrammar counts a repeat quickly only if a literal follows it in the same sequence."""
    if regex[-1:] == (_ANY_TEXT,):
        return f"{_sequence(regex[:-1])} {ANY_TEXT_RULE}"
    if regex and isinstance(last := regex[-1], Choice):
        return f"{_sequence(regex[:-1])} ({' | '.join(map(_with_closing_quote, last.options))})"
    return f"{_sequence(regex)} {_QUOTE}"


def _sequence(regex: Regex) -> str:
    return " ".join(map(_item, regex)) or '""'


def _item(item: Item) -> str:
    if isinstance(item, Chars):
        return _character(item.ranges)
    if isinstance(item, Choice):
        return f"({' | '.join(map(_sequence, item.options))})"
    assert isinstance(item, Repeat)
    low, high, body = item.low, item.high, item.body
    chars = body[0] if len(body) == 1 and isinstance(body[0], Chars) else None
    if high == 0 or (chars and not low and not _spellings(chars.ranges)):
        return '""'
    text = f"({_sequence(body)})"
    if (low, high) == (1, 1):
        return text
    if (high is None and low <= 1) or (low, high) == (0, 1):
        return text + ("?" if high else "*+"[low])
    if not (chars and (plain := intersect(chars.ranges, _UNESCAPED))):
        return f"{text}{{{low},{'' if high is None else high}}}"
    # Braces are quick only after a bare class, so JSON's escapes have to go. Only a negated one
    # is counted rather than unrolled.
    is_long = (high or low) > _LONGEST_UNROLLED
    bare = f"[^{spans(complement(plain))}]" if is_long else f"[{spans(plain)}]"
    return f"{bare}{{{low}}} {text}*" if high is None else f"{bare}{{{low},{high}}}"


def _character(ranges: Ranges) -> str:
    if not (options := _spellings(ranges)):
        raise RequestError("needs a character that cannot be written")
    return f"({' | '.join(options)})" if len(options) > 1 else options[0]


def _spellings(ranges: Ranges) -> list[str]:
    plain = intersect(ranges, _UNESCAPED)
    options = [_literal(json.dumps(char)[1:-1]) for char in _ESCAPED if _has(Chars(ranges), char)]
    if len(plain) == 1 and plain[0][0] == plain[0][1]:
        options.append(_literal(chr(plain[0][0])))
    elif plain:
        options.append(f"[{spans(plain)}]")
    return options


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace(
        "[", r"\u005b"
    )  # never to look like a class
