"""Converts a `SchemaSet` to EBNF. xgrammar does the structure, and our rules the terminals."""

import hashlib
import json
import re
from typing import Any

import xgrammar

from mmserve.grammar.lengths import Text, bounded_text
from mmserve.grammar.pattern import ANY_TEXT_RULE

_MAX_WHITESPACE = 16
_CHARACTER = r"[^\"\\\0-\x1f\ud800-\udfff]"  # xgrammar counts only a negated class quickly.
_ESCAPED = r"[\"\\/bfnrt]"
_ANY_TEXT = rf'"\"" | {_CHARACTER} {ANY_TEXT_RULE} | "\\" {_ESCAPED} {ANY_TEXT_RULE}'
_STRING = Text("json", _CHARACTER, r'"\\" json_escaped', r'"\""')
_PLACEHOLDER = re.compile(r'^(\S+) ::= Regex\("(terminal_\w+)", json_string=true\).*\n', re.M)
_QUOTED_RULE = re.compile(r'"\\"" (\w+) "\\""')
_LAST_CLASS = re.compile(rf"\[[\w\\-]+\] {ANY_TEXT_RULE}")
_SPACES = r"whitespace\w*\{0, \d+\} "
_SPACED_RULE = re.compile(rf"^(\S+) ::= \(\({_SPACES}", re.M)
_AFTER_COMMA = re.compile(rf'"," {_SPACES}(\w+)')


def json_ebnf(tag: dict[str, Any]) -> str:
    """Converts all the schemas together, so that they share their string rules and those masks."""
    spec = {"json_schema": tag["schema"], "max_whitespace_cnt": _MAX_WHITESPACE}
    whole = {"type": "structural_tag", "format": {"type": "json_schema"} | spec}
    text = str(xgrammar.Grammar.from_structural_tag(json.dumps(whole, ensure_ascii=False)))
    terminals = dict(_PLACEHOLDER.findall(text))
    text = _QUOTED_RULE.sub(lambda use: terminals.get(use[1], use[0]), _PLACEHOLDER.sub("", text))
    text = re.sub(r"^root ::= .*", "", _without_doubled_spaces(text), flags=re.M)
    options = (
        f"{json.dumps(p, ensure_ascii=False)} root_case_{i}" for i, p in enumerate(tag["prefixes"])
    )
    rules = {"root": " | ".join(options), ANY_TEXT_RULE: _ANY_TEXT}
    rules |= tag.get("rules", {})  # XML calls bring their own root, which uses the `root_case`s.
    for name, (fields, low, high) in tag.get("texts", {}).items():
        rules[name] = bounded_text(Text(*fields), low, high, rules)
    # It has its own rule, or each run would need a separate mask for it.
    rules["json_escaped"] = _ESCAPED
    for name in sorted({*terminals.values()}):
        rule = tag["terminals"][name]
        if isinstance(rule, str):
            rules[name] = _LAST_CLASS.sub(lambda found: _shared_rule(found[0], rules), rule)
        else:
            rules[name] = rf'"\"" {bounded_text(_STRING, rule[0], rule[1], rules)}'
    return text + "".join(f"\n{name} ::= {body}" for name, body in rules.items())


def _without_doubled_spaces(rules: str) -> str:
    """Removes the second whitespace rule that xgrammar puts after a comma.

    This happens in objects whose property names follow a pattern or a schema.
    """
    spaced = set(_SPACED_RULE.findall(rules))
    return _AFTER_COMMA.sub(lambda use: f'"," {use[1]}' if use[1] in spaced else use[0], rules)


def _shared_rule(body: str, rules: dict[str, str]) -> str:
    """Gives equal rule bodies one shared rule, and returns its name.

    The mask for a character class before free text is slow to compute, and the trie nodes of
    `other_than_rule` repeat the same few classes.
    """
    name = f"json_rest_{hashlib.sha256(body.encode()).hexdigest()[:32]}"
    rules[name] = body
    return name
