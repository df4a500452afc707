"""Small checkpoints with seeded weights, written by transformers' own classes."""

import math
import zlib
from pathlib import Path
from typing import Any

import torch

from mmserve.models.qwen2_5_vl import Qwen25VL
from mmserve.models.qwen2_vl import Qwen2VL
from mmserve.models.qwen3_5_moe import Qwen35Moe
from mmserve.models.qwen3_vl import Qwen3VL

FAMILIES = {
    Qwen2VL.model_type: "Qwen2-VL",
    Qwen25VL.model_type: "Qwen2.5-VL",
    Qwen3VL.model_type: "Qwen3-VL",
    Qwen35Moe.model_type: "Qwen3.5-MoE",
}

_VOCABULARY, _HIDDEN = 1024, 256
_QWEN3_TOWER = {
    "hidden_size": 144,
    "intermediate_size": 272,
    "out_hidden_size": _HIDDEN,
    "num_position_embeddings": 144,
}
# Head sizes are those of the published models: 128 or 256 in the decoder, and 80 or 72 in the
# tower. So is the alignment of the towers' MLPs (3,420 and 4,304), which picks the matmul's binary.
_TOWERS: dict[str, dict[str, Any]] = {
    Qwen2VL.model_type: {"embed_dim": 160, "mlp_ratio": 2, "hidden_size": _HIDDEN},
    Qwen25VL.model_type: {
        "hidden_size": 160,
        "intermediate_size": 220,
        "out_hidden_size": _HIDDEN,
        "window_size": 112,
        "fullatt_block_indexes": [1],
    },
    Qwen3VL.model_type: _QWEN3_TOWER | {"deepstack_visual_indexes": [0, 1]},
    Qwen35Moe.model_type: _QWEN3_TOWER,
}
_HYBRID = {
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 256,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "num_experts": 8,
    "num_experts_per_tok": 4,
    "moe_intermediate_size": 64,
    "shared_expert_intermediate_size": 64,
}
# Sharp attention makes the logprobs depend on positions and on single keys.
_GAINS = {"q_proj": 1.5, "k_proj": 1.5, "qkv": 1.5, "o_proj": 2.0, "q_norm": 1.5, "k_norm": 1.5}
# A sharp router gives its last choice little weight, so a near tie may fall either way.
_GAINS["gate"] = 3.0
_DEEPSTACK_GAIN = 4.0  # so that the loss of one level stands out even from int8's error


def write_seeded_checkpoint(family: str, folder: Path) -> None:
    import transformers

    model = transformers.AutoModelForImageTextToText.from_config(_config(family))
    for name, parameter in model.named_parameters():
        # transformers starts a norm's weight at 0 if it multiplies by 1 + weight.
        is_zero_centered = name.endswith("norm.weight") and not parameter.any()
        parameter.data = (_values(name, parameter.shape) - int(is_zero_centered)).bfloat16()
    model.save_pretrained(folder, save_original_format=False)
    patch_size = model.config.vision_config.patch_size
    transformers.Qwen2VLImageProcessor(patch_size=patch_size).save_pretrained(folder)


def _config(family: str) -> Any:
    import transformers

    # With the published base of 1e6, the height and width would hardly turn in a small image.
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [16, 24, 24]}
    text = {
        "vocab_size": _VOCABULARY,
        "hidden_size": _HIDDEN,
        "intermediate_size": 384,
        "num_hidden_layers": 3,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "rms_norm_eps": 1e-6,
        "rope_parameters": rope,
        **dict.fromkeys(["bos_token_id", "eos_token_id", "pad_token_id"]),
    }
    if family == Qwen3VL.model_type:
        text |= {"head_dim": 128, "num_attention_heads": 4, "num_key_value_heads": 2}
        rope |= {"mrope_section": [24, 20, 20], "mrope_interleaved": True}
    if family == Qwen35Moe.model_type:
        del text["intermediate_size"]
        text |= _HYBRID
        rope |= {"mrope_section": [11, 11, 10], "partial_rotary_factor": 0.25}
    special = ("image", "video", "vision_start", "vision_end")
    return transformers.AutoConfig.for_model(
        family,
        text_config=text,
        vision_config=_TOWERS[family] | {"depth": 3, "num_heads": 2},
        tie_word_embeddings=False,
        **{f"{name}_token_id": _VOCABULARY - 1 - i for i, name in enumerate(special)},
    )


def _values(name: str, shape: torch.Size) -> torch.Tensor:
    """transformers' own initial weights are so small that the logprobs would ignore the input."""
    generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
    values, layer = torch.randn(shape, generator=generator), name.split(".")[-2]
    if layer in ("embed_tokens", "pos_embed"):
        return values
    if name.endswith("A_log"):  # The heads remember for about 3 to 100 tokens.
        return torch.linspace(-4.5, -1, len(values))
    if layer == "experts":
        return values / math.sqrt(shape[-1])
    if name.endswith("bias"):
        return values * 0.1
    gain = _GAINS.get(layer, 1.0)
    if "deepstack" in name and layer == "linear_fc2":
        gain = _DEEPSTACK_GAIN
    if len(shape) == 1:  # a norm
        return (1 + values * 0.2) * gain
    return values * gain / math.sqrt(math.prod(shape[1:]))
