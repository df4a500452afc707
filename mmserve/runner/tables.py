"""Each running sequence's tokens and pages, in one fixed row on the device.

The exact lengths live only here: the host plans a step before it has read the one before.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from mmserve.config import PAGE_SIZE
from mmserve.kernels.interface import AttentionBatch
from mmserve.kernels.transfer import upload
from mmserve.runner.scheduler_output import NewRequest
from mmserve.spec.tree import DraftTreeConfig

_DUMMY_LENGTH = 2  # a draft head sees nothing of the first token


@dataclass(frozen=True)
class SeqState:
    """Where a group's sequences stand, as read from the tables."""

    rows: Tensor
    roots: Tensor  # the index of the last token, which is the root of the next tree
    root_ids: Tensor
    steps: Tensor  # the output index of the next token
    max_depths: Tensor  # of a draft that cannot pass the token limit
    positions: Tensor  # of the roots
    slots: Tensor  # int32 [sequences, any], from the root's on
    longest: int


class RequestTables:
    """One more row, with one more page, is a dummy that pads batches and never advances."""

    def __init__(self, num_rows: int, max_length: int, num_pages: int, device: torch.device):
        self.dummy_row, self.dummy_page = num_rows, num_pages
        self.num_rows, self.num_pages = num_rows + 1, num_pages + 1
        width = -(-max_length // PAGE_SIZE)
        self.max_length, self.device = width * PAGE_SIZE, device
        self.pages = torch.full((self.num_rows, width), num_pages, dtype=torch.int32, device=device)
        self.token_ids = self.pages.new_zeros(self.num_rows, self.max_length)
        self._numbers = torch.zeros(4, self.num_rows, dtype=torch.int64, device=device)
        self._lengths = self._numbers[0].fill_(_DUMMY_LENGTH)

    def admit(self, new_requests: list[NewRequest]) -> None:
        for new in new_requests:
            self.token_ids[new.row, : len(new.token_ids)] = upload(new.token_ids, self.device)
        rows = upload([new.row for new in new_requests], self.device, np.int64)
        numbers = [
            (len(new.token_ids), new.prompt_length, new.max_length, new.position_offset)
            for new in new_requests
        ]
        self._numbers.index_copy_(1, rows, upload(numbers, self.device, np.int64).T)

    def add_pages(self, new_pages: list[tuple[int, int, int]]) -> None:
        rows, places, pages = upload(new_pages, self.device, np.int32).T
        self.pages[rows, places] = pages

    def read(self, rows: Tensor, longest: int, spare_slots: int) -> SeqState:
        lengths, prompt_lengths, max_lengths, offsets = self._numbers.index_select(1, rows)
        roots = lengths - 1
        indexes = roots[:, None] + torch.arange(1 + spare_slots, device=self.device)
        slots = self.pages[rows[:, None], indexes // PAGE_SIZE] * PAGE_SIZE + indexes % PAGE_SIZE
        return SeqState(
            rows=rows,
            roots=roots,
            root_ids=self.token_ids[rows, roots].long(),
            steps=lengths - prompt_lengths,
            max_depths=(max_lengths - lengths - 1).clamp_(min=0),
            positions=roots + offsets,
            slots=slots.int(),
            longest=longest,
        )

    def append(self, at: SeqState, token_ids: Tensor, counts: Tensor) -> None:
        """Each sequence gains the first `counts` of its row of tokens."""
        indexes = at.roots[:, None] + torch.arange(1, token_ids.shape[1] + 1, device=self.device)
        self.token_ids[at.rows[:, None], indexes] = token_ids.int()
        self._lengths.index_add_(0, at.rows, counts)
        self._lengths[self.dummy_row].fill_(_DUMMY_LENGTH)

    def tree_attention(
        self,
        at: SeqState,
        depths: Tensor,
        paths: Tensor,
        shape: DraftTreeConfig,
        first_key: int = 0,
    ) -> AttentionBatch:
        """For [sequences, nodes] rows, whose `paths` count slots from the root's."""
        count, size, levels = paths.shape
        tree_starts = at.roots
        if shape.topk == 1:  # a chain's nodes lie in their positions' slots, so they are plain rows
            tree_starts, paths = at.roots + levels, paths[:, :, :0]
        starts = torch.arange(0, count * size + 1, size, dtype=torch.int32, device=self.device)
        return AttentionBatch(
            query_starts=starts,
            req_indexes=at.rows.int(),
            page_table=self.pages,
            lengths=(depths + at.roots[:, None]).add_(1).int().flatten(),
            tree_starts=tree_starts.int(),
            paths=(paths + at.roots[:, None, None]).int().flatten(0, 1),
            max_query_len=size,
            first_key=first_key,
        )
