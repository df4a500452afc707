"""Grouped-query attention over the paged KV cache."""

import torch
from torch import Tensor

from mmserve.config import DecoderConfig
from mmserve.kernels.interface import AttentionMetadata, CacheGroups, KVCache
from mmserve.layers.linear import Linear
from mmserve.loading.loader import Loader, Shard


class Attention:
    def __init__(self, loader: Loader, config: DecoderConfig, prefix: str, width: int) -> None:
        self._kernels, self._ranks, self._eps = loader.kernels, loader.ranks, config.rms_norm_eps
        dim = config.head_dim
        heads, kv_heads = loader.ranks.split_heads(config)
        self.num_kv_heads = kv_heads.stop - kv_heads.start  # on this rank
        self._shard_sizes = [count * dim for count in heads]
        q_name, q_width = f"{prefix}.q_proj", config.num_heads * dim
        q_shard = loader.ranks.shard(self._shard_sizes)
        q: tuple[int, Shard] = q_width, q_shard
        self.gate = None
        if config.output_gate:  # In q_proj, each head's query is followed by its gate.
            queries = [i + i // dim * dim for i in range(q_width)[q_shard]]
            q, gates = (2 * q_width, queries), (2 * q_width, [i + dim for i in queries])
            self.gate = loader.matrix({q_name: gates}, width, config.qkv_bias)
        kv = config.num_kv_heads * dim, slice(kv_heads.start * dim, kv_heads.stop * dim)
        parts = {q_name: q, f"{prefix}.k_proj": kv, f"{prefix}.v_proj": kv}
        self.qkv = loader.matrix(parts, width, config.qkv_bias)
        self.output = Linear(
            loader, f"{prefix}.o_proj", config.hidden_size, q_width, config.output_bias
        )
        self.qk_norm = None
        if config.qk_norm:
            norms = [
                loader.norm(f"{prefix}.{x}_norm", dim, config.zero_centered_norms) for x in "qk"
            ]
            self.qk_norm = torch.stack(norms)

    def store(
        self, x: Tensor, cache: KVCache, layer: int, cos_sin: Tensor, slots: Tensor
    ) -> Tensor:
        """Write the tokens' keys and values to the cache, and return their queries."""
        qkv = self._kernels.linear(x, self.qkv)
        return self._kernels.rotate_and_store(
            qkv, cos_sin, self.qk_norm, self._eps, cache, layer, slots
        )

    def __call__(
        self, x: Tensor, caches: CacheGroups, layer: int, metadata: AttentionMetadata
    ) -> Tensor:
        kernels = self._kernels
        q = self.store(x, caches.kv, layer, metadata.cos_sin, metadata.slots)
        attended = kernels.attention(q, caches.kv, layer, metadata.attention)
        if self.gate:
            attended = kernels.sigmoid_mul(attended, kernels.linear(x, self.gate))
        return self.output(self._ranks.gather(attended, self._shard_sizes))
