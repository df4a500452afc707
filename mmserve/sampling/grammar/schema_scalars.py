"""The schemas of strings, numbers and listed values, in forms that xgrammar enforces."""

import math
import operator
from collections.abc import Callable
from typing import Any

from mmserve.sampling.blame import blame
from mmserve.sampling.grammar.regex import json_string_regex
from mmserve.sampling.grammar.schema_formats import format_pattern
from mmserve.sampling.grammar.schema_keywords import (
    BOUNDS,
    KEYWORDS_BY_TYPE,
    TYPE_NAMES,
    Schema,
    declared_types,
    place,
    present,
    read,
    read_count,
    refuse,
)

_LARGEST_EXACT = 2**53  # xgrammar reads numbers as doubles
_MOST_MULTIPLES = 1000
_LONGEST_SPELLED_OUT = 32  # each character that a pattern counts adds to the time to compile

# What may stand beside an enum, as a test of a value against the keyword's own.
VALUE_TESTS: dict[str, Callable[[Any, Any], bool]] = {
    "minLength": lambda value, limit: len(value) >= limit,
    "maxLength": lambda value, limit: len(value) <= limit,
    "minimum": operator.ge,
    "exclusiveMinimum": operator.gt,
    "maximum": operator.le,
    "exclusiveMaximum": operator.lt,
}


def enum_schema(keyword: str, values: list[Any], schema: Schema, at: str) -> Schema:
    types = declared_types(schema, at)
    allowed = {*types, *["integer"] * ("number" in types)} or KEYWORDS_BY_TYPE.keys()
    if not (values := [value for value in values if TYPE_NAMES[type(value)] in allowed]):
        raise refuse(keyword, at, "has no value of its type")
    for name, test in VALUE_TESTS.items():
        if (limit := read(schema, name, int | float, at, None)) is not None:
            kinds = (int, float) if name in BOUNDS else (str,)
            if not (values := [v for v in values if type(v) not in kinds or test(v, limit)]):
                raise refuse(name, at, f"rules out every value of the {keyword}")
    nested = list(values)
    for value in nested:
        if isinstance(value, dict | list):
            nested += value.values() if isinstance(value, dict) else value
        elif isinstance(value, int) and not -(2**63) <= value < 2**63:
            raise refuse(keyword, at, "has an integer of over 64 bits")
    return {"enum": values}


def string_schema(schema: Schema, at: str) -> Schema:
    shortest, longest = (
        read_count(schema, "minLength", at) or 0,
        read_count(schema, "maxLength", at),
    )
    keyword, pattern = "pattern", read(schema, "pattern", str, at, None) or None
    if (name := read(schema, "format", str, at, None)) is not None:
        with blame(place("format", at)):
            keyword, pattern = "format", format_pattern(name, pattern, longest)
    if pattern is None and 0 < shortest <= _LONGEST_SPELLED_OUT and longest is None:
        pattern = r"[\s\S]*"  # for the escapes, which xgrammar's counted strings lack
    if pattern is None:
        return present(minLength=shortest or None, maxLength=longest)
    with blame(place(keyword, at)):
        return {"pattern": json_string_regex(pattern, shortest, longest)}


def number_schema(kind: str, schema: Schema, at: str) -> Schema:
    bounds = {name: read(schema, name, int | float, at, 0) for name in BOUNDS if name in schema}
    for name, bound in bounds.items():
        if (bound if name.endswith("inimum") else -bound) >= _LARGEST_EXACT:
            raise refuse(name, at, "is too large")
        bounds[name] = min(max(bound, -_LARGEST_EXACT), _LARGEST_EXACT)
    step = read(schema, "multipleOf", int | float, at, None)
    if step is None and kind == "number":
        # Six decimals from a large bound, a value would be read back as the bound itself.
        for name, inward in (("exclusiveMinimum", math.inf), ("exclusiveMaximum", -math.inf)):
            if abs(bounds.get(name, 0)) > 1e9:
                bounds[name] = math.nextafter(bounds[name], inward)
        return bounds
    if step is not None and (step < 1 or step % 1):
        raise refuse("multipleOf", at, "is enforced only for a positive integer")
    lows = [math.ceil(bounds[name]) for name in bounds.keys() & {"minimum"}]
    lows += [math.floor(bounds[name]) + 1 for name in bounds.keys() & {"exclusiveMinimum"}]
    highs = [math.floor(bounds[name]) for name in bounds.keys() & {"maximum"}]
    highs += [math.ceil(bounds[name]) - 1 for name in bounds.keys() & {"exclusiveMaximum"}]
    low, high, step = max(lows, default=None), min(highs, default=None), int(step or 1)
    if step == 1:
        return present(type="integer", minimum=low, maximum=high)
    if not bounds and step <= _MOST_MULTIPLES:
        return {"type": "integer", "multipleOf": step}
    if low is not None and high is not None:  # xgrammar drops multipleOf beside a wide range
        multiples = range(low + -low % step, high + 1, step)
        if 0 < len(multiples) <= _MOST_MULTIPLES:
            return {"type": "integer", "enum": list(multiples)}
    problem = f"needs to be at most {_MOST_MULTIPLES} with no bounds, or to have 1 to that many"
    raise refuse("multipleOf", at, f"{problem} multiples between two")
