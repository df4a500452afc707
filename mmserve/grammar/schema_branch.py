"""One alternative of a schema, after anyOf, oneOf, if and dependencies have been expanded."""

from collections.abc import Sized
from dataclasses import dataclass, field, replace
from typing import Any

from mmserve.grammar.schema_keywords import (
    KEYWORDS_BY_TYPE,
    Node,
    nodes_with,
)


@dataclass(frozen=True)
class Branch:
    """The values that satisfy the plain keywords of all of `nodes`.

    Plain keywords are those that do not combine schemas. After `Resolver.finish`, a branch has a
    single type.
    """

    nodes: tuple[Node, ...] = ()
    types: frozenset[str] = frozenset(KEYWORDS_BY_TYPE)
    values: dict[str, Any] | None = None  # The values of an enum, keyed by canonical JSON.
    # Each name, with the node that requires it.
    required: dict[str, Node] = field(default_factory=dict)
    # Property names of an object, or values of a string.
    forbidden: frozenset[str] = frozenset()
    negated: tuple[Node, ...] = ()  # Schemas that must not match, and are not yet excluded.
    # Schemas that a property's value must not match.
    negated_members: tuple[tuple[str, Node], ...] = ()
    discriminators: tuple[str, ...] = ()  # The discriminator properties of the enclosing oneOfs.
    num_narrowings: int = 0  # How often it dropped values to exclude a negated schema.

    @property
    def type(self) -> str:
        return max(self.types)  # "number" wins over "integer".

    @property
    def declared(self) -> dict[str, None]:
        names = [name for node in self.nodes for name in node.read("properties", dict, {})]
        return dict.fromkeys([*names, *self.required])

    @property
    def is_closed(self) -> bool:
        """A schema that lists properties and is silent on others is taken to allow no others."""
        if nodes_with(self.nodes, "patternProperties"):
            return False
        extras = [
            n.child("additionalProperties") for n in nodes_with(self.nodes, "additionalProperties")
        ]
        return (
            any(n.is_false for n in extras)
            if extras
            else bool(nodes_with(self.nodes, "properties"))
        )

    def narrowed(self, *nodes: Node, **changes: Any) -> "Branch":
        return replace(
            self, nodes=self.nodes + nodes, num_narrowings=self.num_narrowings + 1, **changes
        )

    def cost(self, node: Node) -> int:
        """The budget steps for combining this branch with `node`."""
        parts: list[object] = [self.nodes, self.values, self.required, self.forbidden, self.negated]
        parts += [self.negated_members, *map(node.schema.get, ("properties", "required", "type"))]
        return 8 + sum(len(part) for part in parts if isinstance(part, Sized)) // 8


def item_schemas(node: Node, index: int | None) -> list[Node]:
    """Returns the subschemas for the item at `index`. None means the items after the tuple."""
    is_draft_7 = isinstance(node.schema.get("items"), list)
    first, rest = ("items", "additionalItems") if is_draft_7 else ("prefixItems", "items")
    if is_draft_7 and "prefixItems" in node.schema:
        raise node.error("prefixItems", "cannot be mixed with an older draft's tuple")
    if index is not None and index < len(node.read(first, list, [])):
        return [node.child(first, index)]
    return [node.child(rest)] if rest in node.schema else []
