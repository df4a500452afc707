"""Qwen2 and Qwen2.5: Llama's decoder, with biases on the query, key and value."""

from typing import Any

from mmserve.config import DecoderConfig
from mmserve.loading.transformers_config import decoder_config
from mmserve.models.family import TextFamily


class Qwen2(TextFamily):
    model_type = "qwen2"
    title = "Qwen2"

    def decoder_config(self, config: Any) -> DecoderConfig:
        return decoder_config(config, qkv_bias=True)
