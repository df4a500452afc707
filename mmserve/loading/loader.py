"""Brings a checkpoint's tensors onto the device."""

from dataclasses import dataclass

import torch
from torch import Tensor

from mmserve.distributed.ranks import SINGLE_RANK, Ranks
from mmserve.kernels.interface import Kernels, Matrix
from mmserve.loading.weights import Weights


@dataclass
class Loader:
    """Brings this rank's share of a checkpoint's tensors onto the device."""

    weights: Weights
    kernels: Kernels
    ranks: Ranks = SINGLE_RANK
    quantize: bool = False
    num_bytes: int = 0

    def hold(self, tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        held = tensor.to(self.kernels.device, dtype, copy=True).contiguous()
        self.num_bytes += held.nbytes
        return held

    def norm(self, name: str, width: int) -> Tensor:
        return self.hold(self.weights.get(f"{name}.weight", width), torch.float32)

    def matrix(self, parts: dict[str, tuple[int, slice]], width: int, bias: bool) -> Matrix:
        """Stack layers that read one input. A part is a name: (out features, those to keep)."""

        def stack(kind: str, *shape: int) -> Tensor:
            get, items = self.weights.get, parts.items()
            return torch.cat(
                [get(f"{name}.{kind}", out, *shape)[own] for name, (out, own) in items]
            )

        weight = stack("weight", width)
        matrix = self.kernels.pack(weight, stack("bias") if bias else None, self.quantize)
        self.num_bytes += matrix.data.nbytes
        return matrix
