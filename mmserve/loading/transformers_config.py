"""From config.json to transformers' config objects, and from those to our plain data."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from mmserve.config import ConfigError, DecoderConfig
from mmserve.loading.rope_config import rope_config, rope_parameters


@contextmanager
def config_errors(subject: str) -> Iterator[None]:
    """Turns any error that a bad setting causes into a ConfigError."""
    try:
        yield
    except ConfigError:
        raise
    except Exception as error:  # transformers' validation errors share no base class with the rest
        reason = " ".join(f"{type(error).__name__}: {error}".split())
        raise ConfigError(f"{subject} lacks or misstates a setting: {reason}") from error


def parse_config(settings: dict[str, Any]) -> Any:
    """transformers fills in the defaults and converts older layouts. No remote code is run."""
    from transformers import CONFIG_MAPPING

    return CONFIG_MAPPING[settings["model_type"]](**_normalised(settings))


def _normalised(settings: dict[str, Any]) -> dict[str, Any]:
    # transformers refuses some nulls that older releases wrote. For the KV heads, null means one
    # for each query head, which is not the default.
    settings = {
        name: _normalised(value) if name in ("text_config", "vision_config") and value else value
        for name, value in settings.items()
        if value is not None or name == "num_key_value_heads"
    }
    # We read the EOS ids from the files. transformers would warn of any outside the vocabulary.
    settings |= dict.fromkeys(["bos_token_id", "eos_token_id", "pad_token_id"])
    if settings.get("rope_scaling") and settings.get("rope_parameters"):
        # A user has added YaRN by hand. transformers would drop the saved rope_theta for it.
        settings["rope_scaling"] = rope_parameters(settings)
    return settings


def decoder_config(
    config: Any,
    *,
    mrope_section: Sequence[int] | None = None,
    mrope_interleaved: bool = False,
    **features: bool,
) -> DecoderConfig:
    """Reads the settings that Llama-like text configs share.

    `mrope_section` is the default for a config that has none. `features` are the optional fields
    of DecoderConfig, such as `qkv_bias`.
    """
    if config.hidden_act not in ("silu", "swish"):
        raise ConfigError(f"the activation {config.hidden_act!r} is not supported, only silu")
    if any(kind != "full_attention" for kind in getattr(config, "layer_types", None) or ()):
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
    return DecoderConfig(
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        intermediate_size=config.intermediate_size,
        num_layers=config.num_hidden_layers,
        num_heads=num_heads,
        num_kv_heads=num_kv_heads,
        head_dim=head_dim,
        rms_norm_eps=config.rms_norm_eps,
        rope=rope_config(rope, head_dim, interleaved=mrope_interleaved),
        max_positions=max_positions,
        **features,
    )
