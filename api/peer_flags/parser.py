"""A command's parser that also takes the table's flags, abbreviations and a config file.

Our own flags are still read by argparse. The table's are applied to its result.
"""

import argparse
import json
import logging
import textwrap
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from mmserve.config import ConfigError, EngineOptions

from .checks import Mismatch, ServedModel
from .config_file import read_config_file
from .rules import Flag, FlagError, Note, OwnValue, Setting, read_object
from .words import HELP_FLAG, PRINTING_FLAGS, Given, Vocabulary, split

logger = logging.getLogger("mmserve")


class PrintAction(argparse.Action):
    """Like argparse's `version`, but the text is made only when it is asked for."""

    def __init__(self, option_strings: list[str], dest: str, text: Callable[[], str], help: str):
        super().__init__(option_strings, dest, nargs=0, default=argparse.SUPPRESS, help=help)
        self._text = text

    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> None:
        print(self._text())
        parser.exit()


@dataclass
class _Source:
    """What the config file, or the command line, asks for."""

    own_words: list[str] = field(default_factory=list)
    own_flags: dict[str, str] = field(default_factory=dict)  # by the option that each sets
    settings: list[Setting] = field(default_factory=list)
    notes: list[Note] = field(default_factory=list)


class CommandParser(argparse.ArgumentParser):
    """It is a plain ArgumentParser until `add_peer_flags` is called."""

    _table: Sequence[Flag] = ()

    def add_peer_flags(self, table: Sequence[Flag]) -> None:
        self._table = table
        self.add_argument(
            "--config", metavar="FILE", help="a YAML file of flags; the command line wins"
        )
        self.add_argument(
            HELP_FLAG,
            action=PrintAction,
            text=lambda: "\n".join(_help_lines(table)),
            help="show what becomes of vLLM's and SGLang's flags, and exit",
        )

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        if not self._table:
            return super().parse_known_args(args, namespace)
        for word in args[: args.index("--")] if "--" in args else args:
            if (name := word.partition("=")[0]) in PRINTING_FLAGS:  # vLLM has --help=all
                return super().parse_known_args([name])
        try:
            return self._parse(args, namespace)
        except FlagError as error:
            self.exit(2, f"{self.prog}: error: {error}\n")

    def _parse(self, words: list[str], namespace: Any) -> tuple[argparse.Namespace, list[str]]:
        vocabulary = Vocabulary(self._option_string_actions, self._table)
        typed, positionals = split(words, vocabulary)
        file = _apply_config_file(typed, vocabulary)
        if not (positionals or any(setting.option == "model" for setting in file.settings)):
            positionals = _take_back_model(typed, vocabulary)
        line = _apply(typed, vocabulary)
        line.settings += [Setting("MODEL", "model", model) for model in positionals[:1]]
        models = [s.value for s in file.settings + line.settings if s.option == "model"]
        # The file's flags come first, since argparse keeps the last value.
        own_words = [*file.own_words, *line.own_words, "--", *models[:1]]
        args, _ = super().parse_known_args(own_words, namespace)

        for source in (file, line):
            for option, flag in source.own_flags.items():
                if source is line or option not in line.own_flags:
                    source.settings.append(Setting(flag, option, getattr(args, option)))
        vars(args).update(_combine([file.settings, line.settings]))
        args.notes = file.notes + line.notes
        return args, positionals[1:]


def report_notes(notes: Sequence[Note], options: EngineOptions) -> None:
    """Logs a line for each flag that sets nothing, or raises ConfigError if it does not fit."""
    model, reasons = ServedModel(options), []
    logger.addFilter(_drop)  # The server reads the checkpoint again, and logs what it finds.
    try:
        for note in notes:
            try:
                reasons.append(note.explain(model))
            except Mismatch as error:
                raise ConfigError(f"{note.flag}: {error}") from None
    finally:
        logger.removeFilter(_drop)
    for note, reason in zip(notes, reasons, strict=True):
        logger.info("%s has no effect: %s", note.flag, reason)


def _drop(_: logging.LogRecord) -> bool:
    return False


def _apply_config_file(typed: list[Given], vocabulary: Vocabulary) -> _Source:
    paths = [flag.values[0] for flag in typed if flag.name == "--config"]
    if len(paths) > 1:
        raise FlagError("argument --config: only one file can be given")
    overridden = {vocabulary.positive(flag.name) for flag in typed}
    try:
        saved = read_config_file(paths[0], vocabulary) if paths else []
        for flag in typed:
            for base in saved:
                if flag.is_partial and base.name == flag.name:
                    objects = (read_object(flag.name, each.values[0]) for each in (base, flag))
                    flag.values = [json.dumps(_merged(*objects))]
        kept = [flag for flag in saved if vocabulary.positive(flag.name) not in overridden]
        return _apply(kept, vocabulary)
    except FlagError as error:
        raise FlagError(f"in {paths[0]}: {error}") from None


def _take_back_model(flags: list[Given], vocabulary: Vocabulary) -> list[str]:
    """In `--served-model-name NAME MODEL`, the flag's last value is the model."""
    if any(flag.name in ("--model", "--model-path") for flag in flags):
        return []
    both = vocabulary.own.keys() & vocabulary.peers.keys()
    lists = [flag for flag in flags if len(flag.values) > 1 and flag.name in both]
    # A guess could take a second API key for the model's name, which is logged and sent to the hub.
    if len(lists) > 1 or any(flag.name == "--api-key" and flag.values[2:] for flag in lists):
        raise FlagError(f"{lists[-1].name} has several values, so put MODEL before the flags")
    return [flag.values.pop() for flag in lists]


def _apply(flags: list[Given], vocabulary: Vocabulary) -> _Source:
    source = _Source()

    def pass_on(name: str, values: list[str]) -> None:
        action = vocabulary.own[name]
        source.own_flags[action.dest] = name
        # With "=", a value may start with a dash.
        source.own_words += [f"{name}={value}" for value in values] or [name]

    # As in argparse, a flag's last use counts.
    last = {vocabulary.positive(given.name): given for given in flags}
    for given in flags:
        name, values = given.name, given.values
        if switch := vocabulary.negated.get(name):
            rule, text = switch.off_rule, ""
        elif flag := vocabulary.peers.get(name):
            rule, text = flag.rule, json.dumps(values) if flag.nargs == "+" else "".join(values)
        else:
            pass_on(name, values)
            continue
        for effect in rule.apply(name, text) if given is last[vocabulary.positive(name)] else ():
            if isinstance(effect, OwnValue):
                pass_on(name, [effect.text])
            elif isinstance(effect, Setting):
                source.settings.append(effect)
            else:
                source.notes.append(effect)
    return source


def _combine(sources: list[list[Setting]]) -> dict[str, Any]:
    """A later source wins, and within one the flags must agree. Objects are merged by key."""
    weak = [[setting] for settings in sources for setting in settings if setting.is_weak]
    strong = [[setting for setting in settings if not setting.is_weak] for settings in sources]
    values: dict[str, Any] = {}
    for settings in weak + strong:
        earlier = defaultdict[str, list[Setting]](list)
        for setting in settings:
            for other in earlier[setting.option]:
                if _merged(other.value, setting.value) != _merged(setting.value, other.value):
                    raise FlagError(
                        f"{other.flag} and {setting.flag} disagree: they make {setting.option} "
                        f"{other.value!r} and {setting.value!r}"
                    )
            earlier[setting.option].append(setting)
            values[setting.option] = _merged(values.get(setting.option), setting.value)
    return values


def _merged(old: Any, new: Any) -> Any:
    if isinstance(old, dict) and isinstance(new, dict):
        return old | {key: _merged(old.get(key), value) for key, value in new.items()}
    return new


def _help_lines(table: Sequence[Flag]) -> Iterator[str]:
    yield "vLLM's and SGLang's flags. Those that mmserve has under the same name are in --help."
    yield "An accepted flag changes no answer, and gets one line in the log."
    for flag in table:
        yield ""
        yield textwrap.fill(flag.names, 100, break_on_hyphens=False)
        for line in flag.rule.describe():
            yield textwrap.fill(
                f"    {line}", 100, break_on_hyphens=False, subsequent_indent=" " * 8
            )
