"""Keeps out a schema that must not match, for `not`, `oneOf` and `if`.

A branch is narrowed until it breaks one of that schema's keywords for certain. Where no such way
is found, nothing is left of the branch.
"""

from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from mmserve.grammar.pattern import may_overlap
from mmserve.grammar.schema_branch import Branch, item_schemas
from mmserve.grammar.schema_keywords import (
    TYPE_NAMES,
    Budget,
    KeywordError,
    Node,
    Unsatisfiable,
    count_range,
    having,
)
from mmserve.grammar.schema_scalars import broken_keyword, number_range

if TYPE_CHECKING:
    from mmserve.grammar.schema_resolver import Resolver

_MOST_WAYS = 8  # of keeping a branch from matching. Masks slow down with each that stays open.
_DEEPEST_DIFFERENCE = 3  # how far into nested values to look for one
_OPPOSITE_BOUNDS = {"minimum": "exclusiveMaximum", "maximum": "exclusiveMinimum"}
_OPPOSITE_BOUNDS |= {opposite: bound for bound, opposite in _OPPOSITE_BOUNDS.items()}
_COUNTED = {"string": "Length", "array": "Items", "object": "Properties"}


class Negator:
    def __init__(self, resolver: "Resolver", budget: Budget) -> None:
        self._resolver, self._budget = resolver, budget
        self._active: set[int] = set()  # the schemas that are being kept out, to find cycles
        self._depth_of_search = 0

    def exclude(self, branches: list[Branch], node: Node) -> list[Branch]:
        """Branches within these, of which no value matches the node."""
        result = []
        for branch in branches:
            self._budget.spend(branch.cost(node))
            ways = self._ways_to_break(branch, node)
            free = [way for way in ways if way.narrowings == branch.narrowings]
            result += free[:1] or ways  # the first where it matches no value as it is
        return result[: max(_MOST_WAYS, len(branches))]

    def _ways_to_break(self, branch: Branch, node: Node) -> list[Branch]:
        if id(node.schema) in self._active or (node.is_nullable and branch.type == "null"):
            return []
        self._active.add(id(node.schema))
        try:
            return self._ways_by_keyword(branch, node)
        finally:
            self._active.remove(id(node.schema))

    def _ways_by_keyword(self, branch: Branch, node: Node) -> list[Branch]:
        if self._resolver.ignores_siblings(node):
            return self.exclude([branch], self._resolver.references.target(node))
        if branch.values is not None:
            ways = self._break_with_values(branch, node)
        elif branch.types.isdisjoint(node.types):
            return [branch]
        else:
            ways = [*self._break_plain(branch, node)]
        if any(way.narrowings == branch.narrowings for way in ways):
            return ways
        for conjunct in self._resolver.conjuncts(node):
            ways += self.exclude([branch], conjunct)
        for keyword in ("anyOf", "oneOf"):
            rest = [branch] * (keyword in node.schema)
            for option in node.children(keyword):
                self._budget.spend()
                rest = self.exclude(rest, option)
            ways += rest
        if "not" in node.schema and (branch.type == "object" or not branch.forbidden):
            for added in self._resolver.add(branch.narrowed(), node.child("not")):
                ways += self._resolver.finish(added)
        return ways

    def _break_with_values(self, branch: Branch, node: Node) -> list[Branch]:
        enums = [
            self._resolver.listed(node, key) for key in ("enum", "const") if key in node.schema
        ]
        types, values = node.types, {}
        for key, value in (branch.values or {}).items():
            kind = TYPE_NAMES[int if isinstance(value, float) and value % 1 == 0 else type(value)]
            if (
                kind not in types
                or any(key not in enum for enum in enums)
                or (kind not in ("object", "array") and broken_keyword(node, value, self._budget))
            ):
                values[key] = value
        if values == branch.values:
            return [branch]
        return [branch.narrowed(values=values)] if values else []

    def _break_plain(self, branch: Branch, node: Node) -> Iterator[Branch]:
        for keyword in ("enum", "const"):
            if keyword in node.schema:
                yield from self._break_enum(branch, self._resolver.listed(node, keyword).values())
        if branch.type == "object":
            yield from self._break_object(branch, node)
        elif branch.type == "array":
            if isinstance(node.schema.get("items"), dict) and "prefixItems" not in node.schema:
                first = [item for own in branch.nodes for item in item_schemas(own, 0)]
                if (negated := self._differing(first, node.child("items"))) is not None:
                    yield branch.narrowed(node.derive(minItems=1, prefixItems=[negated[0]]))
        elif branch.type == "string" and "pattern" in node.schema:
            with node.reading("pattern"):
                ours = [own.read("pattern", str) for own in having(branch.nodes, "pattern")]
                if not all(may_overlap(p, node.read("pattern", str), self._budget) for p in ours):
                    yield branch
        yield from self._break_limits(branch, node)

    def _break_enum(self, branch: Branch, values: Collection[Any]) -> Iterator[Branch]:
        self._budget.spend(len(values) // 4)
        values = [
            v for v in values if TYPE_NAMES[type(v)].replace("number", "integer") in branch.types
        ]
        if branch.type not in ("object", "array"):
            values = [
                value
                for value in values
                if not any(broken_keyword(n, value, self._budget, True) for n in branch.nodes)
            ]
        if not values:
            yield branch
        elif branch.type == "string":
            yield branch.narrowed(forbidden=branch.forbidden | {*values})

    def _break_limits(self, branch: Branch, node: Node) -> Iterator[Branch]:
        opposites: dict[str, Any] = {}
        if suffix := _COUNTED.get(branch.type):
            if low := node.read_count(f"min{suffix}"):
                opposites[f"max{suffix}"] = low - 1
            if (high := node.read_count(f"max{suffix}")) is not None and high < 2**16:
                opposites[f"min{suffix}"] = high + 1
        else:
            opposites = {_OPPOSITE_BOUNDS[name]: bound for name, bound in node.bounds.items()}
        for keyword, limit in opposites.items():
            way = branch.narrowed(node.derive(**{keyword: limit}))
            with suppress(Unsatisfiable):
                if suffix:
                    count_range(way.nodes, suffix)
                else:
                    number_range(way.nodes)
                yield way

    def _break_object(self, branch: Branch, node: Node) -> Iterator[Branch]:
        declared, is_closed = branch.declared, branch.is_closed
        self._budget.spend(len(declared) // 8)
        missing = [name for name in node.required if name not in branch.required]
        for name in missing:
            if name in branch.forbidden or (is_closed and name not in declared):
                yield replace(branch, forbidden=branch.forbidden | {name})
                return
        for name in missing:
            yield branch.narrowed(forbidden=branch.forbidden | {name})
        # An optional name is made required only where nothing else tells the two apart.
        optional = [] if missing else [*declared, *node.read("properties", dict, {})]
        for name in dict.fromkeys([*branch.required, *optional]):
            if name in branch.forbidden or (name not in declared and is_closed):
                continue
            for theirs in self._resolver.member_of([node], name):
                if found := self._differing(self._resolver.member_of(branch.nodes, name), theirs):
                    negated, is_apart = found
                    way = branch.narrowed(
                        required=branch.required | {name: node},
                        negated_members=(*branch.negated_members, (name, negated)),
                    )
                    if is_apart and name in branch.required:
                        yield replace(way, narrowings=branch.narrowings)
                        return
                    yield way

    def _differing(self, ours: list[Node], theirs: Node) -> tuple[Node, bool] | None:
        """`theirs` negated, if a value of ours can break it; and whether every one does."""
        if self._depth_of_search == _DEEPEST_DIFFERENCE:
            return None
        outer, self._active = self._active, set()
        self._depth_of_search += 1
        try:
            branches = self._resolver.branches(ours)
            ways = [self.exclude([branch], theirs) for branch in branches]
        except KeywordError:
            return None
        finally:
            self._active = outer
            self._depth_of_search -= 1
        if not any(ways):
            return None
        is_apart = all(
            w and w[0].narrowings == b.narrowings for b, w in zip(branches, ways, strict=True)
        )
        return theirs._replace(negated_by=(theirs, "oneOf")), is_apart
