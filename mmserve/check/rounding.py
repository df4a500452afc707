"""Makes a float32 torch model round as a 16-bit or int8 one does.

How far that moves the model's logprobs is the error that the precision alone explains. It differs
from model to model, so it is measured at run time.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mmserve.check.reference import round_activations_to_int8, round_to_int8
from mmserve.kernels.interface import Kernels

_ROWS_AT_ONCE = 4096  # bounds the temporary copies of a large weight


@torch.no_grad()
def add_rounding(model: Any, kernels: Kernels, dtype: torch.dtype, int8: bool) -> None:
    """Make the model round its residual stream, and its linear layers' operands and results."""

    def round_weight(weight: Tensor) -> Tensor:
        weight = _round(weight, dtype)
        return round_to_int8(weight) if int8 else weight

    def round_input(module: nn.Module, inputs: tuple[Tensor]) -> Tensor:
        x = _round(inputs[0], dtype)
        return round_activations_to_int8(kernels, x) if int8 else x

    def round_output(module: nn.Module, inputs: Any, output: Any) -> Any:
        return _round(output, dtype) if isinstance(output, Tensor) else output

    for module in list(model.modules()):
        if hasattr(getattr(module, "experts", None), "gate_up_proj"):
            module.experts = _LinearExperts(module.experts)
    for module in model.modules():
        if isinstance(module, nn.Linear):
            # A new tensor, since lm_head's weight may also be the embedding table.
            parts = [round_weight(part) for part in module.weight.split(_ROWS_AT_ONCE)]
            module.weight = nn.Parameter(torch.cat(parts))
            module.register_forward_pre_hook(round_input)
            if module is not model.get_output_embeddings():  # the engine's logits are float32
                module.register_forward_hook(round_output)
        elif isinstance(module, nn.ModuleList):
            for layer in module:
                layer.register_forward_hook(round_output)


class _LinearExperts(nn.Module):
    """transformers keeps all of a layer's experts in two tensors, whose matmuls no hook reaches."""

    def __init__(self, experts: Any) -> None:
        super().__init__()
        self.gate_up = nn.ModuleList(map(_linear, experts.gate_up_proj))
        self.down = nn.ModuleList(map(_linear, experts.down_proj))

    def forward(self, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        total = torch.zeros_like(x)
        for expert in set(chosen.flatten().tolist()):
            rows, places = torch.where(chosen == expert)
            gate, up = self.gate_up[expert](x[rows]).chunk(2, dim=-1)
            total[rows] += self.down[expert](F.silu(gate) * up) * weights[rows, places, None]
        return total


def _linear(weight: Tensor) -> nn.Linear:
    layer = nn.Linear(weight.shape[1], len(weight), bias=False, device="meta")
    layer.weight = nn.Parameter(weight)
    return layer


def _round(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Round to the precision of `dtype`, but with float32's range to avoid overflow."""
    unit = round(torch.finfo(dtype).eps / torch.finfo(torch.float32).eps)
    return ((x.view(torch.int32) + unit // 2) & -unit).view(torch.float32)
