"""Lays weights out in the panels that the CPU's matmul reads. See csrc/panel.h."""

import math
from dataclasses import dataclass
from types import ModuleType

import torch
import torch.nn.functional as F
from torch import Tensor

from mmserve.kernels.huge_pages import HugePages
from mmserve.kernels.interface import Matrix
from mmserve.kernels.native import STORAGE_CODES, address, pack_struct
from mmserve.kernels.quantized import GROUP_MULTIPLE, QuantizedWeight, Scheme, Weight, map_weight

PANEL_WIDTH = 16
_BLOCK_DEPTH = 64
_PACKED_AT_ONCE = 1024  # output columns, which bounds the temporary float32 copy
_CODE_TYPES = {"int4": 1, "int8": 2, "fp8": 3}  # as in csrc/quantized_matmul.h


@dataclass(frozen=True)
class PackedMatrix(Matrix):
    struct: bytes = b""  # the AnyMatrix of csrc/dispatch.h, so that no call has to build one


def _matrix_struct(data: Tensor, scales: Tensor | None, bias: Tensor | None, *shape: int) -> bytes:
    addresses = data.data_ptr(), address(scales), address(bias)
    return pack_struct(STORAGE_CODES[data.dtype], *addresses, *shape, 0, 0, 0, 0)


def round_up(size: int, multiple: int) -> int:
    return size + -size % multiple


def write_float_panels(weight: Tensor, target: Tensor) -> int:
    """Lay an [out, in] weight out at the start of a flat tensor. Returns the elements written."""
    if padding := -len(weight) % PANEL_WIDTH:
        weight = F.pad(weight, (0, 0, 0, padding))
    halves = weight.unflatten(0, (-1, 2, PANEL_WIDTH // 2))
    # bfloat16 interleaves a panel's two halves: see storage.h.
    panels = halves.permute((0, 3, 2, 1) if target.dtype is torch.bfloat16 else (0, 3, 1, 2))
    target[: panels.numel()].view(panels.shape).copy_(panels)
    return weight.numel()


def _group_size(scheme: Scheme, depth: int) -> int:
    return scheme.group_size or round_up(depth, _BLOCK_DEPTH)


def _check_quantized(weights: QuantizedWeight) -> None:
    """The kernels trust these shapes and types."""
    scheme, (*outputs, depth) = weights.scheme, weights.shape
    groups = *outputs, scheme.num_groups(depth)
    expected = [(weights.shape, torch.uint8), (groups, scheme.scale_dtype)]
    expected += [(groups, torch.uint8)] * scheme.has_zero_points
    tensors = weights.codes, weights.scales, weights.zero_points
    actual = [(tensor.shape, tensor.dtype) for tensor in tensors if tensor is not None]
    if actual != expected or scheme.group_size % GROUP_MULTIPLE:
        raise ValueError(f"the tensors {actual} are not a weight of {scheme}")


class WeightPacker:
    """Packs weights into memory of its own, as the `dtype` that each method is given.

    A QuantizedWeight keeps its codes, and `dtype` is the type that they are multiplied in.
    """

    def __init__(self, extension: ModuleType) -> None:
        self._extension = extension
        self._memory = HugePages()

    def pack(self, weight: Weight, bias: Tensor | None, dtype: torch.dtype) -> PackedMatrix:
        columns = weight.shape[0]
        if bias is not None:
            bias = F.pad(bias.float(), (0, -columns % PANEL_WIDTH))
        return self._pack(map_weight(lambda part: part[None], weight), bias, columns, dtype)

    def pack_stack(self, weights: Weight, dtype: torch.dtype) -> PackedMatrix:
        """One matrix of [count, out, in] weights, in which each starts on a panel."""
        count, columns, _ = weights.shape
        return self._pack(weights, None, count * round_up(columns, PANEL_WIDTH), dtype)

    def _pack(
        self, weights: Weight, bias: Tensor | None, columns: int, dtype: torch.dtype
    ) -> PackedMatrix:
        if isinstance(weights, QuantizedWeight):
            return self._pack_quantized(weights, bias, columns, dtype)
        if dtype.is_floating_point:
            data, scales = self._pack_floats(weights, dtype), None
        else:
            data, scales = self._pack_integers(weights, dtype)
        shape = columns, weights.shape[2]
        struct = _matrix_struct(data, scales, bias, *shape)
        return PackedMatrix(data, bias, *shape, scales, struct=struct)

    def _pack_quantized(
        self, weights: QuantizedWeight, bias: Tensor | None, columns: int, dtype: torch.dtype
    ) -> PackedMatrix:
        _check_quantized(weights)
        scheme, (count, out_features, depth) = weights.scheme, weights.shape
        group_size = _group_size(scheme, depth)
        padded = round_up(depth, math.gcd(group_size, _BLOCK_DEPTH))  # to whole runs
        column_bytes = padded // 2 if scheme.code_type == "int4" else padded
        shape = count, round_up(out_features, PANEL_WIDTH), column_bytes
        data = self._memory.empty(*shape, dtype=torch.uint8)
        scales = self._pack_floats(weights.scales, scheme.scale_dtype)
        zero_points = self._pack_zero_points(weights)

        def struct(lines: Tensor, width: int) -> bytes:
            return pack_struct(
                STORAGE_CODES[dtype],
                *(lines.data_ptr(), scales.data_ptr(), address(bias), width, depth),
                *(_CODE_TYPES[scheme.code_type], group_size, STORAGE_CODES[scales.dtype]),
                address(zero_points, torch.uint8),
            )

        for codes, lines in zip(weights.codes, data, strict=True):
            target = struct(lines, out_features)
            self._extension.pack_codes(target, codes.data_ptr(), *codes.stride())
        return PackedMatrix(
            data, bias, columns, depth, scales, zero_points, scheme, struct(data, columns)
        )

    def _pack_zero_points(self, weights: QuantizedWeight) -> Tensor | None:
        if weights.zero_points is None:
            return None
        padded = F.pad(weights.zero_points, (0, 0, 0, -weights.shape[1] % PANEL_WIDTH))
        lines = padded.unflatten(1, (-1, PANEL_WIDTH)).mT
        if weights.scheme.code_type == "int4":
            lines = lines[..., ::2] | lines[..., 1::2] << 4
        return self._memory.empty(*lines.shape, dtype=torch.uint8).copy_(lines)

    def _pack_floats(self, weights: Tensor, dtype: torch.dtype) -> Tensor:
        count, columns, depth = weights.shape
        data = self._memory.empty(count, round_up(columns, PANEL_WIDTH), depth, dtype=dtype)
        for weight, target in zip(weights, data, strict=True):
            write_float_panels(weight, target.view(-1))
        return data

    def _pack_integers(self, weights: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        count, columns, depth = weights.shape
        shape = count, round_up(columns, PANEL_WIDTH)
        data = self._memory.empty(*shape, round_up(depth, _BLOCK_DEPTH), dtype=dtype)
        scales = self._memory.empty(*shape, dtype=torch.float32)
        for i in range(count):
            for first in range(0, columns, _PACKED_AT_ONCE):
                part = weights[i, first : first + _PACKED_AT_ONCE].float()
                target = _matrix_struct(data[i, first:], scales[i, first:], None, *part.shape)
                self._extension.pack_integers(target, part.data_ptr(), *part.stride())
        return data.flatten(0, 1), scales.flatten()
