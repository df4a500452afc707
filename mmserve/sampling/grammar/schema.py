"""Rebuilds a JSON schema from the keywords that xgrammar really enforces, and refuses any other.

The result may allow fewer values than the original, but never one more.
"""

import re
from collections.abc import Iterable
from itertools import combinations, groupby
from typing import Any, NamedTuple
from urllib.parse import unquote

from mmserve.request import RequestError
from mmserve.sampling.blame import blame
from mmserve.sampling.grammar.regex import json_string_regex
from mmserve.sampling.grammar.schema_keywords import (
    KEYWORDS_BY_TYPE,
    WHOLE_VALUE,
    Schema,
    constraints,
    declared_types,
    place,
    present,
    read,
    read_count,
    refuse,
)
from mmserve.sampling.grammar.schema_scalars import (
    VALUE_TESTS,
    enum_schema,
    number_schema,
    string_schema,
)

_KNOWN = {"type", *WHOLE_VALUE, *(name for names in KEYWORDS_BY_TYPE.values() for name in names)}
_DECIMAL_AS_TEXT = "^(?!^[-+.]*$)[+-]?0*"  # how pydantic 2.12's patterns for a Decimal begin


class _Tagged(NamedTuple):
    """A reference from a discriminated union, whose target must have the tag there only."""

    reference: str
    tag: str


def enforceable_schema(schema: object, max_depth: int) -> Schema:
    return _Rebuilder(schema, max_depth).rebuild()


class _Rebuilder:
    def __init__(self, root: object, max_depth: int) -> None:
        self._root, self._max_depth = root, max_depth
        self._references: dict[str | _Tagged, str] = {}  # the new name of each
        self._pending: list[str | _Tagged] = []

    def rebuild(self) -> Schema:
        result, definitions = self._schema(self._root, "#", 1), {}
        for reference in self._pending:  # which grows as more are found
            target = self._resolve(reference, "#")
            at = reference.reference if isinstance(reference, _Tagged) else reference
            definitions[self._references[reference]] = self._schema(target, at, 1)
        return result | {"$defs": definitions} if definitions else result

    def _schema(self, schema: Any, at: str, depth: int) -> Schema:
        if depth > self._max_depth:
            raise RequestError(f"is nested over {self._max_depth} deep (max_schema_depth)")
        if schema is True:
            return {}
        if not isinstance(schema, dict):
            raise RequestError(f"needs a schema object or true at {at}")
        if _is_nullable(schema):
            return {
                "anyOf": [self._schema(schema | {"nullable": False}, at, depth), {"type": "null"}]
            }
        schema = constraints(self._with_tags_required(schema, at))
        if unknown := [keyword for keyword in schema if keyword not in _KNOWN]:
            raise refuse(unknown[0], at)
        types = declared_types(schema, at)
        if keyword := next((keyword for keyword in WHOLE_VALUE if keyword in schema), None):
            beside = VALUE_TESTS if keyword in ("enum", "const") else ()
            if others := sorted(schema.keys() - {keyword, "type", *beside}):
                raise refuse(others[0], at, f"cannot be enforced beside {keyword}")
            return self._whole_value(keyword, schema, at, depth)
        types = types or [kind for kind, names in KEYWORDS_BY_TYPE.items() if schema.keys() & names]
        options = [self._typed(kind, schema, at, depth) for kind in types]
        return {"anyOf": options} if len(options) > 1 else options[0] if options else {}

    def _typed(self, kind: str, schema: Schema, at: str, depth: int) -> Schema:
        if kind == "array":
            return self._array(schema, at, depth)
        result: Schema = {"type": kind}
        if kind == "object":
            result |= self._object(schema, at, depth)
        elif kind == "string":
            result |= string_schema(schema, at)
        elif kind in ("number", "integer"):
            result |= number_schema(kind, schema, at)
        return result

    def _whole_value(self, keyword: str, schema: Schema, at: str, depth: int) -> Schema:
        value, types = schema[keyword], declared_types(schema, at)
        if keyword == "$ref":
            if types and not self._types_of({"$ref": value}, at) <= set(types):
                raise refuse("type", at, "cannot be enforced beside this $ref")
            self._resolve(value, at)
            if value not in self._references:
                self._references[value] = f"d{len(self._pending)}"
                self._pending.append(value)
            return {"$ref": f"#/$defs/{self._references[value]}"}
        items = [value] if keyword == "const" else value
        if not isinstance(items, list) or not items:
            raise refuse(keyword, at, "must be a list that is not empty")
        if keyword in ("enum", "const"):
            return enum_schema(keyword, items, schema, at)
        if keyword == "allOf" and len(items) > 1:
            raise refuse(keyword, at, "is enforced only with a single schema")
        branches, needless = [], _needless_branches(items) if keyword == "anyOf" else set()
        for i, item in enumerate(items):
            if i in needless:
                continue
            if types:
                item = _narrowed(item, types, at)
            branches.append(self._schema(item, f"{at}/{keyword}/{i}", depth + 1))
        if keyword == "oneOf" and not self._are_exclusive(items, at):
            raise refuse(keyword, at, "needs branches that differ in type or in a required const")
        return {"anyOf": branches}

    def _object(self, schema: Schema, at: str, depth: int) -> Schema:
        declared = read(schema, "properties", dict, at, {})
        required = read(schema, "required", list, at, [])
        if not all(isinstance(name, str) for name in required):
            raise refuse("required", at, "must be a list of names")
        extra = schema.get("additionalProperties", True)
        if extra is False and (missing := [name for name in required if name not in declared]):
            raise refuse("required", at, f"names {missing[0]!r}, which is not allowed")
        # xgrammar overlooks a required name that is not declared.
        named = declared | {name: extra for name in required if name not in declared}
        result: Schema = {"additionalProperties": False}
        if named:
            result["required"] = required
            result["properties"] = {
                name: self._schema(item, f"{at}/properties/{name}", depth + 1)
                for name, item in named.items()
            }
        fewest, most = (
            read_count(schema, "minProperties", at),
            read_count(schema, "maxProperties", at),
        )
        # Names that are not declared may repeat, so they cannot be counted on past one.
        if (fewest or 0) > max(len(set(required)), 1):
            raise refuse("minProperties", at, "is enforced only up to 1, or the number required")
        result |= present(minProperties=fewest, maxProperties=most)

        keywords = [name for name in ("patternProperties", "propertyNames") if name in schema]
        if keywords and (named or len(keywords) > 1):
            raise refuse(keywords[0], at, "is enforced only where nothing else governs the names")
        if patterns := read(schema, "patternProperties", dict, at, {}):
            if len(patterns) > 1:
                raise refuse("patternProperties", at, "is enforced only with a single pattern")
            ((names, item),) = patterns.items()
        elif extra is False or ("properties" in schema and "additionalProperties" not in schema):
            return result  # whoever lists properties and says no more wants just those
        else:
            # xgrammar's own extra names can repeat a declared one, by spelling it with escapes.
            names, item = f"^{_other_than(named)}$" if named else None, extra
        value = self._schema(item, f"{at}/additionalProperties", depth + 1)
        if names is not None:
            with blame(place("patternProperties", at)):
                return result | {"patternProperties": {json_string_regex(names): value}}
        if "propertyNames" in schema:
            rule = _narrowed(self._follow(schema["propertyNames"], at), ["string"], at)
            result["propertyNames"] = self._schema(rule, f"{at}/propertyNames", depth + 1)
        return result | {"additionalProperties": value}

    def _array(self, schema: Schema, at: str, depth: int) -> Schema:
        is_draft_7 = isinstance(schema.get("items"), list)
        first, rest = ("items", "additionalItems") if is_draft_7 else ("prefixItems", "items")
        if "prefixItems" in schema and (is_draft_7 or "additionalItems" in schema):
            raise refuse("prefixItems", at, "cannot be mixed with an older draft's tuple")
        items = schema.get(rest, True)
        result = present(
            items=items is not False and self._schema(items, f"{at}/{rest}", depth + 1),
            minItems=read_count(schema, "minItems", at),
            maxItems=read_count(schema, "maxItems", at),
        )
        for i, item in enumerate(read(schema, first, list, at, [])[: result.get("maxItems")]):
            rebuilt = self._schema(item, f"{at}/{first}/{i}", depth + 1)
            result.setdefault("prefixItems", []).append(rebuilt)
        if "prefixItems" in result and not result.get("minItems"):
            # xgrammar would allow twice the whitespace in the empty one.
            options = {"items": False}, result | {"minItems": 1}
            return {"anyOf": [{"type": "array"} | option for option in options]}
        return {"type": "array"} | result

    def _with_tags_required(self, schema: Schema, at: str) -> Schema:
        """pydantic does not require a tag that has a default, though it cannot do without it."""
        discriminator, branches = schema.get("discriminator"), schema.get("oneOf")
        tag = discriminator.get("propertyName") if isinstance(discriminator, dict) else None
        if not (isinstance(tag, str) and isinstance(branches, list)):
            return schema
        return schema | {"oneOf": [_requiring(branch, tag, at) for branch in branches]}

    def _resolve(self, reference: object, at: str) -> Any:
        if isinstance(reference, _Tagged):
            return _requiring(self._resolve(reference.reference, at), reference.tag, at)
        if not (isinstance(reference, str) and reference.partition("/")[0] == "#"):
            raise refuse("$ref", at, "must point into this schema, as #/$defs/Name does")
        target: Any = self._root
        try:
            for step in unquote(reference).split("/")[1:]:
                step = step.replace("~1", "/").replace("~0", "~")
                target = target[int(step) if isinstance(target, list) else step]
        except (LookupError, TypeError, ValueError):
            raise refuse("$ref", at, f"points to {reference}, which is not there") from None
        return target

    def _follow(self, schema: Any, at: str) -> Any:
        """What a schema that is only a reference stands for."""
        if isinstance(schema, dict) and constraints(schema).keys() == {"$ref"}:
            return self._resolve(schema["$ref"], at)
        return schema

    def _types_of(self, schema: Any, at: str) -> set[str]:
        target = self._follow(schema, at)
        types = declared_types(target, at) if isinstance(target, dict) else None
        return {*(types or KEYWORDS_BY_TYPE), *["null"] * _is_nullable(schema, target)}

    def _listed_values(self, schema: Any, at: str) -> list[Any]:
        target = self._follow(schema, at)
        if not isinstance(target, dict):
            return []
        values = [target["const"]] if "const" in target else target.get("enum")
        return values + [None] * _is_nullable(schema, target) if isinstance(values, list) else []

    def _are_exclusive(self, branches: list[Any], at: str) -> bool:
        """Whether no value can match two, so that oneOf means the same as anyOf."""
        traits = []
        for branch in branches:
            types = {kind.replace("integer", "number") for kind in self._types_of(branch, at)}
            schema, tags = self._follow(branch, at), {}
            if types - {"null"} == {"object"}:
                declared = read(schema, "properties", dict, at, {})
                for name in map(str, read(schema, "required", list, at, [])):
                    tags[name] = self._listed_values(declared.get(name), at)
            traits.append((types, self._listed_values(branch, at), tags))
        return all(
            not (shared := types & other_types)
            or _are_disjoint(values, other_values)
            or (
                shared == {"object"}
                and any(_are_disjoint(tags[name], other_tags.get(name)) for name in tags)
            )
            for (types, values, tags), (other_types, other_values, other_tags) in combinations(
                traits, 2
            )
        )


def _is_nullable(*schemas: Any) -> bool:
    """OpenAPI's way to allow null, which zod 3 uses."""
    return any(isinstance(schema, dict) and schema.get("nullable") is True for schema in schemas)


def _are_disjoint(values: list[Any], others: list[Any] | None) -> bool:
    return bool(values and others and not any(value in others for value in values))


def _narrowed(schema: Any, types: list[str], at: str) -> Any:
    if not isinstance(schema, dict):
        return {"type": types} if schema is True else schema
    if not set(declared_types(schema, at)) <= set(types):
        raise refuse("type", at, "conflicts with the type of a schema inside it")
    return {"type": types} | schema | {"nullable": "null" in types and _is_nullable(schema)}


def _requiring(schema: Any, tag: str, at: str) -> Any:
    if not isinstance(schema, dict):
        return schema
    if isinstance(schema.get("$ref"), str):
        return schema | {"$ref": _Tagged(schema["$ref"], tag)}
    required = read(schema, "required", list, at, [])
    if tag in required or tag not in read(schema, "properties", dict, at, {}):
        return schema
    return schema | {"required": [*required, tag]}


def _needless_branches(branches: list[Any]) -> set[int]:
    """zod 3's branch for "undefined", and a Decimal's spelling as text beside that as a number."""
    schemas = [constraints(branch) if isinstance(branch, dict) else {} for branch in branches]
    has_number = any(schema.get("type") == "number" for schema in schemas)
    needless = {
        i
        for i, schema in enumerate(schemas)
        if schema == {"not": {}}
        or (has_number and str(schema.get("pattern")).startswith(_DECIMAL_AS_TEXT))
    }
    return needless if len(needless) < len(branches) else set()


def _other_than(names: Iterable[str]) -> str:
    """A pattern for every string but these."""
    names = sorted(names)
    tails = {
        first: [name[1:] for name in group]
        for first, group in groupby(filter(None, names), key=lambda name: name[0])
    }
    options = [re.escape(first) + _other_than(rest) for first, rest in tails.items()]
    options.append(f"[^{re.escape(''.join(tails))}].*" if tails else ".+")
    return f"({'|'.join(options)}){'?' * ('' not in names)}"
