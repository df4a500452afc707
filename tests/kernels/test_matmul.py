import pytest
import torch

from mmserve.check import reference
from support.kernel_checks import (
    assert_close,
    assert_rows_are_independent,
    assert_same_bits,
    float64,
    normal,
)


def random_weight(n, k, dtype=torch.bfloat16):
    """Values that every dtype holds exactly, so that one reference serves every back end."""
    scale = 2.0 ** -(6 + k.bit_length() // 2)
    return (torch.randint(-127, 128, (n, k)) * scale).to(dtype)


def assert_matmul_close(kernels, actual, expected):
    """A matmul in 16-bit integers has to be as precise as float16."""
    in_int16 = kernels.matmul_dtype == torch.int16
    assert_close(actual, expected, precision=torch.float16 if in_int16 else None)


@pytest.mark.parametrize(
    ("rows", "n", "k"),
    [
        (1, 1, 1),
        (3, 17, 5),
        (2, 64, 128),
        (5, 40, 1176),
        (70, 3420, 24),
        (9, 7, 3420),
        (1100, 9, 20),
    ],
)
def test_linear_and_logits_match_float64(kernels, rows, n, k):
    x, weight, bias = normal(kernels, rows, k), random_weight(n, k), torch.randn(n).bfloat16()
    product = float64(x) @ float64(weight).T

    linear = kernels.linear(x, kernels.pack(weight, bias))
    assert linear.dtype == kernels.dtype
    assert_matmul_close(kernels, linear, product + float64(bias))

    logits = kernels.logits(x, kernels.pack(weight))
    assert logits.dtype == torch.float32
    assert_matmul_close(kernels, logits, product)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_weights_are_narrowed_no_further_than_the_dtype_asked_for(kernels, dtype):
    x, weight = normal(kernels, 6, 100), (torch.randn(50, 100) / 10).to(dtype)
    matrix = kernels.pack(weight)
    assert (matrix.out_features, matrix.in_features) == (50, 100)
    # float32 weights follow the cache; 16-bit ones stay as they are under float32 activations.
    held = weight.to(kernels.cache_dtype if dtype == torch.float32 else kernels.dtype)
    if kernels.matmul_dtype == torch.int16:
        held = weight
    assert_matmul_close(kernels, kernels.logits(x, matrix), float64(x) @ float64(held).T)


def test_a_strided_weight_is_packed_by_its_values(kernels):
    x, weight = normal(kernels, 2, 30), random_weight(30, 20).T
    assert_matmul_close(
        kernels, kernels.linear(x, kernels.pack(weight)), float64(x) @ float64(weight).T
    )


def test_a_row_of_nan_does_not_reach_its_neighbours(kernels):
    x, weight = normal(kernels, 3, 21), random_weight(10, 21)
    x[1] = torch.nan
    assert_matmul_close(
        kernels, kernels.linear(x, kernels.pack(weight))[::2], float64(x[::2]) @ float64(weight).T
    )


def test_no_rows(kernels):
    assert kernels.linear(normal(kernels, 0, 8), kernels.pack(random_weight(5, 8))).shape == (0, 5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_rows_are_independent(kernels, dtype):
    # `logits` keeps every bit of the sum, where `linear` would round most differences away.
    matrix = kernels.pack(torch.randn(70, 300).to(dtype), torch.randn(70))
    x = normal(kernels, 140, 300)
    assert_rows_are_independent(kernels, lambda x: kernels.logits(x, matrix), x)


def test_an_output_column_does_not_follow_the_width_of_its_shard(kernels):
    x, weight = normal(kernels, 5, 300), torch.randn(150, 300).bfloat16()
    whole = kernels.logits(x, kernels.pack(weight))
    shards = [kernels.logits(x, kernels.pack(shard)) for shard in weight.split([37, 113])]
    assert_same_bits(torch.cat(shards, dim=1), whole)


@pytest.mark.parametrize("quantize", [False, True])
@pytest.mark.parametrize("width", [48, 37])
def test_a_fused_epilogue_has_the_bits_of_separate_kernels(kernels, width, quantize):
    x, residual = normal(kernels, 19, 70), normal(kernels, 19, 2 * width)
    weight, bias = random_weight(2 * width, 70), torch.randn(2 * width).bfloat16()
    matrix = kernels.pack(weight, bias, quantize)
    linear = kernels.linear(x, matrix)
    gated = kernels.linear_silu_mul(x, matrix)
    assert_same_bits(gated, kernels.silu_mul(linear))
    assert_close(gated, reference.silu_mul(linear))
    for name, expected in reference.ACTIVATIONS.items():
        activated = kernels.linear_activate(x, matrix, name)
        assert_same_bits(activated, kernels.activate(linear.clone(), name))
        assert_close(activated, expected(float64(linear)))
    total = residual + linear
    assert kernels.add_linear(residual, x, matrix) is residual
    assert_same_bits(residual, total)


def test_fused_rows_are_independent(kernels):
    matrix = kernels.pack(torch.randn(64, 50) / 7, torch.randn(64))
    x, residual = normal(kernels, 70, 50), normal(kernels, 70, 64)
    assert_rows_are_independent(kernels, lambda x: kernels.linear_silu_mul(x, matrix), x)
    assert_rows_are_independent(kernels, lambda r, x: kernels.add_linear(r, x, matrix), residual, x)
