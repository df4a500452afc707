"""Errors in OpenAI's format."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from mmserve.request_errors import Cancelled, EngineError, RequestError

CLIENT_CLOSED = 499  # nginx's status for a client that hung up

# A library's message may quote a client's value whole.
MAX_MESSAGE_LENGTH = 2000


class ApiError(Exception):
    def __init__(
        self, status: int, message: str, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(_shortened(message))
        self.status = status
        self.param = param and _shortened(param)
        self.code = code

    def to_json(self) -> dict[str, Any]:
        kind = "invalid_request_error" if self.status < 500 else "server_error"
        error = {"message": str(self), "type": kind, "param": self.param, "code": self.code}
        return {"error": error}


def _shortened(text: str) -> str:
    """Cuts the middle, because the cause is often at the end."""
    half = MAX_MESSAGE_LENGTH // 2
    return text if len(text) <= MAX_MESSAGE_LENGTH else f"{text[:half]}...{text[3 - half :]}"


def shutting_down() -> ApiError:
    return ApiError(503, "the server is shutting down")


def as_api_error(error: Exception) -> ApiError:
    if isinstance(error, ApiError):
        return error
    if isinstance(error, RequestError):
        return ApiError(400, str(error), error.param, error.code)
    if isinstance(error, Cancelled):  # The other cause is a disconnect, which gets no response.
        return shutting_down()
    if isinstance(error, EngineError):
        return ApiError(500, str(error), code="engine_error")
    return ApiError(500, "the server failed; its log has the cause")


@contextmanager
def under_own_names(own_names: Mapping[str, str]) -> Iterator[None]:
    """Has a RequestError call its field, or the field that holds it, what the client called it."""
    try:
        yield
    except RequestError as error:
        name = error.param or ""
        while name and name not in own_names:
            name = name.rpartition(".")[0]
        if name:
            error.param = own_names[name] + (error.param or "").removeprefix(name)
        if name not in ("", "messages"):  # In an error's text, "messages" is a plain word.
            field = rf"\b{re.escape(name)}(?![\w[])"
            error.args = (re.sub(field, lambda _: own_names[name], str(error), count=1),)
        raise


def drop_frames(error: BaseException) -> None:
    """Frees the locals that the error's traceback keeps alive, such as a request's body."""
    error.__traceback__ = error.__cause__ = error.__context__ = None
