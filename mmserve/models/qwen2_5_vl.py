"""Qwen2.5-VL: Qwen2-VL, with RMSNorm, a gated MLP and windowed attention in the tower."""

from pathlib import Path
from typing import Any

from mmserve.config import VisionConfig
from mmserve.loading.loader import Loader
from mmserve.models.qwen2_vl import (
    Qwen2VL,
    Qwen2VLText,
    block_names,
    load_merger,
    load_patch_embedding,
    qwen_vision_config,
)
from mmserve.vision.layers import RMSNorm, load_blocks
from mmserve.vision.settings import activation
from mmserve.vision.tower import Tower


class Qwen25VLText(Qwen2VLText):
    model_type = "qwen2_5_vl_text"


class Qwen25VL(Qwen2VL):
    model_type = "qwen2_5_vl"
    title = "Qwen2.5-VL"

    def vision_config(self, config: Any, folder: Path) -> VisionConfig:
        vision = config.vision_config
        return qwen_vision_config(
            config,
            folder,
            hidden_size=vision.hidden_size,
            intermediate_size=vision.intermediate_size,
            activation=activation(vision.hidden_act, gated=True),
            window_size=vision.window_size // (vision.patch_size * vision.spatial_merge_size),
            full_attention_layers=tuple(vision.fullatt_block_indexes),
            time_positions_per_second=float(vision.tokens_per_second),
        )

    def load_tower(self, loader: Loader, config: VisionConfig, output_size: int) -> Tower:
        names = block_names(("mlp.gate_proj", "mlp.up_proj"), "mlp.down_proj")
        return Tower(
            config,
            loader.kernels,
            load_patch_embedding(loader, config, bias=False),
            load_blocks(loader, config, names, RMSNorm),
            load_merger(loader, config, output_size, RMSNorm),
        )
