"""The edits to the logits: penalties, bias, banned stop tokens and a grammar's mask."""

from dataclasses import replace

import pytest
import torch

from mmserve.check import reference
from mmserve.check.logit_edits import random_bitmask, random_penalties
from support.kernel_checks import (
    assert_close,
    assert_rows_are_independent,
    assert_same_bits,
    normal,
)


@pytest.mark.parametrize(("vocab", "depth"), [(5, 3), (1024, 0), (1303, 4)])
def test_penalties_match_float64_in_place(kernels, vocab, depth):
    logits = normal(kernels, 9, vocab, dtype=torch.float32) * 3
    logits[0, 1] = -torch.inf
    penalties = random_penalties(kernels.device, 9, vocab, depth)
    expected = reference.penalised(logits, penalties)
    assert kernels.apply_penalties(logits, penalties) is logits
    assert_close(logits, expected)


def test_neutral_penalties_change_no_bit(kernels):
    """A sequence without any may share a step with those that have them."""
    logits, some = (
        normal(kernels, 4, 100, dtype=torch.float32),
        random_penalties(kernels.device, 4, 100, 2),
    )
    zeros = {name: getattr(some, name) * 0 for name in ("frequency", "presence", "bans_stops")}
    neutral = replace(
        some, biases=torch.zeros_like(some.biases), repetition=zeros["presence"] + 1, **zeros
    )
    assert_same_bits(kernels.apply_penalties(logits.clone(), neutral), logits)


def test_penalised_rows_are_independent(kernels):
    logits = normal(kernels, 20, 203, dtype=torch.float32)
    tables = random_penalties(kernels.device, 20, 203, 3)
    by_row = {name: v for name, v in vars(tables).items() if name not in ("token_states", "biases")}

    def penalise(logits, *values):
        return kernels.apply_penalties(
            logits, replace(tables, **dict(zip(by_row, values, strict=True)))
        )

    assert_rows_are_independent(kernels, penalise, logits, *by_row.values())


@pytest.mark.parametrize("vocab", [5, 64, 1303])
def test_a_bitmask_bans_its_zeros_and_touches_nothing_else(kernels, vocab):
    logits = normal(kernels, 6, vocab, dtype=torch.float32)
    rows, bitmask = (
        torch.tensor([4, 0, 5], device=kernels.device),
        random_bitmask(kernels.device, 3, vocab),
    )
    expected = reference.masked(logits, rows, bitmask).float()
    assert kernels.apply_bitmask(logits, rows, bitmask) is logits
    assert logits.isinf().any()
    assert_same_bits(logits.cpu(), expected)
