"""Reads a layer's experts from any of the three layouts that checkpoints have."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from mmserve.config import ConfigError, MoeConfig
from mmserve.kernels.quantized import (
    QuantizedWeight,
    Weight,
    combine_weights,
    map_weight,
    scheme_of,
)
from mmserve.loading.weights import Weights


class ExpertWeights:
    """Gives [experts, out, in] weights. They are stored like that, as [experts, in, out], or as
    three linear layers for each expert.
    """

    def __init__(self, weights: Weights, prefix: str, config: MoeConfig, hidden_size: int) -> None:
        self._weights, self._prefix, self._count = weights, prefix, config.num_experts
        self._inner, self._hidden = inner, hidden = config.intermediate_size, hidden_size
        # Only the shapes show a transposed layout. One of the two may be square, but not both.
        shapes = [weights.stored_shape(f"{prefix}.{x}_proj") for x in ("gate_up", "down")]
        transposed = [(self._count, hidden, 2 * inner), (self._count, inner, hidden)]
        self._is_transposed = shapes == transposed
        self._is_separate = weights.has_layer(f"{prefix}.0.gate_proj") or (
            weights.quantization is not None and not any(shapes)  # as random weights are made
        )

    def gate_up(self, shard: slice) -> Weight:
        """These output features of each gate, and then the same of each up projection."""
        if self._is_separate:
            halves = [self._stacked(f"{x}_proj", self._inner, self._hidden) for x in ("gate", "up")]
        else:
            both = self._fused("gate_up_proj", 2 * self._inner, self._hidden)
            halves = [
                _outputs(both, half) for half in (slice(self._inner), slice(self._inner, None))
            ]
        return self._combine(partial(torch.cat, dim=1), [_outputs(half, shard) for half in halves])

    def down(self, shard: slice) -> Weight:
        read = self._stacked if self._is_separate else self._fused
        return _outputs(read("down_proj", self._hidden, self._inner), shard)

    def _stacked(self, name: str, out: int, width: int) -> Weight:
        layers = (f"{self._prefix}.{expert}.{name}" for expert in range(self._count))
        first = self._weights.linear(next(layers), out, width)
        if (first.codes if isinstance(first, QuantizedWeight) else first).is_meta:
            # A plan would take minutes to go through every expert.
            return map_weight(lambda tensor: tensor.expand(self._count, -1, -1), first)
        others = [self._weights.linear(layer, out, width) for layer in layers]
        return self._combine(torch.stack, [first, *others])

    def _fused(self, name: str, out: int, width: int) -> Weight:
        shape = self._count, out, width
        return self._weights.fused_experts(f"{self._prefix}.{name}", shape, self._is_transposed)

    def _combine(self, function: Callable[[list[Tensor]], Tensor], parts: list[Weight]) -> Weight:
        if len({scheme_of(part) for part in parts}) > 1:
            raise ConfigError(
                f"{self._prefix} mixes ways of quantising within one matmul, which is not supported"
            )
        return combine_weights(function, parts)


def _outputs(weight: Weight, shard: slice) -> Weight:
    return map_weight(lambda tensor: tensor[:, shard], weight)
