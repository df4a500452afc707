"""A config's rotary settings, worked out to one frequency and one axis for each pair."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from mmserve.config import ConfigError, RopeConfig
from mmserve.kernels import portable_math

_SCALED_TYPES = ("linear", "llama3", "yarn")


def rope_parameters(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Merges a JSON config's older `rope_theta` and `rope_scaling` with its `rope_parameters`."""
    saved, scaling = settings.get("rope_parameters") or {}, settings.get("rope_scaling") or {}
    defaults = {"rope_theta": 1e4, "partial_rotary_factor": 1.0}
    parameters = {name: settings.get(name, default) for name, default in defaults.items()}
    source = scaling or saved
    rope_type = source.get("rope_type", source.get("type", "default"))
    return parameters | saved | scaling | {"rope_type": rope_type}


def rope_config(
    parameters: Mapping[str, Any],
    head_dim: int,
    *,
    interleaved: bool = False,
    partial: bool = False,
) -> RopeConfig:
    """`parameters` are transformers' `rope_parameters`.

    `partial` says that the model's own code applies `partial_rotary_factor`, as Llama's does not.
    """
    factor = parameters.get("partial_rotary_factor", 1)
    if factor != 1 and not partial:
        raise ConfigError("rope over part of a head (partial_rotary_factor) is not supported")
    rotary_dim = int(head_dim * factor)
    if rotary_dim % 2 or not 0 < rotary_dim <= head_dim:
        raise ConfigError(f"rope cannot turn {rotary_dim} of a head's {head_dim} dimensions")
    # In float32, as in transformers: at a far position, the last bit of a frequency moves the
    # angle by thousandths of a radian.
    frequencies, amplitude = _frequencies({**parameters, "partial_rotary_factor": 1.0}, rotary_dim)
    axes = _axes(parameters.get("mrope_section"), rotary_dim // 2, interleaved)
    return RopeConfig(tuple(frequencies.tolist()), axes, float(amplitude))


class _PortablePowers(TorchFunctionMode):
    """Takes over `base ** tensor`, the one step of the formulas whose bits follow the processor."""

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is not Tensor.__rpow__:
            return function(*args, **kwargs or {})
        exponents, base = args
        return torch.from_numpy(portable_math.powers(base, exponents.tolist())).to(exponents.dtype)


def _frequencies(parameters: Mapping[str, Any], head_dim: int) -> tuple[Tensor, float]:
    rope_type = parameters["rope_type"]
    if rope_type in ("default", "mrope"):
        exponents = torch.arange(0, head_dim, 2).float() / head_dim
        with _PortablePowers():
            return 1.0 / parameters["rope_theta"] ** exponents, 1.0
    if rope_type not in _SCALED_TYPES:
        known = ", ".join(("default", *_SCALED_TYPES))
        raise ConfigError(f"rope type {rope_type!r} is not supported; these are: {known}")
    from transformers import ROPE_INIT_FUNCTIONS, LlamaConfig

    config = LlamaConfig(head_dim=head_dim)  # any config class can carry the parameters
    config.rope_parameters = dict(parameters)
    with _PortablePowers():
        return ROPE_INIT_FUNCTIONS[rope_type](config)


def _axes(sections: Sequence[int] | None, pairs: int, interleaved: bool) -> tuple[int, ...]:
    if sections is None:
        return (0,) * pairs
    if len(sections) != 3 or sum(sections) != pairs:
        raise ConfigError(f"mrope_section must be three numbers that sum to {pairs}: {sections}")
    if interleaved:
        return tuple(i % 3 if i // 3 < sections[i % 3] else 0 for i in range(pairs))
    return tuple(axis for axis, count in enumerate(sections) for _ in range(count))
