"""The keywords of strings and numbers: as rules to write by, and as tests of a listed value."""

import math
import operator
from collections.abc import Collection
from fractions import Fraction
from typing import Any

from mmserve.grammar.multiples import MOST_MULTIPLES, multiples_rule
from mmserve.grammar.pattern import other_than_rule, pattern_rule, search
from mmserve.grammar.schema_formats import FORMATS, format_pattern
from mmserve.grammar.schema_keywords import (
    BOUNDS,
    KEYWORDS_BY_TYPE,
    TYPE_NAMES,
    Budget,
    Node,
    Schema,
    count_range,
    having,
    present,
)

# The EBNF of a value, or the least and greatest length of a string that is otherwise free.
Terminal = str | tuple[int, int | None]

_LARGEST_EXACT = 2**53  # xgrammar reads numbers as doubles
_BOUND_TESTS = dict(zip(BOUNDS, (operator.ge, operator.gt, operator.le, operator.lt), strict=True))


def broken_keyword(node: Node, value: Any, budget: Budget, with_format: bool = False) -> str | None:
    """A keyword of the value's own type that rules it out. Not every validator checks formats."""
    budget.spend(2)
    if isinstance(value, dict | list):
        if keywords := node.schema.keys() & KEYWORDS_BY_TYPE[TYPE_NAMES[type(value)]]:
            raise node.error(min(keywords), "cannot be enforced beside an enum or const")
    elif isinstance(value, str):
        if len(value) < (node.read_count("minLength") or 0):
            return "minLength"
        if (longest := node.read_count("maxLength")) is not None and len(value) > longest:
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
    """None for any string."""
    shortest, longest = count_range(nodes, "Length")
    patterns = {pattern: node for node in nodes if (pattern := node.read("pattern", str))}
    formats = {name: node for node in nodes if (name := known_format(node))}
    for keyword, found in (("pattern", patterns), ("format", formats)):
        if len(found) > 1:
            raise found.popitem()[1].error(keyword, "cannot be enforced beside another")
    if forbidden:
        if patterns or formats or shortest > 1 or longest is not None:
            keyword = next(k for k in reversed(KEYWORDS_BY_TYPE["string"]) if having(nodes, k))
            problem = "cannot be enforced on a string that must also differ from listed ones"
            raise having(nodes, keyword)[0].error(keyword, problem)
        return other_than_rule({*forbidden, *[""] * shortest}, budget)
    pattern = next(iter(patterns), None)
    for name, node in formats.items():
        with node.reading("format"):
            return pattern_rule(format_pattern(name, pattern, longest), shortest, longest, budget)
    if pattern:
        with patterns[pattern].reading("pattern"):
            return pattern_rule(pattern, shortest, longest, budget)
    return (shortest, longest) if shortest or longest is not None else None


def number_range(nodes: tuple[Node, ...]) -> dict[str, int | float]:
    """The tightest lower and upper bound, under their keywords."""
    bounds = [(bound, name, node) for node in nodes for name, bound in node.bounds.items()]
    lows = [(b, name != "minimum", name, node) for b, name, node in bounds if name in BOUNDS[:2]]
    highs = [(b, name == "maximum", name, node) for b, name, node in bounds if name in BOUNDS[2:]]
    low, high = max(lows, key=_rank, default=None), min(highs, key=_rank, default=None)
    if low and high and _rank(low) >= _rank(high):
        raise low[3].unsatisfiable(low[2], f"conflicts with {high[2]}")
    return {bound[2]: bound[0] for bound in (low, high) if bound}


def number_schema(kind: str, nodes: tuple[Node, ...], budget: Budget) -> Schema | str:
    """A schema for xgrammar, or EBNF where it has no way to say it."""
    bounds = number_range(nodes)
    for name, bound in bounds.items():
        if (bound if name in BOUNDS[:2] else -bound) >= _LARGEST_EXACT:
            raise next(node for node in nodes if name in node.bounds).error(name, "is too large")
        bounds[name] = min(max(bound, -_LARGEST_EXACT), _LARGEST_EXACT)
    stepped = having(nodes, "multipleOf")
    steps = [_step(node) for node in stepped] + [Fraction(1)] * (kind == "integer")
    if not steps:
        # Six decimals from a large bound, a value would be read back as the bound itself.
        for name, inward in (("exclusiveMinimum", math.inf), ("exclusiveMaximum", -math.inf)):
            if abs(bounds.get(name, 0)) > 1e9:
                bounds[name] = math.nextafter(bounds[name], inward)
        return {"type": "number"} | bounds
    step = Fraction(
        math.lcm(*(s.numerator for s in steps)), math.gcd(*(s.denominator for s in steps))
    )
    low = high = None  # counted in steps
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
        return present(type="integer", minimum=low, maximum=high)
    if step.denominator == 1 and not bounds and step <= MOST_MULTIPLES:
        return {"type": "integer", "multipleOf": int(step)}
    if rule := multiples_rule(step, low, high):
        budget.spend(MOST_MULTIPLES)
        return rule
    problem = f"needs to divide a power of ten, or to have at most {MOST_MULTIPLES} multiples"
    raise stepped[0].error("multipleOf", f"{problem} between two bounds")


def known_format(node: Node) -> str | None:
    """A format that is not known is an annotation."""
    name = node.schema.get("format")
    return name if isinstance(name, str) and name in FORMATS else None


def _step(node: Node) -> Fraction:
    if not 1 / _LARGEST_EXACT < (step := node.read("multipleOf", int | float)) < _LARGEST_EXACT:
        raise node.error("multipleOf", "must be between 2^-53 and 2^53")
    return _exact(step)


def _exact(number: float) -> Fraction:
    """The decimal that the client wrote, not the double nearest to it."""
    return Fraction(str(number))


def _rank(bound: tuple[float, bool, str, Node]) -> tuple[float, bool]:
    return bound[:2]
