"""The forward pass of EAGLE and MTP draft heads: one decoder layer over a state and a token."""

from abc import ABC, abstractmethod
from functools import cached_property, reduce
from operator import or_
from typing import Any

import torch
from torch import Tensor

from mmserve.kernels.interface import (
    AttentionMetadata,
    CacheGroups,
    KVCache,
    LayerShape,
)
from mmserve.layers.attention import Attention
from mmserve.layers.decoder import Decoder, layer_recorder
from mmserve.layers.linear import Embedding, Linear
from mmserve.layers.mlp import Mlp
from mmserve.layers.moe import Moe
from mmserve.loading.loader import Loader
from mmserve.loading.stored_weights import StoredWeights
from mmserve.spec.head_files import HeadConfig, target_token_ids


class DraftHead(ABC):
    name: str

    def __init__(self, config: HeadConfig, target: Decoder, loader: Loader, prefix: str) -> None:
        """`prefix` names the head's one layer."""
        self.config, self.kernels = config, loader.kernels
        layer, hidden = config.layer, config.layer.hidden_size
        self._eps, self._embed = layer.rms_norm_eps, target.embed
        self._recorder = layer_recorder(loader)
        width = 2 * hidden if config.is_eagle3 else hidden
        self._attention = Attention(loader, layer, f"{prefix}.self_attn", width)
        self.num_kv_heads = self._attention.num_kv_heads
        self._mlp_norm = loader.norm(
            f"{prefix}.post_attention_layernorm", hidden, layer.zero_centered_norms
        )
        self._mlp = (Moe if layer.moe else Mlp)(loader, layer, f"{prefix}.mlp")
        # The target's id for each column of the logits.
        self.token_ids = torch.arange(
            layer.vocab_size, dtype=torch.int32, device=self.kernels.device
        )

    def embed(self, token_ids: Tensor, target_inputs: Tensor | None = None) -> Tensor:
        embeddings = self._embed(token_ids)
        if target_inputs is None or not self.config.placeholder_ids:
            return embeddings
        is_media = reduce(or_, (token_ids == one for one in self.config.placeholder_ids))
        return target_inputs.where(is_media[:, None], embeddings)

    def store(
        self, states: Tensor, embeddings: Tensor, cache: KVCache, cos_sin: Tensor, slots: Tensor
    ) -> None:
        """Writes the keys and values of accepted tokens, without drafting from them."""
        self._attention.store(self._combine(states, embeddings)[0], cache, 0, cos_sin, slots)

    def step(
        self, states: Tensor, embeddings: Tensor, cache: KVCache, metadata: AttentionMetadata
    ) -> tuple[Tensor, Tensor]:
        """One draft step: each token's next hidden state and logits. May overwrite `states`."""
        inputs = states, embeddings, CacheGroups(cache), metadata
        if self._recorder:
            return self._read_out(self._recorder.run_layers(self._tape, range(1), *inputs))
        return self._read_out(self._layer(*inputs))

    def project(self, features: Tensor) -> Tensor:
        """Brings the target's hidden states to the head's size, which its final state has."""
        return features

    def _layer(
        self, states: Tensor, embeddings: Tensor, caches: CacheGroups, metadata: AttentionMetadata
    ) -> Tensor:
        """Like a decoder's layer, this computes only through `Kernels`, so a tape can hold it."""
        x, residual = self._combine(states, embeddings)
        x = self._attention(x, caches, 0, metadata)
        x = self._mlp(self.kernels.add_rms_norm(residual, x, self._mlp_norm, self._eps))
        return self.kernels.add(x, residual)

    @cached_property
    def _tape(self) -> Any:
        """Recorded at the first step, when the subclass has loaded its parts."""
        assert self._recorder
        layer = self.config.layer
        head_shape = self.num_kv_heads, layer.head_dim, layer.rope.rotary_dim
        shape = LayerShape(layer.hidden_size, *head_shape, delta_net=None)
        return self._recorder.record_layers([self._layer], shape)

    @abstractmethod
    def _combine(self, states: Tensor, embeddings: Tensor) -> tuple[Tensor, Tensor]:
        """The attention's input, and the residual stream."""

    @abstractmethod
    def _read_out(self, residual: Tensor) -> tuple[Tensor, Tensor]:
        """The next states and the logits."""


class MtpHead(DraftHead):
    """Multi-token prediction: a layer of the target's own kind, from the target's checkpoint."""

    name = "mtp"

    def __init__(self, config: HeadConfig, target: Decoder, loader: Loader) -> None:
        super().__init__(config, target, loader, "mtp.layers.0")
        hidden = config.layer.hidden_size

        def norm(name: str) -> Tensor:
            return loader.norm(f"mtp.{name}", hidden, config.layer.zero_centered_norms)

        self._embedding_norm = norm("pre_fc_norm_embedding")
        self._state_norm = norm("pre_fc_norm_hidden")
        self._fc = Linear(loader, "mtp.fc", hidden, 2 * hidden)
        self._input_norm, self._norm = norm("layers.0.input_layernorm"), norm("norm")
        self._lm_head = target.lm_head

    def _combine(self, states: Tensor, embeddings: Tensor) -> tuple[Tensor, Tensor]:
        embeddings = self.kernels.rms_norm(embeddings, self._embedding_norm, self._eps)
        states = self.kernels.rms_norm(states, self._state_norm, self._eps)
        residual = self._fc(self.kernels.concat([embeddings, states]))
        return self.kernels.rms_norm(residual, self._input_norm, self._eps), residual

    def _read_out(self, residual: Tensor) -> tuple[Tensor, Tensor]:
        states = self.kernels.rms_norm(residual, self._norm, self._eps)
        return states, self._lm_head.logits(states)


class EagleHead(DraftHead):
    """A head with files of its own, which may hold embeddings and a smaller vocabulary."""

    def __init__(
        self, config: HeadConfig, weights: StoredWeights, target: Decoder, loader: Loader
    ) -> None:
        super().__init__(config, target, loader, "layers.0")
        layer, vocab_size = config.layer, target.config.vocab_size
        if "embed_tokens.weight" in weights:
            self._embed = Embedding(loader, vocab_size, layer.hidden_size)
        self.token_ids.copy_(target_token_ids(weights, layer.vocab_size, vocab_size))


class Eagle1Head(EagleHead):
    """EAGLE-1 and -2: predicts the target's final state, and borrows its `lm_head`."""

    name = "eagle"

    def __init__(
        self, config: HeadConfig, weights: StoredWeights, target: Decoder, loader: Loader
    ) -> None:
        super().__init__(config, weights, target, loader)
        hidden = config.layer.hidden_size
        self._fc = Linear(loader, "fc", hidden, 2 * hidden, "fc.bias" in weights)
        self._lm_head = target.lm_head

    def _combine(self, states: Tensor, embeddings: Tensor) -> tuple[Tensor, Tensor]:
        x = self._fc(self.kernels.concat([embeddings, states]))
        return x, x

    def _read_out(self, residual: Tensor) -> tuple[Tensor, Tensor]:
        return residual, self._lm_head.logits(residual)


class Eagle3Head(EagleHead):
    """EAGLE-3: reads several of the target's layers, and has its own, smaller vocabulary."""

    name = "eagle3"

    def __init__(
        self, config: HeadConfig, weights: StoredWeights, target: Decoder, loader: Loader
    ) -> None:
        super().__init__(config, weights, target, loader)
        hidden, target_width = config.layer.hidden_size, target.config.hidden_size
        width = len(config.aux_hidden_layers) * target_width
        self._input_norm = None
        if config.norm_before_fc:
            self._input_norm = loader.norm("input_norm", width)
        self._fc_norms = [
            loader.norm(f"fc_norm.{i}", target_width)
            for i in range(len(config.aux_hidden_layers) if config.fc_norm else 0)
        ]
        self._fc = Linear(loader, "fc", hidden, width, "fc.bias" in weights)
        self._embedding_norm = loader.norm("layers.0.input_layernorm", hidden)
        self._state_norm = loader.norm("layers.0.hidden_norm", hidden)
        self._norm = loader.norm("norm", hidden)
        self._lm_head = Linear(loader, "lm_head", config.layer.vocab_size, hidden)

    def project(self, features: Tensor) -> Tensor:
        kernels = self.kernels
        if self._input_norm is not None:
            features = kernels.rms_norm(features, self._input_norm, self._eps)
        if self._fc_norms:
            pairs = zip(features.chunk(len(self._fc_norms), dim=1), self._fc_norms, strict=True)
            normed = [kernels.rms_norm(x.contiguous(), norm, self._eps) for x, norm in pairs]
            features = torch.cat(normed, dim=1)
        return self._fc(features)

    def _combine(self, states: Tensor, embeddings: Tensor) -> tuple[Tensor, Tensor]:
        embeddings = self.kernels.rms_norm(embeddings, self._embedding_norm, self._eps)
        normed = self.kernels.rms_norm(states, self._state_norm, self._eps)
        residual = normed if self.config.norm_before_residual else states
        return self.kernels.concat([embeddings, normed]), residual

    def _read_out(self, residual: Tensor) -> tuple[Tensor, Tensor]:
        normed = self.kernels.rms_norm(residual, self._norm, self._eps)
        states = normed if self.config.norm_output else residual
        return states, self._lm_head.logits(normed)
