"""A mixture of experts, as the feed-forward part of a layer."""

from dataclasses import replace

from torch import Tensor

from mmserve.config import DecoderConfig
from mmserve.layers.mlp import Mlp
from mmserve.layers.projection import Projection, Slots
from mmserve.loading.expert_weights import ExpertWeights
from mmserve.loading.loader import Loader
from mmserve.loading.parts import Part


class Moe:
    """Every rank holds some output columns of every expert, so each sum stays on one rank."""

    def __init__(self, loader: Loader, config: DecoderConfig, prefix: str) -> None:
        assert config.moe
        self._kernels, self._ranks, self._config = loader.kernels, loader.ranks, config.moe
        moe, hidden, ranks = config.moe, config.hidden_size, loader.ranks
        self._router = loader.router(f"{prefix}.gate", moe.num_experts, hidden)
        self._inner_sizes = ranks.split(moe.intermediate_size)
        self._hidden_sizes = ranks.split(hidden)
        weights = ExpertWeights(loader.weights, f"{prefix}.experts", moe, hidden)
        self._gate_up = loader.experts(
            f"{prefix}.experts.gate_up_proj", weights.gate_up(ranks.shard(self._inner_sizes))
        )
        self._down = loader.experts(
            f"{prefix}.experts.down_proj", weights.down(ranks.shard(self._hidden_sizes))
        )
        self._shared = None
        if width := moe.shared_intermediate_size:
            sizes = replace(config, intermediate_size=width)
            self._shared = Mlp(loader, sizes, f"{prefix}.shared_expert")
            self._shared_gate = Projection(
                replace(loader, rounding="none"),
                [Part(f"{prefix}.shared_expert_gate", 1, (hidden,))],
            )

    def __call__(self, x: Tensor, slots: Slots = None) -> Tensor:
        kernels, ranks, k = self._kernels, self._ranks, self._config.experts_per_token
        routing = kernels.route(kernels.logits(x, self._router), k, self._config.normalize)
        gated = kernels.experts_silu_mul(x, routing, self._gate_up)
        gated = ranks.gather(gated, self._inner_sizes, groups=k)
        out = ranks.gather(kernels.experts_sum(gated, routing, self._down), self._hidden_sizes)
        if not self._shared:
            return out
        return kernels.sigmoid_mul(self._shared(x, slots), self._shared_gate(x, slots), out)
