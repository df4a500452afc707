"""Checks attention and the kernels that fill and rearrange its cache, at the model's shapes."""

from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor

from mmserve.check import reference
from mmserve.check.compare import (
    coarser,
    matmul_precision,
    require_close,
    require_independent_rows,
    require_same_bits,
)
from mmserve.check.pool import (
    LAYERS,
    TREE,
    Pool,
    Query,
    ancestry,
    copy_batch,
    int32,
    normal,
    random_cos_sin,
    reference_attention,
    span,
    tree_query,
)
from mmserve.check.report import Report, Skip
from mmserve.check.scale import LOADS, SCALES
from mmserve.check.stopwatch import replayable
from mmserve.config import DecoderConfig, ModelConfig, VisionConfig
from mmserve.kernels.interface import Kernels

_EPS = 1e-2
_NODES = range(len(TREE))


def check_attention_kernels(
    report: Report, kernels: Kernels, config: ModelConfig, same_bits: bool
) -> None:
    def fresh() -> "_Sequences":
        return _Sequences(kernels, config.decoder)

    report.check("rotate_and_store", lambda: _rotate_and_store(fresh(), config.decoder))
    report.check("move_slots", lambda: _move_slots(fresh()))
    report.check("attention: prefill, decode and a tree", lambda: _mixed_step(fresh()))
    report.check("attention: decoding, replayed", lambda: _replayed(fresh(), trees=False))
    report.check("attention: trees, replayed", lambda: _replayed(fresh(), trees=True))
    report.check("attention: one row in every kind of step", lambda: _bits(fresh(), same_bits))
    if config.vision:
        report.check("attend_windows", _windows, kernels, config.vision)


class _Sequences(Pool):
    """Fills sequences with random keys and values, and works out the expected results."""

    def __init__(self, kernels: Kernels, config: DecoderConfig) -> None:
        self.scale = SCALES[kernels.device.type]
        self.edge = self.scale.keys
        length = max(self.edge + 40, self.scale.rows)
        super().__init__(kernels, config.num_heads, config.num_kv_heads, config.head_dim, 4, length)

    def random_rows(self, count: int) -> Tensor:
        qkv = normal(self.kernels, count, self.width)
        self.split(qkv)[0].mul_(3)  # sharp attention, or a long context would average errors away
        return qkv

    def expected(self, qkv: Tensor, start: int) -> Tensor:
        q, k, v = self.split(qkv)
        return reference_attention(self, q[start:], k, v)

    def plain(self, sequence: int, start: int, stop: int) -> tuple[Query, Tensor]:
        qkv = self.random_rows(stop)
        q = self.store(sequence, range(stop), qkv)
        return span(sequence, q, start, stop), self.expected(qkv, start)

    def tree(self, sequence: int, start: int) -> tuple[Query, Tensor]:
        prefix, nodes = self.random_rows(start), self.random_rows(len(TREE))
        self.store(sequence, range(start), prefix)
        paths = (torch.cat([prefix, nodes[ancestry(TREE, node)]]) for node in _NODES)
        expected = torch.cat([self.expected(path, len(path) - 1) for path in paths])
        return tree_query(self, sequence, start, nodes, _NODES), expected


def _rotate_and_store(pool: _Sequences, config: DecoderConfig) -> str:
    kernels, rows, first = pool.kernels, pool.scale.rows, 70
    qkv, rotary_dim = normal(kernels, rows, pool.width), config.rope.rotary_dim
    cos_sin = random_cos_sin(kernels, rows, rotary_dim)
    norms = torch.rand(2, pool.head_dim, device=kernels.device) + 0.5 if config.qk_norm else None
    q_norm, k_norm = (None, None) if norms is None else norms.unbind()

    def rotate(qkv: Tensor, cos_sin: Tensor, slots: Tensor) -> Tensor:
        return kernels.rotate_and_store(qkv, cos_sin, norms, _EPS, pool.cache, 1, slots)

    slots = pool.slots(0, range(rows))
    rotated, (q, k, v) = rotate(qkv, cos_sin, slots)[:first], pool.split(qkv[:first])
    expected = reference.rotation(q, cos_sin[:first], q_norm, _EPS).flatten(1)
    closeness = require_close(rotated, expected)
    # Only attention can read the cache back.
    k = reference.rotation(k, cos_sin[:first], k_norm, _EPS)
    expected = reference_attention(pool, rotated.view(q.shape), k, v)
    require_close(pool.attend(span(0, rotated, 0, first))[0], expected, kernels.cache_dtype)
    sameness = require_independent_rows(rotate, qkv, cos_sin, slots)
    return f"{closeness}; {sameness}; {rotary_dim} of {pool.head_dim} dimensions rotate"


def _move_slots(pool: _Sequences) -> str:
    # A shift either way, a swap and a slot that stays, across a page edge.
    sources, targets = [15, 16, 17, 3, 4, 8, 9, 12], [14, 15, 16, 4, 5, 9, 8, 12]
    stored = [pool.random_rows(20) for _ in range(LAYERS)]
    queries = [pool.store(0, range(20), qkv, layer) for layer, qkv in enumerate(stored)]
    pool.kernels.move_slots(pool.cache, pool.slots(0, sources)[None], pool.slots(0, targets)[None])
    actual, expected = list[Tensor](), list[Tensor]()
    for layer, (qkv, q) in enumerate(zip(stored, queries, strict=True)):
        width = q.shape[1]
        qkv[targets, width:] = qkv[sources, width:]
        actual += pool.attend(span(0, q, 0, 20), layer=layer)
        expected.append(pool.expected(qkv, 0))
    return require_close(torch.cat(actual), torch.cat(expected))


def _mixed_step(pool: _Sequences) -> str:
    edge = pool.edge
    cases = [pool.plain(2, 0, 150), pool.tree(1, edge - 3), pool.plain(0, edge + 20, edge + 21)]
    queries, expected = zip(*cases, pool.plain(3, edge - 9, edge + 9), strict=True)
    return require_close(torch.cat(pool.attend(*queries)), torch.cat(expected))


def _replayed(pool: _Sequences, trees: bool) -> str:
    """Captured on short sequences and replayed on long ones, some of which share their pages."""

    def step(*starts: int) -> tuple[list[Query], Tensor]:
        cases = [
            pool.tree(sequence, start) if trees else pool.plain(sequence, start, start + 1)
            for sequence, start in enumerate(starts)
        ]
        cases += [cases[-1]] * 2
        return [query for query, _ in cases], torch.cat([expected for _, expected in cases])

    kernels, (queries, _) = pool.kernels, step(1, 2, 3)
    batch, q = pool.batch(queries), torch.cat([query.q for query in queries])
    kernels.plan_attention(batch, pool.cache, pool.heads, replayed=True)
    replay = replayable(kernels.device, lambda: kernels.attention(q, pool.cache, 1, batch))

    queries, expected = step(pool.edge - 2, 15, pool.edge + 9)
    q.copy_(torch.cat([query.q for query in queries]))
    copy_batch(batch, pool.batch(queries))
    kernels.plan_attention(batch, pool.cache, pool.heads, replayed=True)
    return require_close(replay(), expected)


def _bits(pool: _Sequences, promised: bool) -> str:
    if not promised:
        raise Skip("FlashInfer does not promise the same bits")
    edge, length = pool.edge, pool.edge + 20
    qkv = pool.random_rows(length)
    q = pool.store(0, range(length), qkv)
    (whole,) = pool.attend(span(0, q, 0, length))
    for start, stop in pairwise([0, 1, 16, 63, 65, edge // 2, edge - 1, edge, edge + 1, length]):
        (chunk,) = pool.attend(span(0, q, start, stop))
        require_same_bits(chunk, whole[start:stop], f"in the chunk from {start} to {stop}")
    for load in LOADS:
        positions = torch.randperm(length)[:load].tolist()
        decoded = torch.cat(pool.attend(*(span(0, q, p, p + 1) for p in positions)))
        require_same_bits(decoded, whole[positions], f"when {load} requests decode")

    # One path of the tree holds the sequence's own tokens, across the edge.
    start, path, nodes = edge - 2, ancestry(TREE, _NODES[-1]), pool.random_rows(len(TREE))
    nodes[path] = qkv[start : start + len(path)]
    pool.store(1, range(start), qkv[:start])
    tree, expected = tree_query(pool, 1, start, nodes, _NODES), whole[start : start + len(path)]
    require_same_bits(pool.attend(tree)[0][path], expected, "in a tree")
    beside = pool.attend(span(0, q, 0, 200), tree)[1]
    require_same_bits(beside[path], expected, "in a tree beside a prefill")
    return f"same bits in prefills, chunks, decoding and trees, up to {length} keys"


def _windows(kernels: Any, vision: VisionConfig) -> str:
    heads, dim = vision.num_heads, vision.hidden_size // vision.num_heads
    actual, expected = [], []
    for lengths in ([4, 4, 24, 64, 64], [300]):  # small windows, and a whole image
        starts = [0, *accumulate(lengths)]
        qkv = normal(kernels, starts[-1], 3, heads, dim)
        cos_sin = random_cos_sin(kernels, len(qkv), dim)
        q, k, v = reference.float64(qkv).unbind(1)
        rotation = None
        if vision.rope_theta:
            rotation = torch.stack(cos_sin.chunk(2, dim=1))
            q, k = (reference.rotation(x, cos_sin, None, _EPS).to(qkv.dtype) for x in (q, k))
        for rows in (slice(*ends) for ends in pairwise(starts)):
            expected.append(reference.attention(q[rows], k[rows], v[rows], causal=False))
        actual.append(kernels.varlen_attention(qkv, rotation, int32(kernels, starts), max(lengths)))
    precision = coarser(matmul_precision(kernels), kernels.dtype)
    return require_close(torch.cat(actual), torch.cat(expected), precision)
