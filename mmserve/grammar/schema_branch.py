"""A conjunction of subschemas in which no choice is left."""

from collections.abc import Sized
from dataclasses import dataclass, field, replace
from typing import Any

from mmserve.grammar.schema_keywords import (
    KEYWORDS_BY_TYPE,
    Node,
    having,
)


@dataclass(frozen=True)
class Branch:
    """The values that meet the plain keywords of all its nodes. A finished one has one type."""

    nodes: tuple[Node, ...] = ()
    types: frozenset[str] = frozenset(KEYWORDS_BY_TYPE)
    values: dict[str, Any] | None = None  # those of an enum, by their canonical JSON
    required: dict[str, Node] = field(default_factory=dict)  # with the node that asks for each
    forbidden: frozenset[str] = frozenset()  # an object's names, or a string's values
    negated: tuple[Node, ...] = ()  # still to be kept out
    negated_members: tuple[tuple[str, Node], ...] = ()  # to be kept out of a name's value
    tags: tuple[str, ...] = ()  # the discriminators of the unions that it is in
    narrowings: int = 0  # how often it gave up values to keep a schema out

    @property
    def type(self) -> str:
        return max(self.types)  # of "integer" and "number", the latter

    @property
    def declared(self) -> dict[str, None]:
        names = [name for node in self.nodes for name in node.read("properties", dict, {})]
        return dict.fromkeys([*names, *self.required])

    @property
    def is_closed(self) -> bool:
        """Whoever lists properties and says no more wants just those."""
        if having(self.nodes, "patternProperties"):
            return False
        extras = [
            n.child("additionalProperties") for n in having(self.nodes, "additionalProperties")
        ]
        return any(n.is_false for n in extras) if extras else bool(having(self.nodes, "properties"))

    def narrowed(self, *nodes: Node, **changes: Any) -> "Branch":
        return replace(self, nodes=self.nodes + nodes, narrowings=self.narrowings + 1, **changes)

    def cost(self, node: Node) -> int:
        """The steps that it takes to go through both, and to make a new branch."""
        parts: list[object] = [self.nodes, self.values, self.required, self.forbidden, self.negated]
        parts += [self.negated_members, *map(node.schema.get, ("properties", "required", "type"))]
        return 8 + sum(len(part) for part in parts if isinstance(part, Sized)) // 8


def item_schemas(node: Node, index: int | None) -> list[Node]:
    """What an array's node applies to an item, or with None to all those after its tuple."""
    is_draft_7 = isinstance(node.schema.get("items"), list)
    first, rest = ("items", "additionalItems") if is_draft_7 else ("prefixItems", "items")
    if is_draft_7 and "prefixItems" in node.schema:
        raise node.error("prefixItems", "cannot be mixed with an older draft's tuple")
    if index is not None and index < len(node.read(first, list, [])):
        return [node.child(first, index)]
    return [node.child(rest)] if rest in node.schema else []
