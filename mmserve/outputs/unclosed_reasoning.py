"""Finds the XML calls in reasoning that the model never closed."""

from mmserve.outputs import xml_call
from mmserve.outputs.scanner import NOT_A_TAG, SPACES, Reading, Scanner
from mmserve.reply_format import XML, ReplyFormat


def read_head(text: Scanner, form: ReplyFormat, read: list[str]) -> Reading[str | None]:
    """Returns the function's name, if a call that would count starts here."""
    # Within a line a model only mentions a call, but a grammar takes it for one anywhere.
    if form.calls != XML or not (text.starts_line or form.calls_are_constrained):
        return None
    # A grammar does not check reasoning. It lets an answer end there only if it can take the
    # <think> for plain text, and then it has checked the calls.
    if form.calls_are_constrained and not (form.thinking == "optional" and form.calls_follow_text):
        return None
    return (yield from xml_call.read_head(text, form.function_names, read))


def split(
    held: str, form: ReplyFormat, is_whole: bool
) -> Reading[tuple[str, list[tuple[str, str]]]]:
    """Returns what stays reasoning, and the name and arguments of each complete call."""
    if form.calls_are_constrained and not is_whole:  # The grammar did not approve this end.
        return held, []
    text = Scanner()
    text.append(held, is_last=True, is_whole=is_whole)
    reasoning: list[str] = []
    calls: list[tuple[str, str]] = []
    while (yield from text.read_while(NOT_A_TAG, reasoning)):
        first = start = text.position
        name = yield from read_head(text, form, [])
        while name is not None:
            arguments: list[str] = []
            reader = xml_call.ArgumentsReader(
                text, form.types[name], form.calls_are_constrained, arguments, []
            )
            if not (yield from reader.read()):
                break
            calls.append((name, "".join(arguments)))
            yield from text.read_while(SPACES, [])
            start = text.position
            if reader.may_go_on:
                name = yield from xml_call.read_function(text, form.function_names, [])
            else:
                name = yield from xml_call.read_head(text, form.function_names, [])
        reasoning.append(held[start : text.position] if text.position > first else text.take(1))
    return "".join(reasoning), calls
