"""Samples at every node of a group's trees, and accepts the paths that the drafts foretold."""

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
from mmserve.spec.tree import ABSENT, Trees, pick

NO_TOKEN = -1  # where the logits are not numbers


class Accepted(NamedTuple):
    """Of each sequence's row of levels, the first `counts` hold."""

    counts: Tensor
    num_drafts: Tensor
    nodes: Tensor  # [sequences, levels]
    token_ids: Tensor  # [sequences, levels, 1 + top logprobs]: the token, then the likeliest
    logprobs: Tensor  # like `token_ids`, or empty


class TreeVerifier:
    def __init__(self, sampler: Sampler, tables: RequestTables, ranks: Ranks) -> None:
        self._sampler, self._tables, self._ranks = sampler, tables, ranks

    def choose(
        self,
        logits: Tensor,
        at: SeqState,
        trees: Trees,
        needs: SamplingFlags,
        walk: GrammarWalk | None,
    ) -> Accepted:
        """Append each sequence's new tokens to the tables."""
        count, size = trees.token_ids.shape
        rows = at.rows[:, None].expand(-1, size).flatten()
        steps = (at.steps[:, None] + trees.depths).flatten()
        is_broken = ~logits.amax(1).isfinite()  # any NaN makes the maximum NaN
        edited = logits
        if needs.top_logprobs is not None and (needs.steered or walk):
            edited = logits.clone()  # logprobs are the model's own
        if own := needs.steered * size:
            self._sampler.penalise(edited[:own], rows[:own], steps[:own], _drafts(trees)[:own])
        if walk:
            sampled = self._sample_under_grammars(walk, edited, rows, steps)
        else:
            sampled = self._sampler.sample(edited, rows, steps)
        sampled = self._ranks.broadcast(sampled)

        nodes, counts = trees.match(sampled.view(count, size))
        token_ids, logprobs = sampled, logits.new_empty(0)
        if needs.top_logprobs is not None:
            token_ids, logprobs = self._sampler.logprobs(logits, sampled, needs.top_logprobs)
            logprobs = pick(logprobs.view(count, size, -1), nodes)
        token_ids = pick(token_ids.view(count, size, -1), nodes)
        self._tables.append(at, token_ids[:, :, 0], counts)
        if needs.steered:
            self._sampler.count_tokens(at.rows, token_ids[:, :, 0], counts)
        token_ids.masked_fill_(pick(is_broken.view(count, size, 1), nodes), NO_TOKEN)
        num_drafts = (trees.token_ids[:, 1:] != ABSENT).sum(1)
        return Accepted(counts, num_drafts, nodes, token_ids, logprobs)

    def _sample_under_grammars(
        self, walk: GrammarWalk, logits: Tensor, rows: Tensor, steps: Tensor
    ) -> Tensor:
        self._sampler.mask(logits, walk.first_masks())
        sampled = self._sampler.sample(logits, rows, steps)
        while masks := walk.follow(sampled.tolist()):
            self._sampler.mask(logits, masks)
            again = upload(list(masks), logits.device, np.int64)
            inputs = (tensor.index_select(0, again) for tensor in (logits, rows, steps))
            sampled.index_copy_(0, again, self._sampler.sample(*inputs))
        return sampled


def _drafts(trees: Trees) -> Tensor:
    """For each node, the drafts on its path."""
    levels = torch.arange(1, trees.paths.shape[2], device=trees.paths.device)
    drafts = trees.along(trees.token_ids)[:, :, 1:]
    return drafts.masked_fill(levels > trees.depths[:, :, None], ABSENT).flatten(0, 1).contiguous()
