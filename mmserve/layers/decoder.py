"""The decoder of every family: Llama's, with optional biases, QK-norm and deepstack."""

from collections.abc import Sequence
from itertools import pairwise
from typing import cast

from torch import Tensor

from mmserve.config import DecoderConfig
from mmserve.kernels.interface import AttentionMetadata, FusesLayers, KVCache, LayerWeights
from mmserve.layers.attention import Attention
from mmserve.layers.linear import Embedding, Linear
from mmserve.layers.mlp import Mlp
from mmserve.loading.loader import Loader

FINAL_STATE = -1  # the tap after the final norm


class Layer:
    def __init__(self, loader: Loader, config: DecoderConfig, prefix: str) -> None:
        self._kernels, self._eps, hidden = loader.kernels, config.rms_norm_eps, config.hidden_size
        self.attention_norm = loader.norm(f"{prefix}.input_layernorm", hidden)
        self.attention = Attention(loader, config, f"{prefix}.self_attn", hidden)
        self.mlp_norm = loader.norm(f"{prefix}.post_attention_layernorm", hidden)
        self.mlp = Mlp(loader, config, f"{prefix}.mlp")

    def __call__(
        self, residual: Tensor, x: Tensor, cache: KVCache, index: int, at: AttentionMetadata
    ) -> Tensor:
        """x is what the layer before has yet to add to `residual`, and so is the result."""
        x = self._kernels.add_rms_norm(residual, x, self.attention_norm, self._eps)
        x = self.attention(x, cache, index, at)
        return self.mlp(self._kernels.add_rms_norm(residual, x, self.mlp_norm, self._eps))

    def weights(self) -> LayerWeights:
        attention, mlp = self.attention, self.mlp
        norms = self.attention_norm, attention.qk_norm, self.mlp_norm
        matrices = attention.qkv, attention.output.matrix, mlp.gate_up, mlp.down.matrix
        return LayerWeights(*norms, *matrices)


class Decoder:
    def __init__(self, loader: Loader, config: DecoderConfig) -> None:
        self.config, self._kernels = config, loader.kernels
        vocab, hidden = config.vocab_size, config.hidden_size
        self.embed = Embedding(loader, vocab, hidden)
        self._layers = [Layer(loader, config, f"layers.{i}") for i in range(config.num_layers)]
        self._norm = loader.norm("norm", hidden)
        lm_head = "embed_tokens" if config.tie_word_embeddings else "lm_head"
        self.lm_head = Linear(loader, lm_head, vocab, hidden)
        attention = self._layers[0].attention
        self.num_heads, self.num_kv_heads = attention.num_heads, attention.num_kv_heads
        self._fused = None
        if isinstance(self._kernels, FusesLayers) and loader.ranks.size == 1:  # nothing to gather
            self._fused = self._kernels.fuse_layers([layer.weights() for layer in self._layers])

    def forward(
        self,
        embeddings: Tensor,
        cache: KVCache,
        at: AttentionMetadata,
        deepstack: Sequence[Tensor] = (),
        aux_hidden_layers: Sequence[int] = (),
    ) -> tuple[Tensor, list[Tensor]]:
        """Return the state after the final norm, and a draft head's features.

        deepstack[i] is added after layer i. Tap i is the residual stream after i layers.
        """
        features, count = {}, len(self._layers)
        residual, x = embeddings.new_zeros(embeddings.shape), embeddings
        starts = [i for i in range(count) if i <= len(deepstack) or i in aux_hidden_layers]
        for first, end in pairwise([*starts, count]):
            if first in aux_hidden_layers:
                features[first] = residual + x
            x = self._run_layers(range(first, end), residual, x, cache, at)
            if first < len(deepstack):
                x += deepstack[first]
        final = self._kernels.add_rms_norm(residual, x, self._norm, self.config.rms_norm_eps)
        features |= {count: residual, FINAL_STATE: final}
        return final, [features[tap] for tap in aux_hidden_layers]

    def _run_layers(
        self, layers: range, residual: Tensor, x: Tensor, cache: KVCache, at: AttentionMetadata
    ) -> Tensor:
        if self._fused:
            kernels, eps = cast(FusesLayers, self._kernels), self.config.rms_norm_eps
            return kernels.run_layers(self._fused, layers, eps, residual, x, cache, at)
        for i in layers:
            x = self._layers[i](residual, x, cache, i, at)
        return x
