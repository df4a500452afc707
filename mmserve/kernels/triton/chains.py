"""How attention divides a context, and the workspace in which programs hand over their chains.

Positions are cut into splits of SPLIT keys, and split i belongs to chain i % CHAINS. Each chain is
one online softmax over its keys in position order, and the chains merge in order. So a sum follows
positions alone, and the workspace and the grid are bounded however long a context may grow.
"""

import triton
import triton.language as tl

from mmserve.kernels.triton.softmax import NO_SCORE, empty_state, merge, result


@triton.jit
def count_chains(length, SPLIT: tl.constexpr, CHAINS: tl.constexpr):
    return tl.minimum((length + SPLIT - 1) // SPLIT, CHAINS)


@triton.jit
def count_tiles(chain, end, KEYS: tl.constexpr, SPLIT: tl.constexpr, CHAINS: tl.constexpr):
    """How many of the chain's tiles start before position `end`."""
    rounds, rest = end // (SPLIT * CHAINS), end % (SPLIT * CHAINS)
    keys = rounds * SPLIT + tl.minimum(tl.maximum(rest - chain * SPLIT, 0), SPLIT)
    return (keys + KEYS - 1) // KEYS


@triton.jit
def tile_positions(chain, tile, KEYS: tl.constexpr, SPLIT: tl.constexpr, CHAINS: tl.constexpr):
    split = tile // (SPLIT // KEYS) * CHAINS + chain
    return split * SPLIT + tile % (SPLIT // KEYS) * KEYS + tl.arange(0, KEYS)


@triton.jit
def _record(workspace, pairs, chain, CHAINS: tl.constexpr, DIMS: tl.constexpr):
    """A numerator, its best score and its denominator, padded to keep the next one aligned."""
    return workspace + (pairs * CHAINS + chain) * (DIMS + 4)


@triton.jit
def store_chain(state, workspace, pairs, exists, chain, CHAINS: tl.constexpr, DIMS: tl.constexpr):
    record = _record(workspace, pairs, chain, CHAINS, DIMS)
    tl.store(record + DIMS, state[0], exists)
    tl.store(record + DIMS + 1, state[1], exists)
    tl.store(record[:, None] + tl.arange(0, DIMS)[None, :], state[2], exists[:, None])


@triton.jit(do_not_specialize=["num_pairs", "heads"], do_not_specialize_on_alignment=["lengths"])
def merge_chains_kernel(
    workspace,
    lengths,
    out,
    num_pairs,
    heads,
    HEAD_DIM: tl.constexpr,
    DIMS: tl.constexpr,
    SPLIT: tl.constexpr,
    CHAINS: tl.constexpr,
    ROWS: tl.constexpr,
    UNROLL: tl.constexpr,
):
    pairs = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    dims = tl.arange(0, DIMS)[None, :]
    num_chains = count_chains(
        tl.load(lengths + pairs // heads, pairs < num_pairs, 0), SPLIT, CHAINS
    )
    merged = empty_state(ROWS, DIMS)
    for first in range(0, tl.max(num_chains, 0), UNROLL):
        for i in tl.static_range(UNROLL):  # so that the loads wait together
            record = _record(workspace, pairs, first + i, CHAINS, DIMS)
            written = first + i < num_chains
            state = (
                tl.load(record + DIMS, written, other=NO_SCORE),
                tl.load(record + DIMS + 1, written, other=0.0),
                tl.load(record[:, None] + dims, written[:, None], other=0.0),
            )
            merged = merge(merged, state)
    mask = (pairs < num_pairs)[:, None] & (dims < HEAD_DIM)
    tl.store(out + pairs[:, None] * HEAD_DIM + dims, result(merged), mask)
