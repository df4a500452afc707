"""Reads a flag's value from its text. Each raises ArgumentTypeError, as argparse expects."""

import json
import re
from argparse import ArgumentTypeError
from decimal import Decimal
from typing import Any


def size(text: str) -> int:
    """As in vLLM, 32k is 32,000 and 32K is 32,768, and only the first may have a fraction."""
    if match := re.fullmatch(r"(\d+(?:\.\d+)?)([kmg])|(\d+)([KMG])", text.strip()):
        number, unit = filter(None, match.groups())
        base = 1000 if unit.islower() else 1024
        return int(Decimal(number) * base ** (1 + "kmg".index(unit.lower())))
    try:
        return int(text)
    except ValueError:
        raise ArgumentTypeError(f"expected a size such as 512, 32k or 32K, not {text!r}") from None


def json_value(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ArgumentTypeError(f"not valid JSON: {error}") from None


def json_object(text: str) -> dict[str, Any]:
    if not isinstance(value := json_value(text), dict):
        raise ArgumentTypeError(f"expected a JSON object, not {text!r}")
    return value


def string_list(text: str) -> tuple[str, ...]:
    """A JSON list, or strings with commas between."""
    if not text.lstrip().startswith("["):
        return tuple(filter(None, map(str.strip, text.split(","))))
    items = tuple(json_value(text))
    if not all(isinstance(item, str) for item in items):
        raise ArgumentTypeError(f"expected a list of strings, not {text!r}")
    return items
