"""Writes a trained head in the layout of the published EAGLE-3 heads."""

import json
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor

from mmserve.config import ModelConfig
from mmserve.models.llama import Llama
from mmserve.spec.head_files import AUX_LAYERS_KEY, FORMAT_VERSION, describe_target
from mmserve.training.network import ROPE_THETA, TrainableHead


def write_head(
    head: TrainableHead,
    vocabulary: Tensor,
    aux_hidden_layers: tuple[int, ...],
    target: ModelConfig,
    out: Path,
) -> None:
    """`vocabulary` has the target's id for each of the head's, in rising order."""
    weights = {_published_name(name): weight for name, weight in head.state_dict().items()}
    weights["fc.weight"] = weights["fc.weight"] * head.feature_scale
    weights["lm_head.weight"] = head.lm_head
    tensors = {name: weight.to("cpu", torch.bfloat16) for name, weight in weights.items()}
    tensors["d2t"] = vocabulary - torch.arange(len(vocabulary))
    tensors["t2d"] = torch.isin(torch.arange(target.decoder.vocab_size), vocabulary)
    save_file(tensors, out / "model.safetensors", metadata={"format": "pt"})
    (out / "model.safetensors").chmod(0o644)  # or only its owner could serve it

    layer = head.layer
    config = {
        "architectures": ["LlamaForCausalLMEagle3"],
        "model_type": Llama.model_type,
        "dtype": "bfloat16",
        "vocab_size": target.decoder.vocab_size,
        "draft_vocab_size": len(vocabulary),
        "hidden_size": layer.hidden_size,
        "intermediate_size": layer.intermediate_size,
        "hidden_act": "silu",
        "num_hidden_layers": 1,
        "num_attention_heads": layer.num_heads,
        "num_key_value_heads": layer.num_kv_heads,
        "head_dim": layer.head_dim,
        "rms_norm_eps": layer.rms_norm_eps,
        "rope_theta": ROPE_THETA,
        "max_position_embeddings": layer.max_positions,
        "tie_word_embeddings": False,
        AUX_LAYERS_KEY: aux_hidden_layers,
        "mmserve": {"format_version": FORMAT_VERSION, "target": describe_target(target)},
    }
    (out / "config.json").write_text(json.dumps(config, indent=2) + "\n")


def _published_name(name: str) -> str:
    if name.startswith(("fc.", "norm.")):
        return name
    if name.startswith(("q_", "k_", "v_", "o_")):
        return f"midlayer.self_attn.{name}"
    return f"midlayer.mlp.{name}" if "_proj" in name else f"midlayer.{name}"
