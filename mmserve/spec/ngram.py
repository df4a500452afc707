"""Drafts by lookup: what followed the last few tokens before may follow them again."""

import torch
from torch import Tensor

from mmserve.spec.tree import ABSENT, Trees

_SHORTEST_MATCH, _LONGEST_MATCH = 2, 4
_WINDOW = 8192  # bounds a step's work in a long context


def lookup_drafts(
    table: Tensor, rows: Tensor, lengths: Tensor, longest: int, depth: int, max_depths: Tensor
) -> Trees:
    """Chains of what followed the latest earlier copy of the longest ending that has one.

    The sequences' tokens are in these rows of the table, and none has more than `longest`.
    """
    window = min(longest, _WINDOW)
    places = lengths[:, None] - torch.arange(1, window + _LONGEST_MATCH + 1, device=table.device)
    latest_first = table[rows[:, None], places.clamp(min=0)].masked_fill_(places < 0, ABSENT)
    matches = latest_first[:, 1 : 1 + window] == latest_first[:, :1]
    match_lengths = matches.to(torch.int8)
    for back in range(1, _LONGEST_MATCH):
        matches &= latest_first[:, 1 + back : 1 + back + window] == latest_first[:, back, None]
        match_lengths += matches
    matched, latest = match_lengths.max(1, keepdim=True)

    depths = torch.arange(depth + 1, device=table.device)
    # A loop goes on past the end of what is known.
    token_ids = latest_first.gather(1, -depths % (latest + 1)).long()
    too_deep = depths > max_depths[:, None] * (matched >= _SHORTEST_MATCH)
    return Trees.chains(token_ids.masked_fill_(too_deep, ABSENT))
