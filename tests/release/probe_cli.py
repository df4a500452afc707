"""Observes the `mmserve` command, through its installed entry point."""

import argparse
import contextlib
import importlib.metadata
from unittest import mock

# Each flag's type is recorded as the values that it makes of these.
_SAMPLE_ARGUMENTS = ("3", "0.5", '{"a": 1}', "text")


def run_mmserve(*arguments):
    """Runs the command in this process, which saves importing torch again."""
    entry_point, *_ = importlib.metadata.entry_points(group="console_scripts", name="mmserve")
    with mock.patch("sys.argv", ["mmserve", *map(str, arguments)]):
        entry_point.load()()


def observe_commands():
    """Maps each subcommand to its arguments. `--help` prints only some of their defaults."""
    with (
        mock.patch.object(argparse.ArgumentParser, "print_help", autospec=True) as print_help,
        contextlib.suppress(SystemExit),
    ):
        run_mmserve("--help")
    return dict(_commands(print_help.call_args.args[0]))


def _commands(parser):
    arguments, num_positionals = {}, 0
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for subparser in action.choices.values():
                yield from _commands(subparser)
        elif action.option_strings:
            arguments |= dict.fromkeys(action.option_strings, _describe(action))
        else:
            num_positionals += 1
            arguments[f"positional {num_positionals}"] = _describe(action)
    required = [name for name, argument in arguments.items() if argument["required"]]
    yield parser.prog, {"required": sorted(required), "arguments": arguments}


def _describe(action):
    described = {"default": action.default, "required": action.required, "nargs": action.nargs}
    if action.choices:
        described["choices"] = dict.fromkeys(action.choices, True)
    elif action.nargs != 0:
        described["reads"] = {}
        for text in _SAMPLE_ARGUMENTS:
            with contextlib.suppress(ValueError, argparse.ArgumentTypeError):
                described["reads"][text] = str((action.type or str)(text))
    return described
