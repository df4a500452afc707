"""From the bytes of a request to a checked body, or to an error that names the field."""

import json
import logging
import math
import threading
from collections.abc import Iterable
from typing import Any, TypeVar

from pydantic import ValidationError

from mmserve.request import RequestError

from .errors import ApiError
from .schemas import IGNORED, UNSUPPORTED, Body

logger = logging.getLogger(__name__)

MAX_DEPTH = 100
MAX_LOGGED_NAMES = 100
MAX_LOGGED_NAME_LENGTH = 64

AnyBody = TypeVar("AnyBody", bound=Body)
FieldPath = tuple[str | int, ...]

_logged_names: set[str] = set()
_logged_names_lock = threading.Lock()


def parse_body(raw: bytearray, schema: type[AnyBody], max_values: int) -> AnyBody:
    # Parsed, a run of tiny values takes 25 times its size, and holds the GIL all the while.
    if sum(map(raw.count, b",[{")) > max_values:
        raise ApiError(413, f"the request body has over {max_values:,} values (--max-body-values)")
    fields = {name: value for name, value in _load_object(raw).items() if value is not None}
    _check_values(fields, ())
    known = schema.model_fields
    others = {name: value for name, value in fields.items() if name not in known}
    _refuse_unsupported(others)
    _log_unknown(sorted(others.keys() - UNSUPPORTED.keys() - IGNORED))
    try:
        return schema.model_validate(fields)
    except ValidationError as error:
        first = error.errors()[0]
        path = tuple(step for step in first["loc"] if step != "[key]")
        raise _field_error(path, first["msg"].removeprefix("Value error, ")) from None


def _load_object(raw: bytearray) -> dict[str, Any]:
    try:
        body = json.loads(raw)
    except (ValueError, RecursionError) as error:
        raise RequestError(f"the request body is not valid JSON: {error}") from None
    if not isinstance(body, dict):
        raise RequestError("the request body must be a JSON object")
    return body


def _check_values(value: Any, path: FieldPath) -> None:
    """Refuses what Python's JSON parser lets through and later stages would choke on."""
    if isinstance(value, str):
        if not value.isascii():
            try:
                value.encode()
            except UnicodeEncodeError:
                raise _field_error(path, "holds a lone surrogate, which is not text") from None
    elif isinstance(value, float):
        if not math.isfinite(value):
            raise _field_error(path, "must be a finite number")
    elif len(path) > MAX_DEPTH:
        raise _field_error(path[:1], f"is nested more than {MAX_DEPTH} deep")
    elif isinstance(value, list):
        for index, item in enumerate(value):
            _check_values(item, (*path, index))
    elif isinstance(value, dict):
        for key, item in value.items():
            _check_values(key, path)
            _check_values(item, (*path, key))


def _field_error(path: FieldPath, problem: str) -> RequestError:
    steps = (f"[{step}]" if isinstance(step, int) else f".{step}" for step in path)
    name = "".join(steps).removeprefix(".")
    return RequestError(f"{name or 'the request body'}: {problem}", name or None)


def _refuse_unsupported(fields: dict[str, Any]) -> None:
    for name, value in fields.items():
        if name in UNSUPPORTED and value not in UNSUPPORTED[name]:
            allowed = " or ".join(map(json.dumps, UNSUPPORTED[name]))
            message = f"{name} is not supported" + (f", except as {allowed}" if allowed else "")
            raise ApiError(400, message, name, "unsupported_parameter")


def _log_unknown(names: Iterable[str]) -> None:
    # The names are the client's, so their number and length are bounded and they are escaped.
    with _logged_names_lock:
        for name in names:
            name = name[:MAX_LOGGED_NAME_LENGTH]
            if name not in _logged_names and len(_logged_names) < MAX_LOGGED_NAMES:
                _logged_names.add(name)
                logger.warning("Ignoring the unknown request field %a", name)
