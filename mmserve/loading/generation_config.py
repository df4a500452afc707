"""The sampling defaults in a checkpoint's generation_config.json."""

import logging
from typing import Any

from mmserve.config import ConfigError
from mmserve.request_errors import RequestError
from mmserve.sampling_params import SamplingParams

logger = logging.getLogger("mmserve")

_APPLIED = ("temperature", "top_p", "top_k", "repetition_penalty")
# Other settings that would change an answer, each with its neutral value.
_NOT_APPLIED: dict[str, Any] = {
    "do_sample": True,
    "num_beams": 1,
    "max_new_tokens": None,
    "min_new_tokens": 0,
    "min_length": 0,
    "min_p": 0,
    "typical_p": 1,
    "presence_penalty": 0,
    "frequency_penalty": 0,
    "no_repeat_ngram_size": 0,
    "stop_strings": [],
    "bad_words_ids": [],
    "suppress_tokens": [],
    "begin_suppress_tokens": [],
    "sequence_bias": [],
}


def check_overrides(overrides: dict[str, Any]) -> None:
    """The operator typed these, so one that cannot be applied is an error, and not a warning."""
    subject = "override_generation_config"
    for name, value in overrides.items():
        if name not in _APPLIED or value is None:
            raise ConfigError(
                f"{subject} takes numbers for {', '.join(_APPLIED)}, not {name}={value!r}: "
                "send other settings with each request"
            )
    try:
        SamplingParams(**overrides)
    except RequestError as error:
        raise ConfigError(f"{subject}: {error}") from None


def default_sampling(generation: dict[str, Any]) -> dict[str, Any]:
    """The defaults that a request could have set itself. Warns of those that are left out."""
    defaults = {}
    for name, value in generation.items():
        if name in _APPLIED:
            try:
                SamplingParams(**{name: value})
                defaults[name] = value
            except RequestError as error:
                logger.warning("generation_config.json: %s, so it is not applied", error)
    if ignored := [name for name, off in _NOT_APPLIED.items() if generation.get(name, off) != off]:
        logger.warning("generation_config.json: these are not applied: %s", ", ".join(ignored))
    return defaults
