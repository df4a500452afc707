"""Splits a command line into flags and their values, with each flag under its full name."""

import difflib
import json
import re
from argparse import Action, ArgumentTypeError
from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from ..flag_values import size
from .rules import Flag, FlagError, Json, Switch, read_object

HELP_FLAG = "--help-peers"
PRINTING_FLAGS = ("-h", "--help", HELP_FLAG, "--version")  # Each prints something and exits.


@dataclass
class Given:
    name: str
    values: list[str]
    is_partial: bool = False  # It sets only some keys of a JSON object.


class Vocabulary:
    """The flags that one command takes: its own, and the table's."""

    def __init__(self, own: Mapping[str, Action], table: Sequence[Flag]) -> None:
        self.own = own
        self.peers = {name: flag for flag in table for name in flag.names.split()}
        self.negated = {
            f"--no-{name[2:]}": flag
            for name, flag in self.peers.items()
            if isinstance(flag, Switch) and name.startswith("--")
        }
        self._names = [*dict.fromkeys([*own, *self.peers, *self.negated])]

    def __contains__(self, name: str) -> bool:
        return name in self._names

    def full_name(self, typed: str) -> str:
        """An exact name wins. Otherwise it must abbreviate one flag, under any of its names."""
        name = typed.replace("_", "-")
        matches = [name] if name in self else []
        if not matches and name.startswith("--"):
            matches = [known for known in self._names if known.startswith(name)]
        if not matches:
            close = difflib.get_close_matches(name, self._names, n=1, cutoff=0.75)
            hint = f"Did you mean {close[0]}? " if close else ""
            raise FlagError(
                f"unrecognized arguments: {typed}. {hint}--help lists our flags, and {HELP_FLAG} "
                "those that we take from vLLM and SGLang"
            )
        if len({id(self.peers[m]) if m in self.peers else m for m in matches}) > 1:
            raise FlagError(f"{typed} is ambiguous: it could be {', '.join(sorted(matches))}")
        first = self.peers[matches[0]].names.split()[0] if matches[0] in self.peers else ""
        return first if first in self.own else matches[0]  # -q is our --quantization

    def positive(self, name: str) -> str:
        """A switch of the table and its --no- form are one flag."""
        return "--" + name.removeprefix("--no-") if name in self.negated else name

    def opposite(self, switch: str) -> str:
        if flag := self.peers.get(switch):
            switch = flag.names.split()[0]  # A short name has no --no- form.
        return "--" + switch[5:] if switch.startswith("--no-") else "--no-" + switch[2:]

    def nargs(self, name: str) -> int | str:
        if flag := self.peers.get(name) or self.negated.get(name):
            return flag.nargs
        nargs = self.own[name].nargs
        return 1 if nargs is None else nargs

    def takes_keys(self, name: str) -> bool:
        if name in self.own:
            return self.own[name].metavar == "JSON"
        return isinstance(self.peers.get(name), Json)


def split(words: Sequence[str], vocabulary: Vocabulary) -> tuple[list[Given], list[str]]:
    """Returns the flags, and the words that belong to none."""

    def is_flag(word: str) -> bool:
        if " " in word and word.startswith("--"):  # It is a text, unless it starts with a flag.
            with suppress(FlagError):
                return bool(vocabulary.full_name(re.split("[=.]", word)[0]))
            return False
        return bool(re.match(r"--?[A-Za-z][^\s=]*(=|$)|--$", word)) or word[:2] in vocabulary.own

    rest, flags, positionals = deque(words), list[Given](), list[str]()
    while rest:
        word = rest.popleft()
        if word == "--":
            return flags, positionals + list(rest)
        if not is_flag(word):
            positionals.append(word)
            continue
        typed, equals, attached = word.partition("=")
        typed, *keys = typed.split(".")
        if typed not in vocabulary and word[:2] in vocabulary:  # such as -O3
            typed, keys, equals, attached = word[:2], [], "=", word[2:]
        name = vocabulary.full_name(typed)
        nargs = 1 if keys else vocabulary.nargs(name)
        values = [attached] if equals else []
        while not equals and rest and not is_flag(rest[0]) and len(values) != nargs:
            values.append(rest.popleft())
        if bool(values) != bool(nargs):
            raise FlagError(f"argument {name}: " + ("needs a value" if nargs else "takes no value"))
        if keys:
            set_key(flags, name, keys, values[0], vocabulary)
        else:
            flags.append(Given(name, values))
    return flags, positionals


def set_key(
    flags: list[Given], name: str, keys: list[str], text: str, vocabulary: Vocabulary
) -> None:
    """vLLM's `--flag.a.b VALUE`, which sets one key in the flag's JSON object."""
    if not vocabulary.takes_keys(name):
        raise FlagError(f"argument {name}: takes no JSON object, so it has no key {keys[0]!r}")
    if not (given := next((flag for flag in reversed(flags) if flag.name == name), None)):
        flags.append(given := Given(name, ["{}"], is_partial=True))
    whole = inner = read_object(name, given.values[0])
    for key in keys[:-1]:
        if not isinstance(inner := inner.setdefault(key, {}), dict):
            raise FlagError(f"argument {name}: {key!r} is given both a value and keys")
    inner[keys[-1]] = _key_value(text)
    given.values = [json.dumps(whole)]


def _key_value(text: str) -> Any:
    for read in (json.loads, size):
        with suppress(ValueError, ArgumentTypeError):
            return read(text)
    return text
