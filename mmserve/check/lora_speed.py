"""Times `add_lora` beside the matmul that it follows."""

from functools import partial

import torch

from mmserve.check import reference
from mmserve.check.compare import require_close
from mmserve.check.lora_kernels import LoraLayer, lora_layers
from mmserve.check.matmul_speed import our_seconds
from mmserve.check.pool import int32
from mmserve.check.report import Report
from mmserve.check.results import OURS
from mmserve.check.scale import LOADS, SCALES
from mmserve.check.stopwatch import num_copies, seconds_each
from mmserve.config import DecoderConfig
from mmserve.kernels.interface import Kernels

_SLOTS, _RANK = 8, 16  # the defaults of --max-loras and --max-lora-rank


def time_lora(report: Report, kernels: Kernels, config: DecoderConfig) -> None:
    prefills = SCALES[kernels.device.type].prefill_tokens
    for matrix, layer in lora_layers(config).items():
        # Decoding requests use every slot, and a prefill uses one.
        cases = [(f"add_lora {matrix}", rows, rows, _SLOTS) for rows in LOADS]
        cases += [(f"add_lora {matrix}, {rows} rows", 1, rows, 1) for rows in prefills]
        for name, requests, rows, in_use in cases:
            report.time(name, requests, OURS, _seconds, kernels, layer, rows, in_use)
            matmul = kernels, (sum(layer.part_sizes), layer.in_features), rows, max(prefills)
            report.time(name, requests, "the layer's matmul", our_seconds, *matmul, False)


def _seconds(kernels: Kernels, layer: LoraLayer, rows: int, in_use: int) -> float:
    """Every slot has a copy of one adapter, which is quick to make and no faster to run."""
    adapters = [layer.random_adapter([_RANK] * len(layer.part_sizes))] * _SLOTS
    first = layer.filled(kernels, adapters, _RANK)
    count = num_copies(kernels.device, first.a.nbytes + first.b.nbytes)
    copies = [first, *(layer.filled(kernels, adapters, _RANK) for _ in range(count - 1))]
    (out, x), slots = layer.inputs(kernels, rows), int32(kernels, torch.arange(rows) % in_use)

    ends = [0, -1]
    expected = reference.add_lora(out[ends], x[ends], adapters, layer.part_sizes, slots[ends])
    require_close(kernels.add_lora(out, x, first, slots)[ends], expected)
    return seconds_each(kernels.device, partial(kernels.add_lora, out, x, slots=slots), copies)
