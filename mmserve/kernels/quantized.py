"""Quantised weights in the one form that the back ends pack, whichever format they came from."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from torch import Tensor

CodeType = Literal["int4", "int8", "fp8"]
GROUP_MULTIPLE = 32
FP8_NAN = 0x7F  # with either sign bit
# The code that stands for zero, where weights have no zero points of their own.
MIDDLE_CODES: dict[CodeType, int] = {"int4": 8, "int8": 128, "fp8": 0}


class Scheme(NamedTuple):
    """How a layer is quantised. Its layout in a back end follows from this and its shape alone."""

    code_type: CodeType
    group_size: int  # input features with one scale: a multiple of GROUP_MULTIPLE, or 0 for all
    scale_dtype: torch.dtype  # float32, bfloat16 or float16
    has_zero_points: bool = False  # never with fp8

    def num_groups(self, in_features: int) -> int:
        """The last group may be short."""
        return -(-in_features // self.group_size) if self.group_size else 1


@dataclass(frozen=True)
class QuantizedWeight:
    """weight = (value of the code - zero point) * scale. The tensors may have any strides.

    An integer code is unsigned, and is its own value. An fp8 code holds the bits of an e4m3fn,
    which is never NaN. A scale may be negative.
    """

    scheme: Scheme
    codes: Tensor  # uint8 [..., out, in], one code in each byte
    scales: Tensor  # [..., out, groups]
    zero_points: Tensor | None = None  # uint8, like `scales`; MIDDLE_CODES if there are none

    @property
    def shape(self) -> torch.Size:
        return self.codes.shape

    def map(self, function: Callable[[Tensor], Tensor]) -> "QuantizedWeight":
        """Apply something that leaves the last dimension alone, such as a choice of outputs."""
        zero_points = None if self.zero_points is None else function(self.zero_points)
        return QuantizedWeight(
            self.scheme, function(self.codes), function(self.scales), zero_points
        )

    def dequantized(self) -> Tensor:
        """In float32. Serving never does this."""
        width = self.shape[-1]

        def by_input(values: Tensor) -> Tensor:
            return values.float().repeat_interleave(self.scheme.group_size or width, -1)[
                ..., :width
            ]

        if self.scheme.code_type == "fp8":
            return self.codes.view(torch.float8_e4m3fn).float() * by_input(self.scales)
        middle = MIDDLE_CODES[self.scheme.code_type]
        zero_points = middle if self.zero_points is None else by_input(self.zero_points)
        return (self.codes.float() - zero_points) * by_input(self.scales)

    @staticmethod
    def combine(
        function: Callable[[list[Tensor]], Tensor], parts: Sequence["QuantizedWeight"]
    ) -> "QuantizedWeight":
        """As `map`, for a function such as `torch.cat` and weights of one scheme."""
        zero_points = [part.zero_points for part in parts if part.zero_points is not None]
        return QuantizedWeight(
            parts[0].scheme,
            function([part.codes for part in parts]),
            function([part.scales for part in parts]),
            function(zero_points) if zero_points else None,
        )


Weight = Tensor | QuantizedWeight


def map_weight(function: Callable[[Tensor], Tensor], weight: Weight) -> Weight:
    return weight.map(function) if isinstance(weight, QuantizedWeight) else function(weight)


def scheme_of(weight: Weight) -> Scheme | None:
    return weight.scheme if isinstance(weight, QuantizedWeight) else None


def combine_weights(function: Callable[[list[Tensor]], Tensor], parts: Sequence[Weight]) -> Weight:
    """The parts must have one scheme, or none."""
    if quantized := [part for part in parts if isinstance(part, QuantizedWeight)]:
        return QuantizedWeight.combine(function, quantized)
    return function([part for part in parts if isinstance(part, Tensor)])
