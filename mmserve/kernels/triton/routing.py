"""Picks each row's experts, and sorts the (row, choice) pairs by expert, with no atomics."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from mmserve.kernels.interface import Routing
from mmserve.kernels.triton.sums import pairwise_sum
from mmserve.kernels.triton.tiles import Tile, block_size_for, cdiv


@dataclass(frozen=True)
class SortedRouting(Routing):
    """Pair row * k + choice is an index into the flattened `experts`."""

    pairs: Tensor  # int32 [rows * k]: by expert, and in rising order for each
    starts: Tensor  # int32 [experts + 1]: where each expert's pairs start in `pairs`


@triton.jit(do_not_specialize=["num_rows"])
def route_kernel(
    logits, experts, weights, num_rows, NUM_EXPERTS: tl.constexpr, K: tl.constexpr,
    NORMALIZE: tl.constexpr, ROWS: tl.constexpr, EXPERTS: tl.constexpr, CHOICES: tl.constexpr,
):  # fmt: skip
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    ids, choices = tl.arange(0, EXPERTS)[None, :], tl.arange(0, CHOICES)[None, :]
    is_free = tl.broadcast_to(ids < NUM_EXPERTS, (ROWS, EXPERTS))
    scores = tl.load(logits + rows * NUM_EXPERTS + ids, (rows < num_rows) & is_free, other=0.0)
    scores = tl.where(is_free, scores, -float("inf"))
    # NaN ranks first, so its row gets real experts, and weights that show the fault.
    scores = tl.where(scores == scores, scores, float("inf"))
    largest = tl.max(scores, 1, keep_dims=True)

    chosen = tl.full((ROWS, CHOICES), 0, tl.int32)
    chosen_scores = tl.full((ROWS, CHOICES), -float("inf"), tl.float32)
    for choice in range(K):
        best = tl.max(tl.where(is_free, scores, -float("inf")), 1, keep_dims=True)
        expert = tl.min(tl.where(is_free & (scores == best), ids, EXPERTS), 1, keep_dims=True)
        is_free &= ids != expert
        chosen = tl.where(choices == choice, expert, chosen)
        chosen_scores = tl.where(choices == choice, best, chosen_scores)

    shares = tl.exp(chosen_scores - largest)
    total = pairwise_sum(shares) if NORMALIZE else pairwise_sum(tl.exp(scores - largest))
    mask = (rows < num_rows) & (choices < K)
    tl.store(experts + rows * K + choices, chosen, mask)
    tl.store(weights + rows * K + choices, shares / total[:, None], mask)


@triton.jit(do_not_specialize=["num_pairs", "num_experts"])
def sort_pairs_kernel(
    experts, pairs, starts, num_pairs, num_experts, EXPERTS: tl.constexpr, PAIRS: tl.constexpr
):
    """A counting sort. Each program reads all pairs twice, and places those of its own experts."""
    own = tl.program_id(0) * EXPERTS + tl.arange(0, EXPERTS)[:, None]
    lanes = tl.arange(0, PAIRS)[None, :]
    lower = tl.full((EXPERTS, PAIRS), 0, tl.int32)
    for first in range(0, num_pairs, PAIRS):
        ids = tl.load(experts + first + lanes, first + lanes < num_pairs, other=num_experts)
        lower += (ids < own).to(tl.int32)
    place = tl.sum(lower, 1, keep_dims=True)
    tl.store(starts + own, place, own <= num_experts)
    for first in range(0, num_pairs, PAIRS):
        is_own = tl.load(experts + first + lanes, first + lanes < num_pairs, other=-1) == own
        counts = is_own.to(tl.int32)
        tl.store(pairs + place + tl.cumsum(counts, 1) - 1, first + lanes, is_own)
        place += tl.sum(counts, 1, keep_dims=True)


def route(logits: Tensor, k: int, normalize: bool, tile: Tile, sort: Tile) -> SortedRouting:
    num_rows, num_experts = logits.shape
    experts = logits.new_empty((num_rows, k), dtype=torch.int32)
    weights = logits.new_empty((num_rows, k))
    route_kernel[(cdiv(num_rows, tile.rows),)](
        logits, experts, weights, num_rows, NUM_EXPERTS=num_experts, K=k, NORMALIZE=normalize,
        ROWS=tile.rows, EXPERTS=block_size_for(num_experts), CHOICES=block_size_for(k),
        **tile.options,
    )  # fmt: skip
    pairs, starts = experts.new_empty(num_rows * k), experts.new_empty(num_experts + 1)
    sort_pairs_kernel[(cdiv(len(starts), sort.rows),)](
        experts, pairs, starts, len(pairs), num_experts,
        EXPERTS=sort.rows, PAIRS=sort.columns, **sort.options,
    )  # fmt: skip
    return SortedRouting(experts, weights, pairs, starts)
