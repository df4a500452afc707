"""The dense feed-forward part of a layer: a SwiGLU."""

from torch import Tensor

from mmserve.config import DecoderConfig
from mmserve.layers.linear import Linear, RowParallelLinear
from mmserve.loading.loader import Loader


class Mlp:
    def __init__(self, loader: Loader, config: DecoderConfig, prefix: str) -> None:
        self._kernels, self._ranks = loader.kernels, loader.ranks
        hidden, inner, bias = config.hidden_size, config.intermediate_size, config.mlp_bias
        self.down: Linear | RowParallelLinear
        if RowParallelLinear.is_cheaper(loader, hidden, inner):
            self.down = RowParallelLinear(loader, f"{prefix}.down_proj", hidden, inner, bias)
            self._shard_sizes = self.down.input_shard_sizes
        else:
            self.down = Linear(loader, f"{prefix}.down_proj", hidden, inner, bias)
            self._shard_sizes = loader.ranks.split(inner)
        part = inner, loader.ranks.shard(self._shard_sizes)
        parts = {f"{prefix}.gate_proj": part, f"{prefix}.up_proj": part}
        self.gate_up = loader.matrix(parts, hidden, bias)

    def __call__(self, x: Tensor) -> Tensor:
        gated = self._kernels.linear_silu_mul(x, self.gate_up)
        if isinstance(self.down, Linear):
            gated = self._ranks.gather(gated, self._shard_sizes)
        return self.down(gated)
