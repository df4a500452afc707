"""Grouped-query attention over the paged KV cache."""

from dataclasses import replace

from torch import Tensor

from mmserve.config import DecoderConfig
from mmserve.kernels.interface import AttentionMetadata, CacheGroups, KVCache
from mmserve.layers.linear import Linear
from mmserve.layers.projection import Projection, Slots
from mmserve.loading.loader import Loader
from mmserve.loading.parts import Part


class Attention:
    def __init__(self, loader: Loader, config: DecoderConfig, prefix: str, width: int) -> None:
        self._kernels, self._ranks, self._eps = loader.kernels, loader.ranks, config.rms_norm_eps
        dim = config.head_dim
        heads, kv_heads = loader.ranks.split_heads(config)
        self.num_kv_heads = kv_heads.stop - kv_heads.start  # on this rank
        self._shard_sizes = [count * dim for count in heads]
        q_name, q_width = f"{prefix}.q_proj", config.num_heads * dim
        q_shard = loader.ranks.shard(self._shard_sizes)
        q, self.gate = Part(q_name, q_width, (width,), q_shard), None
        if config.output_gate:  # In q_proj, each head's query is followed by its gate.
            queries = [i + i // dim * dim for i in range(q_width)[q_shard]]
            q = Part(q_name, 2 * q_width, (width,), queries)
            gates = Part(q_name, 2 * q_width, (width,), [i + dim for i in queries])
            self.gate = Projection(loader, [gates], config.qkv_bias)
        kv_shard = slice(kv_heads.start * dim, kv_heads.stop * dim)
        k, v = (
            Part(f"{prefix}.{x}_proj", config.num_kv_heads * dim, (width,), kv_shard) for x in "kv"
        )
        self.qkv = Projection(loader, [q, k, replace(v, is_sensitive=True)], config.qkv_bias)
        self.output = Linear(
            loader, f"{prefix}.o_proj", config.hidden_size, q_width, config.output_bias
        )
        self.qk_norm = None
        if config.qk_norm:
            names = f"{prefix}.q_norm", f"{prefix}.k_norm"
            self.qk_norm = loader.norms(names, dim, config.zero_centered_norms)

    def store(
        self,
        x: Tensor,
        cache: KVCache,
        layer: int,
        cos_sin: Tensor,
        slots: Tensor,
        adapter_slots: Slots = None,
    ) -> Tensor:
        """Write the tokens' keys and values to the cache, and return their queries."""
        qkv = self.qkv(x, adapter_slots)
        return self._kernels.rotate_and_store(
            qkv, cos_sin, self.qk_norm, self._eps, cache, layer, slots
        )

    def __call__(
        self, x: Tensor, caches: CacheGroups, layer: int, metadata: AttentionMetadata
    ) -> Tensor:
        kernels, adapter_slots = self._kernels, metadata.adapter_slots
        q = self.store(x, caches.kv, layer, metadata.cos_sin, metadata.slots, adapter_slots)
        attended = kernels.attention(q, caches.kv, layer, metadata.attention)
        if self.gate:
            attended = kernels.sigmoid_mul(attended, self.gate(x, adapter_slots))
        return self.output(self._ranks.gather(attended, self._shard_sizes), adapter_slots)
