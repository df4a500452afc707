"""Weights that need no checkpoint: seeded random values, or shapes alone."""

import math
import zlib

import torch
from torch import Tensor

from mmserve.config import QuantizationConfig
from mmserve.loading.weights import Weights


class DummyWeights(Weights):
    """Seeded random weights, scaled so that activations stay finite."""

    def __init__(self, device: torch.device, quantization: QuantizationConfig | None = None):
        self._device = "cuda" if device.type == "cuda" else "cpu"  # a host takes minutes for 7B
        self.quantization = quantization

    def get(self, name: str, *shape: int) -> Tensor:
        if self.on_read:
            self.on_read()
        generator = torch.Generator(self._device).manual_seed(zlib.crc32(name.encode()))
        values = torch.empty(shape, device=self._device).uniform_(-1, 1, generator=generator)
        if len(shape) > 1:
            inputs = shape[2:] if ".experts." in name and len(shape) == 3 else shape[1:]
            return values.mul_(math.prod(inputs) ** -0.5).bfloat16()
        return (values * 0.1 + name.endswith("weight")).bfloat16()


class MetaWeights(Weights):
    """Shapes without values, for planning memory."""

    def __init__(self, quantization: QuantizationConfig | None = None) -> None:
        self.quantization = quantization

    def get(self, name: str, *shape: int) -> Tensor:
        return torch.empty(shape, device="meta")
