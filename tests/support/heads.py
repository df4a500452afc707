"""Seeded random draft heads, in the files and under the names that each trainer publishes."""

import json
import math
import zlib
from pathlib import Path

import torch
from safetensors.torch import save_file

LAYOUTS = ("eagle1", "eagle3", "specforge", "angelslim", "speculators")
AUX_LAYERS_KEY = "eagle_aux_hidden_state_layer_ids"

# What speculators keeps outside transformer_layer_config.
_HEAD_SETTINGS = {
    *("architectures", "draft_vocab_size", "target_hidden_size", AUX_LAYERS_KEY, "eagle_config"),
    *("norm_before_residual", "norm_before_fc", "fc_norm", "norm_output"),
}


def write_random_head(target_folder, out_folder, layout="eagle3", **config_overrides) -> Path:
    """The tensors follow the config, overrides included. An override of None removes its key."""
    target = json.loads((Path(target_folder) / "config.json").read_text())
    settings = head_settings(target.get("text_config", target), layout, **config_overrides)
    shapes = head_shapes(settings, layout)
    tensors = {name: _random(name, shape) for name, shape in shapes.items()}
    return write_head(Path(out_folder), layout, settings, tensors | vocabulary_maps(settings))


def head_settings(target, layout, **overrides):
    """A head's config for the text config `target`, flat whatever the layout."""
    copied = ("vocab_size", "hidden_size", "intermediate_size", "rms_norm_eps")
    copied += ("num_attention_heads", "num_key_value_heads", "max_position_embeddings")
    settings = {name: ({"intermediate_size": 64} | target)[name] for name in copied}
    settings |= {"model_type": "llama", "num_hidden_layers": 1, "hidden_act": "silu"}
    settings |= {
        "eagle1": {"model_type": "qwen2", "qkv_bias": True, "rope_theta": 1e6},
        "eagle3": {"architectures": ["LlamaForCausalLM"]},
        "specforge": {"architectures": ["LlamaForCausalLMEagle3"], "head_dim": 32},
        "angelslim": {"architectures": ["Eagle3LlamaForCausalLM"], "tie_word_embeddings": True},
        "speculators": {"architectures": ["Eagle3Speculator"], "rope_theta": 5e5},
    }[layout]
    if layout != "eagle1":
        settings["draft_vocab_size"] = target["vocab_size"] * 3 // 4
        # The usual taps, 2, L // 2 and L - 3, need more layers than most test models have.
        if (layers := target["num_hidden_layers"]) < 3 and "eagle_config" not in overrides:
            settings[AUX_LAYERS_KEY] = [0, layers // 2, layers]
    return {name: value for name, value in (settings | overrides).items() if value is not None}


def head_shapes(settings, layout):
    """The shape of each floating-point tensor."""
    hidden, inner = settings["hidden_size"], settings["intermediate_size"]
    head_dim = settings.get("head_dim", hidden // settings["num_attention_heads"])
    q, kv = settings["num_attention_heads"] * head_dim, settings["num_key_value_heads"] * head_dim
    layer = {
        "self_attn.o_proj.weight": (hidden, q),
        "mlp.gate_proj.weight": (inner, hidden),
        "mlp.up_proj.weight": (inner, hidden),
        "mlp.down_proj.weight": (hidden, inner),
        "post_attention_layernorm.weight": (hidden,),
    }
    for name, out in {"q_proj": q, "k_proj": kv, "v_proj": kv}.items():
        layer[f"self_attn.{name}.weight"] = (out, hidden if layout == "eagle1" else 2 * hidden)
        if settings.get("qkv_bias"):
            layer[f"self_attn.{name}.bias"] = (out,)

    shapes = {}
    tap = settings.get("target_hidden_size", hidden)
    if layout in ("eagle1", "speculators") or tap != hidden:
        shapes["embed_tokens.weight"] = (settings["vocab_size"], hidden)
    if layout == "eagle1":
        shapes["fc.weight"] = (hidden, 2 * hidden)
        if settings.get("bias", True):
            shapes["fc.bias"] = (hidden,)
    else:
        layer |= {"input_layernorm.weight": (hidden,), "hidden_norm.weight": (hidden,)}
        shapes |= {"fc.weight": (hidden, 3 * tap), "norm.weight": (hidden,)}
        shapes["lm_head.weight"] = (_draft_vocab_size(settings), hidden)
        if settings.get("norm_before_fc"):
            shapes["input_norm.weight"] = (3 * tap,)
        if settings.get("fc_norm"):
            shapes |= {f"fc_norm.{i}.weight": (tap,) for i in range(3)}
    prefix = "layers.0" if layout in ("eagle1", "speculators") else "midlayer"
    return shapes | {f"{prefix}.{name}": shape for name, shape in layer.items()}


def vocabulary_maps(settings):
    """`d2t` and `t2d` for a random subset of the tokens; nothing for a full vocabulary."""
    size, full = _draft_vocab_size(settings), settings["vocab_size"]
    if size == full:
        return {}
    kept = torch.randperm(full, generator=_generator("d2t"))[:size].sort().values
    return {"d2t": kept - torch.arange(size), "t2d": torch.isin(torch.arange(full), kept)}


def write_head(folder, layout, settings, tensors):
    folder.mkdir(parents=True, exist_ok=True)
    config = settings
    if layout == "speculators":
        layer = {name: value for name, value in settings.items() if name not in _HEAD_SETTINGS}
        config = {name: value for name, value in settings.items() if name in _HEAD_SETTINGS}
        config |= {"speculators_model_type": "eagle3", "transformer_layer_config": layer}
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    if layout in ("eagle1", "eagle3"):
        torch.save(tensors, folder / "pytorch_model.bin")
    else:
        save_file(tensors, folder / "model.safetensors")
    return folder


def _draft_vocab_size(settings):
    return settings.get("draft_vocab_size", settings["vocab_size"])


def _generator(name):
    return torch.Generator().manual_seed(zlib.crc32(f"head.{name}".encode()))


def _random(name, shape):
    values = torch.randn(shape, generator=_generator(name))
    if len(shape) == 1:
        values = values * 0.2 + name.endswith("weight")
    elif name != "embed_tokens.weight":
        # Sharp logits, or every tree would be one level of near-equal children.
        values *= (6 if name == "lm_head.weight" else 1) / math.sqrt(shape[1])
    return values.bfloat16()
