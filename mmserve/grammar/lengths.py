"""EBNF for text of a bounded length, in which a few characters need escapes."""

from collections.abc import Iterator
from dataclasses import dataclass

_EXACT_BITS = 5  # Lengths below 2**5 are counted exactly.


@dataclass(frozen=True)
class Text:
    """How a kind of text is written. The fields after `prefix` are EBNF."""

    prefix: str  # Of its rules' names. PREFIX_text must match any text and the closing.
    character: str  # xgrammar counts only a negated class quickly.
    escape: str  # It starts with a literal that is not in that class, as the closing does.
    closing: str
    longest_escape: int = 1  # In characters of the text.


def bounded_text(text: Text, min_length: int, max_length: int | None, rules: dict[str, str]) -> str:
    """Adds the rules for a text of bounded length and its closing, and names the first.

    xgrammar counts only runs of unescaped characters quickly. So each rule matches one run, and an
    escape after it leads to the rule for the remaining length. That length is rounded, to keep the
    number of rules small.
    """
    pending = [(min_length, max_length)]
    for low, high in pending:  # The list grows during the loop.
        if (name := _name(text, low, high)) in rules or (low, high) == (0, None):
            continue
        options = [f"{counted(text.character, low, high)} {text.closing}"]
        room = high and max(high - text.longest_escape + 1, 0)
        for min_run, max_run, remaining in _runs_before_an_escape(low, room):
            rules[run := f"{text.prefix}_run_{min_run}_{max_run}"] = (
                f"{counted(text.character, min_run, max_run)} {text.escape}"
            )
            options.append(f"{run} {_name(text, *remaining)}")
            pending.append(remaining)
        rules[name] = " | ".join(options)
    return _name(text, min_length, max_length)


def counted(character: str, low: int, high: int | None) -> str:
    return '""' if high == 0 else f"{character}{{{low},{'' if high is None else high}}}"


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


def _name(text: Text, low: int, high: int | None) -> str:
    return f"{text.prefix}_text" + ("" if (low, high) == (0, None) else f"_{low}_{high}")
