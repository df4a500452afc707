"""Reads a tool call in Qwen3.5's XML format, and writes its arguments as JSON while it arrives."""

import json
import re
from collections.abc import Collection

from mmserve.outputs.scanner import SPACES, Reading, Scanner
from mmserve.outputs.xml_value import ValueWriter
from mmserve.reply_format import XML, ParameterTypes, ValueTypes

_FUNCTION, _FUNCTION_END = "<function=", "</function>"
_PARAMETER, _PARAMETER_END = "<parameter=", "</parameter>"
_LINE, _NAME, _PLAIN_TEXT = re.compile(r"[^\n]*"), re.compile(r"[^\n>]*"), re.compile(r"[^\n<]*")
# Only the tag after it tells a </parameter> within a line from one in a value that holds XML.
_AFTER_VALUE = (_PARAMETER, _FUNCTION_END, XML.closing)


def read_head(text: Scanner, names: Collection[str], read: list[str]) -> Reading[str | None]:
    """Returns the name of the function, if a call to one of `names` starts here."""
    if not (yield from text.skip(XML.opening)):
        return None
    read.append(XML.opening)
    yield from text.read_while(SPACES, read)
    return (yield from read_function(text, names, read))


def read_function(text: Scanner, names: Collection[str], read: list[str]) -> Reading[str | None]:
    """Returns the name in a function's tag, if the tag of one of `names` starts here."""
    name = yield from text.peek_name(_FUNCTION, ">")
    if name not in names:
        return None
    read.append(text.take(len(f"{_FUNCTION}{name}>")))
    return name


class ArgumentsReader:
    """Reads one call from after its head. It appends to `arguments` and `content`.

    Under a grammar it reads the format exactly, since anything else in a value is that value's
    text. Otherwise it forgives the slips that models make with closing tags.
    """

    def __init__(
        self,
        text: Scanner,
        types: ParameterTypes,
        is_constrained: bool,
        arguments: list[str],
        content: list[str],
    ) -> None:
        self._text, self._types, self._is_constrained = text, types, is_constrained
        self._arguments, self._content = arguments, content
        self._given: set[str] = set()
        self.may_go_on = False  # The function has ended, but its <tool_call> has not.

    def read(self) -> Reading[bool]:
        """Returns whether the call is complete.

        The JSON of one that breaks off stays open, so that no client runs it with a part missing.
        """
        text = self._text
        self._arguments.append("{")
        while True:
            yield from text.read_while(SPACES, [])
            if not (yield from text.skip(_PARAMETER)):
                break
            if (name := (yield from self._read_name())) is None:
                return False
            comma = ", " if self._given else ""
            self._arguments.append(f"{comma}{json.dumps(name, ensure_ascii=False)}: ")
            self._given.add(name)
            if not (yield from self._read_value(name)):
                return False
        is_complete = yield from text.skip(_FUNCTION_END)
        if self._given and not (is_complete or self._is_constrained):
            is_complete = yield from text.peek_end()
        yield from text.read_while(SPACES, [])
        is_closed = yield from text.skip(XML.closing)
        self.may_go_on = is_complete and not is_closed
        is_complete |= is_closed
        for tag in _AFTER_VALUE:
            yield from text.peek(tag)
            text.skip_unfinished(tag)
        self._arguments.append("}" * is_complete)
        return is_complete

    def _read_name(self) -> Reading[str | None]:
        read: list[str] = []
        following = yield from self._text.read_while(_LINE if self._is_constrained else _NAME, read)
        name = "".join(read)
        if not following:
            return None
        if self._is_constrained:  # A declared name may hold ">".
            name = name.removesuffix(">")
        elif not (yield from self._text.skip(">")):
            self._content.append(_PARAMETER + name)
            return None
        yield from self._text.skip("\n")
        return name

    def _read_value(self, name: str) -> Reading[bool]:
        allowed = self._types.of(name)
        value = ValueWriter(allowed, self._types.are_enforced, self._arguments)
        while True:
            value.add(self._text.take_match(_PLAIN_TEXT))
            if (yield from self._skip_value_end(allowed)):
                value.close()
                return True
            if not (character := (yield from self._text.read_character())):
                value.break_off()
                return False
            value.add(character)

    def _skip_value_end(self, allowed: ValueTypes) -> Reading[bool]:
        text = self._text
        if (yield from text.skip(XML.value_end)):
            return True
        if self._is_constrained:
            return allowed.ends_in_line and (yield from text.skip(_PARAMETER_END))
        if (yield from self._peek_inline_end()):
            return (yield from text.skip(_PARAMETER_END))
        # The model may have left out </parameter>.
        name = yield from text.peek_name(f"\n{_PARAMETER}", ">")
        is_next = name in self._types.declared and name not in self._given
        return is_next or (yield from text.peek(f"\n{XML.tail}"))

    def _peek_inline_end(self) -> Reading[bool]:
        if (gap := (yield from self._text.peek_gap(_PARAMETER_END))) is None:
            return False
        for tag in _AFTER_VALUE:
            if (yield from self._text.peek(_PARAMETER_END + gap + tag)):
                return True
        return (yield from self._text.peek_end(len(_PARAMETER_END + gap)))
