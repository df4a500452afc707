"""Qwen2-VL: a tower at the image's own resolution, and Qwen2's decoder with M-RoPE.

Qwen's later VLMs build on the parts in this file.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mmserve.config import DecoderConfig, ModelConfig, VisionConfig
from mmserve.layers.projection import Projection
from mmserve.loading.loader import Loader
from mmserve.loading.parts import Part
from mmserve.loading.transformers_config import decoder_config
from mmserve.models.family import TextFamily, VisionFamily
from mmserve.vision.frame_pairs import FramePairs
from mmserve.vision.layers import BlockNames, LayerNorm, Merger, NormType, load_blocks
from mmserve.vision.native_resolution import NativeResolutionPreprocessor
from mmserve.vision.preprocess import Preprocessor
from mmserve.vision.settings import CLIP_MEAN, CLIP_STD, activation, pixel_statistics, rope_theta
from mmserve.vision.tower import Tower
from mmserve.vision.video import VideoPreprocessor


class Qwen2VLText(TextFamily):
    model_type = "qwen2_vl_text"
    title = ""

    def decoder_config(self, config: Any) -> DecoderConfig:
        return decoder_config(config, mrope_section=(16, 24, 24), qkv_bias=True)


class Qwen2VL(VisionFamily):
    model_type = "qwen2_vl"
    title = "Qwen2-VL"

    def vision_config(self, config: Any, folder: Path) -> VisionConfig:
        vision = config.vision_config  # its hidden_size is the width of the output
        return qwen_vision_config(
            config,
            folder,
            hidden_size=vision.embed_dim,
            intermediate_size=int(vision.embed_dim * vision.mlp_ratio),
            activation=activation(vision.hidden_act),
        )

    def load_tower(self, loader: Loader, config: VisionConfig, output_size: int) -> Tower:
        return Tower(
            config,
            loader.kernels,
            load_patch_embedding(loader, config, bias=False),
            load_blocks(loader, config, block_names(("mlp.fc1",), "mlp.fc2")),
            load_merger(loader, config, output_size, LayerNorm),
        )

    def load_preprocessor(self, config: ModelConfig, options: Mapping[str, Any]) -> Preprocessor:
        from transformers.models.qwen2_vl import image_processing_qwen2_vl as source

        processor = source.Qwen2VLImageProcessor.from_pretrained(config.path)
        return NativeResolutionPreprocessor(
            config, options, processor, source.smart_resize, "<|image_pad|>"
        )

    def load_video_preprocessor(self, config: ModelConfig, images: Any) -> VideoPreprocessor:
        from transformers import Qwen2VLVideoProcessor

        assert config.vision
        return FramePairs(config.vision, Qwen2VLVideoProcessor.from_pretrained(config.path), images)


def qwen_vision_config(config: Any, folder: Path, **fields: Any) -> VisionConfig:
    """The settings that Qwen's towers share. `fields` are the rest of VisionConfig's."""
    vision = config.vision_config
    mean, std = pixel_statistics(folder, CLIP_MEAN, CLIP_STD)
    return VisionConfig(
        image_token_id=config.image_token_id,
        video_token_id=config.video_token_id,
        num_layers=vision.depth,
        num_heads=vision.num_heads,
        norm_eps=1e-6,
        patch_size=vision.patch_size,
        merge_size=vision.spatial_merge_size,
        pixel_mean=mean,
        pixel_std=std,
        temporal_patch_size=vision.temporal_patch_size,
        rope_theta=rope_theta(vision),
        **fields,
    )


def block_names(up: tuple[str, ...], down: str) -> BlockNames:
    return BlockNames("visual.blocks", ("norm1", "norm2"), ("attn.qkv",), "attn.proj", up, down)


def load_patch_embedding(loader: Loader, config: VisionConfig, bias: bool) -> Projection:
    shape = 3, config.temporal_patch_size, config.patch_size, config.patch_size
    return Projection(loader, [Part("visual.patch_embed.proj", config.hidden_size, shape)], bias)


def load_merger(loader: Loader, config: VisionConfig, output_size: int, norm: NormType) -> Merger:
    ln_q = norm(loader, "visual.merger.ln_q", config.hidden_size, config.norm_eps)
    layers = "visual.merger.mlp.0", "visual.merger.mlp.2"
    return Merger(loader, config, [ln_q], layers, output_size)
