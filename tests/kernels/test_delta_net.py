"""Gated DeltaNet: one recurrence for prefill, decoding, verification and replay."""

from dataclasses import replace
from itertools import pairwise

import pytest
import torch

from mmserve.check import reference
from mmserve.check.pool import TREE, ancestry
from mmserve.check.state_pool import AcceptedPath, Chunk, StatePool
from mmserve.config import DeltaNetConfig
from support.kernel_checks import assert_close, assert_same_bits, assert_threads_do_not_matter

SMALL = DeltaNetConfig(num_key_heads=1, num_value_heads=2, key_dim=16, value_dim=16, conv_size=4)
WIDE = replace(SMALL, num_value_heads=1, key_dim=128, value_dim=128)
LONG_KEYS = replace(WIDE, value_dim=16)  # The interpreter is slow over many strips of values.
CHAIN = [None, 0, 1, 2, 3]


def expected_of(pool, x):
    return reference.delta_net(x, pool.weights, pool.config)


def all_states(pool):
    return torch.cat([pool.states.recurrent.flatten(), pool.states.conv.flatten()])


@pytest.mark.parametrize(
    ("config", "rows"),
    [
        (SMALL, 35),
        (WIDE, 3),
        (DeltaNetConfig(2, 6, 32, 16, 4), 6),
        (DeltaNetConfig(1, 1, 16, 64, 4), 6),
    ],
    ids=["long", "heads of 128", "groups of three", "wide values"],
)
def test_a_prefill_and_a_decoding_step_match_float64(kernels, config, rows):
    pool = StatePool(kernels, config)
    x = pool.inputs(rows + 1)
    (prefilled,) = pool.run(Chunk(x[:rows], write=3))
    (decoded,) = pool.run(Chunk(x[rows:], rows, read=3, write=3))
    assert decoded.dtype == kernels.dtype
    assert_close(torch.cat([prefilled, decoded]), expected_of(pool, x))


def test_gates_past_where_exp_overflows(kernels):
    pool = StatePool(kernels, SMALL)
    pool.weights.a_log[:] = torch.tensor([-7.0, 5.0])
    x = pool.inputs(10)
    b, a = x[:, -4:-2], x[:, -2:]
    # The first head keeps most of its state even at a = 200, if softplus does not overflow.
    a[2], a[4], a[5], a[6] = 200, -200, 25, -12
    b[3], b[7] = 200, -200
    x[8, 0], x[8, SMALL.conv_width] = -200, -200  # an input of the convolution, and z
    assert_close(pool.run(Chunk(x))[0], expected_of(pool, x))


def test_keys_near_zero_are_normed_with_their_epsilon(kernels):
    pool = StatePool(kernels, SMALL)
    x = pool.inputs(6)
    x[:, : 2 * SMALL.key_dim] *= 1e-3
    x[0] = 0
    assert_close(pool.run(Chunk(x))[0], expected_of(pool, x))


def test_only_the_given_slots_and_layer_are_written(kernels):
    pool = StatePool(kernels, SMALL)
    x = pool.inputs(5)
    original = x.clone()
    pool.run(Chunk(x, write=6, snapshots={1: 0}), Chunk(x[:2]))
    for stored in (pool.states.recurrent, pool.states.conv):
        expected = torch.zeros(stored.shape, dtype=torch.bool)
        expected[[0, 6], pool.layer] = True
        assert torch.equal(stored.isfinite().cpu(), expected)
    inputs = original[:, : SMALL.conv_width].float()
    assert torch.equal(pool.states.conv[6, pool.layer], inputs[2:])
    assert torch.equal(pool.states.conv[0, pool.layer], torch.cat([inputs[:1] * 0, inputs[:2]]))


@pytest.mark.parametrize(
    ("config", "edges"),
    [(SMALL, [0, 1, 2, 4, 7, 11, 12, 19]), (WIDE, [0, 2, 3])],
    ids=["", "128"],
)
def test_prefill_chunks_and_decoding_give_the_same_bits(kernels, config, edges):
    pool = StatePool(kernels, config)
    x = pool.inputs(edges[-1])
    (whole,) = pool.run(Chunk(x, write=0))
    assert_threads_do_not_matter(kernels, lambda: pool.run(Chunk(x))[0])
    for start, stop in pairwise(edges):
        (chunk,) = pool.run(Chunk(x[start:stop], start, read=1 if start else -1, write=1))
        assert_same_bits(chunk, whole[start:stop])
    assert_same_bits(pool.state(1), pool.state(0))


def test_a_sequence_goes_on_from_a_snapshot_and_leaves_it_alone(kernels):
    pool = StatePool(kernels, SMALL)
    x = pool.inputs(9)
    (whole,) = pool.run(Chunk(x, write=0, snapshots={1: 1, 5: 2, 8: 3}))
    assert_same_bits(pool.state(3), pool.state(0))
    snapshot = pool.state(2)
    early, late, twin = pool.run(
        Chunk(x[2:6], 2, read=1, write=4),
        Chunk(x[6:], 6, read=2, write=5),
        Chunk(x[6:7], 6, read=2, write=6),
    )
    assert_same_bits(torch.cat([early, late, twin]), torch.cat([whole[2:], whole[6:7]]))
    assert_same_bits(pool.state(2), snapshot)
    assert_same_bits(pool.state(4), snapshot)
    assert_same_bits(pool.state(5), pool.state(0))


@pytest.mark.parametrize(
    ("config", "parents", "start"),
    [(SMALL, TREE, 5), (SMALL, TREE, 1), (SMALL, CHAIN, 2), (LONG_KEYS, [None, 0, 0], 1)],
    ids=["tree", "tree after one token", "chain", "keys of 128"],
)
def test_a_tree_node_gets_the_bits_of_plain_decoding(kernels, config, parents, start):
    pool = StatePool(kernels, config)
    pool.run(Chunk(pool.inputs(start), write=2))
    before = all_states(pool)
    drafts = Chunk(pool.inputs(len(parents)), start, read=2, first_draft=3, parents=parents)
    (tree,) = pool.run(drafts)
    assert tree.isfinite().all()
    assert_same_bits(all_states(pool), before)
    assert_threads_do_not_matter(kernels, lambda: pool.run(drafts)[0])

    paths = [ancestry(parents, node) for node in range(len(parents)) if node not in parents]
    plain = pool.run(*(Chunk(drafts.x[path], start, read=2) for path in paths))
    for path, rows in zip(paths, plain, strict=True):
        assert_same_bits(tree[path], rows)


@pytest.mark.parametrize(
    ("config", "parents", "leaf"),
    [(SMALL, TREE, 9), (SMALL, (), 3), (LONG_KEYS, [None, 0, 0], 2)],
    ids=["tree", "chain without paths", "keys of 128"],
)
def test_a_replay_of_any_accepted_prefix_stores_the_bits_of_plain_decoding(
    kernels, config, parents, leaf
):
    pool, path = StatePool(kernels, config, slots=20), ancestry(parents or CHAIN, leaf)
    prefix, nodes = pool.inputs(2), pool.inputs(leaf + 1)
    # Slot 0 follows the prefix, and slot n follows n accepted nodes.
    snapshots = {1 + accepted: accepted for accepted in range(len(path) + 1)}
    pool.run(Chunk(torch.cat([prefix, nodes[path]]), snapshots=snapshots))
    pool.run(Chunk(nodes, 2, read=0, first_draft=7, parents=parents))

    drafts, counts = [7 + node for node in path], range(1, len(path) + 1)
    pool.replay(AcceptedPath([], 0, 10), *(AcceptedPath(drafts[:n], 0, 10 + n) for n in counts))
    assert pool.state(10).isnan().all()
    for accepted in counts:
        assert_same_bits(pool.state(10 + accepted), pool.state(accepted))

    middle = len(path) // 2
    pool.replay(AcceptedPath(drafts, read=0, write=0, snapshots={middle - 1: 19}))
    assert_same_bits(pool.state(0), pool.state(len(path)))
    assert_same_bits(pool.state(19), pool.state(middle))


def test_each_layer_keeps_its_own_drafts(kernels):
    pool = StatePool(kernels, SMALL)
    for pool.layer in (0, 1):
        x = pool.inputs(3)
        pool.run(Chunk(x, write=0, snapshots={0: 1}))
        pool.run(Chunk(x[1:], 1, read=1, first_draft=0, parents=CHAIN[:2]))
    for pool.layer in (0, 1):
        pool.replay(AcceptedPath([0, 1], read=1, write=1))
        assert pool.state(1).isfinite().all()
        assert_same_bits(pool.state(1), pool.state(0))


def test_batch_mates_and_padding_do_not_matter(kernels):
    pool = StatePool(kernels, SMALL, slots=10)
    pool.run(*(Chunk(pool.inputs(3), write=slot) for slot in range(3)))
    nothing, broken = Chunk(pool.inputs(0)), Chunk(pool.inputs(2) * torch.nan, write=9)
    chunks = [
        Chunk(pool.inputs(1), 3, read=0, write=3),
        Chunk(pool.inputs(4), 3, read=1, first_draft=0, parents=[None, 0, 0, 1]),
        Chunk(pool.inputs(5), write=4, snapshots={2: 5}),
        Chunk(pool.inputs(2), 3, read=2, write=6),
    ]
    alone = [pool.run(chunk)[0] for chunk in chunks]
    states = [pool.state(slot) for slot in range(9)]
    pool.states.recurrent[3:] = pool.states.conv[3:] = torch.nan

    first, tree, prefill, last = chunks
    mixed = pool.run(nothing, last, broken, prefill, nothing, tree, first, nothing, padding=3)
    assert_same_bits(torch.cat([mixed[i] for i in (6, 5, 3, 1)]), torch.cat(alone))
    for slot, state in enumerate(states):
        assert_same_bits(pool.state(slot), state)


def test_a_decoding_batch_gives_each_sequence_its_own_bits(kernels):
    pool = StatePool(kernels, SMALL)
    sequences = [pool.inputs(length) for length in (2, 5, 3)]
    whole = pool.run(
        *(Chunk(x, write=4 + i, snapshots={len(x) - 2: i}) for i, x in enumerate(sequences))
    )
    steps = [Chunk(x[-1:], len(x) - 1, read=i, write=i) for i, x in enumerate(sequences)]
    for i, decoded in enumerate(pool.run(*steps, padding=1)):
        assert_same_bits(decoded, whole[i][-1:])
        assert_same_bits(pool.state(i), pool.state(4 + i))


def test_a_shard_of_the_heads_gives_the_same_bits(kernels):
    pool = StatePool(kernels, replace(SMALL, num_key_heads=2, num_value_heads=4))
    x, weights = pool.inputs(5), pool.weights
    (whole,) = pool.run(Chunk(x))

    def second_halves(tensor, *widths):
        return torch.cat([part.chunk(2, dim=-1)[1] for part in tensor.split(widths, -1)], dim=-1)

    own = replace(
        weights,
        conv=second_halves(weights.conv, 32, 32, 64),
        a_log=second_halves(weights.a_log, 4),
        dt_bias=second_halves(weights.dt_bias, 4),
    )
    shard = StatePool(kernels, SMALL, weights=own)
    (half,) = shard.run(Chunk(second_halves(x, 32, 32, 64, 64, 4, 4)))
    assert_same_bits(half, second_halves(whole, 64))
