"""Llama 3.x, and the models that are saved as Llama, such as SmolLM2."""

from typing import Any

from mmserve.config import DecoderConfig
from mmserve.loading.transformers_config import decoder_config
from mmserve.models.family import TextFamily
from mmserve.reply_format import HERMES, LLAMA, CallFormat


class Llama(TextFamily):
    model_type = "llama"
    title = "Llama 3.x"
    template_aliases = ("llama-3",)

    def decoder_config(self, config: Any) -> DecoderConfig:
        bias = config.attention_bias
        return decoder_config(config, qkv_bias=bias, output_bias=bias, mlp_bias=config.mlp_bias)

    def call_format(self, chat_template: str) -> CallFormat:
        # Only Meta's own chat format goes with Meta's tool calls. Other fine-tunes use Hermes'.
        return LLAMA if "<|start_header_id|>" in chat_template else HERMES
