"""Rewrites JSON schemas into the few keywords that xgrammar enforces correctly, or refuses them.

The rewritten schema may allow fewer values than the original, but never an invalid one.
"""

import hashlib
import json
import re
import threading
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from mmserve.grammar.pattern import (
    StringRule,
    literals_rule,
    matches_anything,
    may_overlap,
    other_than_rule,
    pattern_rule,
    search,
)
from mmserve.grammar.schema_branch import Branch, item_schemas
from mmserve.grammar.schema_keywords import (
    Budget,
    KeywordError,
    Node,
    Schema,
    TooComplex,
    Unsatisfiable,
    count_range,
    nodes_with,
    without_none,
)
from mmserve.grammar.schema_references import References
from mmserve.grammar.schema_resolver import Resolver
from mmserve.grammar.schema_scalars import (
    Terminal,
    number_schema,
    string_terminal,
)
from mmserve.request_errors import RequestError, excerpt

_ANNOTATIONS = {"title", "description", "default", "examples", "definitions", "nullable"}
_ANNOTATIONS |= {"deprecated", "readOnly", "writeOnly"}
_MAX_RECURSION = 24
_MAX_INLINED_LENGTH = 120

_Key = tuple[tuple[int, bool], ...]  # Each subschema's id(), and whether it is negated.


class SchemaSet:
    """The schemas of one grammar. They share their rules, and one budget for rewriting."""

    def __init__(self, max_depth: int, cancelled: threading.Event | None = None) -> None:
        self.max_depth, self.budget = max_depth, Budget(cancelled)
        self.definitions: dict[str, Schema] = {}
        self.terminals: dict[str, Terminal] = {}
        self._options: list[tuple[str, Schema]] = []

    def add(self, schema: object, prefix: str = "") -> None:
        """Allows `prefix`, followed by a value that is valid for the schema."""
        if not isinstance(schema, dict) and schema is not True:
            raise RequestError("needs a schema object or true at #")
        root = schema if isinstance(schema, dict) else {}
        check_has_keywords(root)
        self.budget.allow_for(root)
        self._add(root, prefix)

    def _add(self, root: Schema, prefix: str) -> None:
        self._options.append((prefix, _Rewriter(root, self, f"d{len(self._options)}_").rewrite()))

    def add_best_effort(self, schema: Schema, prefix: str) -> None:
        """Like `add` for an object, but deletes from `schema` what cannot be enforced."""
        self.budget.allow_for(schema)
        with suppress(TooComplex):
            while True:
                try:
                    self._add(schema, prefix)
                    return
                except KeywordError as error:
                    if not self._delete(error, schema):
                        break
        self._options.append((prefix, {"type": "object", "additionalProperties": {}}))

    def _delete(self, error: KeywordError, root: Schema) -> bool:
        owner, keyword, before = error.schema, error.keyword, json.dumps(root)
        self.budget.spend(len(before) // 16)
        # Every `false` schema is one shared object.
        if keyword in owner and not Node(owner).is_false:
            value = owner.pop(keyword)
            if keyword == "oneOf":
                owner.setdefault("anyOf", value)
        return "type" in root and json.dumps(root) != before

    @property
    def last(self) -> Schema:
        """The rewritten form of the schema that was added last."""
        return self._options[-1][1]

    def resolved(self, schema: Schema) -> Schema:
        """Follows a rewritten schema's $ref, which never leads to another."""
        return self.definitions[schema["$ref"].rpartition("/")[2]] if "$ref" in schema else schema

    def tag(self, values: list[Schema] | None = None) -> dict[str, Any]:
        """Returns the tag that `json_rules` turns into EBNF in the compiler process.

        `values` are rewritten schemas, to convert in place of those that were added.
        """
        chosen = [("", schema) for schema in values] if values else self._options
        roots = {f"root{i}": schema for i, (_, schema) in enumerate(chosen)}
        prefixes = [prefix for prefix, _ in chosen]
        terminals = {name: _as_json(terminal) for name, terminal in self.terminals.items()}
        # A $ref makes xgrammar emit a separate rule for each root.
        options = [{"$ref": f"#/$defs/{name}"} for name in roots]
        schema = {"anyOf": options, "$defs": roots | self.definitions}
        return {"type": "json", "prefixes": prefixes, "schema": schema, "terminals": terminals}


def _as_json(terminal: Terminal) -> str | tuple[int, int | None]:
    return terminal.as_json if isinstance(terminal, StringRule) else terminal


def check_has_keywords(schema: Schema) -> None:
    """Refuses an example answer sent in place of a schema, which would allow any JSON."""
    words = [word for word in schema if word not in _ANNOTATIONS and not re.match(r"\$|x-", word)]
    if words and "$schema" not in schema and not Node(schema).constraints:
        raise RequestError(
            f"has no JSON Schema keyword, only words such as {excerpt(words[0])}. "
            'List fields as in {"type": "object", "properties": {"subject": {"type": "string"}}}'
        )


class _Rewriter:
    """Rewrites one schema. Each combination of subschemas is rewritten once, as a definition."""

    def __init__(self, root: Schema, output: SchemaSet, name_prefix: str) -> None:
        self._root, self._output, self._name_prefix = Node(root), output, name_prefix
        self._budget = output.budget
        self._references = References(root, self._budget)
        self._resolver = Resolver(self._references, self._budget, output.max_depth)
        self._unsatisfiable: dict[_Key, Unsatisfiable] = {}

    def rewrite(self) -> Schema:
        # A definition can turn out to be unsatisfiable after others have referred to it. The
        # rewrite then starts again with that knowledge.
        while True:
            self._uses: dict[_Key, Schema] = {}
            self._reused: set[_Key] = set()
            self._definitions: dict[str, Schema] = {}
            self._deferred: list[tuple[_Key, list[Node]]] = []
            result = self._value([self._root], 0)
            for key, nodes in self._deferred:  # The list grows during the loop.
                self._define(key, nodes, 0)
            if self._reused.isdisjoint(self._unsatisfiable):
                self._output.definitions |= self._definitions
                return result

    def _value(self, nodes: Iterable[Node], level: int) -> Schema:
        """Returns a schema for the values that match all the nodes, or raises Unsatisfiable."""
        unique = {(id(n.schema), bool(n.negated_by)): n for n in map(self._dereferenced, nodes)}
        unique = {key: node for key, node in unique.items() if node.constraints or node.negated_by}
        self._budget.spend(1 + len(unique))
        if not (key := tuple(unique)):
            return {}
        if key in self._uses and key not in self._unsatisfiable:
            self._reused.add(key)
        elif key not in self._unsatisfiable:
            self._uses[key] = {"$ref": f"#/$defs/{self._name_prefix}{len(self._uses)}"}
            if level < _MAX_RECURSION:
                self._define(key, [*unique.values()], level)
            else:  # A long chain of references must not overflow the stack.
                self._deferred.append((key, [*unique.values()]))
                self._reused.add(key)
        if key in self._unsatisfiable:
            raise self._unsatisfiable[key].with_traceback(None)
        return self._uses[key]

    def _dereferenced(self, node: Node) -> Node:
        if node.depth > self._output.max_depth:
            raise RequestError(f"is nested over {self._output.max_depth} deep (max_schema_depth)")
        if node.constraints != ["$ref"] or node.is_nullable:
            return node
        return self._references.target(node)._replace(negated_by=node.negated_by)

    def _define(self, key: _Key, nodes: list[Node], level: int) -> None:
        try:
            schema = self._union(self._resolver.branches(nodes), level + 1)
        except Unsatisfiable as error:
            self._unsatisfiable[key] = error
            return
        text = json.dumps(schema)
        self._budget.spend(len(text) // 16)
        if len(text) <= _MAX_INLINED_LENGTH and key not in self._reused:
            self._uses[key] = schema  # xgrammar merges equal schemas into one rule.
        else:
            self._definitions[self._uses[key]["$ref"].rpartition("/")[2]] = schema

    def _union(self, branches: list[Branch], level: int) -> Schema:
        options: list[Schema] = []
        values: dict[str, Any] = {}
        errors = []
        for branch in branches:
            try:
                if branch.values is None:
                    options += self._typed(branch, level)
                else:
                    values |= branch.values
            except Unsatisfiable as error:
                errors.append(error)
        options += [{"enum": [*values.values()]}] * bool(values)
        if not (options := [*{json.dumps(option): option for option in options}.values()]):
            raise errors[0]
        return {"anyOf": options} if len(options) > 1 else options[0]

    def _typed(self, branch: Branch, level: int) -> list[Schema]:
        self._budget.spend(8 * len(branch.nodes))
        if branch.type == "object":
            return [self._object(branch, level)]
        if branch.type == "array":
            return self._array(branch.nodes, level)
        if branch.type == "string":
            terminal = string_terminal(branch.nodes, branch.forbidden, self._budget)
            return [self._placeholder(terminal) if terminal else {"type": "string"}]
        number = number_schema(branch.type, branch.nodes, self._budget)
        return [self._placeholder(number) if isinstance(number, str) else number]

    def _placeholder(self, terminal: Terminal) -> Schema:
        """xgrammar gets patterns and lengths wrong, so it sees only a placeholder for our rule."""
        self._budget.spend(len(_as_json(terminal)) // 16)
        name = f"terminal_{hashlib.sha256(repr(terminal).encode()).hexdigest()[:32]}"
        self._output.terminals[name] = terminal
        return {"type": "string", "pattern": name}

    def _object(self, branch: Branch, level: int) -> Schema:
        name_rules = [
            node.child("propertyNames") for node in nodes_with(branch.nodes, "propertyNames")
        ]
        properties = {}
        for name in branch.declared:
            nodes, required_by = self._resolver.member(branch, name), branch.required.get(name)
            if (
                name in branch.forbidden
                or any(node.is_false for node in nodes)
                or not self._resolver.allows(name_rules, name)
            ):
                if required_by:
                    problem = f"names {excerpt(name)}, which is not allowed"
                    raise required_by.unsatisfiable("required", problem)
                continue
            try:
                properties[name] = self._value(nodes, level)
            except Unsatisfiable:
                if required_by:
                    raise
        result: Schema = {"type": "object", "additionalProperties": False}
        if properties:
            result |= {"properties": properties, "required": [*branch.required]}
        min_count, max_count = count_range(branch.nodes, "Properties")
        if max_count is not None and max_count < len(branch.required):
            raise nodes_with(branch.nodes, "maxProperties")[0].unsatisfiable("maxProperties")
        min_count = min_count if min_count > len(branch.required) else 0
        # Undeclared property names may repeat, so they cannot satisfy a minProperties above 1.
        is_closed = (
            min_count > 1 or max_count == 0 or (branch.is_closed and len(properties) >= min_count)
        )
        additional = {} if is_closed else self._additional_properties(branch, name_rules, level)
        if min_count > len(properties) and not additional:
            problem = "is enforced only up to 1, or the number of declared names"
            raise nodes_with(branch.nodes, "minProperties")[-1].error("minProperties", problem)
        if max_count == 0:
            return {"type": "object", "additionalProperties": False}
        if max_count is not None and max_count >= len(properties) and not additional:
            max_count = None
        return (
            result
            | additional
            | without_none(minProperties=min_count or None, maxProperties=max_count)
        )

    def _additional_properties(self, branch: Branch, name_rules: list[Node], level: int) -> Schema:
        """Returns the keywords that allow undeclared properties and constrain their values."""
        taken = {*branch.declared, *branch.forbidden}
        patterns = [
            (node, pattern)
            for node in branch.nodes
            for pattern in node.read("patternProperties", dict, {})
        ]
        if name_rules and (taken or patterns):
            if branch.declared:
                return {}
            problem = "is enforced only where nothing else governs the other names"
            raise nodes_with(branch.nodes, "propertyNames")[0].error("propertyNames", problem)
        members = {}
        for owner, pattern in patterns or [(None, "")]:
            nodes = [
                node.child("additionalProperties")
                for node in nodes_with(branch.nodes, "additionalProperties")
                if pattern not in node.schema.get("patternProperties", ())
            ]
            with (owner or self._root).reading("patternProperties"):
                for node, other in patterns:
                    if other == pattern or may_overlap(pattern, other, self._budget):
                        nodes.append(node.child("patternProperties", other))
                names = self._names_matching(pattern, taken)
            try:
                if name_rules:
                    names = self._names_allowed_by(name_rules)
                value = self._value(nodes, level) if names else {}
            except Unsatisfiable:
                continue
            for terminal in names:
                if terminal is None:
                    return {"additionalProperties": value}
                members[self._placeholder(terminal)["pattern"]] = value
        return {"patternProperties": members} if members else {}

    def _names_matching(self, pattern: str, taken: set[str]) -> list[Terminal | None]:
        """Returns rules for undeclared property names, where None allows any name.

        Declared names are excluded, since a duplicate key would bypass that property's schema.
        """
        if matches_anything(pattern):
            return [other_than_rule(taken, self._budget) if taken else None]
        if any(search(pattern, name, self._budget) for name in taken):
            return []
        return [pattern_rule(pattern, 0, None, self._budget)]

    def _names_allowed_by(self, rules: list[Node]) -> list[Terminal | None]:
        return [
            string_terminal(branch.nodes, branch.forbidden, self._budget)
            if branch.values is None
            else literals_rule(branch.values.values())
            for branch in self._resolver.branches([rules[0].derive(type="string"), *rules])
        ]

    def _array(self, nodes: tuple[Node, ...], level: int) -> list[Schema]:
        min_count, max_count = count_range(nodes, "Items")
        # Matching items go first.
        contained = [node.child("contains") for node in nodes_with(nodes, "contains")]
        tuples = [n.schema.get(key) for n in nodes for key in ("items", "prefixItems")]
        size = max([len(contained), *(len(items) for items in tuples if isinstance(items, list))])
        min_count = max(min_count, len(contained))
        if max_count is not None and max_count < min_count:
            raise nodes_with(nodes, "contains")[0].error("contains")
        items = []
        for index in range(size + 1 if max_count is None else min(size + 1, max_count)):
            self._budget.spend(len(nodes))
            own = [item for n in nodes for item in item_schemas(n, index if index < size else None)]
            try:
                items.append(self._value(own + contained[index : index + 1], level))
            except Unsatisfiable:
                if index < min_count:
                    raise
                max_count = index
                break
        for node in nodes_with(nodes, "uniqueItems"):
            if node.schema["uniqueItems"] is not False and (max_count is None or max_count > 1):
                raise node.error("uniqueItems")
        empty = {"type": "array", "items": False}
        result = empty | without_none(minItems=min_count or None, maxItems=max_count)
        if len(items) > size:
            result["items"] = items.pop()
        if not items:
            return [empty if max_count == 0 else result]
        # xgrammar would allow twice the whitespace in an empty tuple.
        return [empty] * (not min_count) + [
            result | {"prefixItems": items, "minItems": min_count or 1}
        ]
