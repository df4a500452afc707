"""Keeps lone surrogates out of a client's text, where one could forge tokenizer.MARK."""

import re
from collections.abc import Callable, Mapping
from typing import Any

from mmserve.request_errors import RequestError

_SURROGATE = re.compile("[\ud800-\udfff]")
_SLICE = 2**18  # Characters searched at a time, because a search holds the GIL.


def refuse_surrogates(value: object, param: str, check_cancelled: Callable[[], None]) -> None:
    """Raises RequestError if any string nested in `value` has one."""
    pending = [value]
    while pending:
        check_cancelled()
        item = pending.pop()
        if isinstance(item, Mapping):
            pending += [*item.keys(), *item.values()]
        elif isinstance(item, list | tuple):
            pending += item
        elif isinstance(item, str) and not item.isascii():
            for start in range(0, len(item), _SLICE):
                if found := _SURROGATE.search(item, start, start + _SLICE):
                    problem = f"is not valid Unicode: it has the lone surrogate {found[0]!a}"
                    raise RequestError(f"{param} {problem}", param)


def replace_surrogates(value: Any, check_cancelled: Callable[[], None]) -> Any:
    """Returns a copy of `value` with U+FFFD for each one.

    Messages are repaired and not refused, because a client that truncates its history by UTF-16
    units leaves half an emoji behind.
    """
    check_cancelled()
    if isinstance(value, str):
        if value.isascii():
            return value
        slices = (value[start : start + _SLICE] for start in range(0, len(value), _SLICE))
        return "".join(_SURROGATE.sub("\ufffd", text) for text in slices)
    if isinstance(value, Mapping):
        return dict(replace_surrogates(item, check_cancelled) for item in value.items())
    if isinstance(value, list | tuple):
        return [replace_surrogates(item, check_cancelled) for item in value]
    return value
