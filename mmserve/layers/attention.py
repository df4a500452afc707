"""Grouped-query attention over the paged KV cache."""

import torch
from torch import Tensor

from mmserve.config import DecoderConfig
from mmserve.kernels.interface import AttentionMetadata, KVCache
from mmserve.layers.linear import Linear
from mmserve.loading.loader import Loader


class Attention:
    def __init__(self, loader: Loader, config: DecoderConfig, prefix: str, width: int) -> None:
        self._kernels, self._ranks, self._eps = loader.kernels, loader.ranks, config.rms_norm_eps
        dim = config.head_dim
        heads, kv_heads = loader.ranks.split_heads(config)
        self.num_kv_heads = kv_heads.stop - kv_heads.start  # on this rank
        self._shard_sizes = [count * dim for count in heads]
        q = config.num_heads * dim, loader.ranks.shard(self._shard_sizes)
        kv = config.num_kv_heads * dim, slice(kv_heads.start * dim, kv_heads.stop * dim)
        parts = {f"{prefix}.q_proj": q, f"{prefix}.k_proj": kv, f"{prefix}.v_proj": kv}
        self.qkv = loader.matrix(parts, width, config.qkv_bias)
        self.output = Linear(
            loader, f"{prefix}.o_proj", config.hidden_size, q[0], config.output_bias
        )
        self.qk_norm = None
        if config.qk_norm:
            self.qk_norm = torch.stack([loader.norm(f"{prefix}.{x}_norm", dim) for x in "qk"])

    def store(
        self, x: Tensor, cache: KVCache, layer: int, cos_sin: Tensor, slots: Tensor
    ) -> Tensor:
        """Write the tokens' keys and values to the cache, and return their queries."""
        qkv = self._kernels.linear(x, self.qkv)
        return self._kernels.rotate_and_store(
            qkv, cos_sin, self.qk_norm, self._eps, cache, layer, slots
        )

    def __call__(
        self, x: Tensor, cache: KVCache, layer: int, metadata: AttentionMetadata
    ) -> Tensor:
        q = self.store(x, cache, layer, metadata.cos_sin, metadata.slots)
        attended = self._kernels.attention(q, cache, layer, metadata.attention)
        return self.output(self._ranks.gather(attended, self._shard_sizes))
