"""The dense feed-forward part of a layer: a SwiGLU."""

from torch import Tensor

from mmserve.config import DecoderConfig
from mmserve.layers.linear import Linear, RowParallelLinear
from mmserve.layers.projection import Projection, Slots
from mmserve.loading.loader import Loader
from mmserve.loading.parts import Part


class Mlp:
    def __init__(self, loader: Loader, config: DecoderConfig, prefix: str) -> None:
        self._ranks = loader.ranks
        hidden, inner, bias = config.hidden_size, config.intermediate_size, config.mlp_bias
        self.down: Linear | RowParallelLinear
        if RowParallelLinear.is_cheaper(loader, hidden, inner):
            self.down = RowParallelLinear(loader, f"{prefix}.down_proj", hidden, inner, bias)
            self._shard_sizes = self.down.input_shard_sizes
        else:
            self.down = Linear(loader, f"{prefix}.down_proj", hidden, inner, bias)
            self._shard_sizes = loader.ranks.split(inner)
        shard = loader.ranks.shard(self._shard_sizes)
        parts = [Part(f"{prefix}.{x}_proj", inner, (hidden,), shard) for x in ("gate", "up")]
        self.gate_up = Projection(loader, parts, bias)

    def __call__(self, x: Tensor, slots: Slots = None) -> Tensor:
        gated = self.gate_up.silu_mul(x, slots)
        if isinstance(self.down, RowParallelLinear):
            return self.down(gated)
        return self.down(self._ranks.gather(gated, self._shard_sizes), slots)
