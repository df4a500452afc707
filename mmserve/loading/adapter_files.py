"""Reads a LoRA adapter as PEFT saves it, and refuses by name the kinds that cannot be served."""

import hashlib
import math
import re
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mmserve.adapter import Adapter, LoraModule
from mmserve.config import ConfigError, ModelConfig
from mmserve.loading.folder import download, is_local_path, read_json
from mmserve.loading.stored_weights import StoredWeights
from mmserve.loading.transformers_config import config_errors
from mmserve.loading.weights import short_name

_CONFIG = "adapter_config.json"
_WEIGHT_FILES = "adapter_model.safetensors", "adapter_model.bin"
# A raw state dict also has the adapter's name, which is "default".
_FACTOR = re.compile(r"(?P<layer>.+)\.lora_(?P<factor>[AB])(\.default)?\.weight")
_REFUSED = {
    "use_dora": "DoRA",
    "lora_bias": "a bias of its own",
    "modules_to_save": "whole trained modules",
    "trainable_token_indices": "trained embeddings",
    "layer_replication": "repeated layers",
    "alora_invocation_tokens": "activated LoRA",
    "target_parameters": "LoRA on parameters, such as routed experts",
}
# PEFT turns each variant of LoRA on with a `use_` or `_config` setting. These change nothing else.
_HARMLESS = ("use_rslora", "eva_config", "megatron_config", "runtime_config")
# The other ways to initialise an adapter, such as PiSSA, change the base weights too.
_PLAIN_STARTS = (True, False, None, "gaussian", "eva", "orthogonal", "mica", "nora")


def read_adapter(
    path: str, config: ModelConfig, max_rank: int, download_dir: str | None = None
) -> Adapter:
    """`path` is a folder or a hub name. The engine checks each layer against the model."""
    folder = _find_folder(path, download_dir)
    with config_errors(str(folder / _CONFIG)):
        settings = read_json(folder, _CONFIG)
        _check_settings(settings)
        factors = _read_factors(folder).items()
        modules = {short_name(name): _module(name, a, b, settings) for name, (a, b) in factors}
    if (rank := max(len(module.a) for module in modules.values())) > max_rank:
        raise ConfigError(f"the adapter has rank {rank}, and max_lora_rank is {max_rank}")
    if not config.vision and any(re.search("visual|vision", name) for name in modules):
        raise ConfigError("the adapter changes a vision tower, and this model has none")
    return Adapter(_digest(modules), modules)


def _find_folder(path: str, download_dir: str | None) -> Path:
    folder = Path(path).expanduser()
    if not folder.is_dir():
        if path.count("/") != 1 or is_local_path(path):
            raise ConfigError(f"the adapter {path} is not a folder")
        folder = download(path, [_CONFIG, *_WEIGHT_FILES], download_dir=download_dir)
    if not (folder / _CONFIG).exists():
        raise ConfigError(f"{path} has no {_CONFIG}, so it is not a PEFT adapter")
    return folder


def _check_settings(settings: dict[str, Any]) -> None:
    if (kind := str(settings.get("peft_type", "LORA"))).upper() != "LORA":
        raise ConfigError(f"an adapter of the peft_type {kind!r} is not supported, only LORA")
    for name, value in settings.items():
        is_variant = name not in _HARMLESS and re.search("^use_|_config$", name)
        if value and (name in _REFUSED or is_variant):
            meaning = _REFUSED.get(name, "a variant of LoRA")
            raise ConfigError(f"an adapter with {name} ({meaning}) is not supported: merge it")
    if (value := settings.get("use_rslora")) not in (True, False, None):
        raise ConfigError(f"{_CONFIG} has use_rslora {value!r}, which must be true or false")
    if (bias := settings.get("bias")) not in (None, "none"):
        raise ConfigError(f"an adapter with bias {bias!r} is not supported, only 'none'")
    if (start := settings.get("init_lora_weights")) not in _PLAIN_STARTS:
        raise ConfigError(
            f"an adapter with init_lora_weights {start!r} is not supported, since that changed "
            "the base weights too: have PEFT convert it to plain LoRA, or merge it"
        )


def _read_factors(folder: Path) -> dict[str, list[NDArray[np.float32]]]:
    """Each layer's a and b, by PEFT's name for the layer."""
    file = next((folder / name for name in _WEIGHT_FILES if (folder / name).exists()), None)
    if not file:
        raise ConfigError(f"{folder} has no {_WEIGHT_FILES[0]}")
    weights = StoredWeights([file], lambda name: name.removeprefix("base_model.model."))
    found: dict[str, dict[str, NDArray[np.float32]]] = {}
    for name in weights:
        if not (match := _FACTOR.fullmatch(name)):
            raise ConfigError(
                f"the adapter has the tensor {name}, and only the lora_A and lora_B of linear "
                "layers are supported: not those of embeddings or the LM head, nor whole weights"
            )
        # A copy, since a trainer may write the file again. A convolution's kernel is flattened.
        values = weights.get(name, *weights.shape(name)).flatten(1).float().numpy().copy()
        if not (np.abs(values) <= np.finfo(np.float16).max).all():
            raise ConfigError(f"the adapter's {name} has values that are NaN, or beyond float16")
        found.setdefault(match["layer"], {})[match["factor"]] = values
    if not found:
        raise ConfigError(f"{file} has no tensors")
    if lone := next((layer for layer, factors in found.items() if len(factors) < 2), None):
        raise ConfigError(f"the adapter has only one of lora_A and lora_B for {lone}")
    return {layer: [factors["A"], factors["B"]] for layer, factors in found.items()}


def _module(
    name: str, a: NDArray[np.float32], b: NDArray[np.float32], settings: dict[str, Any]
) -> LoraModule:
    def setting(key: str, patterns: str) -> Any:
        """The first pattern that matches the end of the name overrides the setting."""
        overrides = (settings.get(patterns) or {}).items()
        matching = (value for end, value in overrides if re.fullmatch(rf"(.*\.)?({end})", name))
        return next(matching, settings.get(key, 8))  # PEFT's default for both

    rank, alpha = setting("r", "rank_pattern"), float(setting("lora_alpha", "alpha_pattern"))
    if not len(a) == b.shape[1] == rank:
        raise ConfigError(
            f"{_CONFIG} gives {name} the rank {rank!r}, but its lora_A has {len(a)} rows and its "
            f"lora_B has {b.shape[1]} columns"
        )
    if not (alpha and math.isfinite(alpha)):  # verl's exporter writes 0 if it does not know.
        raise ConfigError(
            f"{_CONFIG} gives {name} a lora_alpha of {alpha:g}: set it as it was in training"
        )
    return LoraModule(a, b, alpha / (math.sqrt(rank) if settings.get("use_rslora") else rank))


def _digest(modules: dict[str, LoraModule]) -> bytes:
    digest = hashlib.sha256()
    for name, module in sorted(modules.items()):
        digest.update(repr((name, module.a.shape, module.b.shape, module.scale)).encode())
        digest.update(module.a.data)
        digest.update(module.b.data)
    return digest.digest()
