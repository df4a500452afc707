"""From config.json to transformers' config objects, and from those to our plain data."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import fields
from typing import Any

from mmserve.config import ConfigError, DecoderConfig, MoeConfig
from mmserve.loading.rope_config import rope_config, rope_parameters

_EXPERT_COUNTS = "num_experts", "num_local_experts", "n_routed_experts"


@contextmanager
def config_errors(subject: str) -> Iterator[None]:
    """Turns any error that a bad setting causes into a ConfigError."""
    try:
        yield
    except (ConfigError, ImportError):
        raise
    except Exception as error:  # transformers' validation errors share no base class with the rest
        reason = " ".join(f"{type(error).__name__}: {error}".split())
        raise ConfigError(f"{subject} lacks or misstates a setting: {reason}") from error


def parse_config(settings: dict[str, Any]) -> Any:
    """transformers fills in the defaults and converts older layouts. No remote code is run."""
    from transformers import CONFIG_MAPPING

    config_class = CONFIG_MAPPING[settings["model_type"]]
    if "text_config" in config_class.sub_configs and not settings.get("text_config"):
        # A flat config. Only some of transformers' classes would look for the decoder's here.
        flat = {k: v for k, v in settings.items() if k not in ("model_type", "vision_config")}
        settings = {k: v for k, v in settings.items() if not k.startswith("rope_")}
        settings["text_config"] = flat
    return config_class(**_conformed(settings, config_class))


def _conformed(settings: dict[str, Any], config_class: Any) -> dict[str, Any]:
    """transformers checks types strictly, and other tools write 1 for 1.0, and null for unset."""
    from transformers import CONFIG_MAPPING, AutoConfig, PreTrainedConfig

    # The annotations are partly strings, so all are read as text.
    annotations = {field.name: str(field.type) for field in fields(config_class)}
    conformed = {}
    for name, value in settings.items():
        types = re.findall(r"\w+", annotations.get(name, ""))
        if value and (sub_class := config_class.sub_configs.get(name)):
            if sub_class is AutoConfig:
                sub_class = (
                    CONFIG_MAPPING[value["model_type"]]
                    if "model_type" in value
                    else PreTrainedConfig
                )
            value = _conformed(value, sub_class)
        elif type(value) is int and "float" in types and "int" not in types:
            value = float(value)
        if value is not None or "None" in types:
            conformed[name] = value
    # We read the EOS ids from the files. transformers would warn of any outside the vocabulary.
    conformed |= dict.fromkeys(["bos_token_id", "eos_token_id", "pad_token_id"])
    if settings.get("rope_scaling") and settings.get("rope_parameters"):
        # A user has added YaRN by hand. transformers would drop the saved rope_theta for it.
        conformed["rope_scaling"] = rope_parameters(settings)
    return conformed


def decoder_config(
    config: Any,
    *,
    mrope_section: Sequence[int] | None = None,
    mrope_interleaved: bool = False,
    partial_rope: bool = False,
    **features: Any,
) -> DecoderConfig:
    """Reads the settings that Llama-like text configs share.

    `mrope_section` is the default for a config that has none. `features` are the optional fields
    of DecoderConfig, such as `qkv_bias`.
    """
    if config.hidden_act not in ("silu", "swish"):
        raise ConfigError(f"the activation {config.hidden_act!r} is not supported, only silu")
    if _has_sliding_window(config, features.get("recurrent_layers", ())):
        raise ConfigError("sliding-window attention is not supported")
    num_heads, num_kv_heads = config.num_attention_heads, config.num_key_value_heads
    if num_heads % num_kv_heads:
        raise ConfigError(f"{num_heads} attention heads cannot share {num_kv_heads} KV heads")
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // num_heads
    rope = {"mrope_section": mrope_section, **config.rope_parameters}
    max_positions = config.max_position_embeddings
    if rope["rope_type"] == "yarn":
        # Qwen's recipe for long contexts adds YaRN and leaves max_position_embeddings as it was.
        stretched = int(rope["original_max_position_embeddings"] * rope["factor"])
        max_positions = max(max_positions, stretched)
    if "moe" not in features and any(getattr(config, name, 0) for name in _EXPERT_COUNTS):
        raise ConfigError(f"the config names experts, which {config.model_type} does not have")
    return DecoderConfig(
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        intermediate_size=getattr(config, "intermediate_size", 0),  # not if all layers have experts
        num_layers=config.num_hidden_layers,
        num_heads=num_heads,
        num_kv_heads=num_kv_heads,
        head_dim=head_dim,
        rms_norm_eps=config.rms_norm_eps,
        rope=rope_config(rope, head_dim, interleaved=mrope_interleaved, partial=partial_rope),
        max_positions=max_positions,
        **features,
    )


def moe_config(config: Any, **fields: Any) -> MoeConfig:
    """Reads the sizes under Qwen's names. `fields` are the optional fields of MoeConfig."""
    count, chosen = config.num_experts, config.num_experts_per_tok
    if not 0 < chosen <= count:
        raise ConfigError(f"a token cannot use {chosen} of {count} experts")
    return MoeConfig(count, chosen, config.moe_intermediate_size, **fields)


def _has_sliding_window(config: Any, recurrent_layers: Sequence[int]) -> bool:
    if layer_types := getattr(config, "layer_types", None):
        kinds = (kind for i, kind in enumerate(layer_types) if i not in recurrent_layers)
        return any(kind != "full_attention" for kind in kinds)
    # A model ignores the setting unless its config class declares it.
    window = config.sliding_window if hasattr(type(config), "sliding_window") else None
    return bool(window and window < config.max_position_embeddings)


def ties_embeddings(*levels: dict[str, Any], default: bool) -> bool:
    """A VLM may state the flag beside its text_config, or inside it. Either one counts."""
    flags = [level.get("tie_word_embeddings") for level in levels]
    return default if all(flag is None for flag in flags) else any(flags)
