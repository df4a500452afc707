"""A config's rotary settings, worked out to one frequency and one axis for each pair."""

import math
from typing import Any

import torch
from torch import Tensor

from mmserve.config import ConfigError, RopeConfig

_KINDS = ("default", "linear", "llama3", "yarn")


def rope_settings(text: dict[str, Any]) -> dict[str, Any]:
    """transformers 5's `rope_parameters`, from either layout."""
    settings: dict[str, Any] = {
        "rope_theta": text["rope_theta"],
        "partial_rotary_factor": text.get("partial_rotary_factor", 1),
        "original_max_position_embeddings": text["max_position_embeddings"],
        **text.get("rope_parameters", {}),
        **text.get("rope_scaling", {}),
    }
    scaling = text.get("rope_scaling") or settings  # added by hand, it overrides the saved kind
    kind = scaling.get("rope_type", scaling.get("type", "default"))
    return settings | {"rope_type": "default" if kind == "mrope" else kind}


def rope_config(settings: dict[str, Any], head_dim: int, *, interleaved: bool) -> RopeConfig:
    kind = settings["rope_type"]
    if kind not in _KINDS:
        raise ConfigError(f"rope type {kind!r} is not supported; these are: {', '.join(_KINDS)}")
    if settings["partial_rotary_factor"] != 1:
        raise ConfigError("rope over part of a head (partial_rotary_factor) is not supported")
    # In torch's float32 and in transformers' order of operations: at a far position, the last
    # bit of a frequency moves the angle by thousandths of a radian.
    periods = settings["rope_theta"] ** (torch.arange(0, head_dim, 2).float() / head_dim)
    frequencies, amplitude = 1.0 / periods, 1.0
    if kind == "linear":
        frequencies = frequencies / settings["factor"]
    elif kind == "llama3":
        frequencies = _llama3_frequencies(frequencies, settings)
    elif kind == "yarn":
        frequencies, amplitude = _yarn_frequencies(periods, settings), _yarn_amplitude(settings)
    axes = _axes(settings.get("mrope_section"), head_dim // 2, interleaved)
    return RopeConfig(tuple(frequencies.tolist()), axes, amplitude)


def _llama3_frequencies(frequencies: Tensor, settings: dict[str, Any]) -> Tensor:
    """Slow down the pairs that turn little over the original context."""
    low, high = settings["low_freq_factor"], settings["high_freq_factor"]
    turns = settings["original_max_position_embeddings"] / (2 * math.pi / frequencies)
    kept = ((turns - low) / (high - low)).clamp(0, 1)
    scaled: Tensor = (1 - kept) * frequencies / settings["factor"] + kept * frequencies
    return scaled


def _yarn_frequencies(periods: Tensor, settings: dict[str, Any]) -> Tensor:
    """As for Llama 3, but the blend is linear in the pair's index."""
    pairs = len(periods)

    def pair_that_turns(turns: float) -> float:
        period = settings["original_max_position_embeddings"] / (turns * 2 * math.pi)
        return pairs * math.log(period) / math.log(settings["rope_theta"])

    first = pair_that_turns(settings.get("beta_fast") or 32)
    last = pair_that_turns(settings.get("beta_slow") or 1)
    if settings.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * pairs - 1)
    kept = 1 - ((torch.arange(pairs).float() - first) / (last - first or 0.001)).clamp(0, 1)
    scaled: Tensor = 1.0 / (settings["factor"] * periods) * (1 - kept) + 1.0 / periods * kept
    return scaled


def _yarn_amplitude(settings: dict[str, Any]) -> float:
    if settings.get("attention_factor") is not None:
        return float(settings["attention_factor"])
    growth = 0.1 * math.log(max(settings["factor"], 1))
    if settings.get("mscale") and settings.get("mscale_all_dim"):
        return float((1 + growth * settings["mscale"]) / (1 + growth * settings["mscale_all_dim"]))
    return 1 + growth


def _axes(sections: list[int] | None, pairs: int, interleaved: bool) -> tuple[int, ...]:
    if sections is None:
        return (0,) * pairs
    if len(sections) != 3 or sum(sections) != pairs:
        raise ConfigError(f"mrope_section must be three numbers that sum to {pairs}: {sections}")
    if interleaved:
        return tuple(i % 3 if i // 3 < sections[i % 3] else 0 for i in range(pairs))
    return tuple(axis for axis, count in enumerate(sections) for _ in range(count))
