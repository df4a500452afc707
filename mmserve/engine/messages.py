"""What crosses the private socket pair between the front end and the engine's process.

To the engine: (EngineOptions, ModelConfig), (token bytes, special tokens), then any of Submit,
Abort and the commands. Back: EngineInfo or a ConfigError, then Updates and one Reply for each
command, with Heartbeats anywhere among them. Closing the socket stops the engine.
"""

from dataclasses import dataclass
from itertools import islice, starmap
from operator import attrgetter
from typing import Any

from mmserve.config import ConfigError
from mmserve.request import Delta, EngineStats, Request, Token, Usage

_TOKEN_FIELDS = attrgetter("id", "logprob", "top_logprobs", "data", "drafted")
_DELTA_FIELDS = attrgetter(
    *("request_id", "index", "text", "finish_reason", "usage", "problem", "num_choices"),
    *("stop_reason", "prompt_logprobs"),
)


@dataclass(frozen=True)
class Submit:
    """Prompts with the same params. In one message, what they share is pickled once."""

    requests: tuple[Request, ...]


@dataclass(frozen=True)
class Abort:
    request_id: str


@dataclass(frozen=True)
class Reply:
    error: ConfigError | None = None


@dataclass(frozen=True)
class Heartbeat:
    patience: float  # After this many seconds without a message, the engine counts as frozen.


@dataclass(frozen=True)
class Update:
    stats: EngineStats
    deltas: list[Delta]

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle as plain tuples, which is several times faster than pickling the classes."""
        deltas = [(*_DELTA_FIELDS(delta), len(delta.tokens)) for delta in self.deltas]
        tokens = [_TOKEN_FIELDS(token) for delta in self.deltas for token in delta.tokens]
        return _rebuild_update, (self.stats, deltas, tokens)


def _rebuild_update(stats: EngineStats, deltas: Any, tokens: Any) -> Update:
    rest = starmap(Token, tokens)
    rebuilt = [
        Delta(request_id, index, text, list(islice(rest, count)), *ending)
        for request_id, index, text, *ending, count in deltas
    ]
    return Update(stats, rebuilt)


def unstarted_end(request: Request, first: int, problem: str) -> Delta:
    """Aborts the request's choices from `first` on, none of which has started."""
    count = request.params.n - first
    return Delta(request.id, first, "", [], "abort", Usage(0, 0, 0, 0, 0), problem, count)


def adapter_unloaded(name: str) -> str:
    return f"the adapter {name!r} was unloaded before this request reached the engine"
