"""Checks `add_lora`, and the two small kernels that layers with adapters need."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from mmserve.adapter import NO_ADAPTER
from mmserve.check import reference
from mmserve.check.compare import require_close, require_independent_rows, require_same_bits
from mmserve.check.pool import int32, normal
from mmserve.check.random_weights import random_factors, random_weight
from mmserve.check.report import Report
from mmserve.check.row_kernels import REFERENCE_ROWS
from mmserve.check.scale import SCALES
from mmserve.check.shapes import matrix_shapes
from mmserve.check.stopwatch import replayable
from mmserve.config import DecoderConfig
from mmserve.kernels.interface import Kernels, LoraFactors, LoraSlots

LoraParts = Sequence[LoraFactors | None]

# Of each adapter's parts. The highest takes several of a GPU's tiles.
_RANKS = ((16, 16, 16), (1, 0, 7), (72, 33, 0))


@dataclass(frozen=True)
class LoraLayer:
    in_features: int
    part_sizes: tuple[int, ...]

    def __str__(self) -> str:
        return f"{sum(self.part_sizes)} x {self.in_features}"

    def random_adapter(self, ranks: Sequence[int]) -> LoraParts:
        pairs = zip(ranks, self.part_sizes, strict=False)
        return [random_factors(r, size, self.in_features) if r else None for r, size in pairs]

    def filled(self, kernels: Kernels, adapters: Sequence[LoraParts], max_rank: int) -> LoraSlots:
        lora = kernels.new_lora(len(adapters), max_rank, self.in_features, self.part_sizes)
        for slot, parts in enumerate(adapters):
            kernels.set_lora(lora, slot, parts)
        return lora

    def inputs(self, kernels: Kernels, rows: int) -> tuple[Tensor, Tensor]:
        """`out` and x."""
        return normal(kernels, rows, sum(self.part_sizes)), normal(kernels, rows, self.in_features)


def lora_layers(config: DecoderConfig) -> dict[str, LoraLayer]:
    """The layer with the most parts, and that with the most inputs."""
    q, kv = config.num_heads * config.head_dim, config.num_kv_heads * config.head_dim
    hidden, inner = matrix_shapes(config)["down"]
    return {"qkv": LoraLayer(hidden, (q, kv, kv)), "down": LoraLayer(inner, (hidden,))}


def check_lora_kernels(report: Report, kernels: Kernels, config: DecoderConfig) -> None:
    layers = lora_layers(config)
    for name, layer in layers.items():
        report.check(f"add_lora {name}, {layer}", _add_lora, kernels, layer)
    report.check("add_lora: new slots in a replayed graph", _replayed, kernels, layers["qkv"])
    report.check("add", _add, kernels, *matrix_shapes(config)["output"])
    report.check("concat", _concat, kernels, layers["qkv"].part_sizes)


def _add_lora(kernels: Kernels, layer: LoraLayer) -> str:
    adapters = [layer.random_adapter(ranks) for ranks in _RANKS]
    lora, rows = layer.filled(kernels, adapters, 72), SCALES[kernels.device.type].rows
    # A mixed batch, and then a prefill on one adapter.
    slots = int32(kernels, torch.randint(NO_ADAPTER, len(adapters), (rows,)))
    slots[rows // 2 :] = 0
    out, x = layer.inputs(kernels, rows)

    def run(out: Tensor, x: Tensor, slots: Tensor) -> Tensor:
        return kernels.add_lora(out, x, lora, slots)

    result, head = run(out.clone(), x, slots), slice(REFERENCE_ROWS)
    expected = reference.add_lora(out[head], x[head], adapters, layer.part_sizes, slots[head])
    closeness = require_close(result[head], expected)
    is_base = slots == NO_ADAPTER
    require_same_bits(result[is_base], out[is_base], "in rows without an adapter")
    sameness = require_independent_rows(run, out, x, slots)

    alone, is_own = layer.filled(kernels, adapters[1:2], 8), slots == 1
    moved = kernels.add_lora(out[is_own], x[is_own], alone, torch.zeros_like(slots[is_own]))
    require_same_bits(moved, result[is_own], "in another slot, with a lower max_rank")
    return f"{closeness}; {sameness}"


def _replayed(kernels: Kernels, layer: LoraLayer) -> str:
    """The graph is captured with no adapter in use. Then both slots change, one of them to NaN."""
    first, adapter = (layer.random_adapter(ranks) for ranks in _RANKS[:2])
    lora, (out, x) = layer.filled(kernels, [first, first], 16), layer.inputs(kernels, 6)
    slots = int32(kernels, [NO_ADAPTER] * 6)
    replay = replayable(kernels.device, lambda: kernels.add_lora(out.clone(), x, lora, slots))
    kernels.set_lora(lora, 0, [part and part._replace(a=part.a * torch.nan) for part in first])
    kernels.set_lora(lora, 1, adapter)
    slots.copy_(int32(kernels, [1, NO_ADAPTER, 1, 0, 1, NO_ADAPTER]))
    x[4:] = torch.nan
    expected = reference.add_lora(out, x, [first, adapter], layer.part_sizes, slots)
    sound_rows = [0, 1, 2, 5]
    return f"{require_close(replay()[sound_rows], expected[sound_rows])}; NaN stays in its rows"


def _add(kernels: Kernels, out_features: int, in_features: int) -> str:
    rows = SCALES[kernels.device.type].rows
    matrix = kernels.pack(random_weight(kernels, out_features, in_features))
    residual, x = normal(kernels, rows, out_features), normal(kernels, rows, in_features)
    addend = kernels.linear(x, matrix)
    total = kernels.add(residual.clone(), addend)
    expected = reference.float64(residual) + reference.float64(addend)
    require_same_bits(total.cpu(), expected.float().to(total.dtype), "from the rounded sum")
    sameness = require_independent_rows(kernels.add, residual, addend)
    require_same_bits(total, kernels.add_linear(residual, x, matrix), "from add_linear's")
    return f"the bits of add_linear; {sameness}"


def _concat(kernels: Kernels, widths: Sequence[int]) -> str:
    parts = [normal(kernels, SCALES[kernels.device.type].rows, width) for width in (*widths, 3)]
    joined = kernels.concat(parts)
    for own, part in zip(joined.split([*widths, 3], dim=1), parts, strict=True):
        require_same_bits(own, part, "from a part's")
    return require_independent_rows(lambda *parts: kernels.concat(parts), *parts)
