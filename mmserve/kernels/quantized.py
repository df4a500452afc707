"""Quantised weights in the one form that the back ends pack, whichever format they came from."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from torch import Tensor

CodeType = Literal["int4", "int8", "fp8"]
GROUP_MULTIPLE = 32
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
