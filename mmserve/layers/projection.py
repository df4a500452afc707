"""Linear layers that read the same input, with the LoRA adapters that change them."""

from collections.abc import Sequence

import torch
from torch import Tensor

from mmserve.adapter import NO_ADAPTER
from mmserve.kernels.interface import Activation
from mmserve.loading.loader import Loader
from mmserve.loading.parts import Part

# Each row's adapter slot, as int32. A tower gives one slot for all rows.
Slots = Tensor | int | None


class Projection:
    """Gives this rank's outputs of all the parts, side by side.

    Usually that is one matmul with its epilogue fused in. With adapters, or with parts that are
    quantised differently, the steps are separate kernels, which give the same bits.
    """

    def __init__(self, loader: Loader, parts: Sequence[Part], bias: bool = False) -> None:
        self._kernels = loader.kernels
        self.matrices = loader.matrices(parts, bias)
        self._lora = loader.adapters.add(parts) if loader.adapters else None
        self.in_features = self.matrices[0].in_features
        self.out_features = sum(matrix.out_features for matrix in self.matrices)

    def __call__(self, x: Tensor, slots: Slots = None) -> Tensor:
        outputs = [self._kernels.linear(x, matrix) for matrix in self.matrices]
        out = outputs[0] if len(outputs) == 1 else self._kernels.concat(outputs)
        if not self._is_adapted(slots):
            return out
        if isinstance(slots, int):
            slots = torch.full((len(x),), slots, dtype=torch.int32, device=x.device)
        assert self._lora and slots is not None
        return self._kernels.add_lora(out, x, self._lora, slots)

    def silu_mul(self, x: Tensor, slots: Slots = None) -> Tensor:
        if not self._can_fuse(slots):
            return self._kernels.silu_mul(self(x, slots))
        return self._kernels.linear_silu_mul(x, self.matrices[0])

    def activate(self, x: Tensor, activation: Activation, slots: Slots = None) -> Tensor:
        if not self._can_fuse(slots):
            return self._kernels.activate(self(x, slots), activation)
        return self._kernels.linear_activate(x, self.matrices[0], activation)

    def add_to(self, residual: Tensor, x: Tensor, slots: Slots = None) -> Tensor:
        if not self._can_fuse(slots):
            return self._kernels.add(residual, self(x, slots))
        return self._kernels.add_linear(residual, x, self.matrices[0])

    def _can_fuse(self, slots: Slots) -> bool:
        return len(self.matrices) == 1 and not self._is_adapted(slots)

    def _is_adapted(self, slots: Slots) -> bool:
        if self._lora is None or slots is None:
            return False
        return isinstance(slots, Tensor) or slots != NO_ADAPTER
