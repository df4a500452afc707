"""Reads a checkpoint's JSON files into a ModelConfig, and refuses what cannot be served."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

from mmserve.config import ConfigError, EngineOptions, ModelConfig
from mmserve.loading.eos_tokens import eos_token_ids
from mmserve.loading.folder import fetch_weights, find_folder, read_json
from mmserve.loading.generation_config import check_overrides, default_sampling
from mmserve.loading.quantization_config import quantization_config
from mmserve.loading.transformers_config import config_errors, parse_config, ties_embeddings
from mmserve.models.family import Family, VisionFamily
from mmserve.models.registry import find_text_family, servable_families
from mmserve.request_errors import excerpt

logger = logging.getLogger("mmserve")


def model_config_for(options: EngineOptions, *, with_weights: bool = True) -> ModelConfig:
    """The checkpoint's config, as the options choose and change it."""
    overrides = options.override_generation_config or {}
    check_overrides(overrides)
    if options.revision and Path(options.model).expanduser().is_dir():
        logger.warning("The model is a folder, so the revision %a is not used", options.revision)
    config = load_model_config(
        options.model,
        revision=options.revision,
        download_dir=options.download_dir,
        with_weights=with_weights and options.load_format != "dummy",
    )
    return replace(config, default_sampling=config.default_sampling | overrides)


def load_model_config(
    model: str,
    *,
    revision: str | None = None,
    download_dir: str | None = None,
    with_weights: bool = True,
) -> ModelConfig:
    """`model` is a folder or a hub name. Weights are fetched last, once the model is accepted."""
    folder = find_folder(model, revision, download_dir)
    with config_errors(model):
        config = _read_config(folder)
    if config.quantization:
        logger.info(
            f"The checkpoint is in {config.quantization.method}. Only its weights are quantised "
            "here, so any scales for activations or the KV cache are not used"
        )
    if with_weights:
        fetch_weights(model, folder, download_dir)
    return config


def check_same_model(
    config: ModelConfig, model: str, revision: str | None = None, download_dir: str | None = None
) -> Path:
    """The folder of other weights for a running model, which must have the same architecture.

    A trainer's checkpoint often has no tokenizer or processor, so only config.json is compared.
    """
    new = load_model_config(model, revision=revision, download_dir=download_dir)
    was, now = _architecture(config), _architecture(new)
    if name := next((name for name in was | now if was.get(name) != now.get(name)), None):
        raise ConfigError(
            f"{model} is another model: its {name} is {excerpt(now.get(name))}, not "
            f"{excerpt(was.get(name))}. That takes a restart"
        )
    return new.path


def _architecture(config: ModelConfig) -> dict[str, Any]:
    settings = {"model_type": config.family, **vars(config.decoder)}
    settings["quant_method"] = config.quantization and config.quantization.method
    del settings["tie_word_embeddings"], settings["has_mtp_head"]  # The tensors decide these.
    if config.vision:
        vision = vars(config.vision).items()
        settings |= {f"vision {k}": v for k, v in vision if k not in ("pixel_mean", "pixel_std")}
    return settings


def _read_config(folder: Path) -> ModelConfig:
    settings = read_json(folder, "config.json")
    text_settings = settings.get("text_config") or settings
    family = _supported_family(settings, text_settings)
    quantization = quantization_config(settings, text_settings)
    config = parse_config(settings)
    is_vlm = isinstance(family, VisionFamily)
    text_config = config.text_config if is_vlm else config
    # Read model_type from the class: in some checkpoints, the instance has the VLM's.
    text_family = find_text_family(type(text_config).model_type)
    by_default = any(getattr(each, "tie_word_embeddings", False) for each in (config, text_config))
    is_tied = ties_embeddings(settings, text_settings, default=by_default)
    decoder = replace(text_family.decoder_config(text_config), tie_word_embeddings=is_tied)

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
        quantization=quantization,
    )


def _supported_family(settings: dict[str, Any], text_settings: dict[str, Any]) -> Family:
    families, model_type = servable_families(), settings.get("model_type") or ""
    supported = ", ".join(f"{name} ({family.title})" for name, family in families.items())
    if model_type not in families:
        raise ConfigError(f"model_type {model_type!r} is not supported; these are: {supported}")
    return families[model_type]
