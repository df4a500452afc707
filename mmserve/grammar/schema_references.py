"""Resolves a `$ref` within its own document. Nothing is ever fetched."""

import re
from contextlib import suppress
from typing import Any
from urllib.parse import unquote, urljoin

from mmserve.grammar.schema_keywords import Budget, Node, Schema
from mmserve.request_errors import excerpt

_ROOT_URI = "file:///"  # urljoin resolves relative ids only under a known scheme.


class References:
    def __init__(self, root: Schema, budget: Budget) -> None:
        self._root, self._budget = root, budget
        draft = re.search(r"draft-0(\d)", str(root.get("$schema")))
        self.draft = int(draft[1]) if draft else 2020
        self._by_uri: dict[str, Schema] = {_ROOT_URI: root}
        self._base_uris: dict[int, str] = {}  # For each schema with a $ref, keyed by its id().
        self._index(root, _ROOT_URI)

    def target(self, node: Node) -> Node:
        reference, base = node.read("$ref", str), self._base_uris[id(node.schema)]
        uri, fragment = self._join(base, reference)
        if fragment and not fragment.startswith("/"):
            documents, steps = [self._by_uri.get(f"{uri}#{fragment}")], []
        else:
            # Many schemas give ids to subschemas, yet still use # for the whole document.
            documents = [self._by_uri.get(uri), self._root if reference[:1] == "#" else None]
            steps = unquote(fragment).split("/")[1:]
        for document in documents:
            with suppress(LookupError, TypeError, ValueError):
                if (target := _descend(document, steps)) is not None:
                    break
        else:
            raise node.error("$ref", f"points to {excerpt(reference)}, which is not in this schema")
        return node.node_for(target, "$ref", reference, 1)

    def _index(self, value: Any, base: str) -> None:
        if isinstance(value, dict):
            if isinstance(own := value.get("id" if self.draft <= 4 else "$id"), str):
                uri, fragment = self._join(base, own)
                self._by_uri.setdefault(f"{uri}#{fragment}" if fragment else uri, value)
                # Up to draft 7, an id beside a $ref is ignored.
                if value is self._root or self.draft > 7 or "$ref" not in value:
                    base = uri
                if value is self._root:
                    self._by_uri[uri] = value
            if isinstance(anchor := value.get("$anchor"), str):
                self._by_uri.setdefault("#".join(self._join(base, f"#{anchor}")), value)
            if "$ref" in value:
                self._base_uris[id(value)] = base
            value = list(value.values())
        for inner in value if isinstance(value, list) else ():
            self._index(inner, base)

    def _join(self, base: str, reference: str) -> tuple[str, str]:
        self._budget.spend(1 + (len(base) + len(reference)) // 32)
        uri, _, fragment = reference.partition("#")
        with suppress(ValueError):  # An invalid URI can still match literally.
            uri = urljoin(base, uri)
        return uri, fragment


def _descend(value: Any, steps: list[str]) -> Any:
    for step in steps:
        name = step.replace("~1", "/").replace("~0", "~")
        value = value[int(name) if isinstance(value, list) else name]
    return value
