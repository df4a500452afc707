"""A run's figures, and the versioned JSON that stores them. Times are in seconds."""

import itertools
import json
from collections import Counter
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, Literal

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from mmserve.config import ConfigError

from .options import Load
from .stream import Answer

VERSION = 1
_MAX_ERROR_LENGTH = 300


class _Record(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)


class Spread(_Record):
    mean: float
    p50: float
    p90: float
    p99: float


class Timing(_Record):
    """One request. `sent` counts from the run's start, and the other times from `sent`."""

    sent: float
    first_token: float | None
    end: float
    prompt_tokens: int | None
    tokens: int
    error: str | None


class Figures(_Record):
    """Rates and spreads count only the requests that succeeded."""

    duration: float
    requests_per_second: float
    tokens_per_second: float
    ttft: Spread | None
    tpot: Spread | None
    inter_token: Spread | None
    end_to_end: Spread | None
    tokens_per_step: float | None
    cached_share: float | None
    peak_running: int
    failed: int
    over_limit: int
    without_usage: int


class Repeatability(_Record):
    replayed: int
    differing: int


class Run(_Record):
    name: str
    url: str
    model: str
    started: datetime
    dataset: str
    load: Load
    settings: dict[str, Any]
    figures: Figures
    repeatability: Repeatability | None
    requests: list[Timing]
    file: Path | None = Field(default=None, exclude=True)  # Set if it was read from a file.

    def errors(self) -> list[tuple[str, int]]:
        return Counter(r.error for r in self.requests if r.error is not None).most_common()


class Results(_Record):
    format: Literal["mmserve-bench"] = "mmserve-bench"
    version: int = VERSION
    runs: list[Run]


def timings(answers: Sequence[Answer]) -> list[Timing]:
    start = min(answer.sent for answer in answers)
    return [
        Timing(
            sent=round(a.sent - start, 6),
            first_token=round(a.token_times[0] - a.sent, 6) if a.token_times else None,
            end=round(a.ended - a.sent, 6),
            prompt_tokens=a.prompt_tokens,
            tokens=a.num_tokens,
            error=a.error and a.error[:_MAX_ERROR_LENGTH],
        )
        for a in answers
    ]


def summarise(answers: Sequence[Answer], max_tokens: int) -> Figures:
    good = [a for a in answers if a.error is None]
    duration = max(a.ended for a in answers) - min(a.sent for a in answers)
    tokens = sum(a.num_tokens for a in good)
    gaps = (pair for a in good for pair in itertools.pairwise(a.token_times))
    longer = [a for a in good if a.num_tokens > 1]
    with_cached = [a for a in good if a.cached_tokens is not None]
    return Figures(
        duration=duration,
        requests_per_second=_ratio(len(good), duration) or 0,
        tokens_per_second=_ratio(tokens, duration) or 0,
        ttft=_spread([a.token_times[0] - a.sent for a in good]),
        tpot=_spread([(a.ended - a.token_times[0]) / (a.num_tokens - 1) for a in longer]),
        inter_token=_spread([later - earlier for earlier, later in gaps]),
        end_to_end=_spread([a.ended - a.sent for a in good]),
        tokens_per_step=_ratio(tokens, sum(a.steps or len(a.token_times) for a in good)),
        cached_share=_ratio(
            sum(a.cached_tokens or 0 for a in with_cached),
            sum(a.prompt_tokens or 0 for a in with_cached),
        ),
        peak_running=_peak([(a.token_times[0], a.ended) for a in answers if a.token_times]),
        failed=len(answers) - len(good),
        over_limit=sum(a.num_tokens > max_tokens for a in answers),
        without_usage=sum(a.completion_tokens is None for a in good),
    )


def to_json(runs: list[Run]) -> str:
    results = Results(runs=runs).model_dump()
    return json.dumps(results, indent=1, default=datetime.isoformat) + "\n"


def read_runs(file: Path) -> list[Run]:
    try:
        stored = json.loads(file.read_bytes())
    except OSError as error:
        raise ConfigError(
            f"{file} is neither a URL that starts with http nor a file of results: {error.strerror}"
        ) from error
    except ValueError as error:
        raise ConfigError(f"{file} is not JSON: {error}") from error
    if not isinstance(stored, dict) or stored.get("format") != "mmserve-bench":
        raise ConfigError(f"{file} was not written by mmserve bench --json")
    if (version := stored.get("version")) != VERSION:
        raise ConfigError(f"{file} has version {version!r}, and this mmserve reads {VERSION}")
    try:
        return [
            run.model_copy(update={"file": file}) for run in Results.model_validate(stored).runs
        ]
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"]))
        raise ConfigError(f"{file} is damaged at {place}: {first['msg']}") from error


def _ratio(part: float, whole: float) -> float | None:
    return part / whole if whole else None


def _spread(values: list[float]) -> Spread | None:
    if not values:
        return None
    p50, p90, p99 = np.percentile(values, (50, 90, 99)).tolist()
    return Spread(mean=sum(values) / len(values), p50=p50, p90=p90, p99=p99)


def _peak(spans: list[tuple[float, float]]) -> int:
    """The most spans that overlap. At the same instant, a start counts before an end."""
    edges = sorted([(start, -1) for start, _ in spans] + [(end, 1) for _, end in spans])
    return max(itertools.accumulate(-sign for _, sign in edges), default=0)
