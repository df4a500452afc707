"""SmolVLM, SmolVLM2 and Granite-Docling: SigLIP on square tiles, and a linear connector."""

from collections.abc import Mapping, Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any

from mmserve.config import ModelConfig, VisionConfig
from mmserve.loading.loader import Loader
from mmserve.models.family import VisionFamily
from mmserve.vision.frame_tiles import FrameTiles
from mmserve.vision.layers import Merger
from mmserve.vision.preprocess import Preprocessor
from mmserve.vision.settings import pixel_statistics
from mmserve.vision.siglip import Siglip, siglip_config
from mmserve.vision.tiling import TilePreprocessor
from mmserve.vision.tower import Tower
from mmserve.vision.video import VideoPreprocessor


class Idefics3(VisionFamily):
    model_type = "idefics3"
    title = "SmolVLM, Granite-Docling"

    def vision_config(self, config: Any, folder: Path) -> VisionConfig:
        mean, std = pixel_statistics(folder, (0.5,) * 3, (0.5,) * 3)
        return siglip_config(
            config.vision_config,
            image_token_id=config.image_token_id,
            merge_size=config.scale_factor,
            pixel_mean=mean,
            pixel_std=std,
            tiled=True,
        )

    def load_tower(self, loader: Loader, config: VisionConfig, output_size: int) -> Tower:
        siglip = Siglip(loader, config, "vision_model", "nearest")
        layers = ["connector.modality_projection.proj"]
        merger = Merger(loader, config, [siglip.final_norm], layers, output_size, bias=False)
        return siglip.tower(merger)

    def load_preprocessor(self, config: ModelConfig, options: Mapping[str, Any]) -> Preprocessor:
        from transformers.models.idefics3 import image_processing_idefics3 as source

        processor = source.Idefics3ImageProcessor.from_pretrained(config.path)
        return TilePreprocessor(
            config, options, processor, source.get_resize_output_image_size, "<image>", _markup
        )


class SmolVLM2(Idefics3):
    """It adds video."""

    model_type = "smolvlm"
    title = "SmolVLM2"

    def load_video_preprocessor(
        self, config: ModelConfig, images: Preprocessor
    ) -> VideoPreprocessor:
        from transformers.models.smolvlm import video_processing_smolvlm as source

        assert config.vision
        processor = source.SmolVLMVideoProcessor.from_pretrained(config.path)
        output_size = source.get_resize_output_image_size
        return FrameTiles(config.vision, processor, output_size, _video_markup)


def _markup(rows: int, columns: int) -> str:
    edge = "<fake_token_around_image>"
    lines = [
        "".join(f"{edge}<row_{row + 1}_col_{column + 1}><image>" for column in range(columns))
        for row in range(rows)
    ]
    tiles = "\n".join(lines) + "\n\n" if lines else ""
    return f"{tiles}{edge}<global-img><image>{edge}"


def _video_markup(times: Sequence[float], length: timedelta) -> str:
    from num2words import num2words
    from transformers.models.smolvlm import video_processing_smolvlm as source

    text = source.DEFAULT_VIDEO_INTRO.format(
        frame_count=num2words(len(times)), video_duration=length
    )
    for time in times:
        minutes, seconds = divmod(int(time), 60)
        text += source.FRAME_TIMESTAMP_MESSAGE.format(timestamp=f"{minutes:02}:{seconds:02}")
        text += _markup(0, 0)
    return text + source.DEFAULT_MEDIA_OUTTRO
