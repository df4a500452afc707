"""Excludes the values that match a negated schema, for `not`, `oneOf` and `if`.

A branch is narrowed until all its values violate some keyword of the negated schema. Each way to do
that gives one variant of the branch. A branch with no variant is dropped.
"""

from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from mmserve.grammar.pattern import may_overlap
from mmserve.grammar.schema_branch import Branch, item_schemas
from mmserve.grammar.schema_keywords import (
    Budget,
    KeywordError,
    Node,
    Unsatisfiable,
    count_range,
    nodes_with,
)
from mmserve.grammar.schema_scalars import number_range, violated_keyword
from mmserve.reply_format import JSON_TYPES

if TYPE_CHECKING:
    from mmserve.grammar.schema_resolver import Resolver

_MAX_VARIANTS = 8  # Each variant that is still possible slows the masks.
_MAX_SEARCH_DEPTH = 3  # How deep to search nested values for a difference.
_OPPOSITE_BOUNDS = {"minimum": "exclusiveMaximum", "maximum": "exclusiveMinimum"}
_OPPOSITE_BOUNDS |= {opposite: bound for bound, opposite in _OPPOSITE_BOUNDS.items()}
_COUNTED = {"string": "Length", "array": "Items", "object": "Properties"}


class Negator:
    def __init__(self, resolver: "Resolver", budget: Budget) -> None:
        self._resolver, self._budget = resolver, budget
        # The ids of the schemas being excluded, to detect cycles.
        self._active: set[int] = set()
        self._search_depth = 0

    def exclude(self, branches: list[Branch], node: Node) -> list[Branch]:
        """Narrows the branches so that none of their values matches `node`."""
        result = []
        for branch in branches:
            self._budget.spend(branch.cost(node))
            variants = self._variants(branch, node)
            lossless = [v for v in variants if v.num_narrowings == branch.num_narrowings]
            # A variant that lost no values makes the others redundant.
            result += lossless[:1] or variants
        return result[: max(_MAX_VARIANTS, len(branches))]

    def _variants(self, branch: Branch, node: Node) -> list[Branch]:
        if id(node.schema) in self._active or (node.is_nullable and branch.type == "null"):
            return []
        self._active.add(id(node.schema))
        try:
            return self._variants_by_keyword(branch, node)
        finally:
            self._active.remove(id(node.schema))

    def _variants_by_keyword(self, branch: Branch, node: Node) -> list[Branch]:
        if self._resolver.ignores_siblings(node):
            return self.exclude([branch], self._resolver.references.target(node))
        if branch.values is not None:
            variants = self._violate_with_values(branch, node)
        elif branch.types.isdisjoint(node.types):
            return [branch]
        else:
            variants = [*self._violate_plain(branch, node)]
        if any(variant.num_narrowings == branch.num_narrowings for variant in variants):
            return variants
        for conjunct in self._resolver.conjuncts(node):
            variants += self.exclude([branch], conjunct)
        for keyword in ("anyOf", "oneOf"):
            rest = [branch] * (keyword in node.schema)
            for option in node.children(keyword):
                self._budget.spend()
                rest = self.exclude(rest, option)
            variants += rest
        if "not" in node.schema and (branch.type == "object" or not branch.forbidden):
            for added in self._resolver.add(branch.narrowed(), node.child("not")):
                variants += self._resolver.finish(added)
        return variants

    def _violate_with_values(self, branch: Branch, node: Node) -> list[Branch]:
        enums = [
            self._resolver.enum_values(node, key) for key in ("enum", "const") if key in node.schema
        ]
        types, values = node.types, {}
        for key, value in (branch.values or {}).items():
            kind = JSON_TYPES[int if isinstance(value, float) and value % 1 == 0 else type(value)]
            if (
                kind not in types
                or any(key not in enum for enum in enums)
                or (kind not in ("object", "array") and violated_keyword(node, value, self._budget))
            ):
                values[key] = value
        if values == branch.values:
            return [branch]
        return [branch.narrowed(values=values)] if values else []

    def _violate_plain(self, branch: Branch, node: Node) -> Iterator[Branch]:
        for keyword in ("enum", "const"):
            if keyword in node.schema:
                yield from self._violate_enum(
                    branch, self._resolver.enum_values(node, keyword).values()
                )
        if branch.type == "object":
            yield from self._violate_object(branch, node)
        elif branch.type == "array":
            if isinstance(node.schema.get("items"), dict) and "prefixItems" not in node.schema:
                first = [item for own in branch.nodes for item in item_schemas(own, 0)]
                if (negated := self._differing(first, node.child("items"))) is not None:
                    yield branch.narrowed(node.derive(minItems=1, prefixItems=[negated[0]]))
        elif branch.type == "string" and "pattern" in node.schema:
            with node.reading("pattern"):
                ours = [own.read("pattern", str) for own in nodes_with(branch.nodes, "pattern")]
                if not all(may_overlap(p, node.read("pattern", str), self._budget) for p in ours):
                    yield branch
        yield from self._violate_limits(branch, node)

    def _violate_enum(self, branch: Branch, values: Collection[Any]) -> Iterator[Branch]:
        self._budget.spend(len(values) // 4)
        values = [
            v for v in values if JSON_TYPES[type(v)].replace("number", "integer") in branch.types
        ]
        if branch.type not in ("object", "array"):
            values = [
                value
                for value in values
                if not any(violated_keyword(n, value, self._budget, True) for n in branch.nodes)
            ]
        if not values:
            yield branch
        elif branch.type == "string":
            yield branch.narrowed(forbidden=branch.forbidden | {*values})

    def _violate_limits(self, branch: Branch, node: Node) -> Iterator[Branch]:
        opposites: dict[str, Any] = {}
        if suffix := _COUNTED.get(branch.type):
            if low := node.read_count(f"min{suffix}"):
                opposites[f"max{suffix}"] = low - 1
            if (high := node.read_count(f"max{suffix}")) is not None and high < 2**16:
                opposites[f"min{suffix}"] = high + 1
        else:
            opposites = {_OPPOSITE_BOUNDS[name]: bound for name, bound in node.bounds.items()}
        for keyword, limit in opposites.items():
            variant = branch.narrowed(node.derive(**{keyword: limit}))
            with suppress(Unsatisfiable):
                if suffix:
                    count_range(variant.nodes, suffix)
                else:
                    number_range(variant.nodes)
                yield variant

    def _violate_object(self, branch: Branch, node: Node) -> Iterator[Branch]:
        declared, is_closed = branch.declared, branch.is_closed
        self._budget.spend(len(declared) // 8)
        missing = [name for name in node.required if name not in branch.required]
        for name in missing:
            if name in branch.forbidden or (is_closed and name not in declared):
                yield replace(branch, forbidden=branch.forbidden | {name})
                return
        for name in missing:
            yield branch.narrowed(forbidden=branch.forbidden | {name})
        # An optional property is made required only if nothing else tells the two schemas apart.
        optional = [] if missing else [*declared, *node.read("properties", dict, {})]
        for name in dict.fromkeys([*branch.required, *optional]):
            if name in branch.forbidden or (name not in declared and is_closed):
                continue
            for theirs in self._resolver.member_of([node], name):
                if found := self._differing(self._resolver.member_of(branch.nodes, name), theirs):
                    negated, is_disjoint = found
                    variant = branch.narrowed(
                        required=branch.required | {name: node},
                        negated_members=(*branch.negated_members, (name, negated)),
                    )
                    if is_disjoint and name in branch.required:
                        yield replace(variant, num_narrowings=branch.num_narrowings)
                        return
                    yield variant

    def _differing(self, ours: list[Node], theirs: Node) -> tuple[Node, bool] | None:
        """Returns `theirs` negated, and whether every value of `ours` already violates it.

        Returns None if no value of `ours` can be made to violate it.
        """
        if self._search_depth == _MAX_SEARCH_DEPTH:
            return None
        outer, self._active = self._active, set()
        self._search_depth += 1
        try:
            branches = self._resolver.branches(ours)
            variants = [self.exclude([branch], theirs) for branch in branches]
        except KeywordError:
            return None
        finally:
            self._active = outer
            self._search_depth -= 1
        if not any(variants):
            return None
        is_disjoint = all(
            v and v[0].num_narrowings == b.num_narrowings
            for b, v in zip(branches, variants, strict=True)
        )
        return theirs._replace(negated_by=(theirs, "oneOf")), is_disjoint
