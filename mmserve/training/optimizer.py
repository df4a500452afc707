"""Muon for the matrices and AdamW for the norms."""

from typing import Any

import torch
from torch import Tensor, nn

_MOMENTUM = 0.9
_WEIGHT_DECAY = 0.1


def bfloat16_autocast(device: torch.device) -> torch.autocast:
    """Run matmuls in bfloat16 if the hardware has it. Without it, that is several times slower."""
    is_native = device.type == "cuda" or torch.cpu._is_avx512_bf16_supported()
    return torch.autocast(device.type, torch.bfloat16, enabled=is_native)


class Optimizer:
    """torch's Muon is not used, since it always works in bfloat16, which many CPUs do slowly."""

    def __init__(self, module: nn.Module) -> None:
        self._matrices = [p for p in module.parameters() if p.ndim == 2]
        self._momenta = [torch.zeros_like(matrix) for matrix in self._matrices]
        norms = [p for p in module.parameters() if p.ndim == 1]
        self._adam = torch.optim.AdamW(norms, betas=(0.9, 0.95), weight_decay=0)

    @torch.no_grad()
    def step(self, learning_rate: float) -> None:
        for matrix, momentum in zip(self._matrices, self._momenta, strict=True):
            assert matrix.grad is not None
            momentum.lerp_(matrix.grad, 1 - _MOMENTUM)
            with bfloat16_autocast(matrix.device):
                direction = _orthogonalised(matrix.grad.lerp_(momentum, _MOMENTUM))
            matrix.mul_(1 - learning_rate * _WEIGHT_DECAY)
            # Scaled to the usual size of Adam's update, so that one rate serves both.
            matrix.sub_(direction, alpha=learning_rate * 0.2 * max(matrix.shape) ** 0.5)
        self._adam.param_groups[0]["lr"] = learning_rate
        self._adam.step()

    def state_dict(self) -> dict[str, object]:
        return {"momenta": self._momenta, "adam": self._adam.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._momenta = state["momenta"]
        self._adam.load_state_dict(state["adam"])


def _orthogonalised(x: Tensor) -> Tensor:
    """Push every singular value toward 1, by the quintic Newton-Schulz iteration of Muon."""
    if x.shape[0] > x.shape[1]:
        return _orthogonalised(x.T).T
    x = x / (x.norm() + 1e-12)
    for _ in range(5):
        gram = x @ x.T
        x = torch.addmm(
            x, torch.addmm(gram, gram, gram, beta=-4.7750, alpha=2.0315), x, beta=3.4445
        )
    return x
