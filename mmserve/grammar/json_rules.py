"""From a `SchemaSet` to EBNF: xgrammar converts the structure, and our rules fill in the rest."""

import hashlib
import json
import re
from collections.abc import Iterator
from typing import Any

import xgrammar

from mmserve.grammar.pattern import ANY_TEXT_RULE

_MAX_WHITESPACE = 16
_CHARACTER = r"[^\"\\\0-\x1f\ud800-\udfff]"  # only a negated class is counted quickly
_ESCAPED = r"[\"\\/bfnrt]"
_ANY_TEXT = rf'"\"" | {_CHARACTER} {ANY_TEXT_RULE} | "\\" {_ESCAPED} {ANY_TEXT_RULE}'
_EXACT_BITS = 5  # lengths below 32 are counted exactly
_PLACEHOLDER = re.compile(r'^(\S+) ::= Regex\("(terminal_\w+)", json_string=true\).*\n', re.M)
_QUOTED_RULE = re.compile(r'"\\"" (\w+) "\\""')
_LAST_CLASS = re.compile(rf"\[[\w\\-]+\] {ANY_TEXT_RULE}")
_SPACES = r"whitespace\w*\{0, \d+\} "
_SPACED_RULE = re.compile(rf"^(\S+) ::= \(\({_SPACES}", re.M)
_AFTER_COMMA = re.compile(rf'"," {_SPACES}(\w+)')


def json_ebnf(tag: dict[str, Any]) -> str:
    """All the schemas are converted at once, so that the masks of their strings are made once."""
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
    rules["json_escaped"] = _ESCAPED  # a rule of its own, or each run would need a mask for it
    for name in sorted({*terminals.values()}):
        rule = tag["terminals"][name]
        if isinstance(rule, str):
            rules[name] = _LAST_CLASS.sub(lambda found: _shared(found[0], rules), rule)
        else:
            rules[name] = rf'"\"" {_counted(rule[0], rule[1], rules)}'
    return text + "".join(f"\n{name} ::= {body}" for name, body in rules.items())


def _without_doubled_spaces(rules: str) -> str:
    """Where a pattern or a schema governs an object's names, whitespace follows a comma twice."""
    spaced = set(_SPACED_RULE.findall(rules))
    return _AFTER_COMMA.sub(lambda use: f'"," {use[1]}' if use[1] in spaced else use[0], rules)


def _shared(body: str, rules: dict[str, str]) -> str:
    """A class before free text needs a mask that is slow to make, and tries repeat the same few."""
    name = f"json_rest_{hashlib.sha256(body.encode()).hexdigest()[:32]}"
    rules[name] = body
    return name


def _counted(shortest: int, longest: int | None, rules: dict[str, str]) -> str:
    """Adds the rules for the rest of a string with a length in these bounds, and names the first.

    xgrammar counts only runs of plain characters quickly. So a rule is one run, and the escape
    after it leads to the rule for the length that is left. To keep the rules few, that is rounded.
    """
    pending = [(shortest, longest)]
    for low, high in pending:  # which grows meanwhile
        if (name := _name(low, high)) in rules or name == ANY_TEXT_RULE:
            continue
        options = [rf'{_run(low, high)} "\""']
        for least, most, left in _runs_before_an_escape(low, high):
            rules[run := f"json_run_{least}_{most}"] = rf'{_run(least, most)} "\\" json_escaped'
            options.append(f"{run} {_name(*left)}")
            pending.append(left)
        rules[name] = " | ".join(options)
    return _name(shortest, longest)


def _runs_before_an_escape(
    low: int, high: int | None
) -> Iterator[tuple[int, int | None, tuple[int, int | None]]]:
    """The least and most characters of each run, and the bounds on what follows its escape."""
    is_exact = (low if high is None else high) < 2**_EXACT_BITS
    if high is None:
        for size in range(low - 1) if is_exact else ():
            yield size, size, (low - size - 1, None)
        if not is_exact:
            yield 0, low - 2, (low, None)
        yield max(low - 1, 0), None, (0, None)
        return
    least = 0
    while least < high:
        step = 1 << max(high.bit_length() - _EXACT_BITS, 0)
        slack = 0 if is_exact else least // 4  # masks slow down with each run that is open
        left = max(high - least - 1 - slack, 0) // step * step
        most = high - left - 1
        # Where it is not exact, one of the runs has to reach the least length by itself.
        missing = max(low - least - 1, 0) if is_exact else low
        if least < low - 1 and missing <= left:
            yield least, min(most, low - 2), (missing, left)
        if most >= low - 1:
            yield max(least, low - 1), most, (0, left)
        least = most + 1


def _run(least: int, most: int | None) -> str:
    return '""' if most == 0 else f"{_CHARACTER}{{{least},{'' if most is None else most}}}"


def _name(low: int, high: int | None) -> str:
    return ANY_TEXT_RULE if (low, high) == (0, None) else f"json_text_{low}_{high}"
