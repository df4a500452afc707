"""What only Triton's LoRA has: splits along K, and programs that share a tile's adapters."""

from dataclasses import replace

import pytest
import torch

from mmserve.check import reference
from support.kernel_checks import assert_close, assert_same_bits, int32, normal
from support.random_quantized import random_factors


def test_the_division_of_the_work_changes_no_bit(triton_kernels):
    kernels, slots = triton_kernels, [2, -1, 0, 2]
    adapters = {slot: random_factors(rank, 168, 24) for slot, rank in ((0, 3), (2, 40))}
    lora = kernels.new_lora(3, 40, 168, [24])
    for slot, factors in adapters.items():
        kernels.set_lora(lora, slot, [factors])
    # In float32, so that no rounding hides a sum's order.
    out, x = normal(kernels, 4, 24, dtype=torch.float32), normal(kernels, 4, 168)
    results = []
    for split_rows, programs in (4, 100), (3, 100), (4, 1), (3, 2):
        # The last of three splits is short, and ends inside a step.
        changes = {"step": 32, "split": 64, "split_rows": split_rows, "programs": programs}
        kernels.tiles = replace(kernels.tiles, lora=replace(kernels.tiles.lora, **changes))
        results.append(kernels.add_lora(out.clone(), x, lora, int32(kernels, slots)))
        assert_same_bits(results[-1], results[0])
    by_slot = [[adapters.get(slot)] for slot in range(3)]
    expected = reference.add_lora(out, x, by_slot, [24], torch.tensor(slots))
    assert_close(results[0], expected, kernels.dtype)


def test_nan_in_one_adapter_or_row_reaches_no_other_row(triton_kernels):
    kernels, sound = triton_kernels, random_factors(5, 40, 24)
    lora = kernels.new_lora(2, 8, 40, [24])
    kernels.set_lora(lora, 0, [sound])
    out, x, slots = normal(kernels, 4, 24), normal(kernels, 4, 40), int32(kernels, [0, 1, 0, -1])
    expected = kernels.add_lora(out.clone(), x, lora, slots)
    kernels.set_lora(lora, 1, [sound._replace(a=sound.a * torch.nan, b=sound.b * torch.nan)])
    x[2] = torch.nan
    result = kernels.add_lora(out, x, lora, slots)
    assert result[1:3].isnan().all()
    assert_same_bits(result[[0, 3]], expected[[0, 3]])


@pytest.mark.parametrize("sizes", [(9, 40, 24), (4, 41, 24), (4, 40, 1)])
def test_factors_that_do_not_fit_are_refused(triton_kernels, sizes):
    lora = triton_kernels.new_lora(1, 8, 40, [24])
    with pytest.raises(ValueError, match="do not fit a layer"):
        triton_kernels.set_lora(lora, 0, [random_factors(*sizes)])
