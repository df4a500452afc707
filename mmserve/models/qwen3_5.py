"""Qwen3.5, 3.6 and 3.8: Gated DeltaNet between gated attention, behind Qwen3-VL's tower."""

from typing import Any

from mmserve.config import ConfigError, DecoderConfig, DeltaNetConfig
from mmserve.models.qwen3 import Qwen3
from mmserve.models.qwen3_vl import Qwen3VL


class Qwen35Text(Qwen3):
    model_type = "qwen3_5_text"
    title = "Qwen3.5 without its tower"  # as a fine-tune on text is saved
    unused_tensors = ("mtp.*",)  # unless the drafter is this head

    def decoder_config(self, config: Any, **features: Any) -> DecoderConfig:
        if not getattr(config, "attn_output_gate", True):
            raise ConfigError("attention without its gate (attn_output_gate) is not supported")
        if (gate := getattr(config, "output_gate_type", "silu")) not in ("silu", "swish"):
            raise ConfigError(f"the output_gate_type {gate!r} is not supported, only silu")
        if "full_attention" not in config.layer_types:
            raise ConfigError("a model with no full_attention in its layer_types is not supported")
        kinds = enumerate(config.layer_types)
        recurrent_layers = tuple(index for index, kind in kinds if kind == "linear_attention")
        return super().decoder_config(
            config,
            mrope_section=(11, 11, 10),
            mrope_interleaved=True,
            partial_rope=True,
            output_gate=True,
            zero_centered_norms=True,
            delta_net=_delta_net_config(config) if recurrent_layers else None,
            recurrent_layers=recurrent_layers,
            has_mtp_head=getattr(config, "mtp_num_hidden_layers", 1) != 0,
            **features,
        )


class Qwen35(Qwen3VL):
    model_type = "qwen3_5"
    title = "Qwen3.5, 3.6 and 3.8"

    def deepstack_layers(self, vision_config: Any) -> tuple[int, ...]:
        return ()


def _delta_net_config(config: Any) -> DeltaNetConfig:
    key_heads, value_heads = config.linear_num_key_heads, config.linear_num_value_heads
    if value_heads % key_heads:
        raise ConfigError(f"{value_heads} value heads cannot share {key_heads} key heads")
    head_dims = config.linear_key_head_dim, config.linear_value_head_dim
    return DeltaNetConfig(key_heads, value_heads, *head_dims, config.linear_conv_kernel_dim)
