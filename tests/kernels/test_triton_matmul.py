"""What only the Triton matmul has: a choice of tiles, parts along K, and its own int8."""

from dataclasses import replace

import pytest
import torch

from support.kernel_checks import assert_close, assert_same_bits, normal


def retile(kernels, **changes):
    kernels.tiles = replace(kernels.tiles, matmul=replace(kernels.tiles.matmul, **changes))


def relative_errors(actual, x, weight):
    expected = x.cpu().double() @ weight.double().T
    return (actual.cpu() - expected).norm(dim=1) / expected.norm(dim=1)


@pytest.mark.parametrize("quantize", [False, True])
def test_tiles_and_the_sharing_of_parts_change_no_bit(triton_kernels, quantize):
    kernels, choices = triton_kernels, triton_kernels.tiles.matmul.choices
    # The last part is short, and ends inside a step.
    retile(kernels, deep=400, step_bytes=128)
    x, weight, bias = normal(kernels, 3, 440), (torch.randn(40, 440) / 20).half(), torch.randn(40)
    matrix, results = kernels.pack(weight, bias, quantize), []
    for tile in choices:
        for programs in (1, 1000):  # one program walks the parts, or each has its own
            retile(kernels, choices=(tile,), programs=programs)
            results.append(kernels.logits(x, matrix))
    for result in results[1:]:
        assert_same_bits(result, results[0])
    held = weight.to(kernels.dtype)
    if quantize:
        assert relative_errors(results[0].cpu() - bias, x, held).max() < 0.02
    else:
        assert_close(results[0], x.cpu().double() @ held.double().T + bias)


@pytest.mark.parametrize(("rows", "n", "k"), [(1, 30, 5), (3, 17, 64), (18, 70, 1176)])
def test_int8_is_close_to_float64(triton_kernels, rows, n, k):
    x, weight = normal(triton_kernels, rows, k), torch.randn(n, k)
    # Every row and column has a scale of its own.
    x *= torch.logspace(-2, 1, rows).to(x)[:, None]
    sizes = torch.logspace(-2, 0, n)
    matrix = triton_kernels.pack(weight * sizes[:, None], quantize=True)
    assert matrix.data.dtype == torch.int8
    assert (matrix.out_features, matrix.in_features) == (n, k)
    result = triton_kernels.linear(x, matrix)
    assert result.dtype == triton_kernels.dtype
    assert relative_errors(result.cpu() / sizes, x, weight).max() < 0.02


def test_an_outlier_does_not_drown_its_row_in_int8(triton_kernels):
    x, weight = normal(triton_kernels, 2, 512), torch.randn(64, 512)
    # Scaled by the outlier alone, the rest would be off by a fifth.
    x[:, 5], weight[:, 5] = 100, 0
    result = triton_kernels.logits(x, triton_kernels.pack(weight, quantize=True))
    assert relative_errors(result, x, weight).max() < 0.07


def test_int8_rows_and_columns_depend_on_themselves_alone(triton_kernels):
    kernels = triton_kernels
    x, weight = normal(kernels, 18, 100), torch.randn(20, 100)
    x[1], x[2, 7], x[3] = 0, torch.nan, 1000
    matrix = kernels.pack(weight, quantize=True)
    whole = kernels.logits(x, matrix)
    assert not whole[1].any()
    assert not whole[2].isfinite().any()
    assert_same_bits(kernels.logits(x[[17, 0]], matrix), whole[[17, 0]])
    assert_same_bits(
        kernels.logits(x[:1], kernels.pack(weight[13:], quantize=True)), whole[:1, 13:]
    )
