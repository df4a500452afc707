"""The EAGLE-3 head as a trainable module. Serving runs the same head through spec/head.py."""

from collections.abc import Iterator
from itertools import accumulate

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from mmserve.config import DecoderConfig
from mmserve.training.answers import Answer

ROPE_THETA = 10000.0


class TrainableHead(nn.Module):
    """The target's embeddings and its `lm_head` rows for the draft vocabulary stay frozen."""

    def __init__(
        self, layer: DecoderConfig, embeddings: Tensor, lm_head: Tensor, feature_scale: Tensor
    ) -> None:
        super().__init__()
        self.layer, self.embeddings, self.lm_head = layer, embeddings, lm_head.float()
        # A few channels are hundreds of times larger than the rest. Exporting folds this into fc.
        self.feature_scale = feature_scale
        hidden, inner = layer.hidden_size, layer.intermediate_size
        q, kv = layer.num_heads * layer.head_dim, layer.num_kv_heads * layer.head_dim
        self.fc = _linear(len(feature_scale), hidden)
        self.q_proj, self.o_proj = _linear(2 * hidden, q), _linear(q, hidden)
        self.k_proj, self.v_proj = _linear(2 * hidden, kv), _linear(2 * hidden, kv)
        self.gate_proj, self.up_proj = _linear(hidden, inner), _linear(hidden, inner)
        self.down_proj = _linear(inner, hidden, init_scale=0)
        self.input_layernorm, self.hidden_norm, self.post_attention_layernorm, self.norm = (
            nn.RMSNorm(hidden, layer.rms_norm_eps) for _ in range(4)
        )
        # A token reaches the residual stream only through attention to its own slot. Queries that
        # start out equal to keys give that attention from the first step.
        keys = self.k_proj.weight.data.view(layer.num_kv_heads, 1, layer.head_dim, -1)
        self.q_proj.weight.data.view(layer.num_kv_heads, -1, *keys.shape[2:]).copy_(keys)

    def unroll(self, answers: list[Answer], max_depth: int) -> Iterator[tuple[Tensor, Tensor]]:
        """Draft at every token of the answers, as if each had been accepted.

        For each depth, yields the logits at all answer tokens but the last, and a mask of those
        with that many answer tokens before them. As in serving, slot i pairs hidden state i - 1
        with token i.
        """
        device = self.lm_head.device
        slots = [torch.arange(1, len(answer.features), device=device) for answer in answers]
        offsets = torch.cat([s - a.prompt_length for s, a in zip(slots, answers, strict=True)])
        in_answer, positions = offsets >= 0, torch.cat(slots) - 1
        token_ids = torch.cat([answer.token_ids[1:-1] for answer in answers])
        features = torch.cat([answer.features[:-1] for answer in answers])
        embeddings = self.input_layernorm(self.embeddings[token_ids].float())
        states = self.fc(features * self.feature_scale).float()

        x = torch.cat([embeddings, self.hidden_norm(states)], dim=1)
        accepted = [
            t.split([len(s) for s in slots], dim=1) for t in self._keys_values(x, positions)
        ]
        x, states, embeddings, positions, offsets = (
            tensor[in_answer] for tensor in (x, states, embeddings, positions, offsets)
        )
        counts = [len(answer.final_states) for answer in answers]
        drafted: list[tuple[Tensor, Tensor]] = []
        for depth in range(max_depth):
            if depth:
                states = states.roll(1, dims=0)
                x = torch.cat([embeddings, self.hidden_norm(states)], dim=1)
                drafted.append(self._keys_values(x, positions))
            queries = self._rotate(self._heads(self.q_proj(x)), positions)
            attended = [
                _attend(
                    queries[:, end - count : end],
                    [(keys, values)]
                    + [(k[:, end - count : end], v[:, end - count : end]) for k, v in drafted],
                )
                for keys, values, count, end in zip(
                    *accepted, counts, accumulate(counts), strict=True
                )
            ]
            states = states + self.o_proj(torch.cat(attended, dim=1).transpose(0, 1).flatten(1))
            x = self.post_attention_layernorm(states)
            states = states + self.down_proj(F.silu(self.gate_proj(x)) * self.up_proj(x))
            yield F.linear(self.norm(states), self.lm_head).float(), offsets >= depth

    def _heads(self, x: Tensor) -> Tensor:
        return x.float().view(len(x), -1, self.layer.head_dim).transpose(0, 1)

    def _keys_values(self, x: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        return self._rotate(self._heads(self.k_proj(x)), positions), self._heads(self.v_proj(x))

    def _rotate(self, x: Tensor, positions: Tensor) -> Tensor:
        angles = positions[:, None] * x.new_tensor(self.layer.rope.inverse_frequencies)
        cos, sin, (left, right) = angles.cos(), angles.sin(), x.chunk(2, dim=-1)
        return torch.cat([left * cos - right * sin, right * cos + left * sin], dim=-1)


def _linear(in_features: int, out_features: int, init_scale: float = 1) -> nn.Linear:
    layer = nn.Linear(in_features, out_features, bias=False)
    layer.weight.data.normal_().mul_(init_scale * in_features**-0.5)
    return layer


def _attend(queries: Tensor, sources: list[tuple[Tensor, Tensor]]) -> Tensor:
    """Attention for one answer. `sources` has the accepted keys and values, then each depth's.

    A query at depth d has its root d tokens back. It sees the accepted slots up to that root, and
    then its own drafted ancestors.
    """
    count, depth, length = queries.shape[1], len(sources) - 1, sources[0][0].shape[1]
    rows = torch.arange(count, device=queries.device)[:, None]
    # A row with no root in the answer is left out of the loss, but must still see something.
    roots = (length - count + rows - depth).clamp(min=0)
    masks = [torch.arange(length, device=queries.device) <= roots]
    masks += [rows - depth + ancestor_depth == rows.T for ancestor_depth in range(1, depth + 1)]
    keys, values = (torch.cat(parts, dim=1)[None] for parts in zip(*sources, strict=True))
    mask = torch.cat(masks, dim=1)
    with torch.autocast(queries.device.type, enabled=False):  # It is too small to benefit.
        return F.scaled_dot_product_attention(queries[None], keys, values, mask, enable_gqa=True)[0]
