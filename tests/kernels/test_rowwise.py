"""Norms and activations."""

import pytest
import torch

from mmserve.check import reference
from mmserve.check.reference import ACTIVATIONS
from support.kernel_checks import (
    assert_close,
    assert_rows_are_independent,
    assert_same_bits,
    float64,
    normal,
)

EPS = 1e-5
WIDTHS = [1, 37, 576, 3420]


def wide_ranging(kernels, rows, width):
    """Mostly the curved part of an activation, and both tails past where exp overflows."""
    x = normal(kernels, rows, width) * 3
    x[:4, 0] = torch.tensor([-200.0, 200.0, 0.0, -20.0])
    return x


@pytest.mark.parametrize("width", WIDTHS)
def test_rms_norm_matches_float64(kernels, width):
    x, weight = normal(kernels, 5, width), normal(kernels, width, dtype=torch.float32)
    x[1] *= 1e-3  # eps matters
    x[2] *= 1e3  # the squares overflow float16
    x[3] = 0
    assert_close(kernels.rms_norm(x, weight, EPS), reference.rms_norm(x, weight, EPS))


@pytest.mark.parametrize("width", WIDTHS)
def test_add_rms_norm_adds_in_place_and_norms_the_sum(kernels, width):
    residual, x = normal(kernels, 3, width), normal(kernels, 3, width)
    weight = normal(kernels, width, dtype=torch.float32)
    total = residual + x
    normed = kernels.add_rms_norm(residual, x, weight, EPS)
    assert_same_bits(residual, total)
    assert_same_bits(normed, kernels.rms_norm(total, weight, EPS))


@pytest.mark.parametrize("width", WIDTHS)
def test_layer_norm_matches_float64(kernels, width):
    x, (weight, bias) = normal(kernels, 5, width), normal(kernels, 2, width, dtype=torch.float32)
    x[1] *= 1e-3  # eps matters
    x[2] *= 1e3  # the squares overflow float16
    x[3] += 10  # the mean matters
    normed = kernels.layer_norm(x, weight.clone(), bias.clone(), EPS)
    assert_close(normed, reference.layer_norm(x, weight, bias, EPS))


@pytest.mark.parametrize("width", WIDTHS)
def test_silu_mul_matches_float64(kernels, width):
    gate_up = wide_ranging(kernels, 5, 2 * width)
    assert_close(kernels.silu_mul(gate_up), reference.silu_mul(gate_up))


@pytest.mark.parametrize(("width", "gate_width"), [(1, 1), (37, 37), (37, 1), (1100, 1100)])
@pytest.mark.parametrize("with_addend", [False, True])
def test_sigmoid_mul_matches_float64_in_place(kernels, with_addend, width, gate_width):
    x, gate = normal(kernels, 5, width), wide_ranging(kernels, 5, gate_width)
    addend = normal(kernels, 5, width) if with_addend else None
    expected = reference.sigmoid_mul(x, gate, addend)
    assert kernels.sigmoid_mul(x, gate, addend) is x
    assert_close(x, expected)


@pytest.mark.parametrize("width", [37, 1100])
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activations_match_float64_in_place(kernels, activation, width):
    x = wide_ranging(kernels, 5, width)
    expected = ACTIVATIONS[activation](float64(x))
    assert kernels.activate(x, activation) is x
    assert_close(x, expected)


def test_norm_rows_are_independent(kernels):
    residual, x = normal(kernels, 70, 203), normal(kernels, 70, 203)
    weight = normal(kernels, 203, dtype=torch.float32)
    assert_rows_are_independent(kernels, lambda x: kernels.rms_norm(x, weight, EPS), x)
    assert_rows_are_independent(kernels, lambda x: kernels.layer_norm(x, weight, weight, EPS), x)
    assert_rows_are_independent(
        kernels, lambda residual, x: kernels.add_rms_norm(residual, x, weight, EPS), residual, x
    )


def test_silu_mul_rows_are_independent(kernels):
    assert_rows_are_independent(kernels, kernels.silu_mul, normal(kernels, 70, 2 * 203))


@pytest.mark.parametrize("gate_width", [1, 203])
def test_sigmoid_mul_rows_are_independent(kernels, gate_width):
    x, gate, addend = (normal(kernels, 20, width) for width in (203, gate_width, 203))
    assert_rows_are_independent(kernels, kernels.sigmoid_mul, x, gate, addend)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activation_rows_are_independent(kernels, activation):
    x = normal(kernels, 20, 203)
    assert_rows_are_independent(kernels, lambda x: kernels.activate(x, activation), x)
