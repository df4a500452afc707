"""String and number keywords: turns them into grammar rules, and checks enum values with them."""

import math
import operator
from collections.abc import Collection
from fractions import Fraction
from typing import Any

from mmserve.grammar.multiples import MAX_MULTIPLES, multiples_rule
from mmserve.grammar.pattern import StringRule, other_than_rule, pattern_rule, search
from mmserve.grammar.schema_formats import FORMATS, format_pattern
from mmserve.grammar.schema_keywords import (
    BOUNDS,
    KEYWORDS_BY_TYPE,
    Budget,
    Node,
    Schema,
    count_range,
    nodes_with,
    without_none,
)
from mmserve.reply_format import JSON_TYPES

# A number's EBNF, a string's rule, or the minimum and maximum length of an otherwise free string.
Terminal = str | StringRule | tuple[int, int | None]

_MAX_EXACT = 2**53  # xgrammar reads numbers as doubles.
_BOUND_TESTS = dict(zip(BOUNDS, (operator.ge, operator.gt, operator.le, operator.lt), strict=True))


def violated_keyword(
    node: Node, value: Any, budget: Budget, with_format: bool = False
) -> str | None:
    """Returns a keyword for the value's type that the value violates, if there is one.

    Formats are optional because some validators ignore them.
    """
    budget.spend(2)
    if isinstance(value, dict | list):
        if keywords := node.schema.keys() & KEYWORDS_BY_TYPE[JSON_TYPES[type(value)]]:
            raise node.error(min(keywords), "cannot be enforced beside an enum or const")
    elif isinstance(value, str):
        if len(value) < (node.read_count("minLength") or 0):
            return "minLength"
        if (max_length := node.read_count("maxLength")) is not None and len(value) > max_length:
            return "maxLength"
        with node.reading("pattern"):
            if "pattern" in node.schema and not search(node.read("pattern", str), value, budget):
                return "pattern"
        if with_format and (name := known_format(node)):
            return None if search(format_pattern(name, None, None), value, budget) else "format"
    elif type(value) in (int, float):
        for name, bound in node.bounds.items():
            if not _BOUND_TESTS[name](value, bound):
                return name
        if "multipleOf" in node.schema and _exact(value) % _step(node):
            return "multipleOf"
    return None


def string_terminal(
    nodes: tuple[Node, ...], forbidden: Collection[str], budget: Budget
) -> Terminal | None:
    """Returns the terminal for a string, or None if any string is allowed."""
    min_length, max_length = count_range(nodes, "Length")
    patterns = {pattern: node for node in nodes if (pattern := node.read("pattern", str))}
    formats = {name: node for node in nodes if (name := known_format(node))}
    for keyword, found in (("pattern", patterns), ("format", formats)):
        if len(found) > 1:
            raise found.popitem()[1].error(keyword, "cannot be enforced beside another")
    if forbidden:
        if patterns or formats or min_length > 1 or max_length is not None:
            keyword = next(k for k in reversed(KEYWORDS_BY_TYPE["string"]) if nodes_with(nodes, k))
            problem = "cannot be enforced on a string that must also differ from listed ones"
            raise nodes_with(nodes, keyword)[0].error(keyword, problem)
        return other_than_rule({*forbidden, *[""] * min_length}, budget)
    pattern = next(iter(patterns), None)
    for name, node in formats.items():
        with node.reading("format"):
            return pattern_rule(
                format_pattern(name, pattern, max_length), min_length, max_length, budget
            )
    if pattern:
        with patterns[pattern].reading("pattern"):
            return pattern_rule(pattern, min_length, max_length, budget)
    return (min_length, max_length) if min_length or max_length is not None else None


def number_range(nodes: tuple[Node, ...]) -> dict[str, int | float]:
    """Returns the tightest lower and upper bounds, keyed by their keywords."""
    bounds = [(bound, name, node) for node in nodes for name, bound in node.bounds.items()]
    lows = [(b, name != "minimum", name, node) for b, name, node in bounds if name in BOUNDS[:2]]
    highs = [(b, name == "maximum", name, node) for b, name, node in bounds if name in BOUNDS[2:]]
    low, high = max(lows, key=_rank, default=None), min(highs, key=_rank, default=None)
    if low and high and _rank(low) >= _rank(high):
        raise low[3].unsatisfiable(low[2], f"conflicts with {high[2]}")
    return {bound[2]: bound[0] for bound in (low, high) if bound}


def number_schema(kind: str, nodes: tuple[Node, ...], budget: Budget) -> Schema | str:
    """Returns a schema for xgrammar, or EBNF where xgrammar cannot express the constraint."""
    bounds = number_range(nodes)
    for name, bound in bounds.items():
        if (bound if name in BOUNDS[:2] else -bound) >= _MAX_EXACT:
            raise next(node for node in nodes if name in node.bounds).error(name, "is too large")
        bounds[name] = min(max(bound, -_MAX_EXACT), _MAX_EXACT)
    stepped = nodes_with(nodes, "multipleOf")
    steps = [_step(node) for node in stepped] + [Fraction(1)] * (kind == "integer")
    if not steps:
        # Numbers have six decimals. That close to a large exclusive bound, a value would parse as
        # the bound itself.
        for name, inward in (("exclusiveMinimum", math.inf), ("exclusiveMaximum", -math.inf)):
            if abs(bounds.get(name, 0)) > 1e9:
                bounds[name] = math.nextafter(bounds[name], inward)
        return {"type": "number"} | bounds
    step = Fraction(
        math.lcm(*(s.numerator for s in steps)), math.gcd(*(s.denominator for s in steps))
    )
    low = high = None  # In multiples of `step`.
    for name, bound in bounds.items():
        count = _exact(bound) / step
        if name in BOUNDS[:2]:
            low = math.ceil(count) if name == "minimum" else math.floor(count) + 1
        else:
            high = math.floor(count) if name == "maximum" else math.ceil(count) - 1
    if low is not None and high is not None and low > high:
        name = next(iter(bounds))
        raise next(node for node in nodes if name in node.bounds).unsatisfiable(name)
    if step == 1:
        return without_none(type="integer", minimum=low, maximum=high)
    if step.denominator == 1 and not bounds and step <= MAX_MULTIPLES:
        return {"type": "integer", "multipleOf": int(step)}
    if rule := multiples_rule(step, low, high):
        budget.spend(MAX_MULTIPLES)
        return rule
    problem = f"needs to divide a power of ten, or to have at most {MAX_MULTIPLES} multiples"
    raise stepped[0].error("multipleOf", f"{problem} between two bounds")


def known_format(node: Node) -> str | None:
    """An unknown format is only an annotation."""
    name = node.schema.get("format")
    return name if isinstance(name, str) and name in FORMATS else None


def _step(node: Node) -> Fraction:
    if not 1 / _MAX_EXACT < (step := node.read("multipleOf", int | float)) < _MAX_EXACT:
        raise node.error("multipleOf", "must be between 2^-53 and 2^53")
    return _exact(step)


def _exact(number: float) -> Fraction:
    """Returns the decimal that the client wrote, not the nearest double."""
    return Fraction(str(number))


def _rank(bound: tuple[float, bool, str, Node]) -> tuple[float, bool]:
    return bound[:2]
