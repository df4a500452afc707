"""Validates requests in the front end, so that the engine never receives an invalid one."""

import hashlib
import secrets
import uuid
from array import array
from collections.abc import Iterable
from copy import copy
from dataclasses import replace
from typing import Any

from mmserve.config import EngineOptions, ModelConfig
from mmserve.finish import token_limit
from mmserve.request import EngineInfo, Prompt, Request
from mmserve.request_errors import ContextExceeded, RequestError, context_exceeded, excerpt
from mmserve.sampling_params import SamplingParams, Unset

_NEUTRAL_SAMPLING = {"temperature": 1.0, "top_p": 1.0, "top_k": 0}


def check_limits(params: SamplingParams, options: EngineOptions) -> None:
    """Checks the operator's limits. This is cheap, so it runs before the prompt is built."""
    for name, value, option in (
        ("n", params.n, "max_n"),
        ("stop", len(params.stop_strings), "max_stop_strings"),
        ("top_logprobs", params.num_top_logprobs, "max_top_logprobs"),
        ("prompt_logprobs", params.prompt_logprobs or 0, "max_top_logprobs"),
    ):
        if value > (limit := getattr(options, option)):
            raise RequestError(f"{name} takes at most {limit} ({option}), not {value}", name)


def make_request(
    prompt: Prompt,
    params: SamplingParams,
    model: ModelConfig,
    info: EngineInfo,
    cache_salt: str = "",
) -> Request:
    return make_requests([prompt], params, model, info, cache_salt)[0]


def make_requests(
    prompts: Iterable[Prompt],
    params: SamplingParams,
    model: ModelConfig,
    info: EngineInfo,
    cache_salt: str = "",
) -> list[Request]:
    """Validates one client's prompts, which share one copy of the stops, biases and salt."""
    if not isinstance(cache_salt, str):
        raise RequestError("cache_salt must be a string", "cache_salt")
    if cache_salt:  # It is hashed here, since it may be megabytes long.
        cache_salt = hashlib.sha256(cache_salt.encode(errors="surrogatepass")).hexdigest()
    params, client_id, requests = _resolve(params, model), uuid.uuid4().hex, []
    for prompt in prompts:
        if not len(prompt.token_ids):
            raise RequestError("the prompt is empty", "prompt")
        limit = _token_limit(prompt, params, info)
        check_token_ids("prompt", prompt.token_ids, model.decoder.vocab_size)
        packed = replace(
            prompt, token_ids=array("i", prompt.token_ids)
        )  # A list is 9 times larger.
        requests.append(
            Request(
                uuid.uuid4().hex, packed, _seeded(params), limit, cache_salt, client_id=client_id
            )
        )
    return requests


def _token_limit(prompt: Prompt, params: SamplingParams, info: EngineInfo) -> int:
    """A long video can take more M-RoPE positions than tokens, and both must fit the context."""
    num_tokens = len(prompt.token_ids)
    length = max(num_tokens, 0 if prompt.positions is None else int(prompt.positions.max()) + 1)
    try:
        return token_limit(params, length, info.max_model_len, info.max_total_tokens)
    except ContextExceeded as error:
        if length == num_tokens:
            raise
        problem = f"{error.problem}, counting the positions that a video's length takes"
        raise context_exceeded(info.capacity, problem, error.param or "") from None


def _resolve(params: SamplingParams, model: ModelConfig) -> SamplingParams:
    """Checks the params against the vocabulary, and fills in the model's defaults."""
    vocab_size = model.decoder.vocab_size
    counts = {"top_logprobs": params.num_top_logprobs, "prompt_logprobs": params.prompt_logprobs}
    for name, count in counts.items():
        if (count or 0) > vocab_size:
            raise RequestError(f"{name} is above the {vocab_size} tokens there are", name)
    stop_token_ids = tuple(map(int, set(params.stop_token_ids)))
    check_token_ids("logit_bias", params.logit_bias, vocab_size)
    check_token_ids("stop_token_ids", stop_token_ids, vocab_size)

    requested = {name: getattr(params, name) for name in _NEUTRAL_SAMPLING}
    requested = {name: value for name, value in requested.items() if value is not None}
    sampling: dict[str, Any] = _NEUTRAL_SAMPLING | (requested or model.default_sampling)
    penalty = params.repetition_penalty
    if isinstance(penalty, Unset):
        penalty = model.default_sampling.get("repetition_penalty", 1.0)
    sampling["repetition_penalty"] = penalty
    return replace(
        params,
        **sampling,
        logprobs=params.wants_logprobs,
        top_logprobs=params.num_top_logprobs,
        # These are copied, because the caller may mutate its own while the request is queued.
        stop=tuple(params.stop_strings),
        stop_token_ids=stop_token_ids,
        logit_bias=dict(params.logit_bias),
        # The engine gets these as a compiled grammar.
        response_format=None,
        structured_outputs=None,
    )


def _seeded(params: SamplingParams) -> SamplingParams:
    if params.seed is None:
        # Not `replace`, which would check every stop id and bias again for each prompt.
        params = copy(params)
        object.__setattr__(params, "seed", secrets.randbits(63))
    return params


def check_token_ids(name: str, token_ids: Iterable[int], vocab_size: int) -> None:
    for token_id in token_ids:
        if not (isinstance(token_id, int) and 0 <= token_id < vocab_size):
            raise RequestError(
                f"{name} has the token id {excerpt(token_id)}; ids run from 0 to {vocab_size - 1}",
                name,
            )
