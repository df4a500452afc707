"""The decoder of every family: Llama's, with optional biases, QK-norm and deepstack."""

from collections.abc import Sequence

from torch import Tensor

from mmserve.config import DecoderConfig
from mmserve.kernels.interface import KVCache
from mmserve.model.layers import Attention, Embedding, Linear, Loader, Mlp, Placement

FINAL_STATE = -1  # the tap after the final norm


class Layer:
    def __init__(self, loader: Loader, config: DecoderConfig, prefix: str) -> None:
        hidden = config.hidden_size
        self.attention_norm = loader.norm(f"{prefix}.input_layernorm", hidden)
        self.attention = Attention(loader, config, f"{prefix}.self_attn", hidden)
        self.mlp_norm = loader.norm(f"{prefix}.post_attention_layernorm", hidden)
        self.mlp = Mlp(loader, config, f"{prefix}.mlp")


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

    def forward(
        self,
        embeddings: Tensor,
        cache: KVCache,
        at: Placement,
        deepstack: Sequence[Tensor] = (),
        taps: Sequence[int] = (),
    ) -> tuple[Tensor, list[Tensor]]:
        """Return the state after the final norm, and a draft head's features.

        deepstack[i] is added after layer i. Tap i is the residual stream after i layers.
        """
        kernels, eps = self._kernels, self.config.rms_norm_eps
        features = {}
        residual, x = embeddings.new_zeros(embeddings.shape), embeddings
        for i, layer in enumerate(self._layers):
            x = kernels.add_rms_norm(residual, x, layer.attention_norm, eps)
            if i in taps:
                features[i] = residual.clone()
            x = layer.attention(x, cache, i, at)
            x = layer.mlp(kernels.add_rms_norm(residual, x, layer.mlp_norm, eps))
            if i < len(deepstack):
                x += deepstack[i]
        final = kernels.add_rms_norm(residual, x, self._norm, eps)
        features |= {len(self._layers): residual, FINAL_STATE: final}
        return final, [features[tap] for tap in taps]
