"""Checks Gated DeltaNet and the replay of accepted drafts, at the model's shapes."""

from itertools import pairwise

import torch
from torch import Tensor

from mmserve.check import reference
from mmserve.check.compare import require_close, require_same_bits
from mmserve.check.pool import TREE, ancestry, copy_batch
from mmserve.check.report import Report
from mmserve.check.scale import LOADS, SCALES
from mmserve.check.state_pool import AcceptedPath, Chunk, StatePool
from mmserve.check.stopwatch import replayable
from mmserve.config import DeltaNetConfig
from mmserve.kernels.interface import Kernels

_REFERENCE_ROWS = 150  # float64 on the host is slow
_PATH = ancestry(TREE, len(TREE) - 1)


def check_recurrent_kernels(report: Report, kernels: Kernels, config: DeltaNetConfig) -> None:
    report.check("delta_net: prefill, decode and a tree", _mixed_step, kernels, config)
    report.check("delta_net: decoding, in a graph", _in_a_graph, kernels, config, False)
    report.check("delta_net: trees, in a graph", _in_a_graph, kernels, config, True)
    report.check("delta_net: one row in every kind of step", _bits, kernels, config)
    report.check("replay_delta_net", _replay, kernels, config)


def _after_a_prefix(pool: StatePool, slot: int, start: int, tree: bool) -> tuple[Chunk, Tensor]:
    """Prefill into `slot`. Returns a decoding step or a tree that goes on, and its result."""
    prefix, x = pool.inputs(start), pool.inputs(len(TREE) if tree else 1)
    pool.run(Chunk(prefix, write=slot))
    paths = (torch.cat([prefix, x[ancestry(TREE, node)]]) for node in range(len(x)))
    expected = [reference.delta_net(path, pool.weights, pool.config)[-1:] for path in paths]
    if tree:
        chunk = Chunk(x, start, read=slot, first_draft=slot * len(TREE), parents=TREE)
    else:
        chunk = Chunk(x, start, read=slot, write=slot)
    return chunk, torch.cat(expected)


def _mixed_step(kernels: Kernels, config: DeltaNetConfig) -> str:
    pool = StatePool(kernels, config)
    x = pool.inputs(_REFERENCE_ROWS)
    x[5, -1], x[9, -1] = 200, -200  # the last head's `a`, past where exp overflows
    cases = [
        _after_a_prefix(pool, 2, 40, tree=False),
        _after_a_prefix(pool, 1, 5, tree=True),
        (Chunk(x, write=0), reference.delta_net(x, pool.weights, config)),
    ]
    chunks, expected = zip(*cases, strict=True)
    return require_close(torch.cat(pool.run(*chunks, padding=3)), torch.cat(expected))


def _in_a_graph(kernels: Kernels, config: DeltaNetConfig, trees: bool) -> str:
    """Captured on some sequences, and replayed on others that are in other slots."""
    pool = StatePool(kernels, config, draft_rows=4 * len(TREE))
    first, _ = zip(*(_after_a_prefix(pool, slot, 1, trees) for slot in (0, 1)), strict=True)
    x, batch, slots = pool.batch(first)
    replay = replayable(
        kernels.device,
        lambda: kernels.delta_net(x, pool.weights, pool.states, pool.layer, batch, slots),
    )
    cases = [_after_a_prefix(pool, slot, start, trees) for slot, start in ((3, 6), (2, 2))]
    new_x, new_batch, new_slots = pool.batch([chunk for chunk, _ in cases])
    x.copy_(new_x)
    slots.copy_(new_slots)
    copy_batch(batch, new_batch)
    return require_close(replay(), torch.cat([expected for _, expected in cases]))


def _bits(kernels: Kernels, config: DeltaNetConfig) -> str:
    length = SCALES[kernels.device.type].rows
    most = min(max(LOADS), length - 1)
    pool, end, own = StatePool(kernels, config, slots=most + 2), most, most + 1
    x = pool.inputs(length)
    # Slot i gets the state after token i.
    (whole,) = pool.run(Chunk(x, write=end, snapshots={i: i for i in range(most)}))
    edges = {0, 1, 3, 4, 16, 17, length // 2, length - 1, length}
    for start, stop in pairwise(sorted(edges)):
        (chunk,) = pool.run(Chunk(x[start:stop], start, read=own if start else -1, write=own))
        require_same_bits(chunk, whole[start:stop], f"in the chunk from {start} to {stop}")
    require_same_bits(pool.state(own), pool.state(end), "in the state after the last chunk")
    for load in sorted({min(load, most) for load in LOADS}):
        positions = (torch.randperm(most)[:load] + 1).tolist()
        decoded = torch.cat(pool.run(*(Chunk(x[p : p + 1], p, read=p - 1) for p in positions)))
        require_same_bits(decoded, whole[positions], f"when {load} requests decode")

    # One path of the tree holds the sequence's own tokens.
    start, nodes = 20, pool.inputs(len(TREE))
    nodes[_PATH], expected = x[start : start + len(_PATH)], whole[start : start + len(_PATH)]
    tree = Chunk(nodes, start, read=start - 1, first_draft=0, parents=TREE)
    require_same_bits(pool.run(tree)[0][_PATH], expected, "in a tree")
    beside, prefill = pool.run(tree, Chunk(x[3:], 3, read=2), padding=3)
    require_same_bits(beside[_PATH], expected, "in a tree beside a prefill")
    require_same_bits(prefill, whole[3:], "in a prefill from a snapshot")
    return f"same bits in prefills, chunks, decoding and trees, up to {length} tokens"


def _replay(kernels: Kernels, config: DeltaNetConfig) -> str:
    depth = len(_PATH)
    pool = StatePool(kernels, config, slots=2 * depth + 2, draft_rows=depth * len(TREE))
    prefix, nodes, snapshot = pool.inputs(9), pool.inputs(len(TREE)), 2 * depth + 1
    # Slot n gets the state after n accepted nodes.
    plain = {len(prefix) - 1 + accepted: accepted for accepted in range(depth + 1)}
    pool.run(Chunk(torch.cat([prefix, nodes[_PATH]]), snapshots=plain))
    # Sequence i has slot depth + 1 + i, and accepts i + 1 nodes.
    slots = range(depth + 1, 2 * depth + 1)
    pool.run(*(Chunk(prefix, write=slot) for slot in slots))
    trees = [
        Chunk(nodes, len(prefix), read=slot, first_draft=i * len(TREE), parents=TREE)
        for i, slot in enumerate(slots)
    ]
    pool.run(*trees)
    require_same_bits(pool.state(slots[0]), pool.state(0), "in the state, after verification")
    paths = [
        AcceptedPath([tree.first_draft + node for node in _PATH[: i + 1]], tree.read, tree.read)
        for i, tree in enumerate(trees)
    ]
    paths[-1].snapshots = {1: snapshot}
    pool.replay(*paths)
    for accepted, slot in enumerate(slots, start=1):
        require_same_bits(pool.state(slot), pool.state(accepted), f"after {accepted} nodes")
    require_same_bits(pool.state(snapshot), pool.state(2), "in a snapshot on the path")
    return f"1 to {depth} accepted nodes leave the state that plain decoding does, to the bit"
