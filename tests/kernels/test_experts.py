"""Routing, and the matmuls of a mixture of experts."""

from dataclasses import replace

import pytest
import torch

from mmserve.check import reference
from mmserve.check.expert_kernels import by_dense_kernel, require_ordered_sum
from support.kernel_checks import (
    assert_close,
    assert_rows_are_independent,
    assert_same_bits,
    assert_threads_do_not_matter,
    float64,
    normal,
)


@pytest.fixture
def kernels(kernels):
    if kernels.name == "triton" and kernels.device.type == "cpu":
        # On a GPU these two take one row a program, which is slow to interpret. The rounding has
        # tests of its own, and the routing's tile still takes only a few rows.
        tiles = kernels.tiles
        route = replace(tiles.route, rows=max(8, tiles.route.rows))
        kernels.tiles = replace(tiles, quantize=replace(tiles.quantize, rows=128), route=route)
    return kernels


def router_logits(kernels, rows, experts):
    return normal(kernels, rows, experts, dtype=torch.float32) * 2


def random_experts(experts, n, k):
    """Values that every dtype holds exactly, so that one reference serves every back end."""
    scale = 2.0 ** -(6 + k.bit_length() // 2)
    return (torch.randint(-127, 128, (experts, n, k)) * scale).bfloat16()


@pytest.mark.parametrize("normalize", [False, True])
@pytest.mark.parametrize(("experts", "k"), [(1, 1), (4, 4), (7, 3), (60, 6), (256, 8)])
def test_routing_matches_float64(kernels, experts, k, normalize):
    logits = router_logits(kernels, 9, experts)
    logits[1] += 300  # past where exp overflows
    logits[2] -= 300
    expected_experts, expected_weights = reference.route(logits, k, normalize)
    routing = kernels.route(logits, k, normalize)
    assert (routing.experts.dtype, routing.weights.dtype) == (torch.int32, torch.float32)
    assert routing.experts.tolist() == expected_experts.tolist()
    assert_close(routing.weights, expected_weights)


def test_ties_go_to_the_lowest_expert(kernels):
    logits = router_logits(kernels, 8, 70).round().clamp(max=2)
    logits[0] = 1
    logits[1] = torch.tensor([-0.0, 0.0] * 35)
    logits[2, :68] = -torch.inf
    routing = kernels.route(logits, 5, normalize=True)
    assert routing.experts[:2].tolist() == [[0, 1, 2, 3, 4]] * 2
    experts, weights = reference.route(logits, 5, normalize=True)
    assert routing.experts.tolist() == experts.tolist()
    assert_close(routing.weights, weights)


def test_a_row_of_nan_gets_valid_experts_and_harms_no_other(kernels):
    logits, x = router_logits(kernels, 6, 7), normal(kernels, 6, 24)
    gate_up, down = (kernels.pack_experts(random_experts(7, *s)) for s in ((32, 24), (24, 16)))

    def run(logits, x):
        routing = kernels.route(logits, 3, normalize=True)
        for experts in routing.experts.tolist():
            assert len(set(experts) & set(range(7))) == 3
        return kernels.experts_sum(kernels.experts_silu_mul(x, routing, gate_up), routing, down)

    expected = run(logits, x)
    logits[1], logits[3, 1:6], logits[5], x[1::2] = torch.nan, torch.nan, -torch.inf, torch.nan
    assert_same_bits(run(logits, x)[::2], expected[::2])


@pytest.mark.parametrize("normalize", [False, True])
def test_routing_rows_are_independent(kernels, normalize):
    logits = router_logits(kernels, 20, 37)
    assert_rows_are_independent(kernels, lambda x: kernels.route(x, 3, normalize).weights, logits)


@pytest.mark.parametrize(("rows", "hidden", "inner"), [(1, 64, 32), (11, 150, 37)])
def test_experts_match_float64(kernels, rows, hidden, inner):
    routing = kernels.route(router_logits(kernels, rows, 5), 3, normalize=False)
    precision = torch.float16 if kernels.matmul_dtype == torch.int16 else None

    x, weight = normal(kernels, rows, hidden) / 2, random_experts(5, 2 * inner, hidden)
    packed = kernels.pack_experts(weight)
    assert (packed.num_experts, packed.out_features) == (5, 2 * inner)
    gated = kernels.experts_silu_mul(x, routing, packed)
    assert_close(gated, reference.experts_silu_mul(x, routing.experts, weight), precision)

    # Checkpoints of Qwen3-VL hold their experts transposed.
    x, weight = normal(kernels, rows, 3 * inner), random_experts(5, inner, hidden).mT
    total = kernels.experts_sum(x, routing, kernels.pack_experts(weight))
    assert gated.dtype == total.dtype == kernels.dtype
    expected = reference.experts_sum(x, routing.experts, float64(routing.weights), weight)
    assert_close(total, expected, precision)


@pytest.mark.parametrize(
    ("rows", "hidden", "inner", "quantize", "dtype"),
    [
        (7, 70, 48, False, torch.bfloat16),
        (7, 45, 37, False, torch.float32),
        (7, 70, 37, True, torch.bfloat16),
        (1, 64, 32, True, torch.float16),
    ],
    ids=str,
)
def test_each_expert_gives_the_bits_of_the_dense_kernel_and_they_are_added_in_order(
    kernels, rows, hidden, inner, quantize, dtype
):
    logits = router_logits(kernels, rows, 7)
    logits[:, [0, 3]] = -50  # never used
    routing = kernels.route(logits, 4, normalize=True)
    # Experts differ in size, so that a scale read from another one shows.
    sizes = torch.rand(7, 1, 1) / 4 + 0.05

    x, weight = normal(kernels, rows, hidden), (torch.randn(7, 2 * inner, hidden) * sizes).to(dtype)
    gated = kernels.experts_silu_mul(x, routing, kernels.pack_experts(weight, quantize))
    parts, chosen = x[:, None].expand(-1, 4, -1), routing.experts
    expected = by_dense_kernel(kernels, kernels.linear_silu_mul, parts, chosen, weight, quantize)
    assert_same_bits(gated, expected.flatten(1))

    weight = (torch.randn(7, hidden, inner) * sizes).to(dtype)
    total = kernels.experts_sum(gated, routing, kernels.pack_experts(weight, quantize))
    terms = by_dense_kernel(kernels, kernels.logits, expected, chosen, weight, quantize)
    require_ordered_sum(total, terms, routing.weights)


def test_the_order_of_the_sum_is_the_routings_even_where_16_bits_hide_rounding(kernels):
    """The best two terms cancel. If the third is added before both are, it is rounded away."""
    logits = torch.tensor([[0.0, 1.0, 1.0], [1.0, 0.0, 1.0], [1.0, 1.0, 0.0]]).to(kernels.device)
    routing = kernels.route(logits, 3, normalize=True)
    parts = torch.tensor([2.0**14, -(2.0**14), 2.0**-12]).repeat_interleave(16).repeat(3, 1)
    weight = torch.full((3, 16, 16), 64.0, dtype=torch.bfloat16)
    parts = parts.to(kernels.device, kernels.dtype)
    total = kernels.experts_sum(parts, routing, kernels.pack_experts(weight))
    terms = kernels.logits(parts.view(9, 16), kernels.pack(weight[0])).view(3, 3, 16)
    require_ordered_sum(total, terms, routing.weights)


@pytest.mark.parametrize("quantize", [False, True])
def test_rows_keep_their_bits_however_the_others_are_routed(kernels, quantize):
    logits, x = router_logits(kernels, 150, 6), normal(kernels, 150, 40)
    logits[:, 4] = logits.amax(1) + 0.5  # Every row uses it, so it has several tiles of rows.
    logits[:, 1] -= 50
    gate_up = kernels.pack_experts(torch.randn(6, 48, 40) / 6, quantize)
    down = kernels.pack_experts(torch.randn(6, 40, 24) / 5, quantize)

    def run(rows):
        routing = kernels.route(logits[rows], 3, normalize=False)
        gated = kernels.experts_silu_mul(x[rows], routing, gate_up)
        return torch.cat([gated, kernels.experts_sum(gated, routing, down)], dim=1)

    whole = run(slice(None))
    assert whole.isfinite().all()
    for size in (1, 20):
        rows = torch.randperm(150)[:size]
        assert_same_bits(run(rows), whole[rows])
    assert_threads_do_not_matter(kernels, lambda: run(slice(None)))
    assert_threads_do_not_matter(kernels, lambda: run(slice(1)))


def test_an_output_column_does_not_follow_the_width_of_its_shard(kernels):
    routing = kernels.route(router_logits(kernels, 4, 3), 2, normalize=True)
    x, weight = normal(kernels, 4, 50), torch.randn(3, 2, 56, 50).bfloat16() / 7

    def gated(weight):
        packed = kernels.pack_experts(weight.flatten(1, 2))
        return kernels.experts_silu_mul(x, routing, packed).view(4, 2, -1)

    shards = [gated(shard) for shard in weight.split([19, 37], dim=2)]
    assert_same_bits(torch.cat(shards, dim=2), gated(weight))

    parts, weight = normal(kernels, 4, 2 * 50), weight[:, 0]
    whole, *shards = (
        kernels.experts_sum(parts, routing, kernels.pack_experts(shard))
        for shard in (weight, *weight.split([19, 37], dim=1))
    )
    assert_same_bits(torch.cat(shards, dim=1), whole)


def test_no_rows(kernels):
    routing = kernels.route(router_logits(kernels, 0, 4), 2, normalize=True)
    gate_up, down = (kernels.pack_experts(random_experts(4, *s)) for s in ((32, 24), (24, 16)))
    gated = kernels.experts_silu_mul(normal(kernels, 0, 24), routing, gate_up)
    assert (gated.shape, kernels.experts_sum(gated, routing, down).shape) == ((0, 32), (0, 24))
