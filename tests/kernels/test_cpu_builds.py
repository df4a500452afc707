"""The CPU's integer matmul and window attention, on every build that this processor runs."""

from itertools import accumulate

import pytest
import torch
import torch.nn.functional as F

from mmserve.config import ConfigError
from mmserve.kernels import load_kernels
from mmserve.kernels.cpu import CpuKernels, instruction_sets
from mmserve.kernels.huge_pages import HugePages
from support.kernel_checks import (
    assert_close,
    assert_rows_are_independent,
    assert_same_bits,
    assert_threads_do_not_matter,
    float64,
    int32,
)

# Rounding 64 normal values to 127 levels costs 0.6% and a column of them 0.8%: 1% together.
INT8_ERROR = 0.012


@pytest.fixture(params=instruction_sets())
def build(request):
    torch.manual_seed(0)
    return request.param


def relative_error(actual, expected):
    return ((float64(actual) - expected).norm() / expected.norm()).item()


def in_int8(build, x, weight, bias=None):
    kernels = CpuKernels(torch.float32, build)
    return kernels.linear(x, kernels.pack(weight, bias, quantize=True))


@pytest.mark.parametrize(
    ("rows", "n", "k"), [(40, 17, 5), (5, 112, 64), (13, 2100, 130), (150, 40, 1176)]
)
def test_int8_is_close_to_float64(build, rows, n, k):
    x, weight, bias = torch.randn(rows, k), torch.randn(n, k).bfloat16(), torch.randn(n) * 5
    product = in_int8(build, x, weight, bias) - bias
    assert relative_error(product, float64(x) @ float64(weight).T) < INT8_ERROR


def test_int8_takes_a_byte_for_each_weight(build):
    matrix = CpuKernels(torch.float32, build).pack(torch.randn(32, 128), quantize=True)
    assert (matrix.data.nbytes, matrix.scales.nbytes) == (32 * 128, 32 * 4)


def test_an_outlier_does_not_drown_the_rest_of_its_row(build):
    # One scale for the row would lose 44%, and one for each block, unmixed, 14%.
    x, weight = torch.randn(20, 576), torch.randn(48, 576)
    x[:, 70], weight[:, 70] = 200, 0
    assert relative_error(in_int8(build, x, weight), float64(x) @ float64(weight).T) < 0.1


@pytest.mark.parametrize("quantize", [False, True])
def test_the_largest_sums_do_not_overflow(build, quantize):
    # Each row meets itself: as flat as can be, as peaked as can be, and at any size.
    x = torch.cat(
        [torch.ones(1, 256), torch.eye(256)[::64].sum(0, True), torch.randn(3, 256).sign()]
    )
    x = torch.cat([x, x * -1e6, x * 1e-6])
    kernels = CpuKernels(torch.bfloat16, build)
    products = kernels.linear(x, kernels.pack(x, quantize=quantize)).diagonal()
    torch.testing.assert_close(products, x.square().sum(1), rtol=0.01, atol=0)


@pytest.mark.parametrize("quantize", [False, True])
def test_zeros_stay_zero_and_nan_stays_in_its_place(build, quantize):
    x, weight = torch.randn(4, 150), torch.randn(5, 150)
    x[0], weight[0], x[2, 7], weight[3, 70] = 0, 0, torch.nan, torch.nan
    kernels = CpuKernels(torch.float16, build)
    product, expected = kernels.linear(x, kernels.pack(weight, quantize=quantize)), x @ weight.T
    assert torch.equal(product.isnan(), expected.isnan())
    assert torch.equal(product == 0, expected == 0)


def test_int8_rows_are_independent(build):
    kernels = CpuKernels(torch.float32, build)
    matrix = kernels.pack(torch.randn(112, 300), torch.randn(112), quantize=True)
    x = torch.randn(140, 300) * torch.rand(140, 1)
    assert_rows_are_independent(kernels, lambda x: kernels.linear(x, matrix), x)


def test_an_int8_column_does_not_follow_its_shard(build):
    x, weight = torch.randn(5, 300), torch.randn(150, 300) * torch.rand(150, 1)
    shards = [in_int8(build, x, shard) for shard in weight.split([37, 1, 112])]
    assert_same_bits(torch.cat(shards, dim=1), in_int8(build, x, weight))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize(("head_dim", "rotates"), [(64, False), (72, True), (8, True)])
def test_window_attention_matches_float64(build, dtype, head_dim, rotates):
    kernels, lengths = CpuKernels(dtype, build), [1, 16, 16, 25, 131]
    qkv, starts = torch.randn(sum(lengths), 3, 2, head_dim), [0, *accumulate(lengths)]
    q, k, v = float64(qkv).permute(1, 2, 0, 3)
    rotation = None
    if rotates:
        angles = torch.rand(len(qkv), head_dim // 2) * 7
        cos, sin = rotation = torch.stack([angles.cos(), angles.sin()])
        halves = (x.chunk(2, dim=-1) for x in (q, k))
        q, k = (torch.cat([a * cos - b * sin, b * cos + a * sin], dim=-1) for a, b in halves)
    visible = torch.block_diag(*(torch.ones(n, n) for n in lengths)).bool()
    expected = F.scaled_dot_product_attention(q, k, v, visible).transpose(0, 1).flatten(1)

    def attend():
        return kernels.varlen_attention(qkv.clone(), rotation, int32(kernels, starts), max(lengths))

    assert_close(attend(), expected, precision=dtype)
    assert_threads_do_not_matter(kernels, attend)


@pytest.mark.skipif("avx512" not in instruction_sets(), reason="needs a processor with avx512")
@pytest.mark.parametrize(
    ("dtype", "quantize"), [(torch.float32, False), (torch.float16, False), (torch.float16, True)]
)
def test_avx2_and_avx512_give_the_same_bits(dtype, quantize):
    torch.manual_seed(0)
    x, weight, norm = torch.randn(31, 203), torch.randn(192, 203).bfloat16(), torch.randn(203)

    def run(build):
        kernels = CpuKernels(dtype, build)
        qkv = kernels.linear(kernels.rms_norm(x, norm, 1e-5), kernels.pack(weight, None, quantize))
        qkv = kernels.activate(qkv / 10, "gelu_tanh").view(31, 3, 2, 32)
        return kernels.varlen_attention(qkv, None, int32(kernels, [0, 31]), 31)

    assert_same_bits(run("avx512"), run("avx2"))


def test_a_build_that_cannot_run_here_is_refused():
    with pytest.raises(ConfigError, match="cannot run the sve kernels"):
        CpuKernels(torch.float32, "sve")


def test_the_environment_can_name_the_build(build, monkeypatch):
    monkeypatch.setenv("MMSERVE_CPU_KERNELS", build)
    assert load_kernels("cpu")._native.__name__ == f"mmserve.kernels._{build}"
    monkeypatch.setenv("MMSERVE_CPU_KERNELS", "sve")
    with pytest.raises(ConfigError, match="sve kernels that MMSERVE_CPU_KERNELS names, only"):
        load_kernels("cpu")


def test_weights_in_huge_pages_are_aligned_and_apart():
    memory = HugePages()
    sizes = [3, 2**26 - 64, 5, 2**26 + 1, 7]  # bytes; a chunk is filled, and one is outgrown
    tensors = [memory.empty(size, dtype=torch.int8) for size in sizes]
    for i, tensor in enumerate(tensors):
        tensor[[0, -1]] = i
    assert [t[[0, -1]].tolist() for t in tensors] == [[i, i] for i in range(len(sizes))]
    assert [(len(t), t.data_ptr() % 64) for t in tensors] == [(size, 0) for size in sizes]


def test_a_shard_may_have_no_columns(build):
    assert in_int8(build, torch.randn(3, 70), torch.randn(0, 70)).shape == (3, 0)
