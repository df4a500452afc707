"""Reads text that arrives in pieces, for parsers that are written as generators."""

import re
from collections.abc import Generator
from typing import TypeVar

_Result = TypeVar("_Result")
Reading = Generator[None, None, _Result]  # It yields whenever it needs more text.

SPACES, NOT_A_TAG = re.compile(r"\s*"), re.compile(r"[^<]*")
_LONGEST_NAME = _LONGEST_GAP = 256


class Scanner:
    """Its readings wait until the text decides them, so no result depends on the pieces' sizes."""

    def __init__(self) -> None:
        self.text, self._position, self._has_ended = "", 0, False
        self._began_line = True
        self.is_whole = False  # The model ended the text itself, so nothing was cut off.

    @property
    def position(self) -> int:
        return self._position

    @property
    def starts_line(self) -> bool:
        return self.text[self._position - 1] == "\n" if self._position else self._began_line

    def append(self, text: str, is_last: bool, is_whole: bool = False) -> None:
        self._began_line = self.starts_line
        self.text, self._position = self.text[self._position :] + text, 0
        self._has_ended, self.is_whole = is_last, is_whole

    def put_back(self, text: str) -> None:
        self.text, self._position = text + self.text[self._position :], 0

    def read_while(self, characters: re.Pattern[str], read: list[str]) -> Reading[str]:
        """Reads while `characters` matches. Returns the next character, or "" at the end."""
        while True:
            read.append(self.take_match(characters))
            if self._position < len(self.text) or self._has_ended:
                return self.text[self._position : self._position + 1]
            yield

    def read_character(self) -> Reading[str]:
        while self._position == len(self.text) and not self._has_ended:
            yield
        return self.take(1)

    def peek(self, literal: str) -> Reading[bool]:
        while (seen := self.text[self._position : self._position + len(literal)]) != literal:
            if self._has_ended or not literal.startswith(seen):
                return False
            yield
        return True

    def peek_name(self, before: str, after: str) -> Reading[str | None]:
        """Returns the name between `before` and the character `after`, if those come next."""
        if not (yield from self.peek(before)):
            return None
        while True:
            start = self._position + len(before)
            name, found, _ = self.text[start : start + _LONGEST_NAME + 1].partition(after)
            if found or self._has_ended or len(name) > _LONGEST_NAME:
                return name if found else None
            yield

    def peek_gap(self, before: str) -> Reading[str | None]:
        """Returns the whitespace after `before`, if that comes next and the gap is not too long."""
        if not (yield from self.peek(before)):
            return None
        while True:
            start = self._position + len(before)
            seen = self.text[start : start + _LONGEST_GAP + 1]
            gap = seen[: len(seen) - len(seen.lstrip())]
            if len(gap) > _LONGEST_GAP:
                return None
            if gap != seen or self._has_ended:
                return gap
            yield

    def peek_end(self, count: int = 0) -> Reading[bool]:
        """Whether the model ends the text itself after `count` more characters."""
        while len(self.text) <= self._position + count and not self._has_ended:
            yield
        return self.is_whole and len(self.text) == self._position + count

    def skip(self, literal: str) -> Reading[bool]:
        if found := (yield from self.peek(literal)):
            self._position += len(literal)
        return found

    def skip_unfinished(self, literal: str) -> None:
        """Skips the start of `literal`, if the text ends there."""
        rest = self.text[self._position : self._position + len(literal)]
        if self._has_ended and len(rest) < len(literal) and literal.startswith(rest):
            self._position += len(rest)

    def take(self, count: int) -> str:
        text = self.text[self._position : self._position + count]
        self._position += len(text)
        return text

    def take_match(self, pattern: re.Pattern[str]) -> str:
        match = pattern.match(self.text, self._position)
        return self.take(len(match[0]) if match else 0)
