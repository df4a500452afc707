"""Reads a checkpoint's JSON files into a ModelConfig, and refuses what cannot be served."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from mmserve.config import ConfigError, ModelConfig
from mmserve.loading.eos_tokens import eos_token_ids
from mmserve.loading.folder import fetch_weights, find_folder, read_json
from mmserve.loading.generation_config import default_sampling
from mmserve.loading.transformers_config import config_errors, parse_config
from mmserve.models.family import Family, VisionFamily
from mmserve.models.registry import find_text_family, servable_families


def load_model_config(model: str, *, with_weights: bool = True) -> ModelConfig:
    """`model` is a folder or a hub name. Weights are fetched last, once the model is accepted."""
    folder = find_folder(model)
    with config_errors(model):
        config = _read_config(folder)
    if with_weights:
        fetch_weights(model, folder)
    return config


def _read_config(folder: Path) -> ModelConfig:
    settings = read_json(folder, "config.json")
    text_settings = settings.get("text_config") or settings
    family = _supported_family(settings, text_settings)
    config = parse_config(settings)
    is_vlm = isinstance(family, VisionFamily)
    text_config = config.text_config if is_vlm else config
    # Read model_type from the class: in some checkpoints, the instance has the VLM's.
    text_family = find_text_family(type(text_config).model_type)
    # A VLM may state the flag beside its text_config, or inside it. Either one counts.
    flags = [level.get("tie_word_embeddings") for level in (settings, text_settings)]
    if flags == [None, None]:
        flags = [getattr(level, "tie_word_embeddings", False) for level in (config, text_config)]
    decoder = replace(text_family.decoder_config(text_config), tie_word_embeddings=any(flags))

    generation = read_json(folder, "generation_config.json")
    generation = {name: value for name, value in generation.items() if value is not None}
    # From the files: transformers' default EOS ids are ordinary tokens in another vocabulary.
    eos_ids = eos_token_ids(folder, settings, text_settings, generation)
    return ModelConfig(
        path=folder,
        family=family.model_type,
        text_family=text_family.model_type,
        decoder=decoder,
        vision=family.vision_config(config, folder) if isinstance(family, VisionFamily) else None,
        eos_token_ids=frozenset(i for i in eos_ids if 0 <= i < decoder.vocab_size),
        default_sampling=default_sampling(generation),
    )


def _supported_family(settings: dict[str, Any], text_settings: dict[str, Any]) -> Family:
    families, model_type = servable_families(), settings.get("model_type") or ""
    supported = ", ".join(f"{name} ({family.title})" for name, family in families.items())
    if model_type not in families:
        raise ConfigError(f"model_type {model_type!r} is not supported; these are: {supported}")
    if settings.get("quantization_config") or text_settings.get("quantization_config"):
        raise ConfigError("quantised checkpoints are not supported: use the unquantised model")
    return families[model_type]
