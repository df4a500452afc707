"""An untrained head for a target: its vocabulary, its sizes and its frozen parts."""

from dataclasses import replace

import torch
from torch import Tensor

from mmserve.config import EngineOptions, ModelConfig
from mmserve.kernels.quantized import QuantizedWeight
from mmserve.loading.dummy_weights import DummyWeights
from mmserve.loading.rope_config import rope_config
from mmserve.models.checkpoint import open_weights
from mmserve.training.answers import AnswerStore
from mmserve.training.network import ROPE_THETA, TrainableHead

_ANSWERS_FOR_SCALE = 200


def choose_vocabulary(token_ids: Tensor, vocab_size: int, size: int) -> Tensor:
    """The commonest ids, rising. Ties go to low ids, which a BPE gives to its commonest tokens."""
    counts = torch.bincount(token_ids, minlength=vocab_size)
    return counts.argsort(descending=True, stable=True)[:size].sort().values


def new_head(
    target: ModelConfig,
    options: EngineOptions,
    vocabulary: Tensor,
    store: AnswerStore,
    names: list[str],
    device: torch.device,
) -> TrainableHead:
    is_dummy = options.load_format == "dummy"
    target, weights = (
        (target, DummyWeights(device, target.quantization)) if is_dummy else open_weights(target)
    )
    decoder = target.decoder
    shape = decoder.vocab_size, decoder.hidden_size
    embeddings = weights.get("embed_tokens.weight", *shape)
    lm_head = embeddings if decoder.tie_word_embeddings else weights.linear("lm_head", *shape)
    if isinstance(lm_head, QuantizedWeight):
        lm_head = lm_head.dequantized()

    squares = [
        answer.features[answer.prompt_length :].float().square().mean(dim=0)
        for answer in (store.load(name, device) for name in names[:_ANSWERS_FOR_SCALE])
    ]
    feature_scale = (torch.stack(squares).mean(dim=0) + 1e-8).rsqrt()

    rope = rope_config({"rope_type": "default", "rope_theta": ROPE_THETA}, decoder.head_dim)
    layer = replace(decoder, rope=rope)
    if moe := decoder.moe:  # The head's MLP is as wide as the experts that one token uses.
        width = moe.experts_per_token * moe.intermediate_size + moe.shared_intermediate_size
        layer = replace(layer, intermediate_size=width)
    torch.manual_seed(0)
    frozen = embeddings.to(device, copy=True), lm_head[vocabulary].to(device)
    return TrainableHead(layer, *frozen, feature_scale).to(device)
