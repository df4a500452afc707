"""Qwen3-VL with a mixture of experts in its decoder."""

from typing import Any

from mmserve.config import DecoderConfig
from mmserve.models.qwen3_moe import qwen3_experts
from mmserve.models.qwen3_vl import Qwen3VL, Qwen3VLText


class Qwen3VLMoeText(Qwen3VLText):
    model_type = "qwen3_vl_moe_text"

    def decoder_config(self, config: Any, **features: Any) -> DecoderConfig:
        # transformers normalises this family's weights whatever norm_topk_prob says.
        return super().decoder_config(config, moe=qwen3_experts(config, normalize=True))


class Qwen3VLMoe(Qwen3VL):
    model_type = "qwen3_vl_moe"
    title = "Qwen3-VL with experts"
