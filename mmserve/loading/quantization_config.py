"""Reads a checkpoint's `quantization_config`, and refuses by name what cannot be served."""

import re
from collections.abc import Iterable
from typing import Any, cast

import torch

from mmserve.config import ConfigError, QuantizationConfig, QuantizationGroup
from mmserve.kernels.quantized import GROUP_MULTIPLE, CodeType, Scheme

Settings = dict[str, Any]

_EVERY_LAYER = ("",)
_DECODER_LAYERS = (r"model\.layers\.",)
_LM_HEAD = r"lm_head$"
_STORED_PREFIXES = ("", "model.", "model.language_model.", "model.text_model.")
# Each tool's setting for weights that are right only if the activations are rotated too.
_ROTATIONS = ("transform_config", "rotation", "rotation_config", "spinquant_config")
_COMPRESSED_FORMATS = ("pack-quantized", "int-quantized", "float-quantized", "naive-quantized")


def quantization_config(*levels: Settings) -> QuantizationConfig | None:
    """`levels` are config.json and its text_config."""
    keys = "quantization_config", "compression_config"  # The second is compressed-tensors' older.
    settings = next((level[key] for level in levels for key in keys if level.get(key)), None)
    if settings is None:
        return None
    readers = {"fp8": _fp8, "awq": _awq, "gptq": _gptq, "compressed-tensors": _compressed_tensors}
    if not (method := str(settings.get("quant_method") or "").lower()):
        raise ConfigError("the quantization_config has no quant_method, so its format is unknown")
    if method not in readers:
        variant = settings.get("quant_algo") or settings.get("packing_format")
        raise ConfigError(
            f"the quant_method {method!r}{f' ({variant})' if variant else ''} is not supported; "
            f"these are: {', '.join(readers)}"
        )
    if key := next(filter(settings.get, _ROTATIONS), None):
        raise ConfigError(f"{method} with a {key} (rotated weights) is not supported")
    config = readers[method](settings)
    for group in config.groups:
        check_group_size(method, group.block[1])
    for pattern in (*config.ignored, *(p for group in config.groups for p in group.targets)):
        re.compile(pattern)  # so that a bad one is an error now
    return config


def check_group_size(subject: str, size: int) -> None:
    if size % GROUP_MULTIPLE:
        problem = f"only multiples of {GROUP_MULTIPLE}"
        raise ConfigError(f"{subject} with a group size of {size} is not supported, {problem}")


def declared_scheme(config: QuantizationConfig, layer: str, in_features: int) -> Scheme | None:
    """What the config says of a layer, for when there are no tensors to ask."""
    names = [prefix + layer for prefix in _STORED_PREFIXES]

    def matches(patterns: Iterable[str]) -> bool:
        return any(re.match(pattern, name) for pattern in patterns for name in names)

    group = next((group for group in config.groups if matches(group.targets)), None)
    if not group or matches(config.ignored):
        return None
    size = group.block[1] if group.block[1] < in_features else 0
    scale_dtype = torch.float32 if group.code_type == "fp8" else torch.float16
    return Scheme(cast(CodeType, group.code_type), size, scale_dtype, group.has_zero_points)


def _require(subject: str, settings: Settings, key: str, *allowed: Any) -> Any:
    """The first allowed value is the default."""
    value = allowed[0] if settings.get(key) is None else settings[key]
    value = value.lower() if isinstance(value, str) else value
    if value not in allowed:
        only = " or ".join(map(repr, allowed))
        raise ConfigError(f"{subject} with {key} {value!r} is not supported, only {only}")
    return value


def _not_converted(settings: Settings) -> tuple[str, ...]:
    """Each entry may be any run of the dotted parts of a name."""
    names = settings.get("modules_to_not_convert") or settings.get("ignored_layers") or []
    return _LM_HEAD, *(rf"(.*\.)?{re.escape(name.strip('.'))}(\.|$)" for name in names)


def _group_size(settings: Settings) -> int:
    return max(0, int(settings.get("group_size") or 0))  # -1 stands for a whole row


def _fp8(settings: Settings) -> QuantizationConfig:
    _require("fp8", settings, "fmt", "e4m3")
    rows, columns = settings.get("weight_block_size") or (0, 0)
    group = QuantizationGroup("fp8", (rows, columns), False, _EVERY_LAYER)
    return QuantizationConfig("fp8", (group,), _not_converted(settings))


def _awq(settings: Settings) -> QuantizationConfig:
    _require("awq", settings, "bits", 4)
    for key in "version", "format":
        _require("awq", settings, key, "gemm")
    group = QuantizationGroup("int4", (1, _group_size(settings)), True, _DECODER_LAYERS)
    return QuantizationConfig("awq", (group,), _not_converted(settings))


def _gptq(settings: Settings) -> QuantizationConfig:
    layouts = {
        _require("gptq", settings, k, "gptq", "gptq_v2") for k in ("checkpoint_format", "format")
    }
    _require("gptq", settings, "is_marlin_format", False)
    _require("gptq", settings, "pack_dtype", "int32")

    def group(own: Settings, targets: tuple[str, ...]) -> QuantizationGroup:
        size = _group_size(own)
        if own.get("desc_act") and size and not own.get("static_groups"):
            raise ConfigError("gptq with desc_act, which reorders groups, is not supported")
        return QuantizationGroup(
            f"int{_require('gptq', own, 'bits', 4, 8)}", (1, size), True, targets
        )

    # `dynamic` maps a pattern to the settings that differ, or with "-:" excludes it.
    dynamic = settings.get("dynamic") or {}
    ignored = tuple(pattern[2:] for pattern in dynamic if pattern.startswith("-:"))
    groups = [
        group(settings | changes, (pattern.removeprefix("+:"),))
        for pattern, changes in dynamic.items()
        if not pattern.startswith("-:")
    ]
    groups.append(group(settings, _DECODER_LAYERS + (_LM_HEAD,) * bool(settings.get("lm_head"))))
    return QuantizationConfig("gptq_v2" if "gptq_v2" in layouts else "gptq", tuple(groups), ignored)


def _compressed_tensors(settings: Settings) -> QuantizationConfig:
    name = "compressed-tensors"
    _require(f"{name}' sparsity", settings.get("sparsity_config") or {}, "format", "dense")
    groups = []
    for group in (settings.get("config_groups") or {}).values():
        layout = {"format": group.get("format") or settings.get("format")}
        is_packed = _require(name, layout, "format", *_COMPRESSED_FORMATS) == "pack-quantized"
        if not (weights := group.get("weights")):
            continue
        is_float = _require(name, weights, "type", "int", "float") == "float"
        bits = _require(
            name, weights, "num_bits", *((8, 4) if is_packed and not is_float else (8,))
        )
        _require(name, weights, "actorder", False, "weight", "static")
        blocks = {
            "channel": (1, 0),
            "tensor": (0, 0),
            "group": (1, _group_size(weights)),
            "block": tuple(weights.get("block_structure") or ()),
        }
        rows, columns = blocks[_require(name, weights, "strategy", *blocks)]
        code_type, is_symmetric = (
            "fp8" if is_float else f"int{bits}",
            weights.get("symmetric", True),
        )
        targets = _name_patterns(group["targets"])
        groups.append(QuantizationGroup(code_type, (rows, columns), not is_symmetric, targets))
    groups.sort(key=lambda group: "" in group.targets)  # A name outranks a class.
    return QuantizationConfig(name, tuple(groups), _name_patterns(settings.get("ignore") or []))


def _name_patterns(entries: Iterable[str]) -> tuple[str, ...]:
    """An entry is the class of all linear layers, a regular expression, or a whole name."""
    return tuple(
        "" if entry == "Linear" else entry[3:] if entry[:3] == "re:" else f"{re.escape(entry)}$"
        for entry in entries
    )
