"""Qwen3-VL: Qwen3's decoder with interleaved M-RoPE, and a tower with DeepStack."""

import math
from pathlib import Path
from typing import Any

from mmserve.config import DecoderConfig, ModelConfig, VisionConfig
from mmserve.loading.loader import Loader
from mmserve.models.qwen2_vl import Qwen2VL, block_names, load_patch_embedding, qwen_vision_config
from mmserve.models.qwen3 import Qwen3
from mmserve.vision.frame_pairs import TimestampedFramePairs
from mmserve.vision.layers import LayerNorm, Merger, load_blocks
from mmserve.vision.position_embedding import PositionEmbedding
from mmserve.vision.settings import activation
from mmserve.vision.tower import Tower
from mmserve.vision.video import VideoPreprocessor


class Qwen3VLText(Qwen3):
    model_type = "qwen3_vl_text"
    title = ""

    def decoder_config(self, config: Any, **features: Any) -> DecoderConfig:
        return super().decoder_config(
            config, mrope_section=(24, 20, 20), mrope_interleaved=True, **features
        )


class Qwen3VL(Qwen2VL):
    model_type = "qwen3_vl"
    title = "Qwen3-VL"

    def vision_config(self, config: Any, folder: Path) -> VisionConfig:
        vision = config.vision_config
        return qwen_vision_config(
            config,
            folder,
            hidden_size=vision.hidden_size,
            intermediate_size=vision.intermediate_size,
            activation=activation(vision.hidden_act),
            position_table_side=math.isqrt(vision.num_position_embeddings),
            deepstack_layers=self.deepstack_layers(vision),
        )

    def deepstack_layers(self, vision_config: Any) -> tuple[int, ...]:
        return tuple(vision_config.deepstack_visual_indexes)

    def load_tower(self, loader: Loader, config: VisionConfig, output_size: int) -> Tower:
        def merger(prefix: str, norm_width: int) -> Merger:
            norm = LayerNorm(loader, f"{prefix}.norm", norm_width, config.norm_eps)
            layers = f"{prefix}.linear_fc1", f"{prefix}.linear_fc2"
            return Merger(loader, config, [norm], layers, output_size)

        # DeepStack's mergers normalise a whole token, and the final one each of its patches.
        token_width = config.hidden_size * config.merge_size**2
        return Tower(
            config,
            loader.kernels,
            load_patch_embedding(loader, config, bias=True),
            load_blocks(loader, config, block_names(("mlp.linear_fc1",), "mlp.linear_fc2")),
            merger("visual.merger", config.hidden_size),
            PositionEmbedding(loader, config, "visual.pos_embed", "bilinear_aligned_corners"),
            deepstack_mergers=[
                merger(f"visual.deepstack_merger_list.{level}", token_width)
                for level in range(len(config.deepstack_layers))
            ],
        )

    def load_video_preprocessor(self, config: ModelConfig, images: Any) -> VideoPreprocessor:
        from transformers.models.qwen3_vl import video_processing_qwen3_vl as source

        assert config.vision
        processor = source.Qwen3VLVideoProcessor.from_pretrained(config.path)
        return TimestampedFramePairs(config.vision, processor, images, source.smart_resize)
