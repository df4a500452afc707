"""Reads adapters as vLLM's `--lora-modules` and SGLang's `--lora-paths` name them."""

import argparse
from collections.abc import Iterable
from typing import Any

from .flag_values import json_object, string_list


class LoraModulesAction(argparse.Action):
    def __call__(
        self,
        parser: argparse.ArgumentParser,
        namespace: argparse.Namespace,
        values: Any,
        option_string: str | None = None,
    ) -> None:
        earlier = getattr(namespace, self.dest) or {}  # The flag may be repeated.
        try:
            # An adapter is checked against the served model, so base_model_name has no use here.
            added = [_name_and_path(value, "name", "path", "base_model_name") for value in values]
            setattr(namespace, self.dest, _by_name([*earlier.items(), *added]))
        except argparse.ArgumentTypeError as error:
            raise argparse.ArgumentError(self, str(error)) from None


def lora_paths(text: str) -> dict[str, str]:
    """SGLang also takes a bare path, as its own name. Pinning an adapter changes no answer."""
    return _by_name(
        _name_and_path(value, "lora_name", "lora_path", "pinned")
        if "=" in value or value.lstrip().startswith("{")
        else (value, value)
        for value in string_list(text)
    )


def _name_and_path(value: str, name_key: str, path_key: str, unused_key: str) -> tuple[str, str]:
    name, _, path = value.partition("=")
    if value.lstrip().startswith("{"):
        entry = json_object(value)
        if unknown := sorted(entry.keys() - {name_key, path_key, unused_key}):
            raise argparse.ArgumentTypeError(f"unknown keys: {', '.join(unknown)}")
        name, path = entry.get(name_key, ""), entry.get(path_key, "")
    if not all(part and isinstance(part, str) for part in (name, path)):
        forms = f'NAME=PATH or {{"{name_key}": NAME, "{path_key}": PATH}}'
        raise argparse.ArgumentTypeError(f"expected {forms}, not {value!r}")
    return name, path


def _by_name(adapters: Iterable[tuple[str, str]]) -> dict[str, str]:
    paths: dict[str, str] = {}
    for name, path in adapters:
        if name in paths:
            raise argparse.ArgumentTypeError(f"the name {name!r} is given twice")
        paths[name] = path
    return paths
