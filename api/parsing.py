"""Parses and validates a request's JSON body. Each error names the field at fault."""

import json
import logging
import math
import re
import threading
from collections.abc import Callable, Iterable
from itertools import islice
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from mmserve.inputs.context import PreprocessContext
from mmserve.request_errors import RequestError

from .errors import ApiError
from .schemas import IGNORED, UNSUPPORTED, Body

logger = logging.getLogger("mmserve")

MAX_DEPTH = 100
MAX_KEYS = 2**20  # Consecutive keys are limited, as json.loads holds the GIL until an object ends.
MAX_LOGGED_NAMES = 100
MAX_NAME_LENGTH = 64  # For a client's JSON key, in the log or in an error.

Schema = TypeVar("Schema", bound=BaseModel)
FieldPath = tuple[str | int, ...]

_SURROGATE = re.compile("[\ud800-\udfff]")
_REPAIRED = ("messages", "input", "system")  # Their surrogates are replaced later, not refused.
_PIECE_LENGTH = 2**16  # Characters searched at a time, because a search holds the GIL.

_logged_names: set[str] = set()
_logged_names_lock = threading.Lock()


class ValueCounter:
    """Counts the commas and opening brackets outside strings, as JSON arrives in pieces."""

    def __init__(self) -> None:
        self.count = 0
        self._keys_in_a_row = 0
        self._in_string = False
        self._open_escape = b""
        self._is_utf8 = True

    def feed(self, piece: bytes) -> None:
        # JSON in UTF-16 has zero bytes, and a quote's byte may be half of another character.
        self._is_utf8 &= b"\0" not in piece
        if self._is_utf8:
            piece = self._outside_strings(piece)
        self.count += sum(map(piece.count, b",[{"))
        runs = piece.replace(b"}", b"{")
        self._keys_in_a_row += runs.partition(b"{")[0].count(b":")
        if self._keys_in_a_row > MAX_KEYS:
            raise RequestError(f"an object in the request body has over {MAX_KEYS:,} keys")
        if b"{" in runs:
            self._keys_in_a_row = runs.rpartition(b"{")[2].count(b":")

    def _outside_strings(self, piece: bytes) -> bytes:
        piece = self._open_escape + piece
        if b"\\" in piece:
            piece = piece.replace(b"\\\\", b"").replace(b'\\"', b"")
        self._open_escape = b"\\" if piece.endswith(b"\\") else b""
        runs = piece.split(b'"')
        outside = b"".join(runs[self._in_string :: 2])
        self._in_string ^= len(runs) % 2 == 0
        return outside


def parsed_size(num_bytes: int, num_values: int) -> int:
    """An estimate of the memory that JSON takes once it is parsed, in bytes."""
    return 2 * num_bytes + 128 * num_values


def parse_body(read: Callable[[], bytes], schema: type[Schema], ctx: PreprocessContext) -> Schema:
    fields = _load_object(read, ctx)
    unsupported = schema.unsupported if issubclass(schema, Body) else UNSUPPORTED
    _refuse_unsupported(fields, schema, unsupported)
    _check_values(fields, (), ctx)
    known = schema.model_fields
    if schema.model_config.get("extra") == "forbid":
        for name in fields:
            if name not in known and fields[name] is not None:
                raise _field_error((name,), "is not a field of this route")
    expected = known.keys() | unsupported.keys() | IGNORED
    _log_unknown(name for name in fields if name not in expected and fields[name] is not None)
    try:
        return schema.model_validate({n: fields[n] for n in known if fields.get(n) is not None})
    except ValidationError as error:
        first = error.errors(include_input=False)[0]
        path = tuple(step for step in first["loc"] if step != "[key]")
        raise _field_error(path, first["msg"].removeprefix("Value error, ")) from None


def _load_object(read: Callable[[], bytes], ctx: PreprocessContext) -> dict[str, Any]:
    def cancellation_point(value: dict[str, Any]) -> dict[str, Any]:
        ctx.check_cancelled()
        return value

    try:
        # json.loads holds the GIL, so these Python hooks are what lets other threads run.
        body = json.loads(
            read(),
            object_hook=cancellation_point,
            parse_int=lambda digits: int(digits),
            parse_float=lambda digits: float(digits),
        )
    except (ValueError, RecursionError) as error:
        raise RequestError(f"the request body is not valid JSON: {error}") from None
    if not isinstance(body, dict):
        raise RequestError("the request body must be a JSON object")
    return body


def _check_values(container: Any, path: FieldPath, ctx: PreprocessContext) -> None:
    """Refuses what Python's JSON parser lets through and later stages would choke on."""
    ctx.check_cancelled()
    if len(path) > MAX_DEPTH:
        raise _field_error(path[:1], f"is nested more than {MAX_DEPTH} deep")
    for key, value in container.items() if type(container) is dict else enumerate(container):
        if type(key) is str and not key.isascii() and _has_surrogate(key):
            raise _field_error(path, "holds a lone surrogate, which is not text")
        kind = type(value)
        if kind is str:
            if not value.isascii() and (*path, key)[0] not in _REPAIRED and _has_surrogate(value):
                raise _field_error((*path, key), "holds a lone surrogate, which is not text")
        elif kind is dict or kind is list:
            _check_values(value, (*path, key), ctx)
        elif kind is float and not math.isfinite(value):
            raise _field_error((*path, key), "must be a finite number")


def _has_surrogate(text: str) -> bool:
    starts = range(0, len(text), _PIECE_LENGTH)
    return any(_SURROGATE.search(text, start, start + _PIECE_LENGTH) for start in starts)


def _field_error(path: FieldPath, problem: str) -> RequestError:
    def spell(step: str | int) -> str:
        if isinstance(step, int):
            return f"[{step}]"
        return f".{step[:MAX_NAME_LENGTH]}" + "..." * (len(step) > MAX_NAME_LENGTH)

    name = "".join(map(spell, path)).removeprefix(".")
    return RequestError(f"{name or 'the request body'}: {problem}", name or None)


def _refuse_unsupported(
    fields: dict[str, Any], schema: type[BaseModel], unsupported: dict[str, tuple[Any, ...]]
) -> None:
    for name, neutral in unsupported.items():
        value = fields.get(name)
        if value is not None and value not in neutral and name not in schema.model_fields:
            allowed = " or ".join(map(json.dumps, neutral))
            message = f"{name} is not supported" + (f", except as {allowed}" if allowed else "")
            raise ApiError(400, message, name, "unsupported_parameter")


def _log_unknown(names: Iterable[str]) -> None:
    # The names are the client's, so their number and length are bounded and they are escaped.
    cut_names = [name[:MAX_NAME_LENGTH] for name in islice(names, MAX_LOGGED_NAMES)]
    with _logged_names_lock:
        for name in cut_names:
            if name not in _logged_names and len(_logged_names) < MAX_LOGGED_NAMES:
                _logged_names.add(name)
                logger.warning("Ignoring the unknown request field %a", name)
