"""One layer of a decoder: two norms, a mixer and a feed-forward part.

A layer computes only through `Kernels`, because the CPU records its kernel calls at load and
replays them. Any other operation on a tensor, or a branch on the number of tokens, is refused then.
The Python does not run again, so a layer must not depend on attributes that change after loading.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from mmserve.config import DecoderConfig
from mmserve.kernels.interface import AttentionMetadata, CacheGroups, Kernels
from mmserve.layers.attention import Attention
from mmserve.layers.delta_net import DeltaNet
from mmserve.layers.mlp import Mlp
from mmserve.layers.moe import Moe
from mmserve.loading.loader import Loader


class Mixer(Protocol):
    """The part of a layer through which a token sees earlier ones, such as `Attention`.

    `layer` is the index within its cache group.
    """

    def __call__(
        self, x: Tensor, caches: CacheGroups, layer: int, metadata: AttentionMetadata, /
    ) -> Tensor: ...


@dataclass(frozen=True)
class DecoderLayer:
    kernels: Kernels
    eps: float
    mixer_norm: Tensor
    mixer: Mixer
    cache_index: int
    feed_forward_norm: Tensor
    # It works on each token alone, as `Mlp` does, and is also given the tokens' adapter slots.
    feed_forward: Callable[[Tensor, Tensor | None], Tensor]

    def __call__(
        self, residual: Tensor, x: Tensor, caches: CacheGroups, metadata: AttentionMetadata
    ) -> Tensor:
        """Add x, the previous layer's output, to `residual` in place, and return this layer's.

        Each addition to the residual stream is left to the next norm, which fuses the two.
        """
        x = self.kernels.add_rms_norm(residual, x, self.mixer_norm, self.eps)
        x = self.mixer(x, caches, self.cache_index, metadata)
        x = self.kernels.add_rms_norm(residual, x, self.feed_forward_norm, self.eps)
        return self.feed_forward(x, metadata.adapter_slots)


# Builds the layer with the given index.
LayerFactory = Callable[[Loader, DecoderConfig, int], DecoderLayer]


def standard_layer(loader: Loader, config: DecoderConfig, index: int) -> DecoderLayer:
    """Llama's layer, with the mixer and the feed-forward part that the config gives this index."""
    prefix, hidden = f"layers.{index}", config.hidden_size

    def norm(name: str) -> Tensor:
        return loader.norm(f"{prefix}.{name}", hidden, config.zero_centered_norms)

    mixer: Mixer
    if index in config.recurrent_layers:
        mixer = DeltaNet(loader, config, f"{prefix}.linear_attn")
    else:
        mixer = Attention(loader, config, f"{prefix}.self_attn", hidden)
    has_experts = config.moe and index not in config.moe.dense_layers
    return DecoderLayer(
        loader.kernels,
        config.rms_norm_eps,
        mixer_norm=norm("input_layernorm"),
        mixer=mixer,
        cache_index=config.cache_index(index),
        feed_forward_norm=norm("post_attention_layernorm"),
        feed_forward=(Moe if has_experts else Mlp)(loader, config, f"{prefix}.mlp"),
    )
