"""Lays weights out in the panels that the CPU's matmul reads. See csrc/panel.h."""

from dataclasses import dataclass
from types import ModuleType

import torch
import torch.nn.functional as F
from torch import Tensor

from mmserve.kernels.huge_pages import HugePages
from mmserve.kernels.interface import Matrix
from mmserve.kernels.native import STORAGE_CODES, address, pack_struct

PANEL_WIDTH = 16
_BLOCK_DEPTH = 64
_PACKED_AT_ONCE = 1024  # output columns, which bounds the temporary float32 copy


@dataclass(frozen=True)
class PackedMatrix(Matrix):
    struct: bytes = b""  # the AnyMatrix of csrc/dispatch.h, so that no call has to build one


def _matrix_struct(data: Tensor, scales: Tensor | None, bias: Tensor | None, *shape: int) -> bytes:
    addresses = data.data_ptr(), address(scales), address(bias)
    return pack_struct(STORAGE_CODES[data.dtype], *addresses, *shape)


def _round_up(size: int, multiple: int) -> int:
    return size + -size % multiple


class WeightPacker:
    """Packs weights into memory of its own, as the `dtype` that each method is given."""

    def __init__(self, extension: ModuleType) -> None:
        self._extension = extension
        self._memory = HugePages()

    def pack(self, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> PackedMatrix:
        if bias is not None:
            bias = F.pad(bias.float(), (0, -len(weight) % PANEL_WIDTH))
        return self._pack(weight[None], bias, len(weight), dtype)

    def pack_stack(self, weights: Tensor, dtype: torch.dtype) -> PackedMatrix:
        """One matrix of [count, out, in] weights, in which each starts on a panel."""
        count, columns, _ = weights.shape
        return self._pack(weights, None, count * _round_up(columns, PANEL_WIDTH), dtype)

    def _pack(
        self, weights: Tensor, bias: Tensor | None, columns: int, dtype: torch.dtype
    ) -> PackedMatrix:
        if dtype.is_floating_point:
            data, scales = self._pack_floats(weights, dtype), None
        else:
            data, scales = self._pack_integers(weights, dtype)
        shape = columns, weights.shape[2]
        return PackedMatrix(data, bias, *shape, scales, _matrix_struct(data, scales, bias, *shape))

    def _pack_floats(self, weights: Tensor, dtype: torch.dtype) -> Tensor:
        count, columns, depth = weights.shape
        data = self._memory.empty(count, _round_up(columns, PANEL_WIDTH), depth, dtype=dtype)
        for weight, target in zip(weights, data, strict=True):
            if padding := -columns % PANEL_WIDTH:
                weight = F.pad(weight, (0, 0, 0, padding))
            halves = weight.reshape(-1, 2, PANEL_WIDTH // 2, depth)
            # bfloat16 interleaves a panel's two halves: see storage.h.
            panels = halves.permute((0, 3, 2, 1) if dtype is torch.bfloat16 else (0, 3, 1, 2))
            target.view(panels.shape).copy_(panels)
        return data

    def _pack_integers(self, weights: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        count, columns, depth = weights.shape
        shape = count, _round_up(columns, PANEL_WIDTH)
        data = self._memory.empty(*shape, _round_up(depth, _BLOCK_DEPTH), dtype=dtype)
        scales = self._memory.empty(*shape, dtype=torch.float32)
        for i in range(count):
            for first in range(0, columns, _PACKED_AT_ONCE):
                part = weights[i, first : first + _PACKED_AT_ONCE].float()
                target = _matrix_struct(data[i, first:], scales[i, first:], None, *part.shape)
                self._extension.pack_integers(target, part.data_ptr(), *part.stride())
        return data.flatten(0, 1), scales.flatten()
