"""Qwen3.5, 3.6 and 3.8 with a mixture of experts, and one shared expert, in every layer."""

from typing import Any

from mmserve.config import DecoderConfig
from mmserve.loading.transformers_config import moe_config
from mmserve.models.qwen3_5 import Qwen35, Qwen35Text


class Qwen35MoeText(Qwen35Text):
    model_type = "qwen3_5_moe_text"
    title = "Qwen3.5 with experts, without its tower"

    def decoder_config(self, config: Any, **features: Any) -> DecoderConfig:
        moe = moe_config(config, shared_intermediate_size=config.shared_expert_intermediate_size)
        return super().decoder_config(config, moe=moe)


class Qwen35Moe(Qwen35):
    model_type = "qwen3_5_moe"
    title = "Qwen3.5, 3.6 and 3.8 with experts"
