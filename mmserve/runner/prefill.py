"""Builds the decoder's inputs for a step's prefills: embeddings, positions and KV slots."""

from dataclasses import dataclass, replace
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from mmserve.kernels.interface import AttentionBatch, AttentionMetadata
from mmserve.kernels.transfer import upload
from mmserve.layers.rope import RopeTable
from mmserve.runner.drafter import AcceptedTokens
from mmserve.runner.images import ImageEmbeddings
from mmserve.runner.loading import Model
from mmserve.runner.scheduler_output import Prefill
from mmserve.runner.scorer import ScoredRows
from mmserve.runner.states import prefill_slots
from mmserve.runner.tables import RequestTables


@dataclass(frozen=True)
class ForwardBatch:
    """The inputs of one forward pass of the decoder."""

    inputs_embeds: Tensor  # [tokens, hidden]
    metadata: AttentionMetadata
    deepstack: tuple[Tensor, ...] = ()  # image embeddings to add after each of the first layers

    @property
    def num_tokens(self) -> int:
        return len(self.inputs_embeds)

    def with_decodes(self, decodes: "ForwardBatch") -> "ForwardBatch":
        """A mixed batch: these prefills, and then the decoding sequences' trees."""
        first, second = self.metadata, decodes.metadata
        a, b = first.attention, second.attention
        attention = replace(
            a,
            query_starts=torch.cat([a.query_starts[:-1], b.query_starts + self.num_tokens]),
            req_indexes=torch.cat([a.req_indexes, b.req_indexes]),
            lengths=torch.cat([a.lengths, b.lengths]),
            tree_starts=torch.cat([a.tree_starts, b.tree_starts]),
            paths=F.pad(b.paths, (0, 0, self.num_tokens, 0)),
            max_query_len=max(a.max_query_len, b.max_query_len),
        )
        metadata = AttentionMetadata(
            torch.cat([first.cos_sin, second.cos_sin]),
            torch.cat([first.slots, second.slots]),
            attention,
            _cat_if_present(first.state_slots, second.state_slots),
            _cat_if_present(first.adapter_slots, second.adapter_slots),
        )
        return ForwardBatch(
            torch.cat([self.inputs_embeds, decodes.inputs_embeds]),
            metadata,
            tuple(F.pad(embeds, (0, 0, 0, decodes.num_tokens)) for embeds in self.deepstack),
        )


def _cat_if_present(first: Tensor | None, second: Tensor | None) -> Tensor | None:
    return None if first is None or second is None else torch.cat([first, second])


class PrefillBatch:
    """A step's prefill chunks, packed one after another and uploaded to the device."""

    def __init__(self, prefills: list[Prefill], tables: RequestTables) -> None:
        self._prefills, self._tables = prefills, tables
        sizes = [len(prefill.slots) for prefill in prefills]
        req_indexes = [prefill.req_index for prefill in prefills]
        self._starts = [0, *accumulate(sizes)]
        # By req_index, where each chunk's last token is in the batch.
        self.last_tokens = {
            i: end - 1 for i, end in zip(req_indexes, self._starts[1:], strict=True)
        }
        indexes = np.hstack([np.arange(p.start, p.start + len(p.slots)) for p in prefills])
        self._token_indexes = self._upload(indexes)
        self._slots = self._upload_joined([p.slots for p in prefills])
        self._token_ids = tables.token_ids[
            self._upload(np.repeat(req_indexes, sizes)), self._token_indexes
        ]
        self._attention = AttentionBatch(
            query_starts=self._upload(self._starts),
            req_indexes=self._upload(req_indexes),
            page_table=tables.pages,
            lengths=self._token_indexes + 1,
            tree_starts=self._upload([p.start + len(p.slots) for p in prefills]),
            paths=self._token_indexes.new_zeros(len(indexes), 0),
            max_query_len=max(sizes),
        )

    def forward_batch(self, model: Model, rope: RopeTable, images: ImageEmbeddings) -> ForwardBatch:
        # An image's embedding is the decoder's input and any deepstack embeddings, concatenated.
        embeds = [model.decoder.embed(self._token_ids)]
        for prefill, start in zip(self._prefills, self._starts, strict=False):
            for image in prefill.images:
                parts = images[image.digest][image.start : image.end].split(embeds[0].shape[1], 1)
                embeds += [torch.zeros_like(embeds[0]) for _ in parts[len(embeds) :]]
                for target, part in zip(embeds, parts, strict=True):
                    target.narrow(0, start + image.offset, len(part)).copy_(part)
        cos_sin = rope.cos_sin(self._upload_joined([p.positions[:, 1:] for p in self._prefills]))
        state_slots = adapter_slots = None
        if model.decoder.delta_net:
            state_slots = self._upload(np.vstack([prefill_slots(p) for p in self._prefills]))
        if model.adapters:
            slots = [prefill.adapter_slot for prefill in self._prefills]
            adapter_slots = self._upload(np.repeat(slots, np.diff(self._starts)))
        metadata = AttentionMetadata(
            cos_sin, self._slots, self._attention, state_slots, adapter_slots
        )
        return ForwardBatch(embeds[0], metadata, tuple(embeds[1:]))

    def accepted_tokens(self, inputs_embeds: Tensor, aux_hidden_states: Tensor) -> AcceptedTokens:
        """For the drafter. Every token of a prefill counts as accepted."""
        starts = self._attention.query_starts.long()
        return AcceptedTokens(
            req_indexes=self._attention.req_indexes.long(),
            first_tokens=starts[:-1],
            last_tokens=starts[1:] - 1,
            token_ids=self._token_ids,
            slots=self._slots,
            token_indexes=self._token_indexes,
            previous_positions=self._upload_joined([p.positions[:, :-1] for p in self._prefills]),
            inputs_embeds=inputs_embeds,
            aux_hidden_states=aux_hidden_states,
        )

    def scored_rows(self) -> ScoredRows | None:
        rows, token_ids, top = [], [], 0
        for prefill, first_row in zip(self._prefills, self._starts, strict=False):
            if scoring := prefill.scoring:
                start, end, top = scoring.start, scoring.end, max(top, scoring.top)
                rows.append(np.arange(start, end) + first_row - prefill.start)
                token_ids.append(self._tables.token_ids[prefill.req_index, start + 1 : end + 1])
        if not rows:
            return None
        return ScoredRows(self._upload_joined(rows), torch.cat(token_ids).long(), top)

    def _upload(self, values: object) -> Tensor:
        return upload(values, self._tables.device, np.int32)

    def _upload_joined(self, arrays: list[np.ndarray]) -> Tensor:
        return self._upload(np.hstack(arrays))
