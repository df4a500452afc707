"""Times Gated DeltaNet: decoding beside the bandwidth floor, and prefill beside its own matmuls."""

import torch

from mmserve.check import reference
from mmserve.check.compare import require_close, require_same_bits
from mmserve.check.pool import normal
from mmserve.check.random_weights import random_weight
from mmserve.check.report import Report
from mmserve.check.results import FLOOR, OURS
from mmserve.check.scale import LOADS, SCALES
from mmserve.check.shapes import matrix_shapes, state_traffic
from mmserve.check.state_pool import Chunk, StatePool
from mmserve.check.stopwatch import num_copies, seconds_each
from mmserve.config import DecoderConfig, DeltaNetConfig
from mmserve.kernels.interface import Kernels

_CHECKED_ROWS = 8
_CALLS = 4  # in one graph, so that the graph's own launch does not count for a short kernel


def time_recurrence(
    report: Report, kernels: Kernels, config: DecoderConfig, bandwidth: float
) -> None:
    assert config.delta_net
    for load in LOADS:
        name, floor = "recurrence, decoding", load * state_traffic(config.delta_net) / bandwidth
        report.time(name, load, OURS, _decoding, kernels, config.delta_net, load)
        report.time(name, load, FLOOR, float, floor)
    for length in SCALES[kernels.device.type].prefill_tokens:
        name = f"recurrence, {length} tokens"
        report.time(name, 1, OURS, _prefill, kernels, config.delta_net, length)
        report.time(name, 1, "the layer's two matmuls", _projections, kernels, config, length)


def _decoding(kernels: Kernels, config: DeltaNetConfig, load: int) -> float:
    layers = num_copies(kernels.device, load * config.state_bytes)
    pool = StatePool(kernels, config, slots=load, layers=layers)
    pool.states.recurrent.zero_()
    pool.states.conv.zero_()
    x, batch, slots = pool.batch([Chunk(pool.inputs(1), 1, read=i, write=i) for i in range(load)])

    def step(layer: int) -> torch.Tensor:
        return kernels.delta_net(x, pool.weights, pool.states, layer, batch, slots)

    # Time it only if its result is right. The second step reads what the first one wrote.
    results = torch.cat([step(0)[-1:], step(0)[-1:]])
    require_close(results, reference.delta_net(x[[-1, -1]], pool.weights, config))
    return seconds_each(kernels.device, step, range(layers))


def _prefill(kernels: Kernels, config: DeltaNetConfig, length: int) -> float:
    pool = StatePool(kernels, config, slots=2)
    x = pool.inputs(length)
    (result,) = pool.run(Chunk(x, snapshots={length - 2: 1}))
    first = slice(_CHECKED_ROWS)
    require_close(result[first], reference.delta_net(x[first], pool.weights, config))
    (decoded,) = pool.run(Chunk(x[-1:], length - 1, read=1))
    require_same_bits(result[-1:], decoded, "between the last row and its decoding")
    x, batch, slots = pool.batch([Chunk(x, write=0)])
    return seconds_each(
        kernels.device,
        lambda _: kernels.delta_net(x, pool.weights, pool.states, pool.layer, batch, slots),
        range(_CALLS),
    )


def _projections(kernels: Kernels, config: DecoderConfig, length: int) -> float:
    shapes = [matrix_shapes(config)[name] for name in ("recurrent in", "recurrent out")]
    pairs = [
        (normal(kernels, length, shape[1]), kernels.pack(random_weight(kernels, *shape)))
        for shape in shapes
    ]
    return len(pairs) * seconds_each(kernels.device, lambda pair: kernels.linear(*pair), pairs)
