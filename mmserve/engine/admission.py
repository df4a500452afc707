"""Checks a request against the model and the engine, so that nothing admitted can fail for it."""

import secrets
import uuid
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from mmserve.config import EngineOptions, ModelConfig
from mmserve.finish import token_limit
from mmserve.request import EngineInfo, Prompt, Request, RequestError, SamplingParams

_NEUTRAL_SAMPLING = {"temperature": 1.0, "top_p": 1.0, "top_k": 0}


def check_limits(params: SamplingParams, options: EngineOptions) -> None:
    """The operator's limits, which cost nothing to check and so come before the prompt is built."""
    for name, asked, option in (
        ("n", params.n, "max_n"),
        ("stop", len(params.stop_strings), "max_stop_strings"),
        ("top_logprobs", params.top_logprobs, "max_top_logprobs"),
    ):
        if asked > (most := getattr(options, option)):
            raise RequestError(f"{name} takes at most {most} ({option}), not {asked}", name)


def admit(
    prompt: Prompt,
    params: SamplingParams,
    model: ModelConfig,
    info: EngineInfo,
    cache_salt: str = "",
) -> Request:
    if not isinstance(cache_salt, str):
        raise RequestError("cache_salt must be a string", "cache_salt")
    if not prompt.token_ids:
        raise RequestError("the prompt is empty", "prompt")
    limit = token_limit(params, len(prompt.token_ids), info.max_model_len, info.max_total_tokens)
    vocab_size = model.decoder.vocab_size
    if params.top_logprobs > vocab_size:
        raise RequestError(
            f"top_logprobs is above the {vocab_size} tokens there are", "top_logprobs"
        )
    check_token_ids("prompt", prompt.token_ids, vocab_size)
    check_token_ids("logit_bias", params.logit_bias, vocab_size)
    check_token_ids("stop_token_ids", params.stop_token_ids, vocab_size)

    asked = {name: getattr(params, name) for name in _NEUTRAL_SAMPLING}
    asked = {name: value for name, value in asked.items() if value is not None}
    sampling: dict[str, Any] = _NEUTRAL_SAMPLING | (asked or model.default_sampling)
    params = replace(
        params,
        **sampling,
        seed=secrets.randbits(63) if params.seed is None else params.seed,
        # Copies, in plain containers: the caller may change its own while these are queued.
        stop=tuple(params.stop_strings),
        stop_token_ids=tuple(map(int, params.stop_token_ids)),
        logit_bias=dict(params.logit_bias),
        # The engine gets these as a compiled grammar.
        response_format=None,
        structured_outputs=None,
    )
    return Request(uuid.uuid4().hex, prompt, params, limit, cache_salt)


def check_token_ids(name: str, token_ids: Iterable[int], vocab_size: int) -> None:
    for token_id in token_ids:
        if not (isinstance(token_id, int) and 0 <= token_id < vocab_size):
            raise RequestError(
                f"{name} has the token id {token_id!r}; ids run from 0 to {vocab_size - 1}", name
            )
