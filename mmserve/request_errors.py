"""The ways in which a request fails, and the wording that their messages share."""

import reprlib
from collections.abc import Iterator
from contextlib import contextmanager


class RequestError(ValueError):
    """The request is at fault; `param` names the field, and `code` is OpenAI's, if it has one."""

    def __init__(self, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.param = param
        self.code = code


class EngineError(RuntimeError):
    """The engine failed, through no fault of the request."""


class Cancelled(Exception):
    """The client disconnected, or the server shut down, while the request was preprocessed."""


class ContextExceeded(RequestError):
    problem: str  # the part of the message that says what is too long


def context_exceeded(context: int, problem: str, param: str) -> ContextExceeded:
    """Agent frameworks match this code and wording to decide when to trim their history."""
    message = f"This model's maximum context length is {context} tokens, but {problem}"
    error = ContextExceeded(message, param, "context_length_exceeded")
    error.problem = problem
    return error


@contextmanager
def error_context(subject: str, param: str | None = None) -> Iterator[None]:
    """Prefixes any RequestError with `subject`, and sets its `param`."""
    try:
        yield
    except RequestError as error:
        raise RequestError(f"{subject} {error}", param, error.code) from error
    except RecursionError:
        raise RequestError(f"{subject} is nested too deep", param) from None


_excerpts = reprlib.Repr()
_excerpts.maxstring = _excerpts.maxother = 80
_excerpts.maxlevel = 2


def excerpt(value: object) -> str:
    """The repr of a client's value for an error message, short whatever the value's size."""
    if isinstance(value, str) and len(value) > 64:
        return f"{value[:64]!r}..."
    return _excerpts.repr(value)
