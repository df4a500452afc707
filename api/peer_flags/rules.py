"""What an entry of the table can do with a flag, and how it describes that in the help."""

import json
from abc import ABC, abstractmethod
from argparse import ArgumentTypeError
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar

from ..flag_values import json_object
from .checks import ServedModel


class FlagError(ValueError):
    """The command line or the config file cannot be used. The message names the flag."""


@dataclass(frozen=True)
class Setting:
    """A value for one of our options. A weak one gives way to any other."""

    flag: str
    option: str
    value: Any
    is_weak: bool = False


@dataclass(frozen=True)
class OwnValue:
    """The flag is ours too, and argparse is to read this value."""

    text: str


@dataclass(frozen=True)
class Note:
    """The log line for a flag that sets nothing. `explain` may raise Mismatch to refuse it."""

    flag: str
    explain: Callable[[ServedModel], str]


Effect = Setting | OwnValue | Note


class Rule(ABC):
    @abstractmethod
    def apply(self, flag: str, text: str) -> Iterator[Effect]:
        """`flag` is for messages. `text` is empty for a switch, and JSON for several values."""

    @abstractmethod
    def describe(self) -> Iterator[str]:
        """The lines for the help."""


class Ours(Rule):
    def apply(self, flag: str, text: str) -> Iterator[Effect]:
        yield OwnValue(text)

    def describe(self) -> Iterator[str]:
        yield "as in --help"


@dataclass(frozen=True)
class Maps(Rule):
    """The value goes to one of our options. `also` has fixed values for others."""

    option: str
    read: Callable[[str], Any] = str
    also: Mapping[str, Any] = field(default_factory=dict)
    is_weak: bool = False

    def apply(self, flag: str, text: str) -> Iterator[Effect]:
        try:
            value = self.read(text)
        except (ArgumentTypeError, ValueError) as error:
            raise FlagError(f"argument {flag}: {error}") from None
        yield Setting(flag, self.option, value, self.is_weak)
        yield from Sets(self.also).apply(flag, text)

    def describe(self) -> Iterator[str]:
        others = "".join(f", and {line}" for line in Sets(self.also).describe() if self.also)
        name = "MODEL" if self.option == "model" else _flag_for(self.option)
        yield f"sets {name}{others}" + ", unless another flag does" * self.is_weak


@dataclass(frozen=True)
class Sets(Rule):
    """The flag stands for fixed values of our options."""

    values: Mapping[str, Any]
    is_weak: bool = False

    def apply(self, flag: str, text: str) -> Iterator[Effect]:
        for option, value in self.values.items():
            yield Setting(flag, option, value, self.is_weak)

    def describe(self) -> Iterator[str]:
        yield "means " + " ".join(_as_typed(*item) for item in self.values.items())


@dataclass(frozen=True)
class Accepted(Rule):
    """Only for a flag that asks for what we always do, or that changes no answer."""

    reason: str

    def apply(self, flag: str, text: str) -> Iterator[Effect]:
        yield Note(flag, lambda _: self.reason)

    def describe(self) -> Iterator[str]:
        yield f"accepted: {self.reason}"


@dataclass(frozen=True)
class Checked(Rule):
    """Accepted or refused at start, by one of the functions in `checks.py`."""

    description: str
    check: Callable[[ServedModel, str], str]

    def apply(self, flag: str, text: str) -> Iterator[Effect]:
        yield Note(flag, lambda model: self.check(model, text))

    def describe(self) -> Iterator[str]:
        yield self.description


@dataclass(frozen=True)
class Refused(Rule):
    instead: str

    def apply(self, flag: str, text: str) -> Iterator[Effect]:
        raise FlagError(f"{flag} is not supported: {self.instead}")

    def describe(self) -> Iterator[str]:
        yield f"refused: {self.instead}"


@dataclass(frozen=True)
class ByValue(Rule):
    """Each key is values in lower case, with spaces between."""

    rules: Mapping[str, Rule]
    otherwise: Rule

    def apply(self, flag: str, text: str) -> Iterator[Effect]:
        for values, rule in self.rules.items():
            if text.strip().lower() in values.split():
                return rule.apply(f"{flag} {text}", text)
        is_refused = isinstance(self.otherwise, Refused)
        return self.otherwise.apply(f"{flag} {text}" if is_refused else flag, text)

    def describe(self) -> Iterator[str]:
        return _labelled({**self.rules, "other": self.otherwise})


@dataclass(frozen=True)
class ByKey(Rule):
    """For a JSON object. Each key is names, with spaces between, and any other name is refused.

    A value that is not an object belongs to `bare_key`, if there is one.
    """

    rules: Mapping[str, Rule]
    bare_key: str = ""

    def apply(self, flag: str, text: str) -> Iterator[Effect]:
        rules = {name: rule for names, rule in self.rules.items() for name in names.split()}
        if self.bare_key and not text.startswith("{"):
            yield from rules[self.bare_key].apply(flag, text)
            return
        unknown = Refused(f"the keys here are {', '.join(rules)}")
        for name, value in read_object(flag, text).items():
            if value not in (None, {}):
                yield from rules.get(name, unknown).apply(f"{flag}.{name}", as_text(value))

    def describe(self) -> Iterator[str]:
        return _labelled({"." + " .".join(k.split()): rule for k, rule in self.rules.items()})


@dataclass(frozen=True)
class AfterFirst(Rule):
    """For a flag of ours that takes several values in vLLM. `rest` gets all but the first."""

    rest: Rule

    def apply(self, flag: str, text: str) -> Iterator[Effect]:
        first, *others = json.loads(text)
        yield OwnValue(first)
        if others:
            yield from self.rest.apply(f"{flag} with several values", json.dumps(others))

    def describe(self) -> Iterator[str]:
        return _labelled({"the first value": Ours(), "the others": self.rest})


@dataclass(frozen=True)
class Flag:
    """An entry of the table. If one of `names` is also a flag of ours, it comes first."""

    nargs: ClassVar[int | str] = 1  # as argparse counts values
    names: str  # with spaces between
    rule: Rule


class Json(Flag):
    """Its value is an object, whose keys may also be set one by one: `--flag.key VALUE`."""


class Several(Flag):
    nargs = "+"


class Switch(Flag):
    nargs = 0

    @property
    def off_rule(self) -> Rule:
        """For the --no- form."""
        is_accepted = isinstance(self.rule, Accepted)
        return self.rule if is_accepted else Accepted("that is the default here")


def read_object(flag: str, text: str) -> dict[str, Any]:
    """JSON, or the image=4,video=0 that older releases of vLLM take."""
    pairs = [pair.partition("=") for pair in text.split(",")]
    if all(name.strip().isidentifier() and value for name, _, value in pairs):
        return {name.strip(): value for name, _, value in pairs}
    try:
        return json_object(text)
    except ArgumentTypeError as error:
        raise FlagError(f"argument {flag}: {error}") from None


def as_text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, default=str)


def _labelled(rules: Mapping[str, Rule]) -> Iterator[str]:
    for label, rule in rules.items():
        lines = list(rule.describe())
        if len(lines) == 1:
            yield f"{label} -> {lines[0]}"
        else:
            yield label
            yield from (f"  {line}" for line in lines)


def _flag_for(option: str) -> str:
    return "--" + option.replace("_", "-")


def _as_typed(option: str, value: Any) -> str:
    if isinstance(value, bool):
        return _flag_for(option if value else f"no_{option}")
    return f"no {_flag_for(option)}" if value is None else f"{_flag_for(option)} {as_text(value)}"
