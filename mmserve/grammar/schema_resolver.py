"""Expands $ref, allOf, anyOf, oneOf, not, if and dependencies into a union of plain branches.

The union may allow fewer values than the schemas, but never an invalid one.
"""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from mmserve.grammar.pattern import search
from mmserve.grammar.schema_branch import Branch
from mmserve.grammar.schema_keywords import (
    DEPENDENCIES,
    DRAFT_3_ONLY,
    KEYWORDS_BY_TYPE,
    UNSUPPORTED,
    Budget,
    KeywordError,
    Node,
    Unsatisfiable,
)
from mmserve.grammar.schema_negation import Negator
from mmserve.grammar.schema_references import References
from mmserve.grammar.schema_scalars import known_format, violated_keyword
from mmserve.reply_format import JSON_TYPES
from mmserve.request_errors import RequestError

# The enum or const values of each property. The key None is the value itself.
_Literals = dict[str | None, dict[str, Any]]

_MAX_DEPENDENT_BRANCHES = 256
# pydantic 2.12's patterns for a Decimal start with this.
_DECIMAL_AS_TEXT = "^(?!^[-+.]*$)[+-]?0*"
_ALL_VALUES: dict[str, dict[str, Any]] = {
    "boolean": {"true": True, "false": False},
    "null": {"null": None},
}


class Resolver:
    def __init__(self, references: References, budget: Budget, max_depth: int) -> None:
        self.references, self._budget, self._max_depth = references, budget, max_depth
        self._active: set[int] = set()  # The ids of the schemas being added, to detect cycles.
        self._enums: dict[tuple[int, str], dict[str, Any]] = {}
        self._negator = Negator(self, budget)
        self._why_dropped: KeywordError | None = None

    def branches(self, nodes: Iterable[Node]) -> list[Branch]:
        """Returns branches for the values that match all the nodes, or raises why none does."""
        outer, self._why_dropped = self._why_dropped, None
        try:
            finished = [b for added in self._add_all([Branch()], nodes) for b in self.finish(added)]
            if not finished:
                raise self._why_dropped or self._conflict
            return finished
        finally:
            self._why_dropped = outer

    def member(self, branch: Branch, name: str) -> list[Node]:
        """Returns the schemas that apply to one property's value."""
        negated = [node for other, node in branch.negated_members if other == name]
        return self.member_of(branch.nodes, name) + negated

    def member_of(self, nodes: Iterable[Node], name: str) -> list[Node]:
        found = []
        for node in nodes:
            self._budget.spend()
            is_declared = name in node.read("properties", dict, {})
            own = [node.child("properties", name)] if is_declared else []
            for pattern in node.read("patternProperties", dict, {}):
                with node.reading("patternProperties"):
                    if search(pattern, name, self._budget):
                        own.append(node.child("patternProperties", pattern))
            if not own and "additionalProperties" in node.schema:
                own.append(node.child("additionalProperties"))
            found += own
        return found

    def allows(self, nodes: list[Node], name: str) -> bool:
        try:
            return not nodes or bool(self.branches([nodes[0].derive(const=name), *nodes]))
        except Unsatisfiable:
            return False

    def _drop(self, node: Node, keyword: str) -> list[Branch]:
        self._conflict = node.unsatisfiable(keyword)
        return []

    def _add_all(self, branches: list[Branch], nodes: Iterable[Node]) -> list[Branch]:
        for node in nodes:
            branches = [added for branch in branches for added in self.add(branch, node)]
        return branches

    def add(self, branch: Branch, node: Node) -> list[Branch]:
        self._budget.spend(branch.cost(node))
        if node.negated_by:
            return [replace(branch, negated=(*branch.negated, node))]
        if node.depth > self._max_depth:
            raise RequestError(f"is nested over {self._max_depth} deep (max_schema_depth)")
        if id(node.schema) in self._active:
            return self._drop(node, "$ref")
        if any(node.schema is other.schema for other in branch.nodes):
            return [branch]
        for keyword in UNSUPPORTED + DRAFT_3_ONLY * (self.references.draft == 3):
            if keyword in node.schema and node.schema[keyword] is not True and keyword != "extends":
                raise node.error(keyword)
        self._active.add(id(node.schema))
        try:
            branches = self._add_all([branch], self.conjuncts(node))
            branches = [added for one in branches for added in self._add_plain(one, node)]
            for options in self._disjunctions(node):
                branches = [b for option in options for b in self._add_all(branches, option)]
            branches = self._add_dependencies(branches, node)
            if not branches and self.ignores_siblings(node):
                branches = self.add(branch, self.references.target(node))
        finally:
            self._active.remove(id(node.schema))
        return branches + (self.add(branch, node.derive(type="null")) if node.is_nullable else [])

    def ignores_siblings(self, node: Node) -> bool:
        """Up to draft 7, keywords beside a $ref are ignored. We enforce them where possible."""
        return "$ref" in node.schema and self.references.draft <= 7

    def conjuncts(self, node: Node) -> list[Node]:
        """Returns the schemas that must also hold: those of $ref, allOf and draft 3's extends."""
        nodes = [self.references.target(node)] if "$ref" in node.schema else []
        if self.references.draft == 3 and "extends" in node.schema:
            is_list = isinstance(node.schema["extends"], list)
            nodes += node.children("extends") if is_list else [node.child("extends")]
        nodes += node.children("allOf")
        self._budget.spend(len(nodes))
        return nodes

    def _add_plain(self, branch: Branch, node: Node) -> list[Branch]:
        if not (types := branch.types & node.types):
            return self._drop(node, "type")
        values = branch.values
        for keyword in ("enum", "const"):
            if keyword in node.schema:
                listed = self.enum_values(node, keyword)
                values = listed if values is None else {k: values[k] for k in values if k in listed}
                if not values:
                    return self._drop(node, keyword)
        required = node.required + [
            name
            for name, item in node.read("properties", dict, {}).items()
            if isinstance(item, dict) and item.get("required") is True  # Draft 3 allows this.
        ]
        return [
            replace(
                branch,
                nodes=(*branch.nodes, node),
                types=types,
                values=values,
                required=branch.required | dict.fromkeys(required, node),
                discriminators=branch.discriminators + _discriminators(node),
            )
        ]

    def enum_values(self, node: Node, keyword: str) -> dict[str, Any]:
        values = [node.schema[keyword]] if keyword == "const" else node.read(keyword, list)
        # A derived node is short-lived, so its id() cannot be a cache key.
        if len(values) == 1 and isinstance(values[0], str):
            self._budget.spend(len(values[0]) // 256)
            return {json.dumps(values[0]): values[0]}
        if (key := (id(node.schema), keyword)) not in self._enums:
            _check_integers(node, keyword, values)
            self._enums[key] = {_canonical(value): value for value in values}
        return self._enums[key]

    def _disjunctions(self, node: Node) -> Iterator[Iterable[list[Node]]]:
        """Yields the node's disjunctions. Each option is a list of schemas that must hold."""

        def negate(other: Node, keyword: str) -> Node:
            return other._replace(negated_by=(node, keyword))

        for keyword in ("anyOf", "oneOf"):
            if node.schema.get(keyword) == []:
                raise node.error(keyword, "must be a list that is not empty")
        if any_of := node.children("anyOf"):
            self._budget.spend(len(any_of))
            has_number = any(option.schema.get("type") == "number" for option in any_of)
            yield ([o] for o in any_of if not (has_number and _is_decimal_as_text(o)))
        if one_of := node.children("oneOf"):
            literals = [self._literals(option, _discriminators(node)) for option in one_of]
            others = [negate(option, "oneOf") for option in one_of]
            yield (
                [option, *(others[i] for i in overlapping)]
                for option, overlapping in zip(one_of, self._overlapping(literals), strict=True)
            )
        if "not" in node.schema:
            yield [[negate(node.child("not"), "not")]]
        then, otherwise = ([node.child(k)] if k in node.schema else [] for k in ("then", "else"))
        if "if" in node.schema and (then or otherwise):
            yield [[node.child("if"), *then], [negate(node.child("if"), "if"), *otherwise]]

    def _overlapping(self, literals: list[tuple[_Literals, _Literals]]) -> Iterator[list[int]]:
        """Yields, for each option of a oneOf, the other options that may also match its values."""
        all_options = set(range(len(literals)))
        allowing: dict[tuple[str | None, str], set[int]] = defaultdict(set)
        unconstrained: dict[str | None, set[int]] = {}
        for i, (_, allowed) in enumerate(literals):
            for name, values in allowed.items():
                self._budget.spend(
                    len(values) + (0 if name in unconstrained else len(literals) // 16)
                )
                if name not in unconstrained:
                    unconstrained[name] = set(all_options)
                unconstrained[name].discard(i)
                for value in values:
                    allowing[name, value].add(i)
        for i, (always_present, _) in enumerate(literals):
            overlapping = all_options
            for name, values in always_present.items():
                groups = [unconstrained[name], *(allowing[name, value] for value in values)]
                self._budget.spend(sum(map(len, groups)) // 16)
                overlapping = overlapping & set().union(*groups)
            self._budget.spend(len(overlapping) // 4)
            yield sorted(overlapping - {i})

    def _literals(self, node: Node, discriminators: tuple[str, ...]) -> tuple[_Literals, _Literals]:
        """Returns an option's enum and const values: those always present, and all of them.

        They prove most options of a oneOf disjoint, far more cheaply than negating each one.
        """

        def dereferenced(node: Node) -> Node:
            is_reference = "$ref" in node.schema and not node.is_nullable
            return self.references.target(node) if is_reference else node

        node, literals = dereferenced(node), {}
        members = {
            name: node.child("properties", name) for name in node.read("properties", dict, {})
        }
        self._budget.spend(1 + len(members))
        for name, member in [(None, node), *members.items()]:
            member = dereferenced(member) if name is not None else member
            if not any(n.is_nullable or "$ref" in n.schema for n in (node, member)):
                for keyword in sorted({"enum", "const"} & member.schema.keys()):
                    literals[name] = self.enum_values(member, keyword)
        always = {None, *node.required, *discriminators} if node.types == {"object"} else {None}
        return {name: values for name, values in literals.items() if name in always}, literals

    def _add_dependencies(self, branches: list[Branch], node: Node) -> list[Branch]:
        for keyword in DEPENDENCIES:
            for name, needs in node.read(keyword, dict, {}).items():
                needs = [needs] if isinstance(needs, str) else needs  # Draft 3 allows this.
                if isinstance(needs, list):
                    nodes = [node.derive(required=[name, *needs])]
                else:
                    nodes = [node.derive(required=[name]), node.child(keyword, name)]
                objects = [replace(b, types=b.types & {"object"}) for b in branches]
                branches = [replace(b, forbidden=b.forbidden | {name}) for b in branches]
                branches += self._add_all(objects, nodes)
                branches = [b for b in branches if b.forbidden.isdisjoint(b.required)]
                self._drop(node, keyword)  # Records the reason, in case no branch is left.
                if len(branches) > _MAX_DEPENDENT_BRANCHES:
                    raise node.error(keyword, "has too many combinations to be enforced")
        return branches

    def finish(self, branch: Branch) -> list[Branch]:
        """Splits a branch by type, filters its enum values, and excludes its negated schemas."""
        finished = []
        for typed in self._by_type(branch):
            if typed.values is not None and not (typed := self._valid_values(typed)).values:
                continue
            if typed.type == "object":
                # pydantic does not list a discriminator with a default as required, but needs it to
                # parse the union.
                discriminators = {
                    tag: typed.nodes[0] for tag in typed.discriminators if tag in typed.declared
                }
                typed = replace(typed, required=discriminators | typed.required)
            variants = [replace(typed, negated=())]
            for node in typed.negated:
                if not (variants := self._negator.exclude(variants, node)):
                    self._record_drop_reason(typed, node)
                    break
            finished += variants
        return finished

    def _by_type(self, branch: Branch) -> Iterator[Branch]:
        types = [kind for kind in KEYWORDS_BY_TYPE if kind in branch.types]
        if len(types) == len(KEYWORDS_BY_TYPE) and branch.values is None:
            # A schema with no type is nearly always meant for the type that its keywords apply to.
            used = {keyword for node in branch.nodes for keyword in _type_hinting_keywords(node)}
            types = [kind for kind in types if used & {*KEYWORDS_BY_TYPE[kind]}] or types
        for kind in types:
            if kind == "integer" and "number" in types:
                continue
            kinds = frozenset({kind, "integer"} if kind == "number" else {kind})
            values = _ALL_VALUES.get(kind) if branch.values is None else branch.values
            if values is not None:
                self._budget.spend(len(values) // 8)
                values = {key: v for key, v in values.items() if JSON_TYPES[type(v)] in kinds}
            # So far, `forbidden` holds only property names.
            forbidden = branch.forbidden if kind == "object" else frozenset()
            if values != {}:
                yield replace(branch, types=kinds, values=values, forbidden=forbidden)
            else:
                node, keyword = _enum_keyword(branch)
                self._conflict = node.unsatisfiable(keyword, "has no value of its type")

    def _valid_values(self, branch: Branch) -> Branch:
        values = {}
        for key, value in (branch.values or {}).items():
            if isinstance(value, dict) and (branch.negated_members or branch.forbidden & {*value}):
                self._drop(*_enum_keyword(branch))
                continue
            for node in branch.nodes:
                if keyword := violated_keyword(node, value, self._budget, with_format=True):
                    self._drop(node, keyword)
                    break
            else:
                values[key] = value
        return replace(branch, values=values)

    def _record_drop_reason(self, branch: Branch, node: Node) -> None:
        """Records why a branch was dropped: the node covers it, or no difference was found."""
        assert node.negated_by
        parent, keyword = node.negated_by
        is_plain = {*node.constraints} <= {"type", "required"}
        is_plain &= branch.type != "number" or "number" in node.types
        if is_plain or branch.values is not None:
            self._drop(parent, keyword)
            return
        self._why_dropped = parent.error(keyword, f"cannot be enforced against {node.pointer}")
        if keyword == "not":  # In oneOf and if, it is common for one option to cover another.
            raise self._why_dropped


def _enum_keyword(branch: Branch) -> tuple[Node, str]:
    return next((n, key) for n in branch.nodes for key in ("enum", "const") if key in n.schema)


def _type_hinting_keywords(node: Node) -> list[str]:
    """Returns the node's keywords, except those whose values imply nothing about its type."""
    ignored = {"required"} if isinstance(node.schema.get("required"), bool) else set()
    ignored |= set() if known_format(node) else {"format"}
    return [keyword for keyword in node.constraints if keyword not in ignored]


def _is_decimal_as_text(node: Node) -> bool:
    pattern = node.schema.get("pattern")
    return isinstance(pattern, str) and pattern.startswith(_DECIMAL_AS_TEXT)


def _discriminators(node: Node) -> tuple[str, ...]:
    discriminator = node.schema.get("discriminator") if "oneOf" in node.schema else None
    tag = discriminator.get("propertyName") if isinstance(discriminator, dict) else None
    return (tag,) if isinstance(tag, str) else ()


def _check_integers(node: Node, keyword: str, values: list[Any]) -> None:
    nested = list(values)
    for value in nested:
        if isinstance(value, dict | list):
            nested += value.values() if isinstance(value, dict) else value
        elif isinstance(value, int) and not -(2**63) <= value < 2**63:
            raise node.error(keyword, "has an integer of over 64 bits")


def _canonical(value: Any) -> str:
    """Gives equal text for values that JSON Schema calls equal: 1 equals 1.0, but not true."""
    exact = json.loads(
        json.dumps(value), parse_float=lambda t: f if (f := float(t)) % 1 else int(f)
    )
    return json.dumps(exact, sort_keys=True)
