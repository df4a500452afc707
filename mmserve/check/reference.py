"""The kernels' arithmetic in plain float64, on the host. The tests use it too."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from mmserve.kernels.interface import Activation

ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
}


def float64(tensor: Tensor) -> Tensor:
    return tensor.to("cpu", torch.float64, copy=True)


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    x = float64(x)
    return x / (x.square().mean(-1, keepdim=True) + eps).sqrt() * float64(weight)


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
