"""Paths of the Triton recurrence and experts that only long or wide batches reach on a GPU.

Small tiles bring them within the interpreter's reach.
"""

from dataclasses import replace

import pytest
import torch

from mmserve.check import reference
from mmserve.check.expert_kernels import by_dense_kernel
from mmserve.check.state_pool import AcceptedPath, Chunk, StatePool
from mmserve.config import ConfigError, DeltaNetConfig
from support.kernel_checks import assert_close, assert_same_bits, normal

tiles = pytest.importorskip("mmserve.kernels.triton.tiles")
Tile = tiles.Tile

SMALL = DeltaNetConfig(num_key_heads=1, num_value_heads=2, key_dim=16, value_dim=16, conv_size=4)


def test_how_the_recurrence_is_divided_changes_no_bit(triton_kernels):
    """Runs of 2 tokens, strips that end inside a head, and programs that take several sequences."""
    config = DeltaNetConfig(1, 2, key_dim=40, value_dim=12, conv_size=3)
    pool = StatePool(triton_kernels, config, slots=4)
    prefill = Chunk(pool.inputs(6), write=1, snapshots={2: 2})
    chunks = [Chunk(pool.inputs(0))] * 2 + [prefill, Chunk(pool.inputs(3), parents=[None, 0, 0])]
    expected = *pool.run(*chunks), pool.state(1), pool.state(2)
    assert_close(expected[2], reference.delta_net(prefill.x, pool.weights, config))

    pool.states.recurrent.fill_(torch.nan)
    recurrence = tiles.RecurrenceTiles(Tile(2, 16, warps=1, stages=2), sequences=3)
    triton_kernels.tiles = replace(triton_kernels.tiles, recurrence=recurrence, lineage=Tile(4, 2))
    actual = *pool.run(*chunks), pool.state(1), pool.state(2)
    for own, other in zip(actual[2:], expected[2:], strict=True):
        assert_same_bits(own, other)


def test_a_tree_may_start_after_its_sequences_first_rows(triton_kernels):
    pool = StatePool(triton_kernels, SMALL)
    plain, tree = Chunk(pool.inputs(2)), Chunk(pool.inputs(3), 2, parents=[None, 0, 0])
    x, batch, slots = pool.batch([plain, tree])
    starts, tree_starts = batch.query_starts[::2].contiguous(), batch.tree_starts[1:]
    batch = replace(batch, query_starts=starts, tree_starts=tree_starts, max_query_len=5)
    out = triton_kernels.delta_net(x, pool.weights, pool.states, pool.layer, batch, slots)
    for path in [0, 1, 2, 3], [0, 1, 2, 4]:
        assert_same_bits(out[path], pool.run(Chunk(x[path]))[0])


def test_states_past_two_billion_elements(triton_kernels, monkeypatch):
    if triton_kernels.device.type == "cpu":
        # The interpreter copies each argument back over itself, which would touch every page.
        monkeypatch.setattr(
            "triton.runtime.interpreter.GridExecutor._restore_args_dev", lambda *_: None
        )
    config = replace(SMALL, num_value_heads=1, key_dim=32, value_dim=64)
    pool, far = StatePool(triton_kernels, config, layers=1), 2**31 // (32 * 64)
    x = pool.inputs(3)
    (expected,) = pool.run(Chunk(x))
    pool.states = triton_kernels.new_states(config, 1, far + 1, 1)
    pool.run(Chunk(x[:1], write=far))
    pool.run(Chunk(x[1:2], 1, read=far, first_draft=0))
    pool.replay(AcceptedPath([0], far, far))
    assert_same_bits(pool.run(Chunk(x[2:], 2, read=far))[0], expected[2:])


def test_heads_too_large_for_the_registers_are_refused(triton_kernels):
    with pytest.raises(ConfigError, match="at most 256"):
        triton_kernels.new_states(replace(SMALL, key_dim=512), 1, 1, 0)


def test_pairs_are_sorted_across_blocks(triton_kernels):
    triton_kernels.tiles = replace(triton_kernels.tiles, sort=Tile(2, 16))
    routing = triton_kernels.route(normal(triton_kernels, 13, 6, dtype=torch.float32), 3, True)
    experts = routing.experts.flatten()
    assert routing.pairs.tolist() == experts.argsort(stable=True).tolist()
    assert routing.starts.tolist() == [int((experts < expert).sum()) for expert in range(7)]


def test_the_grid_covers_the_worst_routing_and_a_deep_expert_sums_in_parts(triton_kernels):
    """Every expert has a whole block of pairs and one more."""
    kernels = triton_kernels
    matmul = replace(kernels.tiles.matmul, step_bytes=64, deep=64)
    kernels.tiles = replace(kernels.tiles, matmul=matmul, experts=tiles.ExpertTiles(Tile(16, 32)))
    routing = kernels.route(torch.eye(2, device=kernels.device).repeat(17, 1), 1, normalize=True)
    x, weight = normal(kernels, 34, 100), torch.randn(2, 24, 100)
    terms = kernels.experts_matmul(x, routing, kernels.pack_experts(weight), "logits")
    expected = by_dense_kernel(kernels, kernels.logits, x[:, None], routing.experts, weight, False)
    assert_same_bits(terms, expected[:, 0])
