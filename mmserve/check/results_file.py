"""Writes and reads the JSON file of `mmserve check`."""

import json
import os
from dataclasses import MISSING, asdict, fields
from pathlib import Path
from types import UnionType
from typing import Any, Literal, get_args, get_origin

from mmserve.check.results import Results
from mmserve.config import ConfigError

# A new field with a default keeps the version, since readers ignore fields that they do not know.
FORMAT_VERSION = 1


class ResultsFile:
    def __init__(self, path: Path) -> None:
        # A pipe or a device, such as /dev/stdout, cannot be replaced, so it is written once at the
        # end.
        self._is_stream = os.path.exists(path) and not os.path.isfile(path)
        self._path = path if self._is_stream else Path(os.path.realpath(path))
        folder = self._path.parent
        can_replace = os.path.isdir(folder) and os.access(folder, os.W_OK)
        is_protected = os.path.exists(path) and not os.access(path, os.W_OK)
        if os.path.isdir(path) or is_protected or not (self._is_stream or can_replace):
            raise ConfigError(f"cannot write {path}")

    def write(self, results: Results, is_final: bool) -> None:
        text = json.dumps({"format_version": FORMAT_VERSION, **asdict(results)}, indent=2) + "\n"
        try:
            if not self._is_stream:
                self._replace(text)
            elif is_final:
                self._path.write_text(text)
        except OSError as error:
            raise ConfigError(f"cannot write {self._path}: {error.strerror}") from error

    def _replace(self, text: str) -> None:
        """The rename is atomic, so a crash at any moment leaves a complete file."""
        temporary = self._path.with_name(f".mmserve-check-{os.getpid()}.tmp")
        try:
            with temporary.open("w") as file:
                file.write(text)
                file.flush()
                os.fsync(file.fileno())
            temporary.replace(self._path)
        finally:
            temporary.unlink(missing_ok=True)


def read_results(path: Path) -> Results:
    try:
        data = json.loads(path.read_bytes())
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from error
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{path} is damaged: it is not valid JSON ({error})") from error
    version = data.get("format_version") if isinstance(data, dict) else None
    if type(version) is not int or version < 1 or ("checks" not in data and version == 1):
        raise ConfigError(f"{path} is not a results file of mmserve check")
    if version > FORMAT_VERSION:
        raise ConfigError(
            f"{path} has format {version}, but this mmserve reads only up to format "
            f"{FORMAT_VERSION}: upgrade mmserve"
        )
    try:
        results: Results = _parse(data, Results, "")
    except ValueError as error:
        raise ConfigError(f"{path} is damaged: {error}") from error
    return results


def _parse(value: Any, kind: Any, path: str) -> Any:
    """Checks a JSON value against a field's annotation, and builds the dataclasses in it."""
    origin, members = get_origin(kind), get_args(kind)
    if origin is UnionType:
        return None if value is None else _parse(value, members[0], path)
    if origin is list and isinstance(value, list):
        return [_parse(item, members[0], f"{path}[{i}]") for i, item in enumerate(value)]
    if hasattr(kind, "__dataclass_fields__") and isinstance(value, dict):
        parsed = {}
        for item in fields(kind):
            field_path = f"{path}.{item.name}".lstrip(".")
            if item.name in value:
                parsed[item.name] = _parse(value[item.name], item.type, field_path)
            elif item.default is MISSING and item.default_factory is MISSING:
                raise ValueError(f"{field_path} is missing")
        return kind(**parsed)
    if origin is Literal and value in members:
        return value
    if type(value) is (origin or kind) or (kind is float and type(value) is int):
        return value
    raise ValueError(f"{path} cannot be {json.dumps(value)[:40]}")
