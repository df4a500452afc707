"""Reduces a response to its keys and types, and compares two such records."""

from collections import defaultdict
from dataclasses import is_dataclass

# Clients branch on the values of these keys, so the value is recorded in place of its type.
_ENUM_KEYS = {"object", "role", "type", "finish_reason", "code", "param", "owned_by", "status"}
# These attributes of a streamed delta concern aborted requests, which `LLM` never yields.
_INTERNAL_ATTRIBUTES = {"problem", "error"}


def shape_of(value):
    """Maps each path in `value`, such as ".choices[].index", to the types found there."""
    types = defaultdict(set)

    def visit(value, path):
        if is_dataclass(value):
            names = [n for n in dir(value) if n[0] != "_" and n not in _INTERNAL_ATTRIBUTES]
            value = {n: getattr(value, n) for n in names if not callable(getattr(value, n))}
        if isinstance(value, dict):
            # In /v1/completions, the keys of a top_logprobs entry are tokens.
            is_keyed_by_token = path.endswith(".logprobs.top_logprobs[]")
            for key, item in value.items():
                visit(item, f"{path}.{'*' if is_keyed_by_token else key}")
        elif isinstance(value, list | tuple):
            for item in value:
                visit(item, f"{path}[]")
        else:
            is_enum = path.rpartition(".")[2] in _ENUM_KEYS
            types[path].add(repr(value) if is_enum else type(value).__name__)

    visit(value, "")
    return {path: " | ".join(sorted(names)) for path, names in types.items()}


def differences(released, current, path=""):
    """Lists what `current` has lost or changed. It may have keys that `released` lacks."""
    if released == "None" and path.endswith((".error.code", ".error.param")):
        return []  # An error may become more specific.
    if not (isinstance(released, dict) and isinstance(current, dict)):
        return [] if released == current else [f"{path} was {released!r}, and is {current!r}"]
    found = []
    for key, value in released.items():
        place = f"{path} {key}".lstrip()
        found += differences(value, current[key], place) if key in current else [f"{place} is gone"]
    return found
