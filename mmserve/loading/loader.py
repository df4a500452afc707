"""Brings a checkpoint's tensors onto the device, for the decoder, the tower and a draft head."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from mmserve.distributed.ranks import SINGLE_RANK, Ranks
from mmserve.kernels.interface import Experts, Kernels, Matrix
from mmserve.loading.weights import Weights

Shard = slice | list[int]  # the output features that a rank keeps


@dataclass
class Loader:
    weights: Weights
    kernels: Kernels
    ranks: Ranks = SINGLE_RANK
    quantize: bool = False
    num_bytes: int = 0  # that it has put on this rank's device

    def hold(self, tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        """A copy on the device."""
        held = tensor.to(self.kernels.device, dtype, copy=True).contiguous()
        self.num_bytes += held.nbytes
        return held

    def tensor(self, name: str, *shape: int) -> Tensor:
        """In float32, and whole on every rank."""
        return self.hold(self.weights.get(name, *shape), torch.float32)

    def norm(self, name: str, width: int, zero_centered: bool = False) -> Tensor:
        weight = self.tensor(f"{name}.weight", width)
        return weight.add_(1) if zero_centered else weight

    def matrix(self, parts: Mapping[str, tuple[int, Shard]], width: int, bias: bool) -> Matrix:
        """This rank's shard of linear layers that read the same input, fused into one matrix.

        `parts` gives each layer's name, its output features, and which of them this rank keeps.
        """

        def stack(kind: str, *shape: int) -> Tensor:
            get, items = self.weights.get, parts.items()
            return torch.cat(
                [get(f"{name}.{kind}", out, *shape)[shard] for name, (out, shard) in items]
            )

        return self._pack(stack("weight", width), stack("bias") if bias else None, self.quantize)

    def replicated_matrix(
        self,
        names: Sequence[str],
        out_features: int,
        *in_shape: int,
        bias: bool = True,
        padding: tuple[int, int] = (0, 0),
    ) -> Matrix:
        """Linear layers that every rank holds whole, fused into one matrix.

        A convolution's kernel is flattened. Each layer gets `padding` more outputs and inputs,
        whose weights are zero.
        """
        get, (more_outputs, more_inputs) = self.weights.get, padding
        weights = [get(f"{name}.weight", out_features, *in_shape).flatten(1) for name in names]
        weight = torch.cat([F.pad(part, (0, more_inputs, 0, more_outputs)) for part in weights])
        biases = [F.pad(get(f"{n}.bias", out_features), (0, more_outputs)) for n in names if bias]
        return self._pack(weight, torch.cat(biases) if bias else None, self.quantize)

    def router(self, name: str, out_features: int, width: int) -> Matrix:
        """Whole on every rank, and never quantised: a small error would choose other experts."""
        weight = self.weights.get(f"{name}.weight", out_features, width)
        return self._pack(weight, None, quantize=False)

    def experts(self, weight: Tensor) -> Experts:
        experts = self.kernels.pack_experts(weight, self.quantize)
        self.num_bytes += experts.matrix.data.nbytes
        return experts

    def _pack(self, weight: Tensor, bias: Tensor | None, quantize: bool) -> Matrix:
        matrix = self.kernels.pack(weight, bias, quantize)
        self.num_bytes += matrix.data.nbytes
        return matrix
