"""What the loader reads weights from, whether they are stored in a checkpoint or made up."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable

import torch
from torch import Tensor

from mmserve.config import QuantizationConfig
from mmserve.kernels.quantized import Weight
from mmserve.loading.quantization_config import declared_scheme
from mmserve.loading.rounding import round_weight

_WRAPPERS = re.compile(r"^(?:(?:model|language_model|text_model)\.)+")
_WEIGHT_KINDS = "weight", "weight_packed", "qweight"


def short_name(name: str) -> str:
    """`model.language_model.norm.weight` is `norm.weight`; `model.visual.*` is `visual.*`."""
    return _WRAPPERS.sub("", name)


class Weights(ABC):
    quantization: QuantizationConfig | None = None
    on_read: Callable[[], object] | None = None  # for a progress bar

    @abstractmethod
    def get(self, name: str, *shape: int) -> Tensor:
        """The host tensor of this name, in its stored type. It must have this shape.

        It may be a view of a file, which is read only where it is used: keep a copy, not the view.
        """

    def linear(self, layer: str, out_features: int, *in_shape: int) -> Weight:
        """A linear layer's [out, in] weights. A convolution's kernel is flattened."""
        weight = self.get(f"{layer}.weight", out_features, *in_shape).flatten(1)
        if not self.quantization or len(in_shape) > 1:
            return weight
        scheme = declared_scheme(self.quantization, layer, *in_shape)
        return round_weight(weight, scheme) if scheme else weight

    def fused_experts(self, name: str, shape: tuple[int, int, int], transposed: bool) -> Weight:
        """[experts, out, in] weights from one tensor, which may be [experts, in, out]."""
        count, out, width = shape
        return self.get(name, count, width, out).mT if transposed else self.get(name, *shape)

    def stored_shape(self, name: str) -> torch.Size | None:
        """Tells layouts apart. None if no such tensor is stored, as with random weights."""
        return None

    def has_layer(self, layer: str) -> bool:
        return any(self.stored_shape(f"{layer}.{kind}") for kind in _WEIGHT_KINDS)
