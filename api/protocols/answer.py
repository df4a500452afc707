"""What each protocol's answer offers the transport.

Answers are plain dicts and not pydantic models, because this runs for each token. A list that can
be long is a generator, so that it can be serialised in pieces.
"""

import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from functools import cache

from mmserve.engine.frontend import Frontend
from mmserve.request import Delta, Request

from ..errors import ApiError
from ..json_text import Json
from ..token_counts import TokenCounts


class Answer(ABC):
    """Renders one HTTP request's deltas. `index` numbers the choices of all its prompts.

    A whole answer takes `collect` and then `whole`. A stream takes `stream` and then one of
    `end_stream` and `fail_stream`, which all return the text of server-sent events.
    """

    def __init__(self, requests: Sequence[Request], frontend: Frontend, is_stream: bool) -> None:
        self.is_stream = is_stream
        self._model = requests[0].adapter or frontend.model_name
        self._created = int(time.time())
        self._counts = TokenCounts(requests)
        # It is read at the first delta, since a reload may pass a request that is queued.
        self._fingerprint = cache(frontend.admin.bind_fingerprint(requests[0].adapter))

    @abstractmethod
    def collect(self, index: int, delta: Delta) -> None: ...

    @abstractmethod
    def whole(self) -> Json: ...

    @abstractmethod
    def stream(self, index: int, delta: Delta) -> Iterable[str]: ...

    @abstractmethod
    def end_stream(self) -> Iterable[str]: ...

    @abstractmethod
    def fail_stream(self, error: ApiError) -> Iterable[str]: ...
