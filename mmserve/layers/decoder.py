"""The decoder of every family: Llama's, with optional biases, QK-norm and deepstack."""

from collections.abc import Sequence
from itertools import pairwise
from typing import cast

from torch import Tensor

from mmserve.config import DecoderConfig
from mmserve.kernels.interface import AttentionMetadata, FusesLayers, KVCache, LayerWeights
from mmserve.layers.attention import Attention
from mmserve.layers.decoder_layer import DecoderLayer, LayerFactory, dense_layer
from mmserve.layers.linear import Embedding, Linear
from mmserve.layers.mlp import Mlp
from mmserve.loading.loader import Loader

FINAL_STATE = -1  # the tap after the final norm


def _weights(layer: DecoderLayer) -> LayerWeights:
    attention, mlp = cast(Attention, layer.mixer), cast(Mlp, layer.feed_forward)
    norms = layer.mixer_norm, attention.qk_norm, layer.feed_forward_norm
    matrices = attention.qkv, attention.output.matrix, mlp.gate_up, mlp.down.matrix
    return LayerWeights(*norms, *matrices)


class Decoder:
    def __init__(
        self, loader: Loader, config: DecoderConfig, make_layer: LayerFactory = dense_layer
    ) -> None:
        self.config, self._kernels = config, loader.kernels
        vocab, hidden = config.vocab_size, config.hidden_size
        self.embed = Embedding(loader, vocab, hidden)
        self._layers = [make_layer(loader, config, i) for i in range(config.num_layers)]
        self._norm = loader.norm("norm", hidden)
        lm_head = "embed_tokens" if config.tie_word_embeddings else "lm_head"
        self.lm_head = Linear(loader, lm_head, vocab, hidden)
        heads, kv_heads = loader.ranks.split_heads(config)
        self.num_heads, self.num_kv_heads = heads[loader.ranks.rank], kv_heads.stop - kv_heads.start
        self._fused = None
        fuses = isinstance(self._kernels, FusesLayers) and make_layer is dense_layer
        if fuses and loader.ranks.size == 1:  # nothing to gather
            weights = [_weights(layer) for layer in self._layers]
            self._fused = cast(FusesLayers, self._kernels).fuse_layers(weights)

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
