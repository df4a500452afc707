"""Writes JSON, at once or in fragments."""

import json
from collections.abc import Iterator
from types import GeneratorType
from typing import Any

Json = dict[str, Any]

# ASCII only, because some clients split lines at U+2028, U+2029 and U+0085.
to_json = json.JSONEncoder(
    ensure_ascii=True, separators=(",", ":"), check_circular=False, default=list
).encode


def json_fragments(value: Any) -> Iterator[str]:
    """Serialises lazily, so that a generator's items are made only as they are written."""
    if isinstance(value, GeneratorType):
        yield "["
        for count, item in enumerate(value):
            yield "," if count else ""
            yield from json_fragments(item)
        yield "]"
    elif isinstance(value, dict) and not {dict, GeneratorType}.isdisjoint(
        map(type, value.values())
    ):
        for count, (key, item) in enumerate(value.items()):
            yield f"{',' if count else '{'}{to_json(key)}:"
            yield from json_fragments(item)
        yield "}"
    else:
        yield to_json(value)
