"""Drafts with an EAGLE or MTP head, whose KV cache uses the same page numbers as the target's.

Slot i of the head's cache holds (hidden state i - 1, token i). A page therefore depends only on
the tokens that its prefix key covers, and a request's drafts are the same whichever request filled
the page. Slot 0 has no hidden state before it, and is never read.
"""

import torch
from torch import Tensor

from mmserve.kernels.interface import AttentionMetadata
from mmserve.layers.rope import RopeTable
from mmserve.runner.drafter import AcceptedTokens
from mmserve.runner.tables import RequestTables, SeqState
from mmserve.sampling.sampler import Sampler
from mmserve.spec.head import DraftHead
from mmserve.spec.tree import DraftTreeConfig, Trees, TreeSearch, gather_nodes


class EagleDrafter:
    def __init__(self, head: DraftHead, tables: RequestTables, sampler: Sampler) -> None:
        self._head, self._tables, self._sampler = head, tables, sampler
        self.aux_hidden_layers = head.config.aux_hidden_layers
        layer, kernels = head.config.layer, head.kernels
        self._rope = RopeTable(layer.rope, tables.max_length, tables.device)
        self.cache = kernels.new_cache(1, tables.num_pages, head.num_kv_heads, layer.head_dim)
        # For each running sequence, the projected hidden state of its last computed token.
        self.last_states = torch.zeros(
            tables.num_reqs, layer.hidden_size, dtype=kernels.dtype, device=tables.device
        )

    def extend(self, accepted: AcceptedTokens) -> None:
        """Write the tokens' keys and values. The head has one layer, so this needs no attention."""
        states, req_indexes = self._head.project(accepted.aux_hidden_states), accepted.req_indexes
        previous = states.roll(1, dims=0)
        previous.index_copy_(
            0, accepted.first_tokens, self.last_states.index_select(0, req_indexes)
        )
        self.last_states.index_copy_(0, req_indexes, states.index_select(0, accepted.last_tokens))
        if self._head.config.flat_positions:
            cos_sin = self._rope.of_text((accepted.token_indexes - 1).clamp_(min=0))
        else:
            cos_sin = self._rope.cos_sin(accepted.previous_positions)
        inputs = self._head.embed(accepted.token_ids, accepted.inputs_embeds)
        self._head.store(previous, inputs, self.cache, cos_sin, accepted.slots)

    def propose(self, seqs: SeqState, tree_config: DraftTreeConfig) -> Trees:
        search, num_seqs = TreeSearch(seqs.root_ids, tree_config), len(seqs.req_indexes)
        states = self.last_states.index_select(0, seqs.req_indexes)
        # Each expanded node takes the next free KV slot after the root's.
        paths, num_slots = seqs.req_indexes.new_zeros(num_seqs, 1, 1), 1
        for depth in range(tree_config.depth):
            width = search.frontier.shape[1]
            depths = paths.new_full((num_seqs, width), depth)
            states, logits = self._head.step(
                states,
                self._head.embed(search.frontier.flatten()),
                self.cache,
                self._metadata(seqs, tree_config, depths, paths, num_slots - width),
            )
            k = min(tree_config.width(depth), logits.shape[1])
            children = self._top_children(logits, seqs, depth, k)
            parents = search.expand(*(values.view(num_seqs, width, -1) for values in children))
            if depth + 1 < tree_config.depth:
                states = gather_nodes(states.view(num_seqs, width, -1), parents).flatten(0, 1)
                new = torch.arange(num_slots, num_slots + parents.shape[1], device=paths.device)
                ancestors = gather_nodes(paths, parents)
                paths = torch.cat([ancestors, new.expand(num_seqs, -1)[..., None]], dim=2)
                num_slots += len(new)
        return search.trees(seqs.max_depths)

    def _metadata(
        self,
        seqs: SeqState,
        tree_config: DraftTreeConfig,
        depths: Tensor,
        paths: Tensor,
        first_slot: int,
    ) -> AttentionMetadata:
        positions = seqs.root_indexes if self._head.config.flat_positions else seqs.root_positions
        return self._tables.tree_metadata(
            seqs, depths, paths, tree_config, self._rope, positions, first_slot, shift=1
        )

    def _top_children(
        self, logits: Tensor, seqs: SeqState, depth: int, k: int
    ) -> tuple[Tensor, Tensor]:
        """Each node's best k tokens and their logprobs, under the target's own sampling noise."""
        kernels, vocabulary = self._head.kernels, self._head.token_ids
        width = len(logits) // len(seqs.req_indexes)
        req_indexes, output_indexes = (
            values[:, None].expand(-1, width).flatten()
            for values in (seqs.req_indexes, seqs.output_indexes + depth)
        )
        noise = self._sampler.noise(req_indexes, output_indexes)
        # Undo the division by the temperature, or a low one would make every path look certain.
        scale = noise.temperatures.where(noise.temperatures > 0, 1)
        logits = kernels.perturb(logits, noise, vocabulary).mul_(scale[:, None])
        columns = kernels.top_k(logits, k)
        logprobs = logits.gather(1, columns).sub_(kernels.log_sum_exp(logits)[:, None])
        return vocabulary[columns].long(), logprobs.nan_to_num_().clamp_(max=0)
