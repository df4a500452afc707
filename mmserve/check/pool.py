"""Inputs for the kernels: a NaN-filled KV pool with shuffled pages, and batches that read it."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, fields
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from mmserve.check import reference
from mmserve.config import PAGE_SIZE
from mmserve.kernels.interface import AttentionBatch, Kernels

LAYERS = 2
# Each node's parent. A chain with branches at every depth, so most indexes differ from positions.
TREE = [None, 0, 0, 1, 2, 2, 4, 3, 6, 6]


def normal(kernels: Kernels, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
    return torch.randn(shape, device=kernels.device).to(dtype or kernels.dtype)


def int32(kernels: Kernels, values: Any) -> Tensor:
    return torch.as_tensor(values, dtype=torch.int32).to(kernels.device)


def random_cos_sin(kernels: Kernels, rows: int, rotary_dim: int) -> Tensor:
    angles = torch.rand(rows, rotary_dim // 2) * 7
    return torch.cat([angles.cos(), angles.sin()], dim=1).to(kernels.device)


@dataclass
class Query:
    """The rows of one sequence in a step."""

    sequence: int
    q: Tensor
    lengths: list[int]
    tree_start: int | None = None
    paths: list[list[int]] = field(default_factory=list)


def attention_batch(
    kernels: Kernels, queries: Sequence[Query], page_table: Tensor, first_key: int = 0
) -> AttentionBatch:
    counts = [len(query.q) for query in queries]
    paths = [path for query in queries for path in query.paths or [[]] * len(query.q)]
    depth = max(map(len, paths))
    tree_starts = [
        max(query.lengths, default=0) if query.tree_start is None else query.tree_start
        for query in queries
    ]
    return AttentionBatch(
        query_starts=int32(kernels, [0, *accumulate(counts)]),
        req_indexes=int32(kernels, [query.sequence for query in queries]),
        page_table=int32(kernels, page_table),
        lengths=int32(kernels, [length for query in queries for length in query.lengths]),
        tree_starts=int32(kernels, tree_starts),
        paths=int32(kernels, [path + [-1] * (depth - len(path)) for path in paths]),
        max_query_len=max(counts),
        first_key=first_key,
    )


def copy_batch(target: AttentionBatch, source: AttentionBatch) -> None:
    """Give a captured batch new contents."""
    for item in fields(target):
        if isinstance(tensor := getattr(target, item.name), Tensor):
            tensor.copy_(getattr(source, item.name))


class Pool:
    """Reaches the cache only through the kernel interface, as its layout is the back end's own."""

    def __init__(
        self,
        kernels: Kernels,
        heads: int,
        kv_heads: int,
        head_dim: int,
        sequences: int = 1,
        length: int = 576,
        layers: int = LAYERS,
    ) -> None:
        self.kernels, self.heads, self.kv_heads, self.head_dim = kernels, heads, kv_heads, head_dim
        self.width = (heads + 2 * kv_heads) * head_dim
        pages = sequences * -(-length // PAGE_SIZE)
        self.cache = kernels.new_cache(layers, pages, kv_heads, head_dim)
        self.cache.keys.fill_(torch.nan)
        self.cache.values.fill_(torch.nan)
        self.page_table = torch.randperm(pages).view(sequences, -1)

    def slots(self, sequence: int, indexes: Iterable[int]) -> Tensor:
        places = torch.tensor(list(indexes))
        pages = self.page_table[sequence, places // PAGE_SIZE]
        return int32(self.kernels, pages * PAGE_SIZE + places % PAGE_SIZE)

    def store(self, sequence: int, indexes: Iterable[int], qkv: Tensor, layer: int = 1) -> Tensor:
        """Store k and v unrotated, and return q."""
        no_rotation = torch.zeros(len(qkv), self.head_dim, device=qkv.device)
        no_rotation[:, : self.head_dim // 2] = 1
        slots = self.slots(sequence, indexes)
        return self.kernels.rotate_and_store(qkv, no_rotation, None, 0.0, self.cache, layer, slots)

    def batch(self, queries: Sequence[Query], first_key: int = 0) -> AttentionBatch:
        return attention_batch(self.kernels, queries, self.page_table, first_key)

    def attend(self, *queries: Query, first_key: int = 0, layer: int = 1) -> tuple[Tensor, ...]:
        """Run one batch, and return the result for each query."""
        batch = self.batch(queries, first_key)
        if not first_key:  # a draft head's batches are never planned
            self.kernels.plan_attention(batch, self.cache, self.heads, replayed=False)
        q = torch.cat([query.q for query in queries])
        attended = self.kernels.attention(q, self.cache, layer, batch)
        return torch.split(attended, [len(query.q) for query in queries])

    def split(self, qkv: Tensor) -> tuple[Tensor, ...]:
        """q, k and v as [rows, heads, head_dim]."""
        by_head = qkv.unflatten(1, (-1, self.head_dim))
        return torch.split(by_head, [self.heads, self.kv_heads, self.kv_heads], dim=1)


def reference_attention(pool: Pool, q: Tensor, k: Tensor, v: Tensor, first_key: int = 0) -> Tensor:
    """Attention in float64, over k and v rounded to the cache's type."""
    stored = pool.kernels.cache_dtype
    return reference.attention(q, k.to(stored), v.to(stored), first_key)


def span(sequence: int, q: Tensor, start: int, stop: int) -> Query:
    """Plain causal rows for positions [start, stop) of the sequence whose queries are `q`."""
    return Query(sequence, q[start:stop], list(range(start + 1, stop + 1)))


def ancestry(parents: Sequence[int | None], node: int | None) -> list[int]:
    return [] if node is None else [*ancestry(parents, parents[node]), node]


def tree_query(pool: Pool, sequence: int, start: int, qkv: Tensor, places: Sequence[int]) -> Query:
    """Store node i of TREE at index start + places[i], and return a query of all nodes."""
    q = pool.store(sequence, [start + place for place in places], qkv)
    paths = [[start + places[a] for a in ancestry(TREE, node)] for node in range(len(TREE))]
    return Query(sequence, q, [start + len(path) for path in paths], start, paths)
