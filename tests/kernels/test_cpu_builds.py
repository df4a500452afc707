"""The CPU builds that this processor runs: their integer matmul, and their equal bits."""

from functools import partial
from itertools import accumulate

import pytest
import torch
import torch.nn.functional as F

from mmserve.check.logit_edits import random_penalties
from mmserve.check.pool import TREE, Pool, span, tree_query
from mmserve.check.reference import ACTIVATIONS, dequantized
from mmserve.check.state_pool import AcceptedPath, Chunk, StatePool
from mmserve.config import ConfigError, DeltaNetConfig
from mmserve.kernels import load_kernels
from mmserve.kernels.cpu import CpuKernels, instruction_sets
from mmserve.kernels.huge_pages import HugePages, SlotPages
from mmserve.kernels.interface import Filters, Noise
from mmserve.kernels.quantized import QuantizedWeight, Scheme
from support.kernel_checks import (
    assert_close,
    assert_rows_are_independent,
    assert_same_bits,
    assert_threads_do_not_matter,
    float64,
    int32,
)
from support.random_quantized import (
    SCHEMES,
    random_factors,
    random_quantized,
    scheme_name,
)

# Rounding 64 normal values to 127 levels costs 0.6% and a column of them 0.8%: 1% together.
INT8_ERROR = 0.012
DELTA_NET = DeltaNetConfig(
    num_key_heads=2, num_value_heads=6, key_dim=32, value_dim=48, conv_size=4
)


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


@pytest.mark.parametrize("quantize", [False, True])
@pytest.mark.parametrize("rows", [1, 40, 401])
def test_many_cores_give_the_bits_of_one(build, rows, quantize):
    kernels, x = CpuKernels(torch.float16, build), torch.randn(rows, 1100)
    for weight in (torch.randn(160, 1100), random_quantized(SCHEMES[1], 160, 1100)):
        matrix = kernels.pack(weight, quantize=quantize)
        assert_threads_do_not_matter(kernels, partial(kernels.linear, x, matrix), (1, 7, 64))


@pytest.mark.parametrize("quantize", [False, True])
@pytest.mark.parametrize(("width", "depth"), [(1024, 1100), (992, 70), (1002, 64)])
def test_one_row_of_a_wide_matrix_has_the_bits_of_a_batch(build, width, depth, quantize):
    """AVX-512 has a loop of its own for this, unless there are more threads than it has tasks."""
    kernels = CpuKernels(torch.float32, build)
    x, residual = torch.randn(2, depth), torch.randn(2, width)

    def every_epilogue(matrix, rows):
        results = [
            kernels.linear(x[:rows], matrix),
            kernels.linear_silu_mul(x[:rows], matrix),
            kernels.add_linear(residual[:rows].clone(), x[:rows], matrix),
            *(kernels.linear_activate(x[:rows], matrix, name) for name in ACTIVATIONS),
        ]
        return torch.cat(results, dim=1)[0]

    for bias in (None, torch.randn(width)):
        matrix = kernels.pack(torch.randn(width, depth), bias, quantize)
        assert_same_bits(every_epilogue(matrix, 1), every_epilogue(matrix, 2))
        assert_threads_do_not_matter(kernels, partial(every_epilogue, matrix, 1), (1, 2, 7))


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


def decaying_inputs(pool, rows):
    """After four tokens nothing more is written, and the heads forget at many different rates."""
    x, heads = pool.inputs(rows), pool.config.num_value_heads
    x[4:] = 0
    x[:, -heads:] = torch.logspace(2, 0.5, heads)
    return x


def recurrent_kernels(kernels):
    pool = StatePool(kernels, DELTA_NET, slots=3, layers=1)
    prefill, decayed = pool.run(
        Chunk(pool.inputs(37) * torch.logspace(-3, 2, 37)[:, None], write=0, snapshots={15: 1}),
        Chunk(decaying_inputs(pool, 100), write=2),
    )
    (tree,) = pool.run(Chunk(pool.inputs(4), 37, read=0, first_draft=0, parents=[None, 0, 0, 1]))
    pool.replay(AcceptedPath([0, 1, 3], read=0, write=0))
    states = torch.cat([pool.state(slot) for slot in range(3)])
    return {"delta_net": torch.cat([prefill, decayed, tree]), "states": states}


def expert_kernels(kernels, quantize):
    x, logits, results = torch.randn(31, 75), torch.randn(31, 21) * 3, {}
    gate_up = kernels.pack_experts(torch.randn(21, 2 * 70, 75), quantize)
    down = kernels.pack_experts(torch.randn(21, 70, 75).mT, quantize)
    for normalize in (False, True):
        routing = kernels.route(logits, 10, normalize)
        results[f"route {normalize}"] = torch.cat([routing.experts, routing.weights])
    gated = kernels.experts_silu_mul(x, routing, gate_up)
    out = kernels.experts_sum(gated, routing, down)
    return results | {
        "experts_silu_mul": gated,
        "experts_sum": out,
        "sigmoid_mul": kernels.sigmoid_mul(x.clone(), torch.randn(31, 75) * 9),
        "sigmoid_mul by rows": kernels.sigmoid_mul(x.clone(), torch.randn(31, 1), x),
    }


def every_kernel(kernels, quantize):
    """Each kernel's result by name, on inputs that are the same in every call."""
    torch.manual_seed(0)
    x, norm = torch.randn(31, 203) * torch.logspace(-3, 1, 31)[:, None], torch.randn(203)
    results = {
        "rms_norm": kernels.rms_norm(x, norm, 1e-5),
        "add_rms_norm": kernels.add_rms_norm(x.flip(0), x, norm, 1e-5),
        "layer_norm": kernels.layer_norm(x, norm, norm.flip(0), 1e-5),
        "silu_mul": kernels.silu_mul(torch.randn(31, 406) * 5),
    }
    results |= {name: kernels.activate(x.clone(), name) for name in ACTIVATIONS}
    for stored in (torch.float32, torch.bfloat16, torch.float16):
        matrix = kernels.pack(torch.randn(192, 203).to(stored), torch.randn(192), quantize)
        results[f"linear {stored}"] = kernels.linear(x, matrix)
        results[f"linear_silu_mul {stored}"] = kernels.linear_silu_mul(x, matrix)
        results[f"linear_activate {stored}"] = kernels.linear_activate(x, matrix, "gelu_tanh")
        results[f"add_linear {stored}"] = kernels.add_linear(torch.randn(31, 192), x, matrix)

    qkv, rotation = torch.randn(70, 3, 2, 72), torch.randn(2, 70, 36)
    results["varlen"] = kernels.varlen_attention(qkv, rotation, int32(kernels, [0, 5, 70]), 65)
    pool = Pool(kernels, heads=4, kv_heads=2, head_dim=32, length=96)
    # Small values reach float16's subnormals.
    qkv = (
        torch.randn(70, pool.width) * torch.logspace(-7, 1, pool.width)[torch.randperm(pool.width)]
    )
    inputs = qkv, torch.randn(70, 32), torch.randn(2, 32), 1e-5
    q = kernels.rotate_and_store(*inputs, pool.cache, 1, pool.slots(0, range(70)))
    tree = tree_query(pool, 0, 70, torch.randn(len(TREE), pool.width), range(len(TREE)))
    results |= {"rotate_and_store": q, "attention": torch.cat(pool.attend(span(0, q, 0, 70), tree))}
    inputs = qkv, torch.randn(70, 12), None, 1e-5
    results["partial rope"] = kernels.rotate_and_store(
        *inputs, pool.cache, 0, pool.slots(0, range(70))
    )
    results["cache"] = torch.cat([pool.cache.keys, pool.cache.values]).nan_to_num()
    results |= recurrent_kernels(kernels) | expert_kernels(kernels, quantize)

    logits, rows = torch.randn(64, 1003) * 3, torch.arange(64)
    noise = Noise(torch.rand(64) * 2, rows * 7919, rows.int())
    filters = Filters((rows % 3 * 20).int(), torch.rand(64) * 1.3, torch.rand(64) * (rows % 2) / 9)
    penalties = random_penalties(kernels.device, 64, 1003, depth=2)
    return results | {
        "sample": kernels.sample(logits, noise, filters),
        "perturb": kernels.perturb(logits, noise, torch.arange(1003).int()),
        "log_sum_exp": kernels.log_sum_exp(logits),
        "top_k": kernels.top_k(logits.round(), 9),
        "apply_penalties": kernels.apply_penalties(logits, penalties),
    }


@pytest.mark.parametrize("precision", ["auto", "float32", "bfloat16", "float16"])
@pytest.mark.parametrize("quantize", [False, True])
@pytest.mark.parametrize("other", instruction_sets()[1:])
def test_every_build_gives_the_bits_of_the_portable_one(other, precision, quantize, monkeypatch):
    def run(build):
        monkeypatch.setenv("MMSERVE_CPU_KERNELS", build)
        kernels = load_kernels("cpu", dtype=precision, quantize=quantize)
        return {name: bits(result) for name, result in every_kernel(kernels, quantize).items()}

    expected, actual = run("portable"), run(other)
    assert [name for name in expected if not torch.equal(actual[name], expected[name])] == []


def quantized_and_lora_kernels(kernels):
    torch.manual_seed(0)
    x, results = torch.randn(23, 203) * torch.logspace(-3, 1, 23)[:, None], {}
    routing = kernels.route(torch.randn(23, 3), 2, normalize=True)
    for scheme in SCHEMES:
        matrix = kernels.pack(random_quantized(scheme, 108, 203), torch.randn(108))
        for rows in (1, 2, 3, 4, 23):  # every height of tile
            results[scheme, rows] = kernels.linear(x[-rows:], matrix)
        experts = kernels.pack_experts(random_quantized(scheme, 3, 2 * 37, 203))
        results[scheme, "experts"] = kernels.experts_silu_mul(x, routing, experts)
    lora = kernels.new_lora(3, 72, 203, (108, 37))
    for slot, rank in enumerate((3, 16, 72)):
        kernels.set_lora(lora, slot, [random_factors(rank, 203, size) for size in (108, 37)])
    slots = int32(kernels, [0, -1, 1, 2, 1] + [2] * 18)
    results["add_lora"] = kernels.add_lora(torch.randn(23, 145), x, lora, slots)
    return results


@pytest.mark.parametrize("in_int16", [False, True])
@pytest.mark.parametrize("other", instruction_sets()[1:])
def test_every_build_gives_the_same_bits_on_quantised_weights_and_adapters(other, in_int16):
    expected, actual = (
        quantized_and_lora_kernels(CpuKernels(torch.float32, build, in_int16))
        for build in ("portable", other)
    )
    assert [
        key for key in expected if not torch.equal(bits(actual[key]), bits(expected[key]))
    ] == []


@pytest.mark.parametrize("scheme", SCHEMES, ids=scheme_name)
def test_in_float32_a_quantised_weight_gives_the_bits_of_its_dequantised_twin(build, scheme):
    kernels, weight = CpuKernels(torch.float32, build), random_quantized(scheme, 40, 203)
    x, bias = torch.randn(7, 203), torch.randn(40)
    packed, twin = (kernels.pack(each, bias) for each in (weight, weight.dequantized()))
    assert_same_bits(kernels.linear(x, packed), kernels.linear(x, twin))


@pytest.mark.parametrize(("code_type", "top"), [("int4", 15), ("int8", 255)])
def test_the_largest_sums_of_codes_do_not_overflow(build, code_type, top):
    # Rows as flat and as peaked as can be, against each extreme code at each extreme zero point.
    x = torch.cat([torch.ones(1, 128), torch.eye(128)[[0, 2, 5, 7]], torch.randn(1, 128).sign()])
    x = torch.cat([x, x * -1e6])
    codes = torch.tensor([[top], [0], [top]]).byte().expand(3, 128)
    scheme = Scheme(code_type, 0, torch.float32, has_zero_points=True)
    weight = QuantizedWeight(scheme, codes, torch.ones(3, 1), codes[[1, 0, 0], :1])
    kernels = CpuKernels(torch.float16, build)
    matrix = kernels.pack(weight)
    for rows in (x, x[:1], x[6:7]):
        expected = float64(rows) @ dequantized(weight).T
        actual = float64(kernels.linear(rows, matrix))
        torch.testing.assert_close(actual, expected, rtol=1e-3, atol=0)


def bits(tensor):
    assert not tensor.isnan().any()
    return tensor.view(torch.uint8)


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize(
    ("a", "b", "c", "expected"),
    [
        # Each exact sum is so near halfway between two floats that a double rounds it onto that.
        (1 + 2**-23, 2**-24 - 2**-47, 1 + 2**-23, 1 + 2**-23),
        (1 + 2**-23, 2**-47 - 2**-24, 1 + 2**-23, 1 + 2**-23),
        (1 + 2**-12, 1 + 2**-12, 2**-80, 1 + 2**-11 + 2**-23),
        (2**-75 + 2**-98, 2**-75 - 2**-98, 2**-127 + 2**-149, 2**-127 + 2**-149),
        (1 + 2**-12, 1 + 2**-12, 0, 1 + 2**-11),  # a true tie goes to the even float
        (1 + 2**-23, 1 - 2**-23, -1, -(2**-46)),  # the product is not rounded
    ],
)
def test_a_multiply_add_rounds_once(build, sign, a, b, c, expected):
    kernels = CpuKernels(torch.float32, build)
    # One column at a time, so that no other lane can send a vector down the careful path.
    for lane in torch.eye(16):
        matrix = kernels.pack(lane[:, None] * b, lane * sign * c)
        assert torch.equal(
            kernels.linear(torch.tensor([[sign * a]]), matrix)[0], lane * sign * expected
        )


def test_gelu_is_within_a_unit_in_the_last_place_even_in_its_tail(build):
    small = torch.logspace(-30, 0, 500)
    x = torch.cat([torch.linspace(-12.9, 20, 50_000), small, -small])[None]
    expected = float64(x) * torch.special.erfc(-float64(x) * 0.5**0.5) / 2
    unit = 2 ** (expected.abs().log2().floor() - 23)
    kernels = CpuKernels(torch.float32, build)
    assert ((kernels.activate(x, "gelu") - expected).abs() / unit).max() < 0.7
    extremes = torch.tensor([[0, -15, -3e38, -torch.inf, 3e38, torch.inf, torch.nan]])
    activated = kernels.activate(extremes.clone(), "gelu")
    torch.testing.assert_close(activated, extremes.relu(), rtol=0, atol=0, equal_nan=True)


def test_quick_gelu_has_the_bits_of_a_plain_sigmoid_where_that_is_subnormal(build):
    x = torch.cat([torch.linspace(-60, -45, 5000), -torch.logspace(1, 38, 500)])[None]
    kernels = CpuKernels(torch.float32, build)
    expected = kernels.sigmoid_mul(x.clone(), 1.702 * x)
    assert_same_bits(kernels.activate(x, "quick_gelu"), expected)


def test_a_decaying_state_never_reaches_the_slow_subnormal_numbers(build):
    pool = StatePool(CpuKernels(torch.float32, build), DELTA_NET, slots=100, layers=1)
    pool.run(Chunk(decaying_inputs(pool, 100), snapshots={row: row for row in range(100)}))
    sizes = pool.states.recurrent.abs()
    assert sizes[3].max() > 0.01 and sizes[-1].max() < 1e-20
    assert sizes.min() >= torch.finfo(torch.float32).tiny


def test_a_build_that_cannot_run_here_is_refused():
    with pytest.raises(ConfigError, match="cannot run the sve kernels"):
        CpuKernels(torch.float32, "sve")


def test_the_environment_can_name_the_build(build, monkeypatch):
    monkeypatch.setenv("MMSERVE_CPU_KERNELS", build)
    assert load_kernels("cpu")._native.__name__.endswith(build.replace("-", "_"))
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


def test_slots_share_no_huge_page():
    memory = SlotPages()
    tensors = [memory.empty(3, size, torch.float16) for size in (5, 2**20, 7, 2**23 + 1, 9)]
    pages = [
        {
            page
            for tensor in tensors
            for page in range(
                tensor[slot].data_ptr() >> 21, (tensor[slot, -1].data_ptr() >> 21) + 1
            )
        }
        for slot in range(3)
    ]
    assert len(set.union(*pages)) == sum(map(len, pages))


def test_a_shard_may_have_no_columns(build):
    assert in_int8(build, torch.randn(3, 70), torch.randn(0, 70)).shape == (3, 0)
    kernels = CpuKernels(torch.float16, build)
    matrix = kernels.pack(random_quantized(SCHEMES[1], 0, 70))
    assert kernels.linear(torch.randn(3, 70), matrix).shape == (3, 0)
