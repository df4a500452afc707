"""Gated DeltaNet: a mixer that keeps a state of fixed size, and no keys and values."""

from dataclasses import replace

from torch import Tensor

from mmserve.config import ConfigError, DecoderConfig, DeltaNetConfig
from mmserve.distributed.ranks import Ranks
from mmserve.kernels.interface import AttentionMetadata, CacheGroups, DeltaNetWeights, StateCache
from mmserve.layers.linear import Linear
from mmserve.layers.projection import Projection
from mmserve.loading.loader import Loader
from mmserve.loading.parts import Part


def shard_delta_net(config: DeltaNetConfig, ranks: Ranks) -> DeltaNetConfig:
    """A rank has whole key heads, each with the value heads that use it."""
    if ranks.size > config.num_key_heads:
        heads = f"{config.num_key_heads} key heads of Gated DeltaNet"
        raise ConfigError(f"{heads} cannot be spread over {ranks.size} ranks")
    count = ranks.split(config.num_key_heads)[ranks.rank]
    group = config.num_value_heads // config.num_key_heads
    return replace(config, num_key_heads=count, num_value_heads=count * group)


class DeltaNet:
    def __init__(self, loader: Loader, config: DecoderConfig, prefix: str) -> None:
        assert config.delta_net
        self._kernels, self._ranks, sizes = loader.kernels, loader.ranks, config.delta_net
        key_heads = loader.ranks.split(sizes.num_key_heads)
        group = sizes.num_value_heads // sizes.num_key_heads
        self._shard_sizes = [count * group * sizes.value_dim for count in key_heads]

        def shard(width: int) -> slice:
            """This rank's part of features that have `width` for each key head."""
            return loader.ranks.shard([count * width for count in key_heads])

        heads, values = shard(group), shard(group * sizes.value_dim)
        channels, key_width = range(sizes.conv_width), sizes.num_key_heads * sizes.key_dim
        keys = shard(sizes.key_dim)
        qkv = [*channels[keys], *channels[key_width:][keys], *channels[2 * key_width :][values]]
        hidden, num_gates = (config.hidden_size,), sizes.num_value_heads
        parts = [
            Part(f"{prefix}.in_proj_qkv", sizes.conv_width, hidden, qkv),
            Part(f"{prefix}.in_proj_z", sizes.output_width, hidden, values),
            Part(f"{prefix}.in_proj_b", num_gates, hidden, heads, is_sensitive=True),
            Part(f"{prefix}.in_proj_a", num_gates, hidden, heads, is_sensitive=True),
        ]
        self.input = Projection(loader, parts)
        self.output = Linear(loader, f"{prefix}.out_proj", config.hidden_size, sizes.output_width)

        get = loader.weights.get
        conv = get(f"{prefix}.conv1d.weight", sizes.conv_width, 1, sizes.conv_size)
        a_log, dt_bias = (get(f"{prefix}.{x}", sizes.num_value_heads) for x in ("A_log", "dt_bias"))
        self._weights = DeltaNetWeights(
            conv=loader.hold(f"{prefix}.conv1d", conv[qkv, 0].T),
            a_log=loader.hold(f"{prefix}.A_log", a_log[heads]),
            dt_bias=loader.hold(f"{prefix}.dt_bias", dt_bias[heads]),
            norm=loader.norm(f"{prefix}.norm", sizes.value_dim),  # This one is not zero-centred.
            eps=config.rms_norm_eps,
        )

    def __call__(
        self, x: Tensor, caches: CacheGroups, layer: int, metadata: AttentionMetadata
    ) -> Tensor:
        assert caches.states and metadata.state_slots is not None
        x = self.input(x, metadata.adapter_slots)
        x = self._kernels.delta_net(
            x, self._weights, caches.states, layer, metadata.attention, metadata.state_slots
        )
        return self.output(self._ranks.gather(x, self._shard_sizes), metadata.adapter_slots)

    def replay(self, states: StateCache, layer: int, state_slots: Tensor) -> None:
        self._kernels.replay_delta_net(self._weights, states, layer, state_slots)
