"""Runs an EAGLE head over the same pages as the target.

Slot i of the head's cache holds (feature i - 1, token i), so a page depends on nothing beyond its
prefix key, and a request's drafts are the same whoever filled the page. Slot 0 is never read.
"""

import torch
from torch import Tensor

from mmserve.kernels.interface import AttentionMetadata
from mmserve.layers.rope import RopeTable
from mmserve.runner.drafter import AcceptedTokens
from mmserve.runner.tables import RequestTables, SeqState
from mmserve.sampling.sampler import Sampler
from mmserve.spec.head import DraftHead
from mmserve.spec.tree import DraftTreeConfig, Trees, TreeSearch, pick


class EagleDrafter:
    def __init__(self, head: DraftHead, tables: RequestTables, sampler: Sampler) -> None:
        self._head, self._tables, self._sampler = head, tables, sampler
        self.aux_hidden_layers = head.config.aux_hidden_layers
        layer, kernels = head.config.layer, head.kernels
        self._rope = RopeTable(layer.rope, tables.max_length, tables.device)
        self.cache = kernels.new_cache(1, tables.num_pages, head.num_kv_heads, layer.head_dim)
        # For each running sequence, the state that came of its last computed token.
        self._last_states = torch.zeros(
            tables.num_rows, layer.hidden_size, dtype=kernels.dtype, device=tables.device
        )

    def extend(self, settled: AcceptedTokens) -> None:
        """Write the rows' keys and values. The head has one layer, so they need no attention."""
        states, rows = self._head.project(settled.features), settled.req_indexes
        previous = states.roll(1, dims=0)
        previous.index_copy_(0, settled.firsts, self._last_states.index_select(0, rows))
        self._last_states.index_copy_(0, rows, states.index_select(0, settled.lasts))
        if self._head.config.flat_positions:
            cos_sin = self._rope.of_text((settled.indexes - 1).clamp_(min=0))
        else:
            cos_sin = self._rope.cos_sin(settled.positions_before)
        inputs = self._head.embed(settled.token_ids, settled.inputs)
        self._head.store(previous, inputs, self.cache, cos_sin, settled.slots)

    def propose(self, at: SeqState, shape: DraftTreeConfig) -> Trees:
        search, count = TreeSearch(at.root_ids, shape), len(at.rows)
        states = self._last_states.index_select(0, at.rows)
        # Each expanded node takes the next free slot after the root's.
        paths, num_slots = at.rows.new_zeros(count, 1, 1), 1
        for depth in range(shape.depth):
            width = search.frontier.shape[1]
            states, logits = self._head.step(
                states,
                self._head.embed(search.frontier.flatten()),
                self.cache,
                self._place(at, shape, paths, at.slots[:, num_slots - width : num_slots]),
            )
            children = self._children(logits, at, depth, min(shape.width(depth), logits.shape[1]))
            parents = search.expand(*(values.view(count, width, -1) for values in children))
            if depth + 1 < shape.depth:
                states = pick(states.view(count, width, -1), parents).flatten(0, 1)
                own = torch.arange(num_slots, num_slots + parents.shape[1], device=paths.device)
                paths = torch.cat([pick(paths, parents), own.expand(count, -1)[..., None]], dim=2)
                num_slots += len(own)
        return search.trees(at.max_depths)

    def _place(
        self, at: SeqState, shape: DraftTreeConfig, paths: Tensor, slots: Tensor
    ) -> AttentionMetadata:
        depths = paths.new_full(paths.shape[:2], paths.shape[2] - 1)
        roots = at.roots if self._head.config.flat_positions else at.positions
        # Each row takes the position of the token before it.
        cos_sin = self._rope.of_text((depths + roots[:, None]).sub_(1).flatten())
        attention = self._tables.tree_attention(at, depths, paths, shape, first_key=1)
        return AttentionMetadata(cos_sin, slots.contiguous().flatten(), attention)

    def _children(self, logits: Tensor, at: SeqState, depth: int, k: int) -> tuple[Tensor, Tensor]:
        """Each row's best tokens under the very noise that the target will sample with."""
        kernels, vocabulary = self._head.kernels, self._head.token_ids
        width = len(logits) // len(at.rows)
        rows, steps = (v[:, None].expand(-1, width).flatten() for v in (at.rows, at.steps + depth))
        noise = self._sampler.noise(rows, steps)
        # Back on the logits' scale, or a low temperature would make every path look certain.
        scale = noise.temperatures.where(noise.temperatures > 0, 1)
        logits = kernels.perturb(logits, noise, vocabulary).mul_(scale[:, None])
        columns = kernels.top_k(logits, k)
        logprobs = logits.gather(1, columns).sub_(kernels.log_sum_exp(logits)[:, None])
        return vocabulary[columns].long(), logprobs.nan_to_num_().clamp_(max=0)
