"""Resolves the keywords that combine schemas into a union of branches, each free of them.

The union may allow fewer values than the schemas, but never one more.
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
    TYPE_NAMES,
    UNSUPPORTED,
    Budget,
    KeywordError,
    Node,
    Unsatisfiable,
)
from mmserve.grammar.schema_negation import Negator
from mmserve.grammar.schema_references import References
from mmserve.grammar.schema_scalars import broken_keyword, known_format
from mmserve.request import RequestError

_Marks = dict[str | None, dict[str, Any]]  # listed values, by name. None is the whole value.

_MOST_DEPENDENT_BRANCHES = 256
_DECIMAL_AS_TEXT = "^(?!^[-+.]*$)[+-]?0*"  # how pydantic 2.12's patterns for a Decimal begin
_ALL_VALUES: dict[str, dict[str, Any]] = {
    "boolean": {"true": True, "false": False},
    "null": {"null": None},
}


class Resolver:
    def __init__(self, references: References, budget: Budget, max_depth: int) -> None:
        self.references, self._budget, self._max_depth = references, budget, max_depth
        self._active: set[int] = set()  # the schemas that are being added, to find cycles
        self._enums: dict[tuple[int, str], dict[str, Any]] = {}
        self._negator = Negator(self, budget)
        self._why_dropped: KeywordError | None = None

    def branches(self, nodes: Iterable[Node]) -> list[Branch]:
        """For the values that match all the nodes. Where there are none, it raises the reason."""
        outer, self._why_dropped = self._why_dropped, None
        try:
            finished = [b for added in self._add_all([Branch()], nodes) for b in self.finish(added)]
            if not finished:
                raise self._why_dropped or self._conflict
            return finished
        finally:
            self._why_dropped = outer

    def member(self, branch: Branch, name: str) -> list[Node]:
        """The schemas of the value under one of an object's names."""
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
            for options in self._choices(node):
                branches = [b for option in options for b in self._add_all(branches, option)]
            branches = self._add_dependencies(branches, node)
            if not branches and self.ignores_siblings(node):
                branches = self.add(branch, self.references.target(node))
        finally:
            self._active.remove(id(node.schema))
        return branches + (self.add(branch, node.derive(type="null")) if node.is_nullable else [])

    def ignores_siblings(self, node: Node) -> bool:
        """Up to draft 7, the keywords beside a $ref do not count. They are kept if they can be."""
        return "$ref" in node.schema and self.references.draft <= 7

    def conjuncts(self, node: Node) -> list[Node]:
        """The other schemas that must hold wherever it does."""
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
                listed = self.listed(node, keyword)
                values = listed if values is None else {k: values[k] for k in values if k in listed}
                if not values:
                    return self._drop(node, keyword)
        required = node.required + [
            name
            for name, item in node.read("properties", dict, {}).items()
            if isinstance(item, dict) and item.get("required") is True  # as in draft 3
        ]
        return [
            replace(
                branch,
                nodes=(*branch.nodes, node),
                types=types,
                values=values,
                required=branch.required | dict.fromkeys(required, node),
                tags=branch.tags + _discriminators(node),
            )
        ]

    def listed(self, node: Node, keyword: str) -> dict[str, Any]:
        values = [node.schema[keyword]] if keyword == "const" else node.read(keyword, list)
        if len(values) == 1 and isinstance(values[0], str):  # a derived node's id is no key
            self._budget.spend(len(values[0]) // 256)
            return {json.dumps(values[0]): values[0]}
        if (key := (id(node.schema), keyword)) not in self._enums:
            _check_integers(node, keyword, values)
            self._enums[key] = {_canonical(value): value for value in values}
        return self._enums[key]

    def _choices(self, node: Node) -> Iterator[Iterable[list[Node]]]:
        """Each is a choice among options, and each option is a list of schemas that must hold."""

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
            marks = [self._marks(option, _discriminators(node)) for option in one_of]
            others = [negate(option, "oneOf") for option in one_of]
            yield (
                [option, *(others[i] for i in rivals)]
                for option, rivals in zip(one_of, self._rivals(marks), strict=True)
            )
        if "not" in node.schema:
            yield [[negate(node.child("not"), "not")]]
        then, otherwise = ([node.child(k)] if k in node.schema else [] for k in ("then", "else"))
        if "if" in node.schema and (then or otherwise):
            yield [[node.child("if"), *then], [negate(node.child("if"), "if"), *otherwise]]

    def _rivals(self, marks: list[tuple[_Marks, _Marks]]) -> Iterator[list[int]]:
        """For each option of a oneOf, the others that its marks do not rule out."""
        everyone = set(range(len(marks)))
        asking: dict[tuple[str | None, str], set[int]] = defaultdict(set)
        unmarked: dict[str | None, set[int]] = {}
        for i, (_, asked) in enumerate(marks):
            for name, values in asked.items():
                self._budget.spend(len(values) + (0 if name in unmarked else len(marks) // 16))
                if name not in unmarked:
                    unmarked[name] = set(everyone)
                unmarked[name].discard(i)
                for value in values:
                    asking[name, value].add(i)
        for i, (sure, _) in enumerate(marks):
            rivals = everyone
            for name, values in sure.items():
                groups = [unmarked[name], *(asking[name, value] for value in values)]
                self._budget.spend(sum(map(len, groups)) // 16)
                rivals = rivals & set().union(*groups)
            self._budget.spend(len(rivals) // 4)
            yield sorted(rivals - {i})

    def _marks(self, node: Node, tags: tuple[str, ...]) -> tuple[_Marks, _Marks]:
        """The listed values that it always has, and those that it asks for.

        They tell most options of a oneOf apart, far more quickly than keeping each out does.
        """

        def followed(node: Node) -> Node:
            is_reference = "$ref" in node.schema and not node.is_nullable
            return self.references.target(node) if is_reference else node

        node, marks = followed(node), {}
        members = {
            name: node.child("properties", name) for name in node.read("properties", dict, {})
        }
        self._budget.spend(1 + len(members))
        for name, member in [(None, node), *members.items()]:
            member = followed(member) if name is not None else member
            if not any(n.is_nullable or "$ref" in n.schema for n in (node, member)):
                for keyword in sorted({"enum", "const"} & member.schema.keys()):
                    marks[name] = self.listed(member, keyword)
        always = {None, *node.required, *tags} if node.types == {"object"} else {None}
        return {name: values for name, values in marks.items() if name in always}, marks

    def _add_dependencies(self, branches: list[Branch], node: Node) -> list[Branch]:
        for keyword in DEPENDENCIES:
            for name, needs in node.read(keyword, dict, {}).items():
                needs = [needs] if isinstance(needs, str) else needs  # as in draft 3
                if isinstance(needs, list):
                    nodes = [node.derive(required=[name, *needs])]
                else:
                    nodes = [node.derive(required=[name]), node.child(keyword, name)]
                objects = [replace(b, types=b.types & {"object"}) for b in branches]
                branches = [replace(b, forbidden=b.forbidden | {name}) for b in branches]
                branches += self._add_all(objects, nodes)
                branches = [b for b in branches if b.forbidden.isdisjoint(b.required)]
                self._drop(node, keyword)  # the reason, should none be left
                if len(branches) > _MOST_DEPENDENT_BRANCHES:
                    raise node.error(keyword, "has too many combinations to be enforced")
        return branches

    def finish(self, branch: Branch) -> list[Branch]:
        """One branch for each type, with its values checked and its negated schemas kept out."""
        finished = []
        for typed in self._by_type(branch):
            if typed.values is not None and not (typed := self._valid_values(typed)).values:
                continue
            if typed.type == "object":
                # pydantic does not require a tag that has a default, yet cannot do without it.
                tags = {tag: typed.nodes[0] for tag in typed.tags if tag in typed.declared}
                typed = replace(typed, required=tags | typed.required)
            ways = [replace(typed, negated=())]
            for node in typed.negated:
                if not (ways := self._negator.exclude(ways, node)):
                    self._explain(typed, node)
                    break
            finished += ways
        return finished

    def _by_type(self, branch: Branch) -> Iterator[Branch]:
        types = [kind for kind in KEYWORDS_BY_TYPE if kind in branch.types]
        if len(types) == len(KEYWORDS_BY_TYPE) and branch.values is None:
            # A schema with no type is nearly always meant for the type that its keywords are for.
            used = {keyword for node in branch.nodes for keyword in _in_force(node)}
            types = [kind for kind in types if used & {*KEYWORDS_BY_TYPE[kind]}] or types
        for kind in types:
            if kind == "integer" and "number" in types:
                continue
            kinds = frozenset({kind, "integer"} if kind == "number" else {kind})
            values = _ALL_VALUES.get(kind) if branch.values is None else branch.values
            if values is not None:
                self._budget.spend(len(values) // 8)
                values = {key: v for key, v in values.items() if TYPE_NAMES[type(v)] in kinds}
            # Only an object's names were forbidden so far.
            forbidden = branch.forbidden if kind == "object" else frozenset()
            if values != {}:
                yield replace(branch, types=kinds, values=values, forbidden=forbidden)
            else:
                node, keyword = _listing(branch)
                self._conflict = node.unsatisfiable(keyword, "has no value of its type")

    def _valid_values(self, branch: Branch) -> Branch:
        values = {}
        for key, value in (branch.values or {}).items():
            if isinstance(value, dict) and (branch.negated_members or branch.forbidden & {*value}):
                self._drop(*_listing(branch))
                continue
            for node in branch.nodes:
                if keyword := broken_keyword(node, value, self._budget, with_format=True):
                    self._drop(node, keyword)
                    break
            else:
                values[key] = value
        return replace(branch, values=values)

    def _explain(self, branch: Branch, node: Node) -> None:
        """Nothing is left of the branch: either the node covers it, or no difference was found."""
        assert node.negated_by
        parent, keyword = node.negated_by
        is_plain = {*node.constraints} <= {"type", "required"}
        is_plain &= branch.type != "number" or "number" in node.types
        if is_plain or branch.values is not None:
            self._drop(parent, keyword)
            return
        self._why_dropped = parent.error(keyword, f"cannot be enforced against {node.pointer}")
        if keyword == "not":  # elsewhere it is common that one option covers another
            raise self._why_dropped


def _listing(branch: Branch) -> tuple[Node, str]:
    return next((n, key) for n in branch.nodes for key in ("enum", "const") if key in n.schema)


def _in_force(node: Node) -> list[str]:
    """Without the keywords whose values say nothing of its type."""
    idle = {"required"} if isinstance(node.schema.get("required"), bool) else set()
    idle |= set() if known_format(node) else {"format"}
    return [keyword for keyword in node.constraints if keyword not in idle]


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
    """Equal for the values that JSON Schema calls equal: 1 is 1.0, but it is not true."""
    exact = json.loads(
        json.dumps(value), parse_float=lambda t: f if (f := float(t)) % 1 else int(f)
    )
    return json.dumps(exact, sort_keys=True)
