"""Attention and the operations that fill and rearrange its cache."""

from dataclasses import replace
from itertools import pairwise

import pytest
import torch

from mmserve.check import reference
from mmserve.check.pool import (
    LAYERS,
    TREE,
    Pool,
    Query,
    ancestry,
    random_cos_sin,
    reference_attention,
    span,
    tree_query,
)
from mmserve.config import PAGE_SIZE
from support.kernel_checks import (
    assert_close,
    assert_rows_are_independent,
    assert_same_bits,
    assert_threads_do_not_matter,
    int32,
    normal,
)

EPS = 1e-2  # large enough to matter
# (heads, KV heads, head_dim)
SHAPES = [(2, 2, 16), (9, 3, 64), (7, 1, 128), (4, 2, 48), (5, 1, 80), (2, 1, 112), (20, 1, 32)]


def reference_rotation(x, cos_sin, norm_weight):
    return reference.rotation(x, cos_sin, norm_weight, EPS)


def prefill(pool, sequence, length, layer=1):
    if (kernels := pool.kernels).name == "triton" and kernels.device.type == "cpu":
        # The GPU's rotary tile has tests of its own, and is slow to interpret.
        kernels.tiles = replace(kernels.tiles, rotary=replace(kernels.tiles.rotary, rows=512))
    qkv = normal(pool.kernels, length, pool.width)
    return qkv, pool.store(sequence, range(length), qkv, layer)


@pytest.mark.parametrize("with_norm", [False, True])
@pytest.mark.parametrize(
    ("shape", "rotary_dim"),
    [((3, 1, 16), 16), ((6, 2, 48), 48), ((7, 1, 128), 128), ((4, 2, 256), 64), ((2, 1, 48), 12)],
    ids=str,
)
def test_rotate_and_store_matches_float64(kernels, shape, rotary_dim, with_norm):
    pool, rows = Pool(kernels, *shape), 19
    qkv, cos_sin = normal(kernels, rows, pool.width), random_cos_sin(kernels, rows, rotary_dim)
    qk_norm = torch.rand(2, pool.head_dim).to(kernels.device) + 0.5 if with_norm else None
    q_norm, k_norm = qk_norm if with_norm else (None, None)
    q, k, v = pool.split(qkv)
    slots = pool.slots(0, range(rows))

    rotated = kernels.rotate_and_store(qkv, cos_sin, qk_norm, EPS, pool.cache, 1, slots)
    assert_close(rotated, reference_rotation(q, cos_sin, q_norm).flatten(1))

    # The cache's layout is the back end's own, so attention reads it back.
    (attended,) = pool.attend(span(0, rotated, 0, rows))
    k = reference_rotation(k, cos_sin, k_norm)
    expected = reference_attention(pool, rotated.view_as(q), k, v)
    assert_close(attended, expected, precision=kernels.cache_dtype)


def test_only_the_given_slots_and_layer_are_written(kernels):
    pool = Pool(kernels, 4, 2, 32)
    qkv, cos_sin = normal(kernels, 5, pool.width), random_cos_sin(kernels, 5, 32)
    slots = int32(kernels, [-1, 35, -1, 0, -20])
    q = kernels.rotate_and_store(qkv, cos_sin, None, EPS, pool.cache, 1, slots)
    assert_close(q, reference_rotation(pool.split(qkv)[0], cos_sin, None).flatten(1))
    for stored in (pool.cache.keys, pool.cache.values):
        written = stored.isfinite().flatten(2).sum(-1).cpu()
        expected = torch.zeros_like(written)
        expected[1, [0, 2]] = 2 * 32
        assert torch.equal(written, expected)


@pytest.mark.parametrize(("rotary_dim", "rows"), [(48, 110), (12, 20)])
def test_rotary_rows_are_independent(kernels, rotary_dim, rows):
    pool = Pool(kernels, 3, 1, 48)
    qk_norm = normal(kernels, 2, 48, dtype=torch.float32)

    def rotate(qkv, cos_sin, slots):
        return kernels.rotate_and_store(qkv, cos_sin, qk_norm, EPS, pool.cache, 0, slots)

    qkv, cos_sin = normal(kernels, rows, pool.width), random_cos_sin(kernels, rows, rotary_dim)
    assert_rows_are_independent(kernels, rotate, qkv, cos_sin, pool.slots(0, range(rows)))


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_a_mixed_batch_matches_float64(kernels, shape):
    pool = Pool(kernels, *shape, sequences=4)
    spans = {2: (0, 21), 0: (259, 260), 3: (120, 135), 1: (0, 1)}
    queries, expected = [], []
    for sequence, (start, stop) in spans.items():
        qkv, q = prefill(pool, sequence, stop)
        queries.append(span(sequence, q, start, stop))
        expected.append(reference_attention(pool, *pool.split(qkv))[start:])
    assert_close(torch.cat(pool.attend(*queries)), torch.cat(expected))


def test_scores_too_large_for_a_plain_exponential(kernels):
    pool = Pool(kernels, 2, 1, 16)
    qkv = normal(kernels, 150, pool.width)
    # Small whole numbers keep the scores exact. They reach several hundred, of either sign.
    qkv[:, :48] = (qkv[:, :48] * 8).round()
    q = pool.store(0, range(150), qkv)
    (attended,) = pool.attend(span(0, q, 0, 150))
    assert_close(attended, reference_attention(pool, *pool.split(qkv)))


def test_first_key_skips_a_slot_that_was_never_written(kernels):
    pool = Pool(kernels, 3, 1, 32)
    qkv = normal(kernels, 140, pool.width)
    q = pool.store(0, range(1, 140), qkv[1:])
    (attended,) = pool.attend(Query(0, q, list(range(2, 141))), first_key=1)
    assert_close(attended, reference_attention(pool, *pool.split(qkv), first_key=1)[1:])


@pytest.mark.parametrize("shape", [(3, 1, 64), (7, 1, 48)], ids=str)
def test_prefill_chunks_and_decoding_give_the_same_bits(kernels, shape):
    whole_pool, length = Pool(kernels, *shape), 132
    qkv, q = prefill(whole_pool, 0, length)
    (whole,) = whole_pool.attend(span(0, q, 0, length))
    assert_threads_do_not_matter(kernels, lambda: whole_pool.attend(span(0, q, 0, length))[0])

    # Here the pages differ, and the slots after each chunk still hold NaN.
    pool = Pool(kernels, *shape)
    for start, stop in pairwise([0, 1, 15, 16, 17, 63, 64, 65, 100, 127, 128, 129, 132]):
        chunk = pool.store(0, range(start, stop), qkv[start:stop])
        (attended,) = pool.attend(Query(0, chunk, list(range(start + 1, stop + 1))))
        assert_same_bits(attended, whole[start:stop])


def test_a_long_context_decodes_as_it_prefills(kernels):
    pool = Pool(kernels, 2, 1, 32)
    qkv, q = prefill(pool, 0, 520)
    (chunk,) = pool.attend(span(0, q, 505, 520))
    assert_close(chunk, reference_attention(pool, *pool.split(qkv))[505:])
    for position in (511, 512, 519):
        step = span(0, q, position, position + 1)
        assert_same_bits(pool.attend(step)[0][0], chunk[position - 505])
    assert_threads_do_not_matter(kernels, lambda: pool.attend(step)[0])


@pytest.mark.parametrize("first_key", [0, 1])
def test_many_cores_may_share_one_sequence(kernels, first_key):
    if kernels.name != "cpu":
        pytest.skip("only the CPU has threads")
    pool = Pool(kernels, 6, 2, 80, sequences=2)
    (_, long), (_, short) = prefill(pool, 0, 300), prefill(pool, 1, 3)
    tree = tree_query(pool, 0, 300, normal(kernels, len(TREE), pool.width), range(len(TREE)))
    for queries in ([span(0, long, 299, 300)], [tree, span(1, short, 2, 3)]):
        assert_threads_do_not_matter(
            kernels,
            lambda queries=queries: torch.cat(pool.attend(*queries, first_key=first_key)),
            counts=(1, 3, 7, 64),
        )


def test_heads_of_256_match_float64_and_keep_their_bits(kernels):
    pool, start, path = Pool(kernels, 4, 1, 256, sequences=2), 126, ancestry(TREE, len(TREE) - 1)
    qkv, q = prefill(pool, 0, start + len(path))
    (whole,) = pool.attend(span(0, q, 100, len(q)))
    assert_close(whole, reference_attention(pool, *pool.split(qkv))[100:])
    assert_same_bits(pool.attend(span(0, q, len(q) - 1, len(q)))[0], whole[-1:])

    pool.store(1, range(start), qkv[:start])
    nodes = normal(kernels, len(TREE), pool.width)
    nodes[path] = qkv[start:]
    (tree,) = pool.attend(tree_query(pool, 1, start, nodes, range(len(TREE))))
    assert_same_bits(tree[path], whole[-len(path) :])


def test_batch_mates_and_their_order_do_not_matter(kernels):
    pool = Pool(kernels, 6, 2, 32, sequences=5)
    spans = [(0, 45), (139, 140), (60, 70), (0, 1), (16, 17)]
    queries = [
        span(sequence, prefill(pool, sequence, stop)[1], start, stop)
        for sequence, (start, stop) in enumerate(spans)
    ]
    alone = [pool.attend(query)[0] for query in queries]
    for order in ([0, 1, 2, 3, 4], [4, 2, 1, 0, 3]):
        for sequence, attended in zip(
            order, pool.attend(*(queries[i] for i in order)), strict=True
        ):
            assert_same_bits(attended, alone[sequence])


# Trees of depth 5 that start at, end at and cross the edges of pages and key tiles.
@pytest.mark.parametrize(
    ("start", "first_key"), [(0, 0), (14, 1), (61, 0), (64, 0), (123, 0), (127, 1), (254, 0)]
)
def test_a_tree_node_gets_the_bits_of_plain_decoding(kernels, start, first_key):
    leaves = [node for node in range(len(TREE)) if node not in TREE]
    pool = Pool(kernels, 7, 1, 32, sequences=3)
    prefix, nodes = normal(kernels, start, pool.width), normal(kernels, len(TREE), pool.width)
    if start:
        for sequence in range(3):
            pool.store(sequence, range(first_key, start), prefix[first_key:])

    in_order = tree_query(pool, 0, start, nodes, range(len(TREE)))
    with_gaps = tree_query(pool, 1, start, nodes, torch.randperm(40)[: len(TREE)].tolist())
    tree, scattered = pool.attend(in_order, with_gaps, first_key=first_key)
    assert_same_bits(scattered, tree)
    assert_threads_do_not_matter(kernels, lambda: pool.attend(in_order, first_key=first_key)[0])

    for leaf in leaves:
        path = ancestry(TREE, leaf)
        q = pool.store(2, range(start, start + len(path)), nodes[path])
        steps = [Query(2, q[[depth]], [start + depth + 1]) for depth in range(len(path))]
        # One row a sequence is the form of a decoding step. The last path covers inner nodes.
        first = 0 if leaf == leaves[-1] else len(path) - 1
        decoded = torch.cat(pool.attend(*steps[first:], first_key=first_key))
        assert decoded.isfinite().all()
        assert_same_bits(tree[path[first:]], decoded)


def test_a_tree_may_share_a_step_and_a_sequence_with_plain_rows(kernels):
    pool, start = Pool(kernels, 3, 1, 32, sequences=2), 130
    _, q = prefill(pool, 0, start)
    plain, mate = span(0, q, 126, start), span(1, prefill(pool, 1, 20)[1], 0, 20)
    tree = tree_query(pool, 0, start, normal(kernels, len(TREE), pool.width), range(len(TREE)))
    both = Query(
        0, torch.cat([plain.q, tree.q]), plain.lengths + tree.lengths, start, [[]] * 4 + tree.paths
    )
    apart = [pool.attend(query)[0] for query in (mate, plain, tree)]
    assert_same_bits(torch.cat(pool.attend(mate, both)), torch.cat(apart))


def test_move_slots_reads_every_source_before_it_writes(kernels):
    moved, direct = Pool(kernels, 4, 2, 32), Pool(kernels, 4, 2, 32)
    # A shift either way, a swap and a slot that stays, across a page edge.
    sources, targets = [15, 16, 17, 3, 4, 8, 9, 12], [14, 15, 16, 4, 5, 9, 8, 12]
    layers = [prefill(moved, 0, 20, layer) for layer in range(LAYERS)]
    # Cut in two, as for two sequences that share no slot.
    sources, targets = [*sources[:3], 0, 0, *sources[3:]], [*targets[:3], 0, 0, *targets[3:]]
    kernels.move_slots(moved.cache, *(moved.slots(0, x).view(2, 5) for x in (sources, targets)))
    for layer, (qkv, q) in enumerate(layers):
        qkv[targets] = qkv[sources]
        direct.store(0, range(20), qkv, layer)
        query = span(0, q, 0, 20)
        assert_same_bits(moved.attend(query, layer=layer)[0], direct.attend(query, layer=layer)[0])


def test_a_layer_may_hold_more_than_two_to_the_31_elements(kernels, monkeypatch):
    if kernels.cache_dtype == torch.float32:
        pytest.skip("16-bit caches prove it in half the address space")
    if kernels.name == "triton" and kernels.device.type == "cpu":
        # The interpreter would end by copying the untouched pool onto itself, making it resident.
        monkeypatch.setattr(
            "triton.runtime.interpreter.GridExecutor._restore_args_dev", lambda *_: None
        )
    pool, first_page = Pool(kernels, 2, 2, 128), 2**31 // (PAGE_SIZE * 2 * 128)
    pool.cache = kernels.new_cache(1, first_page + pool.page_table.numel(), 2, 128)
    pool.page_table += first_page
    qkv, q = prefill(pool, 0, 20, layer=0)
    (attended,) = pool.attend(span(0, q, 0, 20), layer=0)
    assert_close(attended, reference_attention(pool, *pool.split(qkv)))


def attend_in_small_splits(pool, *queries, programs=1, records=4096, first_key=0):
    """Splits start at 0, 16, 32, 48, 64, 96, 128 and 192, and a key tile has 16 positions."""
    from mmserve.kernels.triton.tiles import AttentionTiles, Tile

    tiles = AttentionTiles(Tile(64, 16), Tile(64, 2), (), 16, 2, programs * pool.kv_heads, records)
    pool.kernels.tiles = replace(pool.kernels.tiles, attention=tiles)
    return torch.cat(pool.attend(*queries, first_key=first_key))


def workers_of(pool, *queries):
    from mmserve.kernels.triton.splits import WORKERS

    batch = pool.batch(queries)
    pool.kernels.plan_attention(batch, pool.cache, pool.heads, replayed=False)
    return pool.kernels._schedules[batch][:, WORKERS.value].tolist()


def test_prefill_merges_splits_as_any_number_of_workers_do(triton_kernels):
    pool = Pool(triton_kernels, 1, 1, 16, sequences=2)
    qkv, q = prefill(pool, 0, 130)
    whole = attend_in_small_splits(pool, span(0, q, 0, 130))
    assert_close(whole, reference_attention(pool, *pool.split(qkv)))

    # Each step ends at or just past an edge, and the slots after it still hold NaN.
    for (start, stop), programs in zip(
        pairwise([0, 17, 32, 65, 96, 97, 129]), [3, 2, 4, 2, 3, 7], strict=True
    ):
        pool.store(1, range(start, stop), qkv[start:stop])
        step = span(1, q, stop - 1, stop)
        assert_same_bits(attend_in_small_splits(pool, step, programs=programs)[0], whole[stop - 1])
        assert workers_of(pool, step) != [1]
    # The first rows of this chunk see nothing of the last split.
    assert_same_bits(attend_in_small_splits(pool, span(0, q, 60, 70), programs=5), whole[60:70])


def test_a_long_context_gets_workers_in_a_batch_of_short_ones(triton_kernels):
    pool = Pool(triton_kernels, 2, 1, 16, sequences=4)
    lengths = [9, 200, 12, 100]
    steps = [span(i, prefill(pool, i, n)[1], n - 1, n) for i, n in enumerate(lengths)]
    alone = attend_in_small_splits(pool, *steps)
    assert workers_of(pool, *steps) == [1, 1, 1, 1]
    assert_same_bits(attend_in_small_splits(pool, *steps, programs=8), alone)
    assert workers_of(pool, *steps) == [1, 5, 1, 3]
    # A workspace with room for the states of only one of them.
    assert_same_bits(attend_in_small_splits(pool, *steps, programs=8, records=20), alone)
    assert workers_of(pool, *steps) == [1, 5, 1, 1]


@pytest.mark.parametrize(("start", "programs"), [(30, 3), (94, 1), (94, 2)])
def test_a_tree_may_cross_into_another_split(triton_kernels, start, programs):
    pool, path = Pool(triton_kernels, 2, 1, 16, sequences=2), ancestry(TREE, len(TREE) - 1)
    prefix, nodes = (normal(triton_kernels, rows, pool.width) for rows in (start - 1, len(TREE)))
    for sequence in range(2):
        pool.store(sequence, range(1, start), prefix)
    tree = tree_query(pool, 0, start, nodes, range(len(TREE)))
    q = pool.store(1, range(start, start + len(path)), nodes[path])
    plain = Query(1, q, [start + depth + 1 for depth in range(len(path))])

    verified = attend_in_small_splits(pool, tree, programs=programs, first_key=1)
    assert verified.isfinite().all()
    assert_same_bits(verified[path], attend_in_small_splits(pool, plain, first_key=1))


@pytest.mark.parametrize("programs", [1, 4])
def test_padding_changes_no_real_row(triton_kernels, programs):
    pool = Pool(triton_kernels, 2, 1, 16, sequences=2)
    _, q = prefill(pool, 0, 40)
    real, dummy, empty = span(0, q, 39, 40), Query(1, q[:1], [2]), Query(1, q[:0], [])
    padded = attend_in_small_splits(pool, real, dummy, dummy, empty, empty, programs=programs)
    assert_same_bits(padded[:1], attend_in_small_splits(pool, real))
