"""Says which part of a request an error is about, where the code that raised it cannot know."""

from collections.abc import Iterator
from contextlib import contextmanager

from mmserve.request import RequestError


@contextmanager
def blame(subject: str, param: str | None = None) -> Iterator[None]:
    try:
        yield
    except RequestError as error:
        raise RequestError(f"{subject} {error}", param, error.code) from error
    except RecursionError:
        raise RequestError(f"{subject} is nested too deep", param) from None
