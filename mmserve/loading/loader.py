"""Brings a checkpoint's tensors onto the device, for the decoder, the tower and a draft head."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional as F

from mmserve.distributed.ranks import SINGLE_RANK, Ranks
from mmserve.kernels.interface import Experts, Kernels, Matrix
from mmserve.kernels.quantized import (
    QuantizedWeight,
    Weight,
    combine_weights,
    map_weight,
    scheme_of,
)
from mmserve.loading.adapter_slots import AdapterSlots
from mmserve.loading.holdings import Holdings
from mmserve.loading.parts import Part
from mmserve.loading.rounding import INT4, INT8, round_weight
from mmserve.loading.weights import Weights

# What is done to weights that the checkpoint has not quantised. Only int8 rounds the activations
# too. With `--quantization int4`, the layers that 4 bits would harm most get int8_weights.
Rounding = Literal["none", "int8", "int4", "int8_weights"]


@dataclass
class Loader:
    weights: Weights
    kernels: Kernels
    ranks: Ranks = SINGLE_RANK
    rounding: Rounding = "none"
    adapters: AdapterSlots | None = None  # if adapters may change the layers that it loads
    holdings: Holdings = field(default_factory=Holdings)

    def for_heads(self) -> "Loader":
        """For the LM head and draft heads, which no adapter changes."""
        rounding = "int8_weights" if self.rounding == "int4" else self.rounding
        return replace(self, rounding=rounding, adapters=None)

    def hold(self, name: str, tensor: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
        """A copy on the device. Layers must use it as it is, since a reload overwrites it."""
        held = tensor.to(self.kernels.device, dtype, copy=True).contiguous()
        return self.holdings.keep(name, held)

    def tensor(self, name: str, *shape: int) -> Tensor:
        """In float32, and whole on every rank."""
        return self.hold(name, self.weights.get(name, *shape))

    def norm(self, name: str, width: int, zero_centered: bool = False) -> Tensor:
        return self.norms([name], width, zero_centered)[0]

    def norms(self, names: Sequence[str], width: int, zero_centered: bool = False) -> Tensor:
        """[names, width]."""
        weights = torch.stack([self.weights.get(f"{n}.weight", width).float() for n in names])
        return self.hold(names[0], weights + 1 if zero_centered else weights)

    def matrices(self, parts: Sequence[Part], bias: bool) -> list[Matrix]:
        """Layers that read the same input, fused as far as they are quantised alike."""
        matrices = []
        weights = [(part, self._read(part)) for part in parts]
        for _, run in groupby(weights, lambda item: scheme_of(item[1])):
            own_parts, own_weights = zip(*run, strict=True)
            biases = torch.cat([self._bias(part) for part in own_parts]) if bias else None
            weight = combine_weights(torch.cat, own_weights)
            matrices.append(self.pack(own_parts[0].name, weight, biases))
        return matrices

    def router(self, name: str, out_features: int, width: int) -> Matrix:
        """Whole on every rank, and never rounded: a small error would choose other experts."""
        (matrix,) = replace(self, rounding="none").matrices(
            [Part(name, out_features, (width,))], False
        )
        return matrix

    def pack(self, name: str, weight: Weight, bias: Tensor | None = None) -> Matrix:
        return self.holdings.keep(name, self.kernels.pack(weight, bias, self.rounding == "int8"))

    def experts(self, name: str, weight: Weight) -> Experts:
        experts = self.kernels.pack_experts(self._round(weight), self.rounding == "int8")
        return self.holdings.keep(name, experts)

    def _read(self, part: Part) -> Weight:
        weight = self.weights.linear(part.name, part.out_features, *part.in_shape)
        weight = map_weight(part.own_outputs, weight)
        if more := part.more_inputs:  # The inputs there are zero, so any code will do.
            if isinstance(weight, QuantizedWeight):
                weight = replace(weight, codes=F.pad(weight.codes, (0, more)))
            else:
                weight = F.pad(weight, (0, more))
        return (self.for_heads() if part.is_sensitive else self)._round(weight)

    def _bias(self, part: Part) -> Tensor:
        bias = self.weights.get(f"{part.name}.bias", part.out_features)
        return part.own_outputs(bias[:, None])[:, 0]

    def _round(self, weight: Weight) -> Weight:
        scheme = {"int4": INT4, "int8_weights": INT8}.get(self.rounding)
        return round_weight(weight, scheme) if scheme and isinstance(weight, Tensor) else weight
