"""Reads a checkpoint's JSON files into a ModelConfig, and refuses what cannot be served."""

from pathlib import Path
from typing import Any

from mmserve.config import ConfigError, DecoderConfig, ModelConfig
from mmserve.loading.folder import fetch_weights, find_folder, read_chat_template, read_json
from mmserve.loading.generation_config import default_sampling
from mmserve.loading.rope_config import rope_config, rope_settings
from mmserve.models.vision_config import vision_config

FAMILIES = {
    "qwen2_vl": "Qwen2-VL",
    "qwen2_5_vl": "Qwen2.5-VL",
    "qwen3_vl": "dense Qwen3-VL",
    "idefics3": "SmolVLM",
    "llama": "Llama 3.x",
    "qwen2": "Qwen2",
    "qwen3": "dense Qwen3",
}

# A saved config may leave out whatever equals transformers' default. Its default EOS ids are not
# taken over: in another vocabulary they are ordinary tokens.
_LLAMA = {
    "vocab_size": 32000,
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "hidden_act": "silu",
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-6,
    "rope_theta": 1e4,
}
_QWEN = _LLAMA | {"vocab_size": 151936, "intermediate_size": 22016}
_QWEN |= {"max_position_embeddings": 32768}
_QWEN2_VL = _QWEN | {"vocab_size": 152064, "hidden_size": 8192, "intermediate_size": 29568}
_QWEN2_VL |= {"num_hidden_layers": 80, "num_attention_heads": 64, "num_key_value_heads": 8}
_QWEN2_VL |= {"rms_norm_eps": 1e-5, "rope_theta": 1e6}
_TEXT_DEFAULTS = {
    "qwen2_vl": _QWEN2_VL,
    "qwen2_5_vl": _QWEN2_VL,
    "qwen3_vl": _QWEN | {"head_dim": 128, "max_position_embeddings": 128000, "rope_theta": 5e5},
    "idefics3": _LLAMA,
    "llama": _LLAMA,
    "qwen2": _QWEN,
    "qwen3": _QWEN | {"head_dim": 128},
}
_MROPE_SECTIONS = {"qwen2_vl": [16, 24, 24], "qwen2_5_vl": [16, 24, 24], "qwen3_vl": [24, 20, 20]}

# Some checkpoints name these nowhere but in the chat template.
_END_OF_TURN_TOKENS = ("<end_of_utterance>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>")


def load_model_config(model: str, *, with_weights: bool = True) -> ModelConfig:
    """`model` is a folder or a hub name. Weights are fetched last, once the model is accepted."""
    folder = find_folder(model)
    try:
        config = _read_config(folder)
    except ConfigError:
        raise
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise ConfigError(f"{model} has a missing or malformed setting: {error!r}") from error
    if with_weights:
        fetch_weights(model, folder)
    return config


def _read_config(folder: Path) -> ModelConfig:
    config = _without_nulls(read_json(folder, "config.json"))
    family = config.get("model_type", "")
    text = _without_nulls(config.get("text_config", config))
    text = _TEXT_DEFAULTS.get(family, {}) | text
    _check_supported(family, config, text)
    generation = _without_nulls(read_json(folder, "generation_config.json"))
    decoder = _decoder_config(family, config, text)
    eos_token_ids = _named_eos_ids(config, text, generation) | _tokenizer_eos_ids(folder)
    return ModelConfig(
        path=folder,
        family=family,
        decoder=decoder,
        vision=vision_config(folder, family, config),
        eos_token_ids=frozenset(i for i in eos_token_ids if 0 <= i < decoder.vocab_size),
        default_sampling=default_sampling(generation),
    )


def _without_nulls(settings: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if value is not None}


def _check_supported(family: str, config: dict[str, Any], text: dict[str, Any]) -> None:
    supported = ", ".join(f"{name} ({title})" for name, title in FAMILIES.items())
    if any(text.get(key) for key in ("num_experts", "num_local_experts", "n_routed_experts")):
        raise ConfigError(f"mixture-of-experts models are not supported; these are: {supported}")
    if family not in FAMILIES:
        raise ConfigError(f"model_type {family!r} is not supported; these are: {supported}")
    if family == "idefics3" and text.get("model_type", "llama") != "llama":
        raise ConfigError(f"idefics3 is supported with a llama decoder, not {text['model_type']}")
    if "quantization_config" in config or "quantization_config" in text:
        raise ConfigError("quantised checkpoints are not supported: use the unquantised model")
    if text["hidden_act"] not in ("silu", "swish"):
        raise ConfigError(f"the activation {text['hidden_act']!r} is not supported, only silu")
    if _has_sliding_layers(text):
        raise ConfigError("sliding-window attention is not supported")


def _has_sliding_layers(text: dict[str, Any]) -> bool:
    if "layer_types" in text:
        return any(kind != "full_attention" for kind in text["layer_types"])
    first_sliding_layer = text.get("max_window_layers", 0)
    return bool(text.get("use_sliding_window") and first_sliding_layer < text["num_hidden_layers"])


def _decoder_config(family: str, config: dict[str, Any], text: dict[str, Any]) -> DecoderConfig:
    num_heads = text["num_attention_heads"]
    num_kv_heads = text.get("num_key_value_heads", num_heads)
    if num_heads % num_kv_heads:
        raise ConfigError(f"{num_heads} attention heads cannot share {num_kv_heads} KV heads")
    head_dim = text.get("head_dim", text["hidden_size"] // num_heads)
    rope = rope_settings(text)
    if family in _MROPE_SECTIONS:
        rope.setdefault("mrope_section", _MROPE_SECTIONS[family])
    max_positions = text["max_position_embeddings"]
    if rope["rope_type"] == "yarn":
        # Qwen's recipe for long contexts adds YaRN and leaves max_position_embeddings as it was.
        stretched = int(rope["original_max_position_embeddings"] * rope["factor"])
        max_positions = max(max_positions, stretched)
    is_qwen2 = family.startswith("qwen2")
    tied = config.get("tie_word_embeddings", False)
    if family in ("qwen2_vl", "qwen2_5_vl"):  # re-saved by transformers 4, the flag moved inside
        tied = tied or text.get("tie_word_embeddings", False)
    elif "tie_word_embeddings" not in config and family == "qwen3_vl":
        tied = text.get("tie_word_embeddings", False)
    return DecoderConfig(
        vocab_size=text["vocab_size"],
        hidden_size=text["hidden_size"],
        intermediate_size=text["intermediate_size"],
        num_layers=text["num_hidden_layers"],
        num_heads=num_heads,
        num_kv_heads=num_kv_heads,
        head_dim=head_dim,
        rms_norm_eps=text["rms_norm_eps"],
        rope=rope_config(rope, head_dim, interleaved=family == "qwen3_vl"),
        max_positions=max_positions,
        qkv_bias=is_qwen2 or text.get("attention_bias", False),
        output_bias=not is_qwen2 and text.get("attention_bias", False),
        mlp_bias=text.get("mlp_bias", False),
        qk_norm=family.startswith("qwen3"),
        tie_word_embeddings=tied,
    )


def _named_eos_ids(*configs: dict[str, Any]) -> set[int]:
    values = [config.get("eos_token_id", []) for config in configs]
    return {i for value in values for i in (value if isinstance(value, list) else [value])}


def _tokenizer_eos_ids(folder: Path) -> set[int]:
    """The tokenizer's EOS and the template's end of turn, without loading the tokenizer."""
    settings = read_json(folder, "tokenizer_config.json")
    template = read_chat_template(folder) or ""
    names = {name for name in _END_OF_TURN_TOKENS if name in template}
    eos = settings.get("eos_token") or read_json(folder, "special_tokens_map.json").get("eos_token")
    if eos:
        names.add(eos["content"] if isinstance(eos, dict) else eos)
    added = settings.get("added_tokens_decoder") or {
        token["id"]: token for token in read_json(folder, "tokenizer.json").get("added_tokens", [])
    }
    return {int(token_id) for token_id, token in added.items() if token["content"] in names}
