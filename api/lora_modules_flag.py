"""Reads `--lora-modules` in both of vLLM's forms: NAME=PATH, and a JSON object."""

import argparse
import json
from typing import Any

# An adapter is checked against the served model, so `base_model_name` has no use here.
_KEYS = {"name", "path", "base_model_name"}


class LoraModulesAction(argparse.Action):
    def __call__(
        self,
        parser: argparse.ArgumentParser,
        namespace: argparse.Namespace,
        values: Any,
        option_string: str | None = None,
    ) -> None:
        paths = dict(getattr(namespace, self.dest) or {})  # The flag may be repeated.
        for value in values:
            name, path = self._name_and_path(value)
            if name in paths:
                raise argparse.ArgumentError(self, f"the name {name!r} is given twice")
            paths[name] = path
        setattr(namespace, self.dest, paths)

    def _name_and_path(self, value: str) -> tuple[str, str]:
        name, _, path = value.partition("=")
        if value.lstrip().startswith("{"):
            try:
                entry = json.loads(value)
            except ValueError as error:
                raise argparse.ArgumentError(self, f"not valid JSON: {error}") from None
            if unknown := sorted(entry.keys() - _KEYS):
                raise argparse.ArgumentError(self, f"unknown keys: {', '.join(unknown)}")
            name, path = entry.get("name"), entry.get("path")
        if not all(part and isinstance(part, str) for part in (name, path)):
            forms = 'NAME=PATH or {"name": NAME, "path": PATH}'
            raise argparse.ArgumentError(self, f"expected {forms}, not {value!r}")
        return name, path
