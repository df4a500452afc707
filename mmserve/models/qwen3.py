"""Qwen3: Llama's decoder, with an RMSNorm on each query and key head."""

from typing import Any

from mmserve.config import DecoderConfig
from mmserve.loading.transformers_config import decoder_config
from mmserve.models.family import TextFamily


class Qwen3(TextFamily):
    model_type = "qwen3"
    title = "Qwen3"

    def decoder_config(self, config: Any, **features: Any) -> DecoderConfig:
        bias = config.attention_bias
        return decoder_config(config, qk_norm=True, qkv_bias=bias, output_bias=bias, **features)
