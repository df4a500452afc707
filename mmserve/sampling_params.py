"""A request's sampling parameters, and the checks of their ranges."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from mmserve.request_errors import RequestError, excerpt

MAX_STOP_LENGTH = 1024


class Unset(float):
    """Marks a default value, which the model's generation config overrides."""


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """How to choose tokens and when to stop. The names are OpenAI's and vLLM's."""

    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    min_tokens: int = 0
    stop: str | Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    ignore_eos: bool = False
    # The model's own values apply only when none of these three is set.
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None  # 0 and -1 keep every token
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = Unset(1.0)
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    seed: int | None = None
    n: int = 1
    logprobs: bool | int = False  # a number is vLLM's way to ask for that many top_logprobs
    top_logprobs: int = 0
    # Score the prompt's tokens too, each with this many alternatives. It allows max_tokens=0.
    prompt_logprobs: int | None = None
    response_format: dict[str, Any] | None = None  # of the type text, json_object or json_schema
    structured_outputs: dict[str, Any] | None = None  # json, json_object, regex, choice or grammar

    def __post_init__(self) -> None:
        for name, (kind, low, high) in RANGES.items():
            value, may_be_unset = getattr(self, name), getattr(SamplingParams, name) is None
            if value is not None or not may_be_unset:
                _check_range(name, value, kind, low, high)
        for name in "max_tokens", "max_completion_tokens":
            if getattr(self, name) == 0 and self.prompt_logprobs is None:
                raise RequestError(f"{name} must be at least 1, unless the prompt is scored", name)
        _check_ranges("stop_token_ids", self.stop_token_ids, int, 0, math.inf)
        _check_ranges("logit_bias", self.logit_bias, int, 0, math.inf)
        _check_ranges("logit_bias", self.logit_bias.values(), float, -100, 100)
        _check_range("logprobs", self.logprobs or 0, int, 0, math.inf)
        if self.top_logprobs and not self.wants_logprobs:
            raise RequestError("top_logprobs needs logprobs to be true", "top_logprobs")
        if not all(isinstance(s, str) and 0 < len(s) <= MAX_STOP_LENGTH for s in self.stop_strings):
            raise RequestError(f"each stop string needs 1 to {MAX_STOP_LENGTH} characters", "stop")

    @property
    def stop_strings(self) -> Sequence[str]:
        return (self.stop,) if isinstance(self.stop, str) else self.stop

    @property
    def wants_logprobs(self) -> bool:
        return self.logprobs is not False and self.logprobs is not None

    @property
    def num_top_logprobs(self) -> int:
        return self.top_logprobs or (0 if self.logprobs is True else int(self.logprobs or 0))


RANGES: dict[str, tuple[type, float, float]] = {
    "max_tokens": (int, 0, math.inf),
    "max_completion_tokens": (int, 0, math.inf),
    "min_tokens": (int, 0, math.inf),
    "temperature": (float, 0, 100),
    "top_p": (float, 0, 1),
    "top_k": (int, -1, math.inf),
    "min_p": (float, 0, 1),
    "presence_penalty": (float, -2, 2),
    "frequency_penalty": (float, -2, 2),
    "repetition_penalty": (float, 0.01, 100),
    "seed": (int, -(2**63), 2**64 - 1),
    "n": (int, 1, math.inf),
    "top_logprobs": (int, 0, math.inf),
    "prompt_logprobs": (int, 0, math.inf),
}


def _check_range(name: str, value: float, kind: type, low: float, high: float) -> None:
    if not (isinstance(value, (int, kind)) and low <= value <= high):
        noun = "an integer" if kind is int else "a number"
        bounds = f"of at least {low}" if high == math.inf else f"from {low} to {high}"
        raise RequestError(f"{name} must be {noun} {bounds}, not {excerpt(value)}", name)


def _check_ranges(name: str, values: Iterable[float], kind: type, low: float, high: float) -> None:
    kinds = (int, kind)
    for value in values:  # there may be millions, so only a bad one costs a call
        if not (isinstance(value, kinds) and low <= value <= high):
            _check_range(name, value, kind, low, high)
