"""The kernels' arithmetic in plain float64, on the host. The tests use it too."""

import math
from collections.abc import Callable, Sequence
from operator import itemgetter

import torch
import torch.nn.functional as F
from torch import Tensor

from mmserve.config import DeltaNetConfig
from mmserve.kernels.interface import (
    IN_PROMPT,
    IS_STOP,
    ONE_USE,
    Activation,
    DeltaNetWeights,
    Kernels,
    LoraFactors,
    Penalties,
)
from mmserve.kernels.quantized import MIDDLE_CODES, QuantizedWeight, Weight, map_weight

ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
}
_HADAMARD_BLOCK = 64


def float64(tensor: Tensor) -> Tensor:
    return tensor.to("cpu", torch.float64, copy=True)


def dequantized(weight: Weight) -> Tensor:
    """The values that a quantised weight stands for, or those of a plain one."""
    if not isinstance(weight, QuantizedWeight):
        return float64(weight)
    scheme, codes, width = weight.scheme, weight.codes.cpu(), weight.shape[-1]
    groups = torch.arange(width) // (scheme.group_size or width)
    values = float64(codes.view(torch.float8_e4m3fn) if scheme.code_type == "fp8" else codes)
    if weight.zero_points is None:
        values -= MIDDLE_CODES[scheme.code_type]
    else:
        values -= float64(weight.zero_points)[..., groups]
    return values * float64(weight.scales)[..., groups]


def add_lora(
    out: Tensor,
    x: Tensor,
    adapters: Sequence[Sequence[LoraFactors | None]],
    part_sizes: Sequence[int],
    slots: Tensor,
) -> Tensor:
    out, x = float64(out), float64(x)
    for slot, parts in enumerate(adapters):
        rows = slots.cpu() == slot
        for own, part in zip(out.split(list(part_sizes), dim=1), parts, strict=True):
            if part:
                own[rows] += part.scale * (x[rows] @ float64(part.a).T @ float64(part.b).T)
    return out


def round_to_int8(x: Tensor, scale_each_block: bool = False) -> Tensor:
    """Quantise each row to int8 and back to the dtype of x. See docs/quantization.md.

    Rows come back padded to whole blocks, since the rounding errors spread into the padding.
    """
    hadamard = x.new_ones(1, 1)
    while len(hadamard) < _HADAMARD_BLOCK:
        hadamard = torch.kron(hadamard, x.new_tensor([[1, 1], [1, -1]]))
    hadamard /= math.sqrt(_HADAMARD_BLOCK)
    padded = F.pad(x, (0, -x.shape[-1] % _HADAMARD_BLOCK))
    blocks = padded.unflatten(-1, (-1, _HADAMARD_BLOCK)) @ hadamard
    largest = blocks.abs().amax(-1 if scale_each_block else (-2, -1), keepdim=True)
    scale = largest.clamp(min=1e-30) / 127
    # The transform is its own inverse.
    return torch.flatten(torch.round(blocks / scale) * scale @ hadamard, -2)


def round_activations_to_int8(kernels: Kernels, x: Tensor) -> Tensor:
    """The CPU kernels give each block of a row its own scale."""
    return round_to_int8(x, scale_each_block=kernels.name == "cpu")


def int8_matmul(kernels: Kernels, x: Tensor, weight: Tensor) -> Tensor:
    return round_activations_to_int8(kernels, float64(x)) @ round_to_int8(float64(weight)).T


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    x = float64(x)
    return x / (x.square().mean(-1, keepdim=True) + eps).sqrt() * float64(weight)


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    return F.layer_norm(float64(x), x.shape[-1:], float64(weight), float64(bias), eps)


def silu_mul(gate_up: Tensor) -> Tensor:
    gate, up = float64(gate_up).chunk(2, dim=1)
    return F.silu(gate) * up


def sigmoid_mul(x: Tensor, gate: Tensor, addend: Tensor | None = None) -> Tensor:
    return float64(x) * float64(gate).sigmoid() + (0 if addend is None else float64(addend))


def rotation(x: Tensor, cos_sin: Tensor, norm_weight: Tensor | None, eps: float) -> Tensor:
    """x is [rows, heads, head_dim]."""
    x = float64(x) if norm_weight is None else rms_norm(x, norm_weight, eps)
    cos, sin = float64(cos_sin)[:, None].chunk(2, dim=-1)
    low, high, unrotated = x.tensor_split([cos.shape[-1], 2 * cos.shape[-1]], dim=-1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin, unrotated], dim=-1)


def attention(q: Tensor, k: Tensor, v: Tensor, first_key: int = 0, causal: bool = True) -> Tensor:
    """Attention for the last rows of one sequence. Inputs are [rows, heads, head_dim]."""
    by_group = float64(q).unflatten(1, (k.shape[1], -1))
    scores = torch.einsum("qhgd,khd->hgqk", by_group, float64(k)) * q.shape[2] ** -0.5
    visible = torch.ones(len(q), len(k), dtype=torch.bool)
    if causal:
        visible = visible.tril(len(k) - len(q))
    visible[:, :first_key] = False
    weights = scores.masked_fill(~visible, -torch.inf).softmax(-1)
    return torch.einsum("hgqk,khd->qhgd", weights, float64(v)).flatten(1)


def delta_net(x: Tensor, weights: DeltaNetWeights, config: DeltaNetConfig) -> Tensor:
    """Gated DeltaNet over one sequence, from its first token."""
    heads, key_width = config.num_value_heads, config.num_key_heads * config.key_dim
    qkv, z, b, a = float64(x).split([config.conv_width, config.output_width, heads, heads], dim=1)
    windows = F.pad(qkv, (0, 0, config.conv_size - 1, 0)).unfold(0, config.conv_size, 1)
    qkv = F.silu((windows * float64(weights.conv).T).sum(-1))
    q, k, v = qkv.split([key_width, key_width, config.output_width], dim=1)

    def unit_keys(keys: Tensor) -> Tensor:
        keys = keys.unflatten(1, (-1, config.key_dim))
        keys = keys / (keys.square().sum(-1, keepdim=True) + 1e-6).sqrt()
        return keys.repeat_interleave(heads // config.num_key_heads, dim=1)

    q, k, v = unit_keys(q) * config.key_dim**-0.5, unit_keys(k), v.unflatten(1, (heads, -1))
    decay = torch.exp(-float64(weights.a_log).exp() * F.softplus(a + float64(weights.dt_bias)))
    state, read = v.new_zeros(heads, config.key_dim, config.value_dim), torch.empty_like(v)
    for t in range(len(x)):
        state *= decay[t, :, None, None]
        change = b[t, :, None].sigmoid() * (v[t] - torch.einsum("hk,hkv->hv", k[t], state))
        state += k[t, :, :, None] * change[:, None]
        read[t] = torch.einsum("hk,hkv->hv", q[t], state)
    return rms_norm(read, weights.norm, weights.eps).flatten(1) * F.silu(z)


def route(logits: Tensor, k: int, normalize: bool) -> tuple[Tensor, Tensor]:
    """Each row's experts and their weights."""
    logits = float64(logits)
    experts = logits.argsort(dim=1, descending=True, stable=True)[:, :k]
    weights = logits.softmax(1).gather(1, experts)
    return experts, weights / weights.sum(1, keepdim=True) if normalize else weights


def experts_linear(x: Tensor, experts: Tensor, weight: Weight) -> Tensor:
    """[rows, k, in] to [rows, k, out], each part in its own expert of [experts, out, in]."""
    x, experts = float64(x), experts.cpu()
    out = x.new_empty(*experts.shape, weight.shape[1])
    for expert in set(experts.flatten().tolist()):
        own = dequantized(map_weight(itemgetter(expert), weight))
        out[experts == expert] = x[experts == expert] @ own.T
    return out


def experts_silu_mul(x: Tensor, experts: Tensor, weight: Weight) -> Tensor:
    gate_up = experts_linear(x[:, None].expand(-1, experts.shape[1], -1), experts, weight)
    return silu_mul(gate_up.flatten(0, 1)).view(len(x), -1)


def experts_sum(x: Tensor, experts: Tensor, weights: Tensor, weight: Weight) -> Tensor:
    terms = experts_linear(x.unflatten(1, (experts.shape[1], -1)), experts, weight)
    return (terms * float64(weights)[:, :, None]).sum(1)


def penalised(logits: Tensor, penalties: Penalties) -> Tensor:
    p, logits = penalties, float64(logits)
    states, drafts = p.token_states[p.state_indexes].cpu(), p.drafts.cpu()
    counts = states // ONE_USE + (drafts[:, :, None] == torch.arange(logits.shape[1])).sum(1)
    repetition, frequency, presence = (
        float64(values)[:, None] for values in (p.repetition, p.frequency, p.presence)
    )
    repeated = torch.where(logits > 0, logits / repetition, logits * repetition)
    logits = repeated.where((counts > 0) | (states & IN_PROMPT != 0), logits)
    logits += float64(p.biases[p.state_indexes]) - counts * frequency - (counts > 0) * presence
    banned = (states & IS_STOP != 0) & (p.bans_stops.cpu()[:, None] != 0)
    return logits.masked_fill(banned, -torch.inf)


def masked(logits: Tensor, rows: Tensor, bitmask: Tensor) -> Tensor:
    logits, ids = float64(logits), torch.arange(logits.shape[1])
    is_allowed = bitmask.cpu()[:, ids // 32] >> ids % 32 & 1
    logits[rows.cpu()] = logits[rows.cpu()].masked_fill(is_allowed == 0, -torch.inf)
    return logits
