"""PaddleOCR-VL: SigLIP with 2D RoPE at the image's own resolution, and a decoder with M-RoPE."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mmserve.config import DecoderConfig, ModelConfig, VisionConfig
from mmserve.loading.loader import Loader
from mmserve.loading.transformers_config import decoder_config
from mmserve.models.family import TextFamily, VisionFamily
from mmserve.vision.layers import LayerNorm, Merger
from mmserve.vision.native_resolution import NativeResolutionPreprocessor
from mmserve.vision.preprocess import Preprocessor
from mmserve.vision.settings import CLIP_MEAN, CLIP_STD, pixel_statistics, rope_theta
from mmserve.vision.siglip import Siglip, siglip_config
from mmserve.vision.tower import Tower


class PaddleOCRText(TextFamily):
    model_type = "paddleocr_vl_text"
    title = ""

    def decoder_config(self, config: Any) -> DecoderConfig:
        bias = bool(config.use_bias)
        return decoder_config(
            config, mrope_section=(16, 24, 24), qkv_bias=bias, output_bias=bias, mlp_bias=bias
        )


class PaddleOCRVL(VisionFamily):
    model_type = "paddleocr_vl"
    title = "PaddleOCR-VL"
    # The published checkpoint also has SigLIP's pooling head and a second table of positions.
    unused_tensors = ("visual.vision_model.head.*", "*.packing_position_embedding.*")

    def tensor_name(self, stored_name: str) -> str:
        return super().tensor_name(stored_name).replace("mlp_AR.", "projector.")

    def vision_config(self, config: Any, folder: Path) -> VisionConfig:
        mean, std = pixel_statistics(folder, CLIP_MEAN, CLIP_STD)
        return siglip_config(
            config.vision_config,
            image_token_id=config.image_token_id,
            merge_size=config.vision_config.spatial_merge_size,
            pixel_mean=mean,
            pixel_std=std,
            rope_theta=rope_theta(config.vision_config),
        )

    def load_tower(self, loader: Loader, config: VisionConfig, output_size: int) -> Tower:
        siglip = Siglip(loader, config, "visual.vision_model", "bilinear")
        pre_norm = LayerNorm(loader, "projector.pre_norm", config.hidden_size, eps=1e-5)
        layers = "projector.linear_1", "projector.linear_2"
        merger = Merger(loader, config, [siglip.final_norm, pre_norm], layers, output_size)
        return siglip.tower(merger)

    def load_preprocessor(self, config: ModelConfig, options: Mapping[str, Any]) -> Preprocessor:
        from transformers.models.paddleocr_vl import image_processing_paddleocr_vl as source

        processor = source.PaddleOCRVLImageProcessor.from_pretrained(config.path)
        return NativeResolutionPreprocessor(
            config, options, processor, source.smart_resize, "<|IMAGE_PLACEHOLDER|>"
        )
