"""What a family of models must provide. docs/adding-a-model.md walks through an example.

Configs are read in the front end, from transformers' config objects into plain data. The `load_`
methods get only that data, so the engine and its workers can start without importing transformers.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar

from mmserve.config import DecoderConfig, ModelConfig, VisionConfig
from mmserve.layers.decoder import Decoder
from mmserve.loading.loader import Loader
from mmserve.loading.weights import short_name
from mmserve.reply_format import HERMES, CallFormat
from mmserve.vision.preprocess import Preprocessor
from mmserve.vision.tower import Tower
from mmserve.vision.video import VideoPreprocessor


class Family(ABC):
    """A subclass in any file of this package is found by its `model_type`."""

    model_type: ClassVar[str]  # as in config.json
    title: ClassVar[str]  # for the list of supported models; empty for a text model inside a VLM
    template_aliases: ClassVar[tuple[str, ...]] = ()  # other names that --chat-template accepts
    # Glob patterns of tensors that are stored and not needed. Any other unread tensor is an error.
    unused_tensors: ClassVar[tuple[str, ...]] = ()

    def tensor_name(self, stored_name: str) -> str:
        """The name that the layers ask for, whichever layout the checkpoint was saved in."""
        return short_name(stored_name)


class TextFamily(Family):
    """A language model. It is served alone, or as the `text_config` of a VLM."""

    @abstractmethod
    def decoder_config(self, config: Any) -> DecoderConfig:
        """`config` is transformers' config object, with its defaults filled in."""

    def load_decoder(self, loader: Loader, config: DecoderConfig) -> Decoder:
        """Override this to pass `Decoder` a `make_layer` for another kind of layer."""
        return Decoder(loader, config)

    def call_format(self, chat_template: str) -> CallFormat:
        """How tool calls are written, where the chat template does not show that itself."""
        return HERMES


class VisionFamily(Family):
    """A vision tower and an image processor, in front of a TextFamily's decoder."""

    @abstractmethod
    def vision_config(self, config: Any, folder: Path) -> VisionConfig:
        """`config` is transformers' config object for the whole model, which is in `folder`."""

    @abstractmethod
    def load_tower(self, loader: Loader, config: VisionConfig, output_size: int) -> Tower:
        """`output_size` is the decoder's hidden size."""

    @abstractmethod
    def load_preprocessor(self, config: ModelConfig, options: Mapping[str, Any]) -> Preprocessor:
        """`options` are the server's `mm_processor_kwargs`."""

    def load_video_preprocessor(
        self, config: ModelConfig, images: Preprocessor
    ) -> VideoPreprocessor | None:
        """None if the model takes no video. `images` is what `load_preprocessor` returned."""
        return None
