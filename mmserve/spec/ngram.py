"""N-gram drafts (prompt lookup): what followed the last few tokens before may follow them again."""

import torch
from torch import Tensor

from mmserve.spec.tree import ABSENT, Trees

_SHORTEST_MATCH, _LONGEST_MATCH = 2, 4
_WINDOW = 8192  # Only the latest tokens are searched, which bounds a step's work.


def lookup_drafts(
    token_table: Tensor,
    req_indexes: Tensor,
    lengths: Tensor,
    max_seq_len: int,
    depth: int,
    max_depths: Tensor,
) -> Trees:
    """Find each sequence's longest suffix that occurred before, and draft what followed it.

    Among equally long matches, the latest wins. `max_seq_len` is an upper bound on `lengths`.
    """
    window = min(max_seq_len, _WINDOW)
    indexes = lengths[:, None] - torch.arange(
        1, window + _LONGEST_MATCH + 1, device=token_table.device
    )
    latest_first = token_table[req_indexes[:, None], indexes.clamp(min=0)].masked_fill_(
        indexes < 0, ABSENT
    )
    matches = latest_first[:, 1 : 1 + window] == latest_first[:, :1]
    match_lengths = matches.to(torch.int8)
    for back in range(1, _LONGEST_MATCH):
        matches &= latest_first[:, 1 + back : 1 + back + window] == latest_first[:, back, None]
        match_lengths += matches
    matched, latest = match_lengths.max(1, keepdim=True)

    depths = torch.arange(depth + 1, device=token_table.device)
    # If the draft reaches the end of the sequence, the modulo repeats the loop that was matched.
    token_ids = latest_first.gather(1, -depths % (latest + 1)).long()
    too_deep = depths > max_depths[:, None] * (matched >= _SHORTEST_MATCH)
    return Trees.chains(token_ids.masked_fill_(too_deep, ABSENT))
