"""Reads a layer's experts from any of the three layouts that checkpoints have."""

from torch import Tensor, cat, stack

from mmserve.config import MoeConfig
from mmserve.loading.weights import Weights


class ExpertWeights:
    """Gives [experts, out, in] weights. They are stored like that, as [experts, in, out], or as
    three linear layers for each expert.
    """

    def __init__(self, weights: Weights, prefix: str, config: MoeConfig, hidden_size: int) -> None:
        self._weights, self._prefix, self._count = weights, prefix, config.num_experts
        self._inner, self._hidden = inner, hidden = config.intermediate_size, hidden_size
        self._is_separate = weights.stored_shape(f"{prefix}.0.gate_proj.weight") is not None
        # Only the shapes show a transposed layout. One of the two may be square, but not both.
        shapes = [weights.stored_shape(f"{prefix}.{x}_proj") for x in ("gate_up", "down")]
        transposed = [(self._count, hidden, 2 * inner), (self._count, inner, hidden)]
        self._is_transposed = shapes == transposed

    def gate_up(self, shard: slice) -> Tensor:
        """These output features of each gate, and then the same of each up projection."""
        if self._is_separate:
            halves = [self._stacked(f"{x}_proj", self._inner, self._hidden) for x in ("gate", "up")]
        else:
            halves = list(self._fused("gate_up_proj", 2 * self._inner, self._hidden).chunk(2, 1))
        return cat([half[:, shard] for half in halves], dim=1)

    def down(self, shard: slice) -> Tensor:
        read = self._stacked if self._is_separate else self._fused
        return read("down_proj", self._hidden, self._inner)[:, shard]

    def _stacked(self, name: str, out: int, width: int) -> Tensor:
        names = (f"{self._prefix}.{expert}.{name}.weight" for expert in range(self._count))
        return stack([self._weights.get(name, out, width) for name in names])

    def _fused(self, name: str, out: int, width: int) -> Tensor:
        if self._is_transposed:
            return self._weights.get(f"{self._prefix}.{name}", self._count, width, out).mT
        return self._weights.get(f"{self._prefix}.{name}", self._count, out, width)
