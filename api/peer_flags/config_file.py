"""Reads `--config`: a YAML mapping from flags' names to their values, as in vLLM and SGLang."""

import os
from pathlib import Path
from typing import Any

from .rules import FlagError, as_text
from .words import PRINTING_FLAGS, Given, Vocabulary, set_key

_SWITCH_VALUES = {"true": True, "false": False}


def read_config_file(path: str, vocabulary: Vocabulary) -> list[Given]:
    flags: list[Given] = []
    for key, value in _load(path).items():
        _add(flags, key, value, vocabulary)
    return flags


def _load(path: str) -> dict[str, Any]:
    import yaml

    try:
        # Given bytes, PyYAML reads the byte-order mark itself.
        data = Path(os.path.expanduser(path)).read_bytes()
        typed, as_written = yaml.safe_load(data), yaml.load(data, yaml.BaseLoader)
        as_text(typed)  # JSON cannot have every key that YAML can, such as a date.
    except OSError as error:
        raise FlagError(f"cannot read the file: {error.strerror}") from None
    except yaml.MarkedYAMLError as error:  # Its own message quotes the line, which may hold a key.
        line = f" on line {error.problem_mark.line + 1}" if error.problem_mark else ""
        if isinstance(error, yaml.composer.ComposerError | yaml.constructor.ConstructorError):
            problem = "there must be one document, and quotes round a value that starts with * or !"
            raise FlagError(f"not valid YAML{line}: {problem}") from None
        raise FlagError(f"not valid YAML{line}: {error.problem}") from None
    except TypeError as error:
        raise FlagError(f"a key needs quotes: {error}") from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise FlagError(f"not valid YAML in UTF-8: {' '.join(str(error).split())}") from None
    if typed is None:
        return {}
    if not (isinstance(typed, dict) and all(isinstance(key, str) for key in typed)):
        raise FlagError("expected lines such as `max-model-len: 8192`")
    return {key: _keep_spelling(value, as_written.get(key, value)) for key, value in typed.items()}


def _keep_spelling(typed: Any, as_written: Any) -> Any:
    """YAML would make the name 1.10 into 1.1, and the revision 0123456 into an octal number."""
    if isinstance(typed, list):
        return [_keep_spelling(*pair) for pair in zip(typed, as_written, strict=True)]
    return typed if isinstance(typed, dict | bool | None) else as_written


def _add(flags: list[Given], key: str, value: Any, vocabulary: Vocabulary) -> None:
    typed, *keys = key.strip().removeprefix("--").split(".")
    name = vocabulary.full_name(f"-{typed}" if f"-{typed}" in vocabulary else f"--{typed}")
    nargs = vocabulary.nargs(name)
    if name in ("--config", *PRINTING_FLAGS):
        raise FlagError(f"{key} belongs on the command line")
    if value in (None, []):
        # It is probably an unset secret, so it must not mean "no key" or "no TLS".
        if name == "--api-key" or name.startswith("--ssl-"):
            raise FlagError(f"{key} is empty")
    elif keys:
        set_key(flags, name, keys, as_text(value), vocabulary)
    elif nargs == 0:
        if (is_on := _SWITCH_VALUES.get(as_text(value).lower())) is None:
            raise FlagError(f"{key} must be true or false, not {value!r}")
        flags.append(Given(name if is_on else vocabulary.opposite(name), []))
    elif isinstance(value, bool):
        raise FlagError(f"{key} needs a value, not true or false. If that is its value, quote it")
    else:
        values = value if nargs == "+" and isinstance(value, list) else [value]
        flags.append(Given(name, list(map(as_text, values))))
