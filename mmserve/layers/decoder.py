"""The language model of every family: embeddings, a stack of layers, a norm and the LM head."""

import copy
from collections.abc import Sequence
from itertools import pairwise
from typing import cast

from torch import Tensor

from mmserve.config import DecoderConfig
from mmserve.kernels.interface import (
    AttentionMetadata,
    CacheGroups,
    LayerShape,
    RecordsLayers,
    StateCache,
)
from mmserve.layers.decoder_layer import LayerFactory, standard_layer
from mmserve.layers.delta_net import DeltaNet, shard_delta_net
from mmserve.layers.linear import Embedding, Linear
from mmserve.loading.loader import Loader

FINAL_STATE = -1  # in `aux_hidden_layers`, the hidden state after the final norm


def layer_recorder(loader: Loader) -> RecordsLayers | None:
    """Several ranks run eagerly, since their layers call torch's collectives between kernels."""
    kernels = loader.kernels
    return kernels if isinstance(kernels, RecordsLayers) and loader.ranks.size == 1 else None


class Decoder:
    def __init__(
        self, loader: Loader, config: DecoderConfig, make_layer: LayerFactory = standard_layer
    ) -> None:
        self.config, self._kernels = config, loader.kernels
        vocab, hidden = config.vocab_size, config.hidden_size
        # These three count the heads on this rank.
        heads, kv_heads = loader.ranks.split_heads(config)
        self.num_heads, self.num_kv_heads = heads[loader.ranks.rank], kv_heads.stop - kv_heads.start
        self.delta_net = config.delta_net and shard_delta_net(config.delta_net, loader.ranks)
        self.embed = Embedding(loader, vocab, hidden)
        self._layers = [make_layer(loader, config, i) for i in range(config.num_layers)]
        self._norm = loader.norm("norm", hidden, config.zero_centered_norms)
        lm_head = "embed_tokens" if config.tie_word_embeddings else "lm_head"
        self.lm_head = Linear(loader.for_heads(), lm_head, vocab, hidden)
        self.tape = None
        if recorder := layer_recorder(loader):
            head_shape = self.num_kv_heads, config.head_dim, config.rope.rotary_dim
            shape = LayerShape(hidden, *head_shape, self.delta_net)
            self.tape = recorder.record_layers(self._layers, shape)

    def eager(self) -> "Decoder":
        """A decoder on the same weights that runs its layers in Python, for tests and debugging."""
        decoder = copy.copy(self)
        decoder.tape = None
        return decoder

    def forward(
        self,
        embeddings: Tensor,
        caches: CacheGroups,
        metadata: AttentionMetadata,
        deepstack: Sequence[Tensor] = (),
        aux_hidden_layers: Sequence[int] = (),
    ) -> tuple[Tensor, list[Tensor]]:
        """Return the hidden state after the final norm, and those that a draft head reads.

        deepstack[i] is added to the output of layer i. An entry i of `aux_hidden_layers` asks for
        the residual stream after i layers.
        """
        aux_states, count = {}, len(self._layers)
        residual, x = embeddings.new_zeros(embeddings.shape), embeddings
        # Layers run in unbroken ranges between the points where something is added or read.
        starts = [i for i in range(count) if i <= len(deepstack) or i in aux_hidden_layers]
        for first, end in pairwise([*starts, count]):
            if first in aux_hidden_layers:
                aux_states[first] = residual + x
            x = self._run_layers(range(first, end), residual, x, caches, metadata)
            if first < len(deepstack):
                x += deepstack[first]
        final = self._kernels.add_rms_norm(residual, x, self._norm, self.config.rms_norm_eps)
        aux_states |= {count: residual, FINAL_STATE: final}
        return final, [aux_states[layer] for layer in aux_hidden_layers]

    def replay_drafts(self, states: StateCache, state_slots: Tensor) -> None:
        """Advance the recurrent layers' states over the drafts that were accepted."""
        for layer in self._layers:
            if isinstance(layer.mixer, DeltaNet):
                layer.mixer.replay(states, layer.cache_index, state_slots)

    def _run_layers(
        self,
        layers: range,
        residual: Tensor,
        x: Tensor,
        caches: CacheGroups,
        metadata: AttentionMetadata,
    ) -> Tensor:
        if self.tape is not None:
            kernels = cast(RecordsLayers, self._kernels)
            return kernels.run_layers(self.tape, layers, residual, x, caches, metadata)
        for index in layers:
            x = self._layers[index](residual, x, caches, metadata)
        return x
