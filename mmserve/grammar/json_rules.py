"""Converts a `SchemaSet` to EBNF. xgrammar does the structure, and our rules the terminals."""

import hashlib
import json
import re
from collections.abc import Iterator
from typing import Any

import xgrammar

from mmserve.grammar.pattern import ANY_TEXT_RULE

_MAX_WHITESPACE = 16
_CHARACTER = r"[^\"\\\0-\x1f\ud800-\udfff]"  # xgrammar counts only a negated class quickly.
_ESCAPED = r"[\"\\/bfnrt]"
_ANY_TEXT = rf'"\"" | {_CHARACTER} {ANY_TEXT_RULE} | "\\" {_ESCAPED} {ANY_TEXT_RULE}'
_EXACT_BITS = 5  # String lengths below 2**5 are counted exactly.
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
    # It has its own rule, or each run would need a separate mask for it.
    rules["json_escaped"] = _ESCAPED
    for name in sorted({*terminals.values()}):
        rule = tag["terminals"][name]
        if isinstance(rule, str):
            rules[name] = _LAST_CLASS.sub(lambda found: _shared_rule(found[0], rules), rule)
        else:
            rules[name] = rf'"\"" {_bounded_string(rule[0], rule[1], rules)}'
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


def _bounded_string(min_length: int, max_length: int | None, rules: dict[str, str]) -> str:
    """Adds the rules for a string of bounded length after its opening quote, and names the first.

    xgrammar counts only runs of unescaped characters quickly. So each rule matches one run, and an
    escape after it leads to the rule for the remaining length. That length is rounded, to keep the
    number of rules small.
    """
    pending = [(min_length, max_length)]
    for low, high in pending:  # The list grows during the loop.
        if (name := _name(low, high)) in rules or name == ANY_TEXT_RULE:
            continue
        options = [rf'{_run(low, high)} "\""']
        for min_run, max_run, remaining in _runs_before_an_escape(low, high):
            rules[run := f"json_run_{min_run}_{max_run}"] = (
                rf'{_run(min_run, max_run)} "\\" json_escaped'
            )
            options.append(f"{run} {_name(*remaining)}")
            pending.append(remaining)
        rules[name] = " | ".join(options)
    return _name(min_length, max_length)


def _runs_before_an_escape(
    low: int, high: int | None
) -> Iterator[tuple[int, int | None, tuple[int, int | None]]]:
    """Yields each run's minimum and maximum length, and the length bounds after its escape."""
    is_exact = (low if high is None else high) < 2**_EXACT_BITS
    if high is None:
        for size in range(low - 1) if is_exact else ():
            yield size, size, (low - size - 1, None)
        if not is_exact:
            yield 0, low - 2, (low, None)
        yield max(low - 1, 0), None, (0, None)
        return
    min_run = 0
    while min_run < high:
        step = 1 << max(high.bit_length() - _EXACT_BITS, 0)
        # Each run that is still possible slows the masks.
        slack = 0 if is_exact else min_run // 4
        remaining = max(high - min_run - 1 - slack, 0) // step * step
        max_run = high - remaining - 1
        # With rounded lengths, a single run has to reach the minimum length.
        missing = max(low - min_run - 1, 0) if is_exact else low
        if min_run < low - 1 and missing <= remaining:
            yield min_run, min(max_run, low - 2), (missing, remaining)
        if max_run >= low - 1:
            yield max(min_run, low - 1), max_run, (0, remaining)
        min_run = max_run + 1


def _run(min_run: int, max_run: int | None) -> str:
    return (
        '""' if max_run == 0 else f"{_CHARACTER}{{{min_run},{'' if max_run is None else max_run}}}"
    )


def _name(low: int, high: int | None) -> str:
    return ANY_TEXT_RULE if (low, high) == (0, None) else f"json_text_{low}_{high}"
