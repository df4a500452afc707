"""Verifies drafts: samples at every node of each tree, and accepts the path that matches."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mmserve.distributed.ranks import Ranks
from mmserve.kernels.transfer import upload
from mmserve.runner.grammar_walk import GrammarWalk
from mmserve.runner.scheduler_output import SamplingFlags
from mmserve.runner.tables import RequestTables, SeqState
from mmserve.sampling.sampler import Sampler
from mmserve.spec.tree import ABSENT, Trees, gather_nodes

NO_TOKEN = -1  # stands for the token where the logits are NaN or infinite


class SamplerOutput(NamedTuple):
    """Along each sequence's path, only the first `num_new_tokens` entries are valid."""

    num_new_tokens: Tensor  # [sequences]: the accepted drafts, plus one
    num_drafts: Tensor  # [sequences]
    nodes: Tensor  # [sequences, path length]: the accepted nodes, from the root on
    token_ids: Tensor  # [sequences, path length, 1 + top logprobs]: the sampled one, then the top
    logprobs: Tensor  # like `token_ids`, or empty


class TreeVerifier:
    def __init__(self, sampler: Sampler, tables: RequestTables, ranks: Ranks) -> None:
        self._sampler, self._tables, self._ranks = sampler, tables, ranks

    def verify(
        self,
        logits: Tensor,
        seqs: SeqState,
        trees: Trees,
        flags: SamplingFlags,
        walk: GrammarWalk | None,
    ) -> SamplerOutput:
        """`logits` has a row for each node. The new tokens are also appended to the tables."""
        num_seqs, num_nodes = trees.token_ids.shape
        req_indexes = seqs.req_indexes[:, None].expand(-1, num_nodes).flatten()
        output_indexes = (seqs.output_indexes[:, None] + trees.depths).flatten()
        is_broken = ~logits.amax(1).isfinite()  # Any NaN makes the maximum NaN.
        processed = logits
        if flags.top_logprobs is not None and (flags.num_with_penalties or walk):
            processed = logits.clone()  # Logprobs come from the raw logits.
        if n := flags.num_with_penalties * num_nodes:
            self._sampler.apply_penalties(
                processed[:n], req_indexes[:n], output_indexes[:n], _drafts_on_paths(trees)[:n]
            )
        if walk:
            sampled = self._sample_under_grammars(walk, processed, req_indexes, output_indexes)
        else:
            sampled = self._sampler.sample(processed, req_indexes, output_indexes)
        sampled = self._ranks.broadcast(sampled)

        nodes, num_new_tokens = trees.match(sampled.view(num_seqs, num_nodes))
        token_ids, logprobs = sampled, logits.new_empty(0)
        if flags.top_logprobs is not None:
            token_ids, logprobs = self._sampler.logprobs(logits, sampled, flags.top_logprobs)
            logprobs = gather_nodes(logprobs.view(num_seqs, num_nodes, -1), nodes)
        token_ids = gather_nodes(token_ids.view(num_seqs, num_nodes, -1), nodes)
        self._tables.append(seqs, token_ids[:, :, 0], num_new_tokens)
        if flags.num_with_penalties:
            self._sampler.count_tokens(seqs.req_indexes, token_ids[:, :, 0], num_new_tokens)
        is_broken = gather_nodes(is_broken.view(num_seqs, num_nodes, 1), nodes)
        token_ids.masked_fill_(is_broken, NO_TOKEN)
        num_drafts = (trees.token_ids[:, 1:] != ABSENT).sum(1)
        return SamplerOutput(num_new_tokens, num_drafts, nodes, token_ids, logprobs)

    def _sample_under_grammars(
        self, walk: GrammarWalk, logits: Tensor, req_indexes: Tensor, output_indexes: Tensor
    ) -> Tensor:
        """Sample all rows, then again those on an accepted path that lacked the right mask."""
        self._sampler.apply_bitmasks(logits, walk.first_masks())
        sampled = self._sampler.sample(logits, req_indexes, output_indexes)
        while masks := walk.advance(sampled.tolist()):
            self._sampler.apply_bitmasks(logits, masks)
            rows = upload(list(masks), logits.device, np.int64)
            inputs = (t.index_select(0, rows) for t in (logits, req_indexes, output_indexes))
            sampled.index_copy_(0, rows, self._sampler.sample(*inputs))
        return sampled


def _drafts_on_paths(trees: Trees) -> Tensor:
    """For each node, the draft tokens on the path to it, padded with ABSENT."""
    depths = torch.arange(1, trees.paths.shape[2], device=trees.paths.device)
    drafts = trees.along_paths(trees.token_ids)[:, :, 1:]
    return drafts.masked_fill(depths > trees.depths[:, :, None], ABSENT).flatten(0, 1).contiguous()
