"""The running sequences' tokens and page tables on the device, indexed by `req_index`.

Only these tables have the exact lengths, since the host may schedule a step before it has read
the results of the one before.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from mmserve.adapter import NO_ADAPTER
from mmserve.config import PAGE_SIZE
from mmserve.kernels.interface import AttentionBatch, AttentionMetadata
from mmserve.kernels.transfer import upload
from mmserve.layers.rope import RopeTable
from mmserve.runner.scheduler_output import NewRequest
from mmserve.spec.tree import DraftTreeConfig

_DUMMY_LENGTH = 2  # A draft head does not attend to the first token, so it needs a second.


@dataclass(frozen=True)
class SeqState:
    """The state of a batch's sequences, as read from the tables.

    A sequence's last token has no KV yet, and is the root of its next draft tree.
    """

    req_indexes: Tensor
    root_indexes: Tensor  # the root's index in its sequence
    root_ids: Tensor
    root_positions: Tensor  # for RoPE
    output_indexes: Tensor  # the next token's index in the answer
    max_depths: Tensor  # the deepest draft that stays within the token limit
    slots: Tensor  # int32 [sequences, 1 + lookahead]: the root's KV slot and those after it
    max_seq_len: int
    adapter_slots: Tensor


class RequestTables:
    """The last entry and the last page are a dummy sequence, which pads batches and never grows."""

    def __init__(self, max_num_seqs: int, max_length: int, num_pages: int, device: torch.device):
        self.dummy_req_index, self.dummy_page = max_num_seqs, num_pages
        self.num_reqs, self.num_pages = max_num_seqs + 1, num_pages + 1
        width = -(-max_length // PAGE_SIZE)
        self.max_length, self.device = width * PAGE_SIZE, device
        self.pages = torch.full((self.num_reqs, width), num_pages, dtype=torch.int32, device=device)
        self.token_ids = self.pages.new_zeros(self.num_reqs, self.max_length)
        # Each sequence's length, prompt length, longest length, position offset and adapter slot.
        self._scalars = torch.zeros(5, self.num_reqs, dtype=torch.int64, device=device)
        self._lengths = self._scalars[0].fill_(_DUMMY_LENGTH)
        self._scalars[4].fill_(NO_ADAPTER)

    def add_requests(self, new_requests: list[NewRequest]) -> None:
        for new in new_requests:
            self.token_ids[new.req_index, : len(new.token_ids)] = upload(new.token_ids, self.device)
        req_indexes = upload([new.req_index for new in new_requests], self.device, np.int64)
        scalars = [
            (len(r.token_ids), r.prompt_length, r.max_length, r.position_offset, r.adapter_slot)
            for r in new_requests
        ]
        self._scalars.index_copy_(1, req_indexes, upload(scalars, self.device, np.int64).T)

    def add_pages(self, new_pages: list[tuple[int, int, int]]) -> None:
        req_indexes, page_indexes, pages = upload(new_pages, self.device, np.int32).T
        self.pages[req_indexes, page_indexes] = pages

    def read(self, req_indexes: Tensor, max_seq_len: int, num_lookahead_slots: int) -> SeqState:
        scalars = self._scalars.index_select(1, req_indexes)
        lengths, prompt_lengths, max_lengths, offsets, adapter_slots = scalars
        roots = lengths - 1
        indexes = roots[:, None] + torch.arange(1 + num_lookahead_slots, device=self.device)
        pages = self.pages[req_indexes[:, None], indexes // PAGE_SIZE]
        return SeqState(
            req_indexes=req_indexes,
            root_indexes=roots,
            root_ids=self.token_ids[req_indexes, roots].long(),
            root_positions=roots + offsets,
            output_indexes=lengths - prompt_lengths,
            max_depths=(max_lengths - lengths - 1).clamp_(min=0),
            slots=(pages * PAGE_SIZE + indexes % PAGE_SIZE).int(),
            max_seq_len=max_seq_len,
            adapter_slots=adapter_slots,
        )

    def append(self, seqs: SeqState, token_ids: Tensor, num_new_tokens: Tensor) -> None:
        """Append `token_ids[i, : num_new_tokens[i]]` to each sequence i."""
        offsets = torch.arange(1, token_ids.shape[1] + 1, device=self.device)
        indexes = seqs.root_indexes[:, None] + offsets
        self.token_ids[seqs.req_indexes[:, None], indexes] = token_ids.int()
        self._lengths.index_add_(0, seqs.req_indexes, num_new_tokens)
        self._lengths[self.dummy_req_index].fill_(_DUMMY_LENGTH)

    def tree_metadata(
        self,
        seqs: SeqState,
        depths: Tensor,
        paths: Tensor,
        tree_config: DraftTreeConfig,
        rope: RopeTable,
        root_positions: Tensor,
        first_slot: int = 0,
        shift: int = 0,
    ) -> AttentionMetadata:
        """For a forward pass over [sequences, nodes]. `paths` count KV slots from the root's.

        The nodes take the slots from `first_slot` on. `shift` is 1 for a draft head, where each
        token has the position of the one before it, and the first token has no entry.
        """
        num_seqs, num_nodes, path_len = paths.shape
        tree_starts = roots = seqs.root_indexes
        if tree_config.topk == 1:
            # A chain's nodes are in the slots of their positions, so causal attention is enough.
            tree_starts, paths = roots + path_len, paths[:, :, :0]
        end = num_seqs * num_nodes + 1
        batch = AttentionBatch(
            query_starts=torch.arange(0, end, num_nodes, dtype=torch.int32, device=self.device),
            req_indexes=seqs.req_indexes.int(),
            page_table=self.pages,
            lengths=(depths + roots[:, None]).add_(1).int().flatten(),
            tree_starts=tree_starts.int(),
            paths=(paths + roots[:, None, None]).int().flatten(0, 1),
            max_query_len=num_nodes,
            first_key=shift,
        )
        positions = (depths + root_positions[:, None]).flatten()
        cos_sin = rope.of_text(positions.sub_(shift) if shift else positions)
        slots = seqs.slots[:, first_slot : first_slot + num_nodes].contiguous().flatten()
        return AttentionMetadata(cos_sin, slots, batch)
