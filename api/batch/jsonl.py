"""Reads a file in OpenAI's batch input format, a line at a time."""

import json
from collections.abc import Iterator
from itertools import count
from pathlib import Path
from typing import Any, BinaryIO

from mmserve.config import MIB
from mmserve.request_errors import RequestError, excerpt

from .rows import CHAT_URL, COMPLETIONS_URL, BadRow, RequestRow, Row, encode_body, row_id

_ONE_PER_LINE = "each line must hold one whole request"


def read_jsonl(path: Path, max_line_bytes: int) -> Iterator[Row]:
    """Yields one row for each line that is not blank."""
    with path.open("rb") as file:
        for number in count(1):
            place = f"line {number}"
            if not (line := file.readline(max_line_bytes + 1)):
                return
            if len(line) > max_line_bytes and not line.endswith(b"\n"):
                _skip_line(file)
                problem = f"the line has over {max_line_bytes:,} bytes (--max-body-bytes)"
                yield _bad_line(line, place, "line_too_long", problem)
            elif row := _parse_line(line, place):
                yield row


def _skip_line(file: BinaryIO) -> None:
    while (piece := file.readline(MIB)) and not piece.endswith(b"\n"):
        pass


def _parse_line(line: bytes, place: str) -> Row | None:
    try:
        text = line.decode("utf-8-sig").rstrip()
    except UnicodeDecodeError as error:
        problem = f"byte {error.start + 1} is not valid UTF-8; save the file as UTF-8"
        return _bad_line(error.object, place, "invalid_encoding", problem)
    if not text:
        return None
    custom_id = None
    try:
        fields = json.loads(text)
        custom_id = _custom_id(fields)
        url, body = _url_and_body(fields)
        encoded = encode_body(body, custom_id)
    except RequestError as error:
        return _bad_line(text, place, error.code or "invalid_request", str(error), custom_id)
    except json.JSONDecodeError as error:
        problem = f"not valid JSON ({error.msg}: column {error.pos + 1}); {_ONE_PER_LINE}"
        return _bad_line(text, place, "invalid_json_line", problem)
    except (ValueError, RecursionError) as error:  # a huge integer, or deep nesting
        return _bad_line(text, place, "invalid_json_line", f"the line cannot be read: {error}")
    id = row_id(custom_id, url, encoded)
    return RequestRow(id=id, custom_id=custom_id, place=place, url=url, body=encoded)


def _custom_id(fields: object) -> str:
    if not isinstance(fields, dict):
        raise RequestError(f"not a JSON object; {_ONE_PER_LINE}", code="invalid_json_line")
    custom_id = fields.get("custom_id")
    if isinstance(custom_id, str) and custom_id:
        return custom_id
    problem = "is missing" if custom_id is None else f"is {excerpt(custom_id)}"
    message = f"custom_id {problem}; it must be a string that is not empty"
    raise RequestError(message, code="invalid_custom_id")


def _url_and_body(fields: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    method, url, body = fields.get("method", "POST"), fields.get("url"), fields.get("body")
    if method != "POST":
        raise RequestError(f"method must be POST, not {excerpt(method)}", code="invalid_method")
    if url not in (CHAT_URL, COMPLETIONS_URL):
        message = f"url must be {CHAT_URL} or {COMPLETIONS_URL}, not {excerpt(url)}"
        raise RequestError(message, code="invalid_url")
    if not isinstance(body, dict):
        raise RequestError("body must be a JSON object")
    if body.get("stream") is True:
        raise RequestError("stream must be false in a batch", code="unsupported_parameter")
    return url, body


def _bad_line(
    line: str | bytes, place: str, code: str, problem: str, custom_id: str | None = None
) -> BadRow:
    id = row_id(line.strip())
    return BadRow(id=id, custom_id=custom_id, place=place, code=code, problem=problem)
