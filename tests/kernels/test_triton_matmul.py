"""What only the Triton matmul has: a choice of tiles, parts along K, and its own int8."""

from dataclasses import replace

import pytest
import torch

from mmserve.check.reference import dequantized
from support.kernel_checks import assert_close, assert_same_bits, normal
from support.random_quantized import SCHEMES, random_quantized, scheme_name

Tile = pytest.importorskip("mmserve.kernels.triton.tiles").Tile


def retile(kernels, **changes):
    kernels.tiles = replace(kernels.tiles, matmul=replace(kernels.tiles.matmul, **changes))


def relative_errors(actual, x, weight):
    expected = x.cpu().double() @ weight.double().T
    return (actual.cpu() - expected).norm(dim=1) / expected.norm(dim=1)


def results_of_each_tile(kernels, operation):
    """With the reference tile first, and then with each candidate that may stand in for it."""
    retile(kernels, multiprocessors=2)
    results = [operation()]
    ((shape, rows),) = kernels.choices.launched.items()
    tiles = kernels.tiles.matmul
    candidates = tiles.weight_only if shape.scheme else tiles.candidates
    for tile in candidates or (Tile(16, 32, split_k=True), Tile(16, 64, tma=True, persistent=True)):
        if shape.allows(tile, rows):
            kernels.choices.tuned[shape] = [(rows, tile)]
            results.append(operation())
    return results


def skip_on_a_card(kernels):
    if kernels.device.type == "cuda":
        pytest.skip("a card's bits may follow the tile, which is why the tuner compares them")


@pytest.mark.parametrize("quantize", [False, True])
def test_tiles_and_the_sharing_of_parts_change_no_bit(triton_kernels, quantize):
    skip_on_a_card(kernels := triton_kernels)
    # The last part is short, and ends inside a step.
    retile(kernels, deep=400, step_bytes=128)
    x, weight, bias = normal(kernels, 3, 464), (torch.randn(40, 464) / 20).half(), torch.randn(40)
    matrix = kernels.pack(weight, bias, quantize)
    first, *others = results_of_each_tile(kernels, lambda: kernels.logits(x, matrix))
    assert len(others) >= 2
    for result in others:
        assert_same_bits(result, first)
    held = weight.to(kernels.dtype)
    if quantize:
        assert relative_errors(first.cpu() - bias, x, held).max() < 0.02
    else:
        assert_close(first, x.cpu().double() @ held.double().T + bias)


@pytest.mark.parametrize("scheme", [SCHEMES[2], SCHEMES[9]], ids=scheme_name)
def test_tiles_and_parts_change_no_bit_of_a_quantized_weight(triton_kernels, scheme):
    skip_on_a_card(kernels := triton_kernels)
    retile(kernels, deep=200, step_bytes=128)  # Parts of 64 cut the groups of 96.
    x, weight, bias = normal(kernels, 3, 208), random_quantized(scheme, 40, 208), torch.randn(40)
    matrix = kernels.pack(weight, bias)
    first, *others = results_of_each_tile(kernels, lambda: kernels.logits(x, matrix))
    assert others
    for result in others:
        assert_same_bits(result, first)
    assert_close(first, x.cpu().double() @ dequantized(weight).T + bias, kernels.dtype)
    with pytest.raises(ValueError, match="cannot be summed in parts"):
        kernels.partial_sums(x, matrix, 64)


def test_a_scale_below_the_range_of_float16_is_not_lost(triton_kernels):
    weight = random_quantized(SCHEMES[8], 8, 32)
    weight.codes.fill_(0x7E)  # 448
    weight.scales.fill_(2e-7)  # float16 would round this by a tenth
    x = torch.full((1, 32), 256.0).to(triton_kernels.device, triton_kernels.dtype)
    result = triton_kernels.logits(x, triton_kernels.pack(weight))
    assert_close(result, x.cpu().double() @ dequantized(weight).T, triton_kernels.dtype)


@pytest.mark.parametrize("fusion", ["gate", "residual"])
def test_every_tile_fuses_alike(triton_kernels, fusion):
    skip_on_a_card(kernels := triton_kernels)
    retile(kernels, deep=200 if fusion == "residual" else 1000, step_bytes=128)
    x, residual = normal(kernels, 35, 256), normal(kernels, 35, 168)
    matrix = kernels.pack(torch.randn(168, 256) / 16, torch.randn(168))
    operation = {
        "gate": lambda: kernels.linear_silu_mul(x, matrix),
        "residual": lambda: kernels.add_linear(residual.clone(), x, matrix),
    }[fusion]
    first, *others = results_of_each_tile(kernels, operation)
    assert others
    for result in others:
        assert_same_bits(result, first)


@pytest.mark.parametrize("ranks", [2, 4])
def test_parts_that_ranks_own_add_up_to_the_whole_layer(triton_kernels, ranks):
    retile(kernels := triton_kernels, deep=400, step_bytes=128)
    x, weight, bias = normal(kernels, 5, 464), torch.randn(40, 464) / 20, torch.randn(40)
    length = kernels.part_length(464)
    shares = zip(x.split(4 // ranks * length, 1), weight.split(4 // ranks * length, 1), strict=True)
    parts = [kernels.partial_sums(own.contiguous(), kernels.pack(w), length) for own, w in shares]
    summed = kernels.add_parts(torch.cat(parts), bias.to(kernels.device))
    assert len(parts) == ranks
    assert_same_bits(summed, kernels.linear(x, kernels.pack(weight, bias)))
    assert_close(summed, x.cpu().double() @ weight.to(kernels.dtype).double().T + bias)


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
