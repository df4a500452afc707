"""Lays adapters' factors out in the slots that the CPU's LoRA kernel reads. See csrc/lora.h."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from mmserve.kernels.cpu_weights import PANEL_WIDTH, round_up, write_float_panels
from mmserve.kernels.huge_pages import SlotPages
from mmserve.kernels.interface import LoraFactors, LoraSlots
from mmserve.kernels.native import STORAGE_CODES, pack_struct


@dataclass(frozen=True)
class PackedLora(LoraSlots):
    struct: bytes  # the LoraSlots of csrc/lora.h, so that no call has to build one


class LoraPacker:
    """Allocates slots that hold factors as `dtype`."""

    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype = dtype
        self._memory = SlotPages()

    def allocate(
        self, slots: int, max_rank: int, in_features: int, part_sizes: Sequence[int]
    ) -> PackedLora:
        parts = len(part_sizes)
        a_size = parts * round_up(max_rank, PANEL_WIDTH) * in_features
        b_size = sum(round_up(size, PANEL_WIDTH) for size in part_sizes) * max_rank
        a, b = (self._memory.empty(slots, size, self._dtype) for size in (a_size, b_size))
        ranks = torch.zeros(slots, parts, dtype=torch.int32)
        scales = torch.zeros(slots, parts, dtype=torch.float32)
        struct = pack_struct(
            STORAGE_CODES[self._dtype],
            *(a.data_ptr(), b.data_ptr(), a.stride(0), b.stride(0)),
            *(ranks.data_ptr(), scales.data_ptr(), slots, parts, in_features),
        )
        return PackedLora(a, b, ranks, scales, max_rank, in_features, tuple(part_sizes), struct)


def fill_slot(lora: LoraSlots, slot: int, parts: Sequence[LoraFactors | None]) -> None:
    lora.check_fit(parts)
    free_a, free_b = lora.a[slot], lora.b[slot]
    for index, factors in enumerate(parts):
        lora.ranks[slot, index] = 0 if factors is None else len(factors.a)
        lora.scales[slot, index] = 0 if factors is None else factors.scale
        if factors is not None and len(factors.a):
            free_a = free_a[write_float_panels(factors.a, free_a) :]
            free_b = free_b[write_float_panels(factors.b, free_b) :]
