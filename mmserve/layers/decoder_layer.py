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
from mmserve.kernels.interface import AttentionMetadata, Kernels, KVCache
from mmserve.layers.attention import Attention
from mmserve.layers.mlp import Mlp
from mmserve.loading.loader import Loader


class Mixer(Protocol):
    """The part of a layer through which a token sees earlier ones, such as `Attention`."""

    def __call__(
        self, x: Tensor, cache: KVCache, layer: int, metadata: AttentionMetadata, /
    ) -> Tensor: ...


@dataclass(frozen=True)
class DecoderLayer:
    kernels: Kernels
    eps: float
    mixer_norm: Tensor
    mixer: Mixer
    feed_forward_norm: Tensor
    feed_forward: Callable[[Tensor], Tensor]  # works on each token alone, as `Mlp` does

    def __call__(
        self, residual: Tensor, x: Tensor, cache: KVCache, index: int, metadata: AttentionMetadata
    ) -> Tensor:
        """Add x, the previous layer's output, to `residual` in place, and return this layer's.

        Each addition to the residual stream is left to the next norm, which fuses the two.
        """
        x = self.kernels.add_rms_norm(residual, x, self.mixer_norm, self.eps)
        x = self.mixer(x, cache, index, metadata)
        x = self.kernels.add_rms_norm(residual, x, self.feed_forward_norm, self.eps)
        return self.feed_forward(x)


# Builds the layer with the given index.
LayerFactory = Callable[[Loader, DecoderConfig, int], DecoderLayer]


def dense_layer(loader: Loader, config: DecoderConfig, index: int) -> DecoderLayer:
    """Llama's layer, with optional biases and QK-norm."""
    prefix, hidden = f"layers.{index}", config.hidden_size
    return DecoderLayer(
        loader.kernels,
        config.rms_norm_eps,
        mixer_norm=loader.norm(f"{prefix}.input_layernorm", hidden),
        mixer=Attention(loader, config, f"{prefix}.self_attn", hidden),
        feed_forward_norm=loader.norm(f"{prefix}.post_attention_layernorm", hidden),
        feed_forward=Mlp(loader, config, f"{prefix}.mlp"),
    )
