"""The shapes of a decoder's matrices, and how much of the model one decoding step reads."""

import math

from mmserve.config import DecoderConfig, DeltaNetConfig, MoeConfig
from mmserve.kernels.interface import Experts, Matrix
from mmserve.loading.holdings import Holdings, held_bytes


def matrix_shapes(config: DecoderConfig) -> dict[str, tuple[int, int]]:
    """Each dense linear layer's (out features, in features), apart from the routers."""
    hidden, inner = config.hidden_size, mlp_width(config)
    q_width = config.num_heads * config.head_dim
    shapes = {
        "qkv": (q_width + 2 * config.num_kv_heads * config.head_dim, hidden),
        "output": (hidden, q_width),
        "gate_up": (2 * inner, hidden),
        "down": (hidden, inner),
        "lm_head": (config.vocab_size, hidden),
    }
    if config.output_gate:
        shapes["attention gate"] = q_width, hidden
    if config.delta_net:
        shapes["recurrent in"] = config.delta_net.input_width, hidden
        shapes["recurrent out"] = hidden, config.delta_net.output_width
    return shapes


def mlp_width(config: DecoderConfig) -> int:
    """That of a dense layer if there is one, or else of the shared expert, or of any expert."""
    if not (moe := config.moe) or moe.dense_layers:
        return config.intermediate_size
    return moe.shared_intermediate_size or moe.intermediate_size


def weights_in_a_step(config: DecoderConfig, batch_size: float) -> int:
    """The matrices' values that a decoding step reads. An infinite batch reads them all."""
    sizes = {name: math.prod(shape) for name, shape in matrix_shapes(config).items()}
    attention = sizes["qkv"] + sizes["output"] + sizes.get("attention gate", 0)
    recurrent = sizes.get("recurrent in", 0) + sizes.get("recurrent out", 0)
    total = config.num_attention_layers * attention + len(config.recurrent_layers) * recurrent
    hidden, dense_layers = config.hidden_size, config.num_layers
    if moe := config.moe:
        dense_layers = len(moe.dense_layers)
        width = experts_in_use(moe, batch_size) * moe.intermediate_size
        width += moe.shared_intermediate_size
        total += round((config.num_layers - dense_layers) * hidden * (3 * width + moe.num_experts))
    return total + dense_layers * 3 * hidden * config.intermediate_size + sizes["lm_head"]


def weight_traffic(decoder: Holdings, moe: MoeConfig | None, batch_size: int) -> float:
    """The bytes of the matrices that a decoding step reads, however each is quantised."""
    share = experts_in_use(moe, batch_size) / moe.num_experts if moe else 0
    dense = sum(held_bytes(held) for _, held in decoder.items if isinstance(held, Matrix))
    experts = sum(held_bytes(held) for _, held in decoder.items if isinstance(held, Experts))
    return dense + share * experts


def experts_in_use(moe: MoeConfig, rows: float) -> float:
    """The expected number, if each row chooses evenly among the experts."""
    return moe.num_experts * (1 - math.pow(1 - moe.experts_per_token / moe.num_experts, rows))


def state_traffic(config: DeltaNetConfig) -> int:
    """The bytes that one layer moves to decode one token: it reads and writes a float32 state."""
    return 2 * config.state_bytes


def cache_traffic(config: DecoderConfig, length: float, kv_itemsize: int) -> float:
    """The bytes of KV and of recurrent state that one sequence moves in a decoding step."""
    kv_values = 2 * config.num_attention_layers * config.num_kv_heads * config.head_dim
    state = state_traffic(config.delta_net) if config.delta_net else 0
    return length * kv_values * kv_itemsize + len(config.recurrent_layers) * state
