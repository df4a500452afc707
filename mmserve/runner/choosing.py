"""Samples at every node of a group's trees, and accepts the paths that the drafts foretold."""

import math
from collections.abc import Sequence as Items
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mmserve.kernels.transfer import upload
from mmserve.model.ranks import Ranks
from mmserve.runner.orders import Needs
from mmserve.runner.tables import Cursors, Tables
from mmserve.sampling.sampler import Past, Sampler
from mmserve.scheduler.sequence import Sequence
from mmserve.spec.tree import ABSENT, Trees, pick

_MOST_REDRAWS = 256  # of one token that a grammar rules out, after which the choice is cut off


class Accepted(NamedTuple):
    """Of each sequence's row of levels, the first `counts` hold."""

    counts: Tensor
    num_drafts: Tensor
    nodes: Tensor  # [sequences, levels]
    token_ids: Tensor  # [sequences, levels, 1 + top logprobs]: the token, then the likeliest
    logprobs: Tensor  # like `token_ids`, or empty


class Chooser:
    def __init__(self, sampler: Sampler, tables: Tables, ranks: Ranks) -> None:
        self._sampler, self._tables, self._ranks = sampler, tables, ranks

    def choose(
        self, logits: Tensor, at: Cursors, trees: Trees, needs: Needs, sequences: Items[Sequence]
    ) -> Accepted:
        """Append each sequence's new tokens to the tables. Only grammars need the `sequences`."""
        count, size = trees.token_ids.shape
        steps = at.steps[:, None] + trees.depths
        steered = self._steer(logits, at, trees, steps, needs) if needs.steered else logits
        rows, steps = at.rows[:, None].expand(-1, size).flatten(), steps.flatten()
        sampled = self._sampler.sample(steered, rows, steps)
        if needs.grammar:
            self._follow_grammars(sequences, trees, sampled, steered, rows, steps)
        sampled = self._ranks.broadcast(sampled)

        nodes, counts = trees.match(sampled.view(count, size))
        token_ids, logprobs = sampled, logits.new_empty(0)
        if needs.top_logprobs is not None:
            token_ids, logprobs = self._sampler.logprobs(logits, sampled, needs.top_logprobs)
            logprobs = pick(logprobs.view(count, size, -1), nodes)
        token_ids = pick(token_ids.view(count, size, -1), nodes)
        self._tables.append(at, token_ids[:, :, 0], counts)
        num_drafts = (trees.token_ids[:, 1:] != ABSENT).sum(1)
        return Accepted(counts, num_drafts, nodes, token_ids, logprobs)

    def _steer(
        self, logits: Tensor, at: Cursors, trees: Trees, steps: Tensor, needs: Needs
    ) -> Tensor:
        if needs.top_logprobs is not None:  # those are the model's own
            logits = logits.clone()
        own = slice(needs.steered)
        edited = logits.view(*steps.shape, -1)[own]
        if needs.penalties:
            levels = torch.arange(1, trees.paths.shape[2], device=logits.device)
            drafts = trees.along(trees.token_ids)[:, :, 1:]
            drafts = drafts.masked_fill(levels > trees.depths[:, :, None], ABSENT)
            lengths = at.roots[own] + 1
            history = self._tables.history(at)[own]
            past = Past(history, lengths, lengths - at.steps[own], drafts[own])
            self._sampler.penalise(edited, at.rows[own], past)
        self._sampler.bias(edited, at.rows[own], steps[own])
        return logits

    def _follow_grammars(
        self, sequences: Items[Sequence], trees: Trees, sampled: Tensor, *draw: Tensor
    ) -> None:
        """Sample again under each grammar's mask, a level at a time, down the accepted path."""
        walking = [(i, 0, 0) for i, sequence in enumerate(sequences) if sequence.follows_grammar]
        token_ids, parents = trees.token_ids.tolist(), trees.parents.tolist()
        size, device = len(token_ids[0]), sampled.device
        while walking:
            places = upload([i * size + node for i, node, _ in walking], device, np.int64)
            logits, rows, steps = (tensor.index_select(0, places) for tensor in draw)
            banned = ~np.stack([sequences[i].allowed_tokens() for i, _, _ in walking])
            logits.masked_fill_(upload(banned, device), -math.inf)
            drawn = self._sampler.sample(logits, rows, steps)
            sampled.index_copy_(0, places, drawn)
            level, walking = walking, []
            for (i, node, redraws), token_id in zip(level, drawn.tolist(), strict=True):
                if redraws < _MOST_REDRAWS and sequences[i].matcher.rules_out(token_id):
                    walking.append((i, node, redraws + 1))
                    continue
                sequences[i].advance_grammar(token_id)
                edges = list(zip(parents[i], token_ids[i], strict=True))
                if sequences[i].follows_grammar and (node, token_id) in edges[1:]:
                    walking.append((i, edges.index((node, token_id), 1), 0))
