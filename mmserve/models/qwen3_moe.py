"""Qwen3 with a mixture of experts in place of most MLPs."""

from typing import Any

from mmserve.config import DecoderConfig, MoeConfig
from mmserve.loading.transformers_config import moe_config
from mmserve.models.qwen3 import Qwen3


class Qwen3Moe(Qwen3):
    model_type = "qwen3_moe"
    title = "Qwen3 with experts"

    def decoder_config(self, config: Any, **features: Any) -> DecoderConfig:
        return super().decoder_config(config, moe=qwen3_experts(config, config.norm_topk_prob))


def qwen3_experts(config: Any, normalize: bool) -> MoeConfig:
    dense_layers = tuple(
        index
        for index in range(config.num_hidden_layers)
        if index in (config.mlp_only_layers or ()) or (index + 1) % config.decoder_sparse_step
    )
    return moe_config(config, normalize=normalize, dense_layers=dense_layers)
