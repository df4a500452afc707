"""A row of a batch, and its line in OpenAI's batch output format."""

import hashlib
import json
from dataclasses import dataclass
from typing import Any

from ..errors import ApiError

CHAT_URL, COMPLETIONS_URL = "/v1/chat/completions", "/v1/completions"
ID_PREFIX = "batch_req_"
LINE_START = f'{{"id":"{ID_PREFIX}'.encode()  # Every line that we write begins so.


@dataclass(frozen=True, kw_only=True)
class Row:
    id: str  # A hash of what the row asks, so it survives a change of line number or spacing.
    custom_id: str | None  # None if the row has no usable one.
    place: str  # Names the row in messages: its line, or its file.

    @property
    def key(self) -> str:
        return row_key(self.id, self.custom_id)


@dataclass(frozen=True, kw_only=True)
class RequestRow(Row):
    url: str
    body: bytes
    media_bytes: int = 0  # The size of the files that the body names, where it is known.


@dataclass(frozen=True, kw_only=True)
class BadRow(Row):
    """A line or a file that makes no request."""

    code: str
    problem: str


@dataclass(frozen=True)
class RowResult:
    line: bytes
    error: str | None  # The message of an error row.


def row_key(id: object, custom_id: str | None) -> str:
    """What matches a row of the input with its row of the output."""
    return json.dumps([id] if custom_id is None else custom_id)


def row_id(*parts: str | bytes) -> str:
    digest = hashlib.sha256()
    for part in parts:
        data = part if isinstance(part, bytes) else part.encode(errors="surrogatepass")
        digest.update(b"%d:" % len(data))
        digest.update(data)
    return ID_PREFIX + digest.hexdigest()[:32]


def encode_body(body: dict[str, Any], custom_id: str) -> bytes:
    """Adds a seed if there is none, since a random one would change the answer on a rerun."""
    if body.get("seed") is None:
        digest = hashlib.sha256(custom_id.encode(errors="surrogatepass")).digest()
        body = body | {"seed": int.from_bytes(digest[:8]) >> 1}
    return json.dumps(body, ensure_ascii=False).encode(errors="surrogatepass")


def answered(row: Row, body: bytes) -> RowResult:
    return _result(row, _response(row, 200, body), None)


def refused(row: Row, error: ApiError) -> RowResult:
    response = _response(row, error.status, _to_json(error.to_json()))
    return _result(row, response, _error(row, error.code or "invalid_request", str(error)))


def rejected(row: BadRow) -> RowResult:
    return _result(row, b"null", _error(row, row.code, row.problem))


def _response(row: Row, status: int, body: bytes) -> bytes:
    """The body is JSON already, and may be too large to parse again."""
    request_id = _to_json("req_" + row.id.removeprefix(ID_PREFIX))
    return b'{"status_code":%d,"request_id":%b,"body":%b}' % (status, request_id, body)


def _error(row: Row, code: str, problem: str) -> dict[str, str]:
    return {"code": code, "message": f"{row.place}: {problem}"}


def _result(row: Row, response: bytes, error: dict[str, str] | None) -> RowResult:
    fields = _to_json(row.id), _to_json(row.custom_id), response, _to_json(error)
    line = b'{"id":%b,"custom_id":%b,"response":%b,"error":%b}\n' % fields
    return RowResult(line, error["message"] if error else None)


def _to_json(value: object) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()
