"""Each family's vision settings, under one set of names."""

import math
from pathlib import Path
from typing import Any

from mmserve.config import ConfigError, VisionConfig
from mmserve.loading.folder import read_json

# A saved config may leave out whatever equals transformers' default.
_QWEN = {"num_heads": 16, "spatial_merge_size": 2, "temporal_patch_size": 2}
_DEFAULTS: dict[str, dict[str, Any]] = {
    "qwen2_vl": {
        **_QWEN,
        "depth": 32,
        "embed_dim": 1280,
        "mlp_ratio": 4,
        "hidden_act": "quick_gelu",
        "patch_size": 14,
    },
    "qwen2_5_vl": {
        **_QWEN,
        "depth": 32,
        "hidden_size": 3584,
        "intermediate_size": 3420,
        "hidden_act": "silu",
        "patch_size": 14,
        "window_size": 112,
        "fullatt_block_indexes": (7, 15, 23, 31),
    },
    "qwen3_vl": {
        **_QWEN,
        "depth": 27,
        "hidden_size": 1152,
        "intermediate_size": 4304,
        "hidden_act": "gelu_pytorch_tanh",
        "patch_size": 16,
        "num_position_embeddings": 2304,
        "deepstack_visual_indexes": (8, 16, 24),
    },
    "idefics3": {
        "hidden_size": 1152,
        "intermediate_size": 3072,
        "num_hidden_layers": 12,
        "num_attention_heads": 16,
        "hidden_act": "gelu_pytorch_tanh",
        "layer_norm_eps": 1e-6,
        "image_size": 224,
        "patch_size": 32,
    },
}
_CLIP_MEAN = (0.48145466, 0.4578275, 0.40821073)
_CLIP_STD = (0.26862954, 0.26130258, 0.27577711)


def vision_config(folder: Path, family: str, config: dict[str, Any]) -> VisionConfig | None:
    if family not in _DEFAULTS:
        return None
    vision = _DEFAULTS[family] | config.get("vision_config", {})
    activation = vision["hidden_act"]
    plain = ("gelu", "gelu_pytorch_tanh", "quick_gelu")
    if activation not in (("silu",) if family == "qwen2_5_vl" else plain):
        raise ConfigError(f"the vision activation {activation!r} is not supported for {family}")
    mean, std = _pixel_statistics(folder, family)
    shared = {"activation": activation, "patch_size": vision["patch_size"]}
    shared |= {"pixel_mean": mean, "pixel_std": std}
    if family == "idefics3":
        return VisionConfig(
            image_token_id=config.get("image_token_id", 128257),
            hidden_size=vision["hidden_size"],
            intermediate_size=vision["intermediate_size"],
            num_layers=vision["num_hidden_layers"],
            num_heads=vision["num_attention_heads"],
            norm_eps=vision["layer_norm_eps"],
            merge_size=config.get("scale_factor", 2),
            position_table_side=vision["image_size"] // vision["patch_size"],
            **shared,
        )
    if family == "qwen2_vl":  # whose hidden_size is the width of the output
        vision["hidden_size"] = vision["embed_dim"]
        vision["intermediate_size"] = int(vision["embed_dim"] * vision["mlp_ratio"])
    token_side = vision["patch_size"] * vision["spatial_merge_size"]
    return VisionConfig(
        image_token_id=config.get("image_token_id", 151655),
        hidden_size=vision["hidden_size"],
        intermediate_size=vision["intermediate_size"],
        num_layers=vision["depth"],
        num_heads=vision["num_heads"],
        norm_eps=1e-6,
        merge_size=vision["spatial_merge_size"],
        temporal_patch_size=vision["temporal_patch_size"],
        position_table_side=math.isqrt(vision.get("num_position_embeddings", 0)),
        rope_theta=(vision.get("rope_parameters") or {}).get("rope_theta", 10000.0),
        window_size=vision.get("window_size", 0) // token_side,
        full_attention_layers=tuple(vision.get("fullatt_block_indexes", ())),
        deepstack_layers=tuple(vision.get("deepstack_visual_indexes", ())),
        **shared,
    )


def _pixel_statistics(folder: Path, family: str) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """The image processor's rescaling and normalising, as one mean and deviation of raw bytes."""
    nested = read_json(folder, "processor_config.json").get("image_processor")
    settings = nested or read_json(folder, "preprocessor_config.json")
    mean, std = ((0.5,) * 3, (0.5,) * 3) if family == "idefics3" else (_CLIP_MEAN, _CLIP_STD)
    mean, std = settings.get("image_mean", mean), settings.get("image_std", std)
    if not settings.get("do_normalize", True):
        mean, std = (0.0,) * 3, (1.0,) * 3
    scale = settings.get("rescale_factor", 1 / 255) if settings.get("do_rescale", True) else 1
    return tuple(value / scale for value in mean), tuple(value / scale for value in std)
