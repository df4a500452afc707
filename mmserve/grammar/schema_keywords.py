"""JSON Schema's keywords, and accessors whose errors name the keyword and its location."""

import json
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from mmserve.reply_format import JSON_TYPES
from mmserve.request_errors import Cancelled, RequestError, excerpt

Schema = dict[str, Any]

BOUNDS = ("minimum", "exclusiveMinimum", "maximum", "exclusiveMaximum")
KEYWORDS_BY_TYPE = {
    "object": (
        *("properties", "required", "additionalProperties", "patternProperties"),
        *("propertyNames", "minProperties", "maxProperties"),
    ),
    "array": (
        *("items", "prefixItems", "additionalItems", "minItems", "maxItems"),
        *("contains", "uniqueItems"),
    ),
    "string": ("minLength", "maxLength", "pattern", "format"),
    "number": (*BOUNDS, "multipleOf"),
    "integer": (*BOUNDS, "multipleOf"),
    "boolean": (),
    "null": (),
}
DEPENDENCIES = ("dependencies", "dependentRequired", "dependentSchemas")
UNSUPPORTED = (
    *("minContains", "maxContains", "unevaluatedItems", "unevaluatedProperties"),
    *("$dynamicRef", "$recursiveRef"),
)
DRAFT_3_ONLY = ("extends", "disallow", "divisibleBy")
# Any other key in a schema is an annotation, as the standard says.
CONSTRAINTS = (
    *("type", "enum", "const", "$ref", "allOf", "anyOf", "oneOf", "not", "if"),
    *DEPENDENCIES,
    *UNSUPPORTED,
    *DRAFT_3_ONLY,
    *dict.fromkeys(keyword for keywords in KEYWORDS_BY_TYPE.values() for keyword in keywords),
)

_NOTHING: Schema = {"not": {}}
_ANYTHING: Schema = {}
_MAX_POINTER_LENGTH = 300
_BASE_STEPS, _STEPS_PER_BYTE, _MAX_STEPS = 250_000, 4, 2_000_000


class KeywordError(RequestError):
    """A keyword that is malformed or cannot be enforced."""

    def __init__(self, node: "Node", keyword: str, problem: str) -> None:
        super().__init__(f'has "{keyword}" at {node.pointer}, which {problem}')
        self.schema, self.keyword = node.schema, keyword


class Unsatisfiable(KeywordError):
    """No value is valid here. That is an error only where a value is required."""


class TooComplex(RequestError):
    pass


class Budget:
    """Bounds the work of rewriting. It counts steps, not time, so load cannot change a result."""

    def __init__(self, cancelled: threading.Event | None = None) -> None:
        self._cancelled = cancelled
        self._spent, self._limit = 0, min(_BASE_STEPS, _MAX_STEPS)

    def allow_for(self, schema: Schema) -> None:
        self._limit = min(self._limit + _STEPS_PER_BYTE * len(json.dumps(schema)), _MAX_STEPS)

    def spend(self, steps: int = 1) -> None:
        self._spent += steps
        if self._cancelled and self._cancelled.is_set():
            raise Cancelled
        if self._spent > self._limit:
            raise TooComplex(
                'is too complex: merging its "$ref", "allOf", "anyOf", "oneOf" and "pattern" '
                f"keywords takes over {self._limit:,} steps"
            )


class Node(NamedTuple):
    """A subschema, and its JSON pointer in the document."""

    schema: Schema
    pointer: str = "#"
    depth: int = 1  # The nesting depth since the last $ref.
    # Set if it must not match: the node and keyword that negate it.
    negated_by: "tuple[Node, str] | None" = None

    def child(self, keyword: str, key: str | int | None = None) -> "Node":
        value = self.schema[keyword] if key is None else self.schema[keyword][key]
        if isinstance(value, Node):  # `derive` puts nodes inside schemas.
            return value
        pointer = f"{self.pointer}/{keyword}" + ("" if key is None else f"/{str(key)[:64]}")
        return self.node_for(value, keyword, pointer, self.depth + 1)

    def children(self, keyword: str) -> "list[Node]":
        return [self.child(keyword, i) for i in range(len(self.read(keyword, list, [])))]

    def node_for(self, value: object, keyword: str, pointer: str, depth: int) -> "Node":
        if isinstance(value, bool):
            value = _ANYTHING if value else _NOTHING
        if not isinstance(value, dict):
            raise self.error(keyword, f"needs a schema in place of {excerpt(value)}")
        if len(pointer) > _MAX_POINTER_LENGTH:
            pointer = f"#...{pointer[-_MAX_POINTER_LENGTH:]}"
        return Node(value, pointer, depth)

    def derive(self, **keywords: Any) -> "Node":
        """Makes a node of constraints that this one implies. Its errors point at this one."""
        return Node(keywords, self.pointer, self.depth)

    @property
    def is_false(self) -> bool:
        return self.schema == _NOTHING and not self.negated_by

    @property
    def is_nullable(self) -> bool:
        """OpenAPI's way to allow null, which zod 3 uses."""
        return self.schema.get("nullable") is True

    @property
    def constraints(self) -> list[str]:
        return [keyword for keyword in CONSTRAINTS if keyword in self.schema]

    @property
    def types(self) -> frozenset[str]:
        """The allowed types. "number" implies "integer"."""
        declared = self.schema.get("type", "any")
        types = declared if isinstance(declared, list) else [declared]
        if "any" in types:  # "any" is from draft 3.
            return frozenset(KEYWORDS_BY_TYPE)
        for kind in types:
            if not (isinstance(kind, str) and kind in KEYWORDS_BY_TYPE):
                names = ", ".join(KEYWORDS_BY_TYPE)
                raise self.error("type", f"must be one of {names}, not {excerpt(kind)}")
        return frozenset(types + ["integer"] * ("number" in types))

    @property
    def required(self) -> list[str]:
        """The required names. Draft 3's boolean form concerns the parent, so it is skipped here."""
        if isinstance(self.schema.get("required"), bool):
            return []
        names: list[str] = self.read("required", list, [])
        if not all(isinstance(name, str) for name in names):
            raise self.error("required", "must be a list of names")
        return names

    @property
    def bounds(self) -> dict[str, int | float]:
        """In draft 4, an exclusive bound is a flag beside the inclusive one."""
        bounds = {}
        for inclusive, exclusive in (BOUNDS[:2], BOUNDS[2:]):
            flag = self.schema.get(exclusive)
            if inclusive in self.schema:
                bounds[exclusive if flag is True else inclusive] = self.read(inclusive, int | float)
            if exclusive in self.schema and not isinstance(flag, bool):
                bounds[exclusive] = self.read(exclusive, int | float)
        return bounds

    def read(self, keyword: str, kind: Any, default: Any = None) -> Any:
        value = self.schema.get(keyword, default)
        if keyword in self.schema and (not isinstance(value, kind) or isinstance(value, bool)):
            raise self.error(keyword, f"cannot be a JSON {JSON_TYPES[type(value)]}")
        return value

    def read_count(self, keyword: str) -> int | None:
        if (count := self.read(keyword, int | float)) is None:
            return None
        if count < 0 or count % 1:
            raise self.error(keyword, "must be a whole number that is not negative")
        if count >= 2**31 and keyword.startswith("min"):
            raise self.error(keyword, "is too large")
        return min(int(count), 2**31 - 1)

    def error(self, keyword: str, problem: str = "cannot be enforced") -> KeywordError:
        return KeywordError(self, keyword, problem)

    def unsatisfiable(self, keyword: str, problem: str = "leaves no valid value") -> Unsatisfiable:
        return Unsatisfiable(self, keyword, problem)

    @contextmanager
    def reading(self, keyword: str) -> Iterator[None]:
        """Adds the keyword and its location to errors from code that sees only its value."""
        try:
            yield
        except (KeywordError, TooComplex):
            raise
        except RequestError as error:
            raise self.error(keyword, str(error)) from error


def count_range(nodes: tuple[Node, ...], suffix: str) -> tuple[int, int | None]:
    """Returns the nodes' tightest minLength and maxLength, or the same for another suffix."""
    lows = [node.read_count(f"min{suffix}") or 0 for node in nodes]
    highs = [high for node in nodes if (high := node.read_count(f"max{suffix}")) is not None]
    low, high = max(lows, default=0), min(highs, default=None)
    if high is not None and low > high:
        raise nodes[lows.index(low)].unsatisfiable(f"min{suffix}", f"is above max{suffix}")
    return low, high


def nodes_with(nodes: tuple[Node, ...], keyword: str) -> list[Node]:
    return [node for node in nodes if keyword in node.schema]


def without_none(**keywords: Any) -> Schema:
    return {keyword: value for keyword, value in keywords.items() if value is not None}
