"""What the log and the traces know of one HTTP request. It holds no content."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field

from starlette.types import Scope

from mmserve.request import Delta, Request

from .token_counts import TokenCounts

PHASES = ("queue", "encode", "prefill", "decode")


class GenerationRecord:
    """Totals over a request's prompts and choices, so far."""

    def __init__(self, requests: Sequence[Request]) -> None:
        params = requests[0].params
        self.adapter = requests[0].adapter
        self.n, self.temperature, self.top_p = params.n, params.temperature, params.top_p
        self.max_tokens = max(request.max_tokens for request in requests)
        self.counts = TokenCounts(requests)
        self.first_token_time: float | None = None
        self.finish_reasons: set[str] = set()
        self.seconds: dict[str, float] = {}  # for each phase, the longest of any finished choice
        self.error_status: int | None = None  # A stream has sent its 200 by then.

    def add(self, delta: Delta, now: float) -> None:
        self.counts.add(delta)
        if self.first_token_time is None and delta.tokens:
            self.first_token_time = now
        if delta.usage and delta.finish_reason:
            self.finish_reasons.add(delta.finish_reason)
            for phase in PHASES:
                seconds = getattr(delta.usage, f"{phase}_seconds")
                self.seconds[phase] = max(seconds, self.seconds.get(phase, 0.0))


@dataclass
class RequestRecord:
    arrival: float = field(default_factory=time.monotonic)
    id: str = ""  # Clients may repeat one, so it only labels the request, and is never a key.
    id_was_replaced: bool = False  # The client's own was too long, or not printable.
    method: str = ""
    path: str = ""  # without the query, and cut short
    status: int = 0
    error: str = ""  # "disconnect", or the status of an error that came after the headers
    seconds: float = 0.0
    generation: GenerationRecord | None = None  # once the request has gone to the engine

    @staticmethod
    def of(scope: Scope) -> "RequestRecord":
        record: RequestRecord = scope.setdefault("mmserve.record", RequestRecord())
        return record

    @property
    def time_to_first_token(self) -> float | None:
        first = self.generation.first_token_time if self.generation else None
        return None if first is None else first - self.arrival
