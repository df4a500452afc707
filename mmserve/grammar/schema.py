"""Rewrites JSON schemas in the few keywords that xgrammar really enforces, or refuses them.

The result may allow fewer values than the original, but never one more.
"""

import hashlib
import json
import re
import threading
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from mmserve.grammar.pattern import (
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
    having,
    present,
)
from mmserve.grammar.schema_references import References
from mmserve.grammar.schema_resolver import Resolver
from mmserve.grammar.schema_scalars import (
    Terminal,
    number_schema,
    string_terminal,
)
from mmserve.request import RequestError, excerpt

_ANNOTATIONS = {"title", "description", "default", "examples", "definitions", "nullable"}
_ANNOTATIONS |= {"deprecated", "readOnly", "writeOnly"}
_DEEPEST_RECURSION = 24
_LONGEST_INLINED = 120

_Key = tuple[tuple[int, bool], ...]  # the identities of schemas, and whether each is negated


class SchemaSet:
    """The schemas of one grammar. They share their rules, and one budget for the rewriting."""

    def __init__(self, max_depth: int, cancelled: threading.Event | None = None) -> None:
        self.max_depth, self.budget = max_depth, Budget(cancelled)
        self.definitions: dict[str, Schema] = {}
        self.terminals: dict[str, Terminal] = {}
        self._options: list[tuple[str, Schema]] = []

    def add(self, schema: object, prefix: str = "") -> None:
        """Allow the prefix, followed by a value that is valid for the schema."""
        if not isinstance(schema, dict) and schema is not True:
            raise RequestError("needs a schema object or true at #")
        root = schema if isinstance(schema, dict) else {}
        check_has_keywords(root)
        self.budget.allow_for(root)
        self._add(root, prefix)

    def _add(self, root: Schema, prefix: str) -> None:
        self._options.append((prefix, _Rewriter(root, self, f"d{len(self._options)}_").rewrite()))

    def add_best_effort(self, schema: Schema, prefix: str) -> None:
        """For an object. The keywords that cannot be enforced are deleted from `schema`."""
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
        if keyword in owner and not Node(owner).is_false:  # `false` is one object, used by all
            value = owner.pop(keyword)
            if keyword == "oneOf":
                owner.setdefault("anyOf", value)
        return "type" in root and json.dumps(root) != before

    def tag(self) -> dict[str, Any]:
        """What `json_rules` turns into a grammar, in the compiler's process."""
        roots = {f"root{i}": schema for i, (_, schema) in enumerate(self._options)}
        prefixes = [prefix for prefix, _ in self._options]
        options = [{"$ref": f"#/$defs/{name}"} for name in roots]  # a reference keeps its own rule
        schema = {"anyOf": options, "$defs": roots | self.definitions}
        return {"type": "json", "prefixes": prefixes, "schema": schema, "terminals": self.terminals}


def check_has_keywords(schema: Schema) -> None:
    """An example of the answer, sent in place of a schema, would allow any JSON at all."""
    words = [word for word in schema if word not in _ANNOTATIONS and not re.match(r"\$|x-", word)]
    if words and "$schema" not in schema and not Node(schema).constraints:
        raise RequestError(
            f"has no JSON Schema keyword, only words such as {excerpt(words[0])}. "
            'List fields as in {"type": "object", "properties": {"subject": {"type": "string"}}}'
        )


class _Rewriter:
    """Each combination of subschemas is rewritten once, as a definition."""

    def __init__(self, root: Schema, output: SchemaSet, name_prefix: str) -> None:
        self._root, self._output, self._name_prefix = Node(root), output, name_prefix
        self._budget = output.budget
        self._references = References(root, self._budget)
        self._resolver = Resolver(self._references, self._budget, output.max_depth)
        self._unsatisfiable: dict[_Key, Unsatisfiable] = {}

    def rewrite(self) -> Schema:
        # A definition can turn out to allow no value after others have referred to it. Then they
        # are all written again, with that knowledge.
        while True:
            self._uses: dict[_Key, Schema] = {}
            self._reused: set[_Key] = set()
            self._definitions: dict[str, Schema] = {}
            self._deferred: list[tuple[_Key, list[Node]]] = []
            result = self._value([self._root], 0)
            for key, nodes in self._deferred:  # which grows meanwhile
                self._define(key, nodes, 0)
            if self._reused.isdisjoint(self._unsatisfiable):
                self._output.definitions |= self._definitions
                return result

    def _value(self, nodes: Iterable[Node], level: int) -> Schema:
        """For the values that match all the nodes. Raises Unsatisfiable if there are none."""
        unique = {(id(n.schema), bool(n.negated_by)): n for n in map(self._followed, nodes)}
        unique = {key: node for key, node in unique.items() if node.constraints or node.negated_by}
        self._budget.spend(1 + len(unique))
        if not (key := tuple(unique)):
            return {}
        if key in self._uses and key not in self._unsatisfiable:
            self._reused.add(key)
        elif key not in self._unsatisfiable:
            self._uses[key] = {"$ref": f"#/$defs/{self._name_prefix}{len(self._uses)}"}
            if level < _DEEPEST_RECURSION:
                self._define(key, [*unique.values()], level)
            else:  # a long chain of references must not overflow the stack
                self._deferred.append((key, [*unique.values()]))
                self._reused.add(key)
        if key in self._unsatisfiable:
            raise self._unsatisfiable[key].with_traceback(None)
        return self._uses[key]

    def _followed(self, node: Node) -> Node:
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
        if len(text) <= _LONGEST_INLINED and key not in self._reused:
            self._uses[key] = schema  # xgrammar makes one rule of equal schemas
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
        """xgrammar gets patterns and lengths wrong, so it sees only the name of a rule of ours."""
        self._budget.spend(len(terminal) // 16)
        name = f"terminal_{hashlib.sha256(str(terminal).encode()).hexdigest()[:32]}"
        self._output.terminals[name] = terminal
        return {"type": "string", "pattern": name}

    def _object(self, branch: Branch, level: int) -> Schema:
        name_rules = [node.child("propertyNames") for node in having(branch.nodes, "propertyNames")]
        properties = {}
        for name in branch.declared:
            nodes, asker = self._resolver.member(branch, name), branch.required.get(name)
            if (
                name in branch.forbidden
                or any(node.is_false for node in nodes)
                or not self._resolver.allows(name_rules, name)
            ):
                if asker:
                    problem = f"names {excerpt(name)}, which is not allowed"
                    raise asker.unsatisfiable("required", problem)
                continue
            try:
                properties[name] = self._value(nodes, level)
            except Unsatisfiable:
                if asker:
                    raise
        result: Schema = {"type": "object", "additionalProperties": False}
        if properties:
            result |= {"properties": properties, "required": [*branch.required]}
        fewest, most = count_range(branch.nodes, "Properties")
        if most is not None and most < len(branch.required):
            raise having(branch.nodes, "maxProperties")[0].unsatisfiable("maxProperties")
        fewest = fewest if fewest > len(branch.required) else 0
        # Names that are not declared may repeat, so they cannot be counted on past one.
        is_closed = fewest > 1 or most == 0 or (branch.is_closed and len(properties) >= fewest)
        extras = {} if is_closed else self._extras(branch, name_rules, level)
        if fewest > len(properties) and not extras:
            problem = "is enforced only up to 1, or the number of declared names"
            raise having(branch.nodes, "minProperties")[-1].error("minProperties", problem)
        if most == 0:
            return {"type": "object", "additionalProperties": False}
        if most is not None and most >= len(properties) and not extras:
            most = None
        return result | extras | present(minProperties=fewest or None, maxProperties=most)

    def _extras(self, branch: Branch, name_rules: list[Node], level: int) -> Schema:
        """The names that are not declared, with the schemas of their values."""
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
            raise having(branch.nodes, "propertyNames")[0].error("propertyNames", problem)
        members = {}
        for owner, pattern in patterns or [(None, "")]:
            nodes = [
                node.child("additionalProperties")
                for node in having(branch.nodes, "additionalProperties")
                if pattern not in node.schema.get("patternProperties", ())
            ]
            with (owner or self._root).reading("patternProperties"):
                for node, other in patterns:
                    if other == pattern or may_overlap(pattern, other, self._budget):
                        nodes.append(node.child("patternProperties", other))
                names = self._names(pattern, taken)
            try:
                if name_rules:
                    names = self._names_of(name_rules)
                value = self._value(nodes, level) if names else {}
            except Unsatisfiable:
                continue
            for terminal in names:
                if terminal is None:
                    return {"additionalProperties": value}
                members[self._placeholder(terminal)["pattern"]] = value
        return {"patternProperties": members} if members else {}

    def _names(self, pattern: str, taken: set[str]) -> list[Terminal | None]:
        """None stands for any name. A second use of a declared one would escape its schema."""
        if matches_anything(pattern):
            return [other_than_rule(taken, self._budget) if taken else None]
        if any(search(pattern, name, self._budget) for name in taken):
            return []
        return [pattern_rule(pattern, 0, None, self._budget)]

    def _names_of(self, rules: list[Node]) -> list[Terminal | None]:
        return [
            string_terminal(branch.nodes, branch.forbidden, self._budget)
            if branch.values is None
            else literals_rule(branch.values.values())
            for branch in self._resolver.branches([rules[0].derive(type="string"), *rules])
        ]

    def _array(self, nodes: tuple[Node, ...], level: int) -> list[Schema]:
        fewest, most = count_range(nodes, "Items")
        wanted = [node.child("contains") for node in having(nodes, "contains")]  # they come first
        tuples = [n.schema.get(key) for n in nodes for key in ("items", "prefixItems")]
        size = max([len(wanted), *(len(items) for items in tuples if isinstance(items, list))])
        fewest = max(fewest, len(wanted))
        if most is not None and most < fewest:
            raise having(nodes, "contains")[0].error("contains")
        items = []
        for index in range(size + 1 if most is None else min(size + 1, most)):
            self._budget.spend(len(nodes))
            own = [item for n in nodes for item in item_schemas(n, index if index < size else None)]
            try:
                items.append(self._value(own + wanted[index : index + 1], level))
            except Unsatisfiable:
                if index < fewest:
                    raise
                most = index
                break
        for node in having(nodes, "uniqueItems"):
            if node.schema["uniqueItems"] is not False and (most is None or most > 1):
                raise node.error("uniqueItems")
        empty = {"type": "array", "items": False}
        result = empty | present(minItems=fewest or None, maxItems=most)
        if len(items) > size:
            result["items"] = items.pop()
        if not items:
            return [empty if most == 0 else result]
        # xgrammar would allow twice the whitespace in an empty tuple.
        return [empty] * (not fewest) + [result | {"prefixItems": items, "minItems": fewest or 1}]
