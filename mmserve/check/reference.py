"""The kernels' arithmetic in plain float64, on the host. The tests use it too."""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from mmserve.kernels.interface import IN_PROMPT, IS_STOP, ONE_USE, Activation, Kernels, Penalties

ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
}
_HADAMARD_BLOCK = 64


def float64(tensor: Tensor) -> Tensor:
    return tensor.to("cpu", torch.float64, copy=True)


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


def rotation(x: Tensor, cos_sin: Tensor, norm_weight: Tensor | None, eps: float) -> Tensor:
    """x is [rows, heads, head_dim]."""
    x = float64(x) if norm_weight is None else rms_norm(x, norm_weight, eps)
    cos, sin = float64(cos_sin)[:, None].chunk(2, dim=-1)
    low, high = x.chunk(2, dim=-1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1)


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
