"""Scores prompt tokens with the sampler's own logprobs, so they have the bits of generated ones."""

from typing import NamedTuple

import torch
from torch import Tensor

from mmserve.layers.linear import Linear
from mmserve.sampling.sampler import Sampler
from mmserve.scheduler.prompt_scores import NO_RANK

BLOCK_ROWS = 128  # The logits of only this many rows exist at once.


class ScoredRows(NamedTuple):
    """The rows of a forward pass to score."""

    rows: Tensor  # indexes into its hidden states
    token_ids: Tensor  # the token that follows each
    top: int  # the most alternatives that any of them needs


class ScorerOutput(NamedTuple):
    top_ids: Tensor  # [rows, top]
    logprobs: Tensor  # [rows, 1 + top]: the prompt's own token, then the alternatives
    ranks: Tensor  # [rows]


def score(lm_head: Linear, sampler: Sampler, hidden: Tensor, scored: ScoredRows) -> ScorerOutput:
    def score_block(rows: Tensor, token_ids: Tensor) -> ScorerOutput:
        logits = lm_head.logits(hidden.index_select(0, rows))
        columns, logprobs = sampler.logprobs(logits, token_ids, scored.top)
        is_finite = logits.amax(1).isfinite()
        own = logits.gather(1, token_ids[:, None])
        wins_tie = torch.arange(logits.shape[1], device=logits.device) < token_ids[:, None]
        wins_tie &= logits == own  # As in sampling, a tie goes to the lowest id.
        # Comparing in place needs no second block. A sum of ones is exact in any order.
        num_likelier = logits.gt_(own).masked_fill_(wins_tie, 1).sum(1)
        ranks = (num_likelier.int() + 1).where(is_finite, NO_RANK)
        return ScorerOutput(columns[:, 1:].int(), logprobs, ranks)

    blocks = map(score_block, scored.rows.split(BLOCK_ROWS), scored.token_ids.split(BLOCK_ROWS))
    return ScorerOutput(*map(torch.cat, zip(*blocks, strict=True)))
