"""Matmuls on the weights of quantised checkpoints."""

from dataclasses import replace

import pytest
import torch

from mmserve.check.expert_kernels import by_dense_kernel, require_ordered_sum
from mmserve.check.reference import dequantized
from mmserve.kernels.quantized import QuantizedWeight, Scheme
from support.kernel_checks import (
    assert_close,
    assert_rows_are_independent,
    assert_same_bits,
    float64,
    normal,
)
from support.random_quantized import SCHEMES, random_quantized, scheme_name

every_scheme = pytest.mark.parametrize("scheme", SCHEMES, ids=scheme_name)
each_code_type = pytest.mark.parametrize("scheme", SCHEMES[1::3], ids=scheme_name)


def assert_matmul_close(kernels, actual, expected):
    """To the precision of the operands. 16-bit integers have to be as precise as float16."""
    in_int16 = kernels.matmul_dtype == torch.int16
    assert_close(actual, expected, torch.float16 if in_int16 else kernels.matmul_dtype)


@every_scheme
def test_linear_and_logits_match_float64(kernels, scheme):
    for rows, n, k in [(1, 40, 108), (7, 17, 264), (3, 1, 5)]:
        x, weight, bias = normal(kernels, rows, k), random_quantized(scheme, n, k), torch.randn(n)
        matrix, product = kernels.pack(weight), float64(x) @ dequantized(weight).T
        assert (matrix.out_features, matrix.in_features, matrix.scheme) == (n, k, scheme)
        logits = kernels.logits(x, matrix)
        linear = kernels.linear(x, kernels.pack(weight, bias))
        assert (logits.dtype, linear.dtype) == (torch.float32, kernels.dtype)
        assert_matmul_close(kernels, logits, product)
        assert_matmul_close(kernels, linear, product + float64(bias))


@each_code_type
def test_every_code_has_its_value(kernels, scheme):
    """fp8's subnormals too, which a sum with larger weights would hide."""
    codes = torch.arange(256).byte().view(16, 16) % (16 if scheme.code_type == "int4" else 255)
    codes[codes == 127] = 0
    scheme = Scheme(scheme.code_type, 0, torch.float32)
    weight = QuantizedWeight(scheme, codes, torch.ones(16, 1))
    x = torch.eye(16).to(kernels.device, kernels.dtype)
    values = float64(kernels.logits(x, kernels.pack(weight))).T
    torch.testing.assert_close(values, dequantized(weight), rtol=1e-6, atol=0)


@each_code_type
def test_a_strided_weight_is_packed_by_its_values(kernels, scheme):
    x, weight = normal(kernels, 2, 140), random_quantized(scheme, 20, 140)
    strided = weight.map(lambda part: part.T.contiguous().T)
    assert_same_bits(*(kernels.logits(x, kernels.pack(each)) for each in (strided, weight)))


@each_code_type
def test_rows_are_independent(kernels, scheme):
    matrix = kernels.pack(random_quantized(scheme, 40, 140), torch.randn(40))
    x = normal(kernels, 100, 140)
    assert_rows_are_independent(kernels, lambda x: kernels.logits(x, matrix), x)
    assert kernels.linear(x[:0], matrix).shape == (0, 40)


@each_code_type
def test_a_row_of_nan_does_not_reach_its_neighbours(kernels, scheme):
    x, matrix = normal(kernels, 3, 21), kernels.pack(random_quantized(scheme, 10, 21))
    expected = kernels.logits(x, matrix)
    x[1] = torch.nan
    actual = kernels.logits(x, matrix)
    assert actual[1].isnan().all()
    assert_same_bits(actual[::2], expected[::2])


@each_code_type
def test_an_output_column_does_not_follow_its_shard(kernels, scheme):
    x, weight = normal(kernels, 5, 140), random_quantized(scheme, 108, 140)
    shards = weight.map(lambda part: part[:37]), weight.map(lambda part: part[37:])
    joined = torch.cat([kernels.logits(x, kernels.pack(shard)) for shard in shards], dim=1)
    assert_same_bits(joined, kernels.logits(x, kernels.pack(weight)))


@each_code_type
@pytest.mark.parametrize("width", [48, 37])
def test_a_fused_gate_or_residual_has_the_bits_of_separate_kernels(kernels, scheme, width):
    x, residual = normal(kernels, 9, 70), normal(kernels, 9, 2 * width)
    matrix = kernels.pack(random_quantized(scheme, 2 * width, 70), torch.randn(2 * width))
    linear = kernels.linear(x, matrix)
    assert_same_bits(kernels.linear_silu_mul(x, matrix), kernels.silu_mul(linear))
    total = kernels.add(residual.clone(), linear)
    assert_same_bits(kernels.add_linear(residual, x, matrix), total)


@each_code_type
@pytest.mark.parametrize(("hidden", "inner"), [(70, 32), (40, 37)])
def test_each_expert_gives_the_bits_of_the_dense_kernel(kernels, scheme, hidden, inner):
    routing = kernels.route(normal(kernels, 5, 3, dtype=torch.float32), 2, normalize=True)

    def dense(operation, parts, weights):
        return by_dense_kernel(kernels, operation, parts, routing.experts, weights, quantize=False)

    x, gate_up = normal(kernels, 5, hidden), random_quantized(scheme, 3, 2 * inner, hidden)
    experts = kernels.pack_experts(gate_up)
    assert (experts.num_experts, experts.out_features) == (3, 2 * inner)
    gated = kernels.experts_silu_mul(x, routing, experts)
    expected = dense(kernels.linear_silu_mul, x[:, None].expand(-1, 2, -1), gate_up)
    assert_same_bits(gated, expected.flatten(1))

    down = random_quantized(scheme, 3, hidden, inner).map(lambda part: part.mT.contiguous().mT)
    total = kernels.experts_sum(gated, routing, kernels.pack_experts(down))
    terms = dense(kernels.logits, gated.view(5, 2, inner), down)
    require_ordered_sum(total, terms, routing.weights)


@each_code_type
def test_copying_a_matrixs_tensors_replaces_its_weights(kernels, scheme):
    x, weight = normal(kernels, 2, 140), random_quantized(scheme, 20, 140)
    # Zeros everywhere, in case a layout were to leave out what it finds trivial.
    old = kernels.pack(weight.map(torch.zeros_like), torch.zeros(20))
    new = kernels.pack(weight, torch.randn(20))
    for target, source in zip(old.tensors, new.tensors, strict=True):
        assert (target.shape, target.dtype) == (source.shape, source.dtype)
        target.copy_(source)
    assert_same_bits(kernels.logits(x, old), kernels.logits(x, new))


@pytest.mark.parametrize(("group_size", "scale_dtype"), [(32, torch.float16), (64, torch.float32)])
def test_four_bits_take_under_30_percent_of_sixteen(kernels, group_size, scale_dtype):
    scheme = Scheme("int4", group_size, scale_dtype, has_zero_points=True)
    matrix = kernels.pack(random_quantized(scheme, 64, 256))
    assert sum(tensor.nbytes for tensor in matrix.tensors) < 0.3 * 2 * 64 * 256


def test_the_cpu_refuses_tensors_that_do_not_fit_their_scheme(kernels):
    if kernels.name != "cpu":
        pytest.skip("only the CPU's packer would read out of bounds")
    weight = random_quantized(SCHEMES[1], 20, 140)
    for wrong in ({"scales": weight.scales[:, 1:]}, {"zero_points": None}):
        with pytest.raises(ValueError, match="are not a weight of"):
            kernels.pack(replace(weight, **wrong))
