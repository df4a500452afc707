"""The files of a model and a draft head that need no download."""

import json
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from mmserve.config import DecoderConfig
from mmserve.kernels.interface import Kernels
from mmserve.models.qwen2_vl import Qwen2VL
from mmserve.models.qwen3_5_moe import Qwen35Moe
from mmserve.models.qwen3_vl import Qwen3VL
from mmserve.spec.head_files import AUX_LAYERS_KEY

# The head drafts only the first few token ids. A request that is biased to them accepts its drafts.
HEAD_VOCABULARY = 16

_QWEN2_VL_7B: dict[str, Any] = {
    "vocab_size": 152064,
    "hidden_size": 3584,
    "intermediate_size": 18944,
    "num_hidden_layers": 28,
    "num_attention_heads": 28,
    "num_key_value_heads": 4,
    "rope_scaling": {"type": "mrope", "mrope_section": [16, 24, 24]},
    "vision_config": {"depth": 32, "embed_dim": 1280, "num_heads": 16, "hidden_size": 3584},
}
# Depth adds load time and memory, but no new kernel shape, so the next three have only four layers.
_SHALLOW_QWEN2_VL_7B = _QWEN2_VL_7B | {
    "num_hidden_layers": 4,
    "vision_config": _QWEN2_VL_7B["vision_config"] | {"depth": 4},
}
_SHALLOW_QWEN3_VL_8B = {
    "vocab_size": 151936,
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_hidden_layers": 4,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "rope_scaling": {"rope_type": "default", "mrope_section": [24, 20, 20]},
    "vision_config": {
        "depth": 4,
        "hidden_size": 1152,
        "intermediate_size": 4304,
        "num_heads": 16,
        "deepstack_visual_indexes": [0, 1, 2],
    },
}
_SHALLOW_QWEN35_35B = {
    "vocab_size": 248320,
    "hidden_size": 2048,
    "num_hidden_layers": 4,
    "layer_types": ["linear_attention"] * 3 + ["full_attention"],
    "num_attention_heads": 16,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "num_experts": 256,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
    "rope_scaling": {
        "rope_type": "default",
        "mrope_section": [11, 11, 10],
        "partial_rotary_factor": 0.25,
    },
    "vision_config": {"depth": 4, "hidden_size": 1152, "intermediate_size": 4304, "num_heads": 16},
}
_SMALL_QWEN2_VL = {
    "vocab_size": 2048,
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
    "rope_scaling": {"type": "mrope", "mrope_section": [8, 12, 12]},
    "vision_config": {"depth": 2, "embed_dim": 160, "num_heads": 2, "hidden_size": 256},
}
_SMALL_QWEN3_VL = _SMALL_QWEN2_VL | {
    "num_attention_heads": 2,
    "head_dim": 128,
    "rope_scaling": {"rope_type": "default", "mrope_section": [24, 20, 20]},
    "vision_config": {
        "depth": 2,
        "hidden_size": 144,
        "intermediate_size": 272,
        "num_heads": 2,
        "deepstack_visual_indexes": [0],
    },
}
_SMALL_QWEN35 = _SHALLOW_QWEN35_35B | {
    "vocab_size": 2048,
    "hidden_size": 256,
    "num_hidden_layers": 2,
    "layer_types": ["linear_attention", "full_attention"],
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "num_experts": 16,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 64,
    "shared_expert_intermediate_size": 64,
    "vision_config": {"depth": 2, "hidden_size": 144, "intermediate_size": 272, "num_heads": 2},
}
# Largest first, each with the free GPU memory that it needs, in units of 2**30 values: its
# weights, the KV of 256 requests, and activations.
_SIZES: dict[str, list[tuple[int, str, dict[str, Any]]]] = {
    Qwen2VL.model_type: [
        (11, "Qwen2-VL-7B shapes", _QWEN2_VL_7B),
        (6, "Qwen2-VL-7B widths, with 4 layers", _SHALLOW_QWEN2_VL_7B),
        (0, "small Qwen2-VL shapes", _SMALL_QWEN2_VL),
    ],
    Qwen3VL.model_type: [
        (6, "Qwen3-VL-8B widths, with 4 layers", _SHALLOW_QWEN3_VL_8B),
        (0, "small Qwen3-VL shapes", _SMALL_QWEN3_VL),
    ],
    Qwen35Moe.model_type: [
        (11, "Qwen3.5-35B-A3B widths, with 4 layers", _SHALLOW_QWEN35_35B),
        (
            6,
            "Qwen3.5-35B-A3B widths, with 4 layers of 32 experts",
            _SHALLOW_QWEN35_35B | {"num_experts": 32},
        ),
        (0, "small Qwen3.5-MoE shapes", _SMALL_QWEN35),
    ],
}


def write_model(folder: Path, kernels: Kernels, family: str) -> str:
    """Write a config for load format dummy, and return what to call it."""
    free = torch.cuda.mem_get_info()[0] if kernels.device.type == "cuda" else 0
    room = free / kernels.dtype.itemsize / 2**30
    _, title, shapes = next(size for size in _SIZES[family] if size[0] <= room)
    config = {"model_type": family, "rope_theta": 1e6, "rms_norm_eps": 1e-6}
    config |= {"bos_token_id": 20, "eos_token_id": 21, "image_token_id": 22}
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config | shapes))
    return f"random weights at {title}"


def write_head(folder: Path, target: DecoderConfig) -> None:
    """A random EAGLE-3 head."""
    hidden, layers = target.hidden_size, target.num_layers
    q, kv = target.num_heads * target.head_dim, target.num_kv_heads * target.head_dim
    matrices = {
        "fc": (hidden, 3 * hidden),
        "lm_head": (HEAD_VOCABULARY, hidden),
        "layers.0.self_attn.q_proj": (q, 2 * hidden),
        "layers.0.self_attn.k_proj": (kv, 2 * hidden),
        "layers.0.self_attn.v_proj": (kv, 2 * hidden),
        "layers.0.self_attn.o_proj": (hidden, q),
        **{f"layers.0.mlp.{name}_proj": (hidden, hidden) for name in ("gate", "up", "down")},
    }
    generator = torch.Generator().manual_seed(0)
    weights = {
        name: torch.randn(shape, generator=generator).mul_(shape[1] ** -0.5).bfloat16()
        for name, shape in matrices.items()
    }
    norms = ("input_layernorm", "hidden_norm", "post_attention_layernorm")
    weights |= {name: torch.ones(hidden) for name in ("norm", *(f"layers.0.{n}" for n in norms))}
    tensors = {f"{name}.weight": weight for name, weight in weights.items()}
    config = {
        "hidden_size": hidden,
        "intermediate_size": hidden,
        "num_attention_heads": target.num_heads,
        "head_dim": target.head_dim,
        AUX_LAYERS_KEY: [0, layers // 2, layers],
    }
    folder.mkdir()
    save_file(tensors | {"d2t": torch.zeros(HEAD_VOCABULARY).long()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
