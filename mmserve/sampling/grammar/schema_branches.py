"""Resolves the keywords that combine schemas into a union of branches, each free of them.

The union may allow fewer values than the schemas, but never one more. A schema that must not
match is kept out by making a branch break one of its keywords for certain.
"""

import json
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from mmserve.request import RequestError
from mmserve.sampling.grammar.pattern import may_overlap, search
from mmserve.sampling.grammar.schema_formats import FORMATS
from mmserve.sampling.grammar.schema_keywords import (
    DEPENDENCIES,
    DRAFT_3_ONLY,
    KEYWORDS_BY_TYPE,
    TYPE_NAMES,
    UNSUPPORTED,
    Budget,
    KeywordError,
    Node,
    Unsatisfiable,
    count_range,
    having,
)
from mmserve.sampling.grammar.schema_references import References
from mmserve.sampling.grammar.schema_scalars import broken_keyword, number_range

_MOST_WAYS = 8  # of keeping a branch from matching. Masks slow down with each that stays open.
_MOST_DEPENDENT_BRANCHES = 256
_DEEPEST_DIFFERENCE = 3  # how far into nested values to look for one
_DECIMAL_AS_TEXT = "^(?!^[-+.]*$)[+-]?0*"  # how pydantic 2.12's patterns for a Decimal begin
_OPPOSITE_BOUNDS = {"minimum": "exclusiveMaximum", "maximum": "exclusiveMinimum"}
_OPPOSITE_BOUNDS |= {opposite: bound for bound, opposite in _OPPOSITE_BOUNDS.items()}
_COUNTED = {"string": "Length", "array": "Items", "object": "Properties"}
_ALL_VALUES: dict[str, dict[str, Any]] = {
    "boolean": {"true": True, "false": False},
    "null": {"null": None},
}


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


class Resolver:
    def __init__(self, references: References, budget: Budget, max_depth: int) -> None:
        self._references, self._budget, self._max_depth = references, budget, max_depth
        self._active: set[int] = set()  # the schemas that are being added, to find cycles
        self._enums: dict[tuple[int, str], dict[str, Any]] = {}
        self._depth_of_search = 0
        self._why_dropped: KeywordError | None = None

    def branches(self, nodes: Iterable[Node]) -> list[Branch]:
        """For the values that match all the nodes. Where there are none, it raises the reason."""
        branches, self._why_dropped = self._add_all([Branch()], nodes), None
        finished = [done for branch in branches for done in self._finish(branch)]
        if not finished:
            raise self._why_dropped or self._conflict
        return finished

    def member(self, branch: Branch, name: str) -> list[Node]:
        """The schemas of the value under one of an object's names."""
        negated = [node for other, node in branch.negated_members if other == name]
        return self._member(branch.nodes, name) + negated

    def _member(self, nodes: Iterable[Node], name: str) -> list[Node]:
        found = []
        for node in nodes:
            self._budget.spend()
            own = (
                [node.child("properties", name)]
                if name in node.read("properties", dict, {})
                else []
            )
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
            branches = [added for branch in branches for added in self._add(branch, node)]
        return branches

    def _add(self, branch: Branch, node: Node) -> list[Branch]:
        self._spend_on(branch, node)
        if node.negated_by:
            return [replace(branch, negated=(*branch.negated, node))]
        if node.depth > self._max_depth:
            raise RequestError(f"is nested over {self._max_depth} deep (max_schema_depth)")
        if id(node.schema) in self._active:
            return self._drop(node, "$ref")
        if any(node.schema is other.schema for other in branch.nodes):
            return [branch]
        for keyword in UNSUPPORTED + DRAFT_3_ONLY * (self._references.draft == 3):
            if keyword in node.schema and node.schema[keyword] is not True and keyword != "extends":
                raise node.error(keyword)
        self._active.add(id(node.schema))
        try:
            branches = self._add_all([branch], self._conjuncts(node))
            branches = [added for one in branches for added in self._add_plain(one, node)]
            for options in self._choices(node):
                branches = [b for option in options for b in self._add_all(branches, option)]
            branches = self._add_dependencies(branches, node)
        finally:
            self._active.remove(id(node.schema))
        return branches + (self._add(branch, node.derive(type="null")) if node.is_nullable else [])

    def _spend_on(self, branch: Branch, node: Node) -> None:
        sizes = [
            branch.nodes,
            branch.negated,
            branch.negated_members,
            branch.required,
            branch.forbidden,
        ]
        sizes += [
            value
            for key in ("properties", "required", "type")
            if isinstance(value := node.schema.get(key), dict | list)
        ]
        self._budget.spend(8 + sum(map(len, sizes)) // 8 + len(branch.values or ()) // 8)

    def _conjuncts(self, node: Node) -> list[Node]:
        nodes = [self._references.target(node)] if "$ref" in node.schema else []
        if self._references.draft == 3 and "extends" in node.schema:
            is_list = isinstance(node.schema["extends"], list)
            nodes += node.children("extends") if is_list else [node.child("extends")]
        return nodes + node.children("allOf")

    def _add_plain(self, branch: Branch, node: Node) -> list[Branch]:
        if not (types := branch.types & node.types):
            return self._drop(node, "type")
        values = branch.values
        for keyword in ("enum", "const"):
            if keyword in node.schema:
                listed = self._listed(node, keyword)
                values = listed if values is None else {k: values[k] for k in values if k in listed}
                if not values:
                    return self._drop(node, keyword)
        required = node.required + [
            name
            for name, item in node.read("properties", dict, {}).items()
            if isinstance(item, dict) and item.get("required") is True  # as in draft 3
        ]
        tags, discriminator = branch.tags, node.schema.get("discriminator")
        if isinstance(discriminator, dict) and "oneOf" in node.schema:
            tags += (str(discriminator.get("propertyName")),)
        changed = {"types": types, "values": values, "tags": tags, "nodes": (*branch.nodes, node)}
        return [
            replace(branch, required=branch.required | dict.fromkeys(required, node), **changed)
        ]

    def _listed(self, node: Node, keyword: str) -> dict[str, Any]:
        values = [node.schema[keyword]] if keyword == "const" else node.read(keyword, list)
        if len(values) == 1 and isinstance(values[0], str):  # also those of `allows`
            self._budget.spend(len(values[0]) // 256)
            return {json.dumps(values[0]): values[0]}
        if (key := (id(node.schema), keyword)) not in self._enums:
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
            has_number = any(option.schema.get("type") == "number" for option in any_of)
            yield ([o] for o in any_of if not (has_number and _is_decimal_as_text(o)))
        if one_of := node.children("oneOf"):
            others = [negate(option, "oneOf") for option in one_of]
            if _are_distinct_constants(one_of):  # a long list of titled values needs no pairs
                others = []
            yield ([one, *others[:i], *others[i + 1 :]] for i, one in enumerate(one_of))
        if "not" in node.schema:
            yield [[negate(node.child("not"), "not")]]
        then, otherwise = ([node.child(k)] if k in node.schema else [] for k in ("then", "else"))
        if "if" in node.schema and (then or otherwise):
            yield [[node.child("if"), *then], [negate(node.child("if"), "if"), *otherwise]]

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
                self._drop(node, keyword)
                if len(branches) > _MOST_DEPENDENT_BRANCHES:
                    raise node.error(keyword, "has too many combinations to be enforced")
        return branches

    def _finish(self, branch: Branch) -> list[Branch]:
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
                if not (ways := self._exclude_from(ways, node)):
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
            elif listing := having(branch.nodes, "enum") + having(branch.nodes, "const"):
                keyword = "enum" if "enum" in listing[0].schema else "const"
                self._conflict = listing[0].unsatisfiable(keyword, "has no value of its type")

    def _valid_values(self, branch: Branch) -> Branch:
        values = {}
        for key, value in (branch.values or {}).items():
            if isinstance(value, dict) and not branch.forbidden.isdisjoint(value):
                self._drop(next(n for n in branch.nodes if n.schema.keys() & DEPENDENCIES), "enum")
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

    def _exclude_from(self, branches: list[Branch], node: Node) -> list[Branch]:
        """Branches within these, of which no value matches the node."""
        result = []
        for branch in branches:
            self._spend_on(branch, node)
            ways: list[Branch] = []
            for way in self._ways_to_break(branch, node):
                if way.narrowings == branch.narrowings:  # it matches none as it is
                    ways = [way]
                    break
                ways.append(way)
            result += ways
        return result[: max(_MOST_WAYS, len(branches))]

    def _ways_to_break(self, branch: Branch, node: Node) -> Iterator[Branch]:
        if id(node.schema) in self._active or (node.is_nullable and branch.type == "null"):
            return
        self._active.add(id(node.schema))
        try:
            ways = self._ways_by_keyword(branch, node)
        finally:
            self._active.remove(id(node.schema))
        yield from ways

    def _ways_by_keyword(self, branch: Branch, node: Node) -> list[Branch]:
        if "$ref" in node.schema and self._references.draft <= 7:  # they ignore what is beside it
            return self._exclude_from([branch], self._references.target(node))
        if branch.values is not None:
            ways = self._break_with_values(branch, node)
        elif branch.types.isdisjoint(node.types):
            return [branch]
        else:
            ways = [*self._break_plain(branch, node)]
        if any(way.narrowings == branch.narrowings for way in ways):
            return ways
        for conjunct in self._conjuncts(node):
            ways += self._exclude_from([branch], conjunct)
        for keyword in ("anyOf", "oneOf"):
            rest = [branch] * (keyword in node.schema)
            for option in node.children(keyword):
                rest = self._exclude_from(rest, option)
            ways += rest
        if "not" in node.schema:
            for added in self._add(_narrowed(branch), node.child("not")):
                ways += (
                    self._finish(added) if branch.type == "object" or not branch.forbidden else []
                )
        return ways

    def _break_with_values(self, branch: Branch, node: Node) -> list[Branch]:
        enums = [self._listed(node, key) for key in ("enum", "const") if key in node.schema]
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
        return [_narrowed(branch, values=values)] if values else []

    def _break_plain(self, branch: Branch, node: Node) -> Iterator[Branch]:
        for keyword in ("enum", "const"):
            if keyword in node.schema:
                yield from self._break_enum(branch, self._listed(node, keyword).values())
        if branch.type == "object":
            yield from self._break_object(branch, node)
        elif branch.type == "array":
            if isinstance(node.schema.get("items"), dict) and "prefixItems" not in node.schema:
                first = [item for own in branch.nodes for item in item_schemas(own, 0)]
                if (negated := self._differing(first, node.child("items"))) is not None:
                    yield _with(branch, node.derive(minItems=1, prefixItems=[negated[0]]))
        elif branch.type == "string" and "pattern" in node.schema:
            with node.reading("pattern"):
                ours = [own.read("pattern", str) for own in having(branch.nodes, "pattern")]
                if not all(may_overlap(p, node.read("pattern", str), self._budget) for p in ours):
                    yield branch
        yield from self._break_limits(branch, node)

    def _break_enum(self, branch: Branch, values: Iterable[Any]) -> Iterator[Branch]:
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
            yield _narrowed(branch, forbidden=branch.forbidden | {*values})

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
            way = _with(branch, node.derive(**{keyword: limit}))
            with suppress(Unsatisfiable):
                _ = count_range(way.nodes, suffix) if suffix else number_range(way.nodes)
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
            yield _narrowed(branch, forbidden=branch.forbidden | {name})
        # An optional name is made required only where nothing else tells the two apart.
        optional = [] if missing else [*declared, *node.read("properties", dict, {})]
        for name in dict.fromkeys([*branch.required, *optional]):
            if name in branch.forbidden or (name not in declared and is_closed):
                continue
            for theirs in self._member([node], name):
                if found := self._differing(self._member(branch.nodes, name), theirs):
                    negated, is_apart = found
                    way = _narrowed(
                        branch,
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
        outer, self._active = (self._active, self._why_dropped), set()
        self._depth_of_search += 1
        try:
            branches = self.branches(ours)
            ways = [self._exclude_from([branch], theirs) for branch in branches]
        except KeywordError:
            return None
        finally:
            self._active, self._why_dropped = outer
            self._depth_of_search -= 1
        if not any(ways):
            return None
        is_apart = all(
            w and w[0].narrowings == b.narrowings for b, w in zip(branches, ways, strict=True)
        )
        return theirs._replace(negated_by=(theirs, "oneOf")), is_apart


def item_schemas(node: Node, index: int | None) -> list[Node]:
    """What an array's node applies to an item, or with None to all those after its tuple."""
    is_draft_7 = isinstance(node.schema.get("items"), list)
    first, rest = ("items", "additionalItems") if is_draft_7 else ("prefixItems", "items")
    if is_draft_7 and "prefixItems" in node.schema:
        raise node.error("prefixItems", "cannot be mixed with an older draft's tuple")
    if index is not None and index < len(node.read(first, list, [])):
        return [node.child(first, index)]
    return [node.child(rest)] if rest in node.schema else []


def _narrowed(branch: Branch, **changes: Any) -> Branch:
    return replace(branch, narrowings=branch.narrowings + 1, **changes)


def _with(branch: Branch, node: Node, **changes: Any) -> Branch:
    return _narrowed(branch, nodes=(*branch.nodes, node), **changes)


def _in_force(node: Node) -> list[str]:
    """Without the keywords whose values say nothing of its type."""
    idle = {"required"} if isinstance(node.schema.get("required"), bool) else set()
    idle |= set() if str(node.schema.get("format")) in FORMATS else {"format"}
    return [keyword for keyword in node.constraints if keyword not in idle]


def _is_decimal_as_text(node: Node) -> bool:
    pattern = node.schema.get("pattern")
    return isinstance(pattern, str) and pattern.startswith(_DECIMAL_AS_TEXT)


def _are_distinct_constants(nodes: list[Node]) -> bool:
    constants = [node.schema.get("const") for node in nodes if not node.is_nullable]
    return len({c for c in constants if type(c) in (str, int)}) == len(nodes) and not having(
        tuple(nodes), "$ref"
    )


def _canonical(value: Any) -> str:
    """Equal for the values that JSON Schema calls equal: 1 is 1.0, but it is not true."""
    exact = json.loads(
        json.dumps(value), parse_float=lambda t: f if (f := float(t)) % 1 else int(f)
    )
    return json.dumps(exact, sort_keys=True)
