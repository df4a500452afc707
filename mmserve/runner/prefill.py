"""Turns a step's prefills into rows of a pass: tokens, image embeddings and their places."""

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
from mmserve.runner.tables import RequestTables


@dataclass(frozen=True)
class ForwardBatch:
    inputs: Tensor
    placement: AttentionMetadata
    deepstack: tuple[Tensor, ...] = ()  # what Qwen3-VL's images add after its first layers

    def followed_by(self, trees: "ForwardBatch") -> "ForwardBatch":
        """One pass for prefills and trees."""
        ours, theirs, extra = self.placement, trees.placement, len(trees.inputs)
        a, b = ours.attention, theirs.attention
        attention = replace(
            a,
            query_starts=torch.cat([a.query_starts[:-1], b.query_starts + len(self.inputs)]),
            req_indexes=torch.cat([a.req_indexes, b.req_indexes]),
            lengths=torch.cat([a.lengths, b.lengths]),
            tree_starts=torch.cat([a.tree_starts, b.tree_starts]),
            paths=F.pad(b.paths, (0, 0, len(self.inputs), 0)),
            max_query_len=max(a.max_query_len, b.max_query_len),
        )
        cos_sin = torch.cat([ours.cos_sin, theirs.cos_sin])
        return ForwardBatch(
            torch.cat([self.inputs, trees.inputs]),
            AttentionMetadata(cos_sin, torch.cat([ours.slots, theirs.slots]), attention),
            tuple(F.pad(level, (0, 0, 0, extra)) for level in self.deepstack),
        )


class PrefillBatch:
    def __init__(self, prefills: list[Prefill], tables: RequestTables) -> None:
        self._prefills, self._tables = prefills, tables
        sizes = [len(prefill.slots) for prefill in prefills]
        self._starts = [0, *accumulate(sizes)]
        self.last_rows = {p.row: end - 1 for p, end in zip(prefills, self._starts[1:], strict=True)}
        indexes = np.hstack([np.arange(p.start, p.start + len(p.slots)) for p in prefills])
        req_indexes = [prefill.row for prefill in prefills]
        self._indexes, self._slots = self._upload(indexes), self._join([p.slots for p in prefills])
        self._token_ids = tables.token_ids[
            self._upload(np.repeat(req_indexes, sizes)), self._indexes
        ]
        self._attention = AttentionBatch(
            query_starts=self._upload(self._starts),
            req_indexes=self._upload(req_indexes),
            page_table=tables.pages,
            lengths=self._indexes + 1,
            tree_starts=self._upload([p.start + len(p.slots) for p in prefills]),
            paths=self._indexes.new_zeros(len(indexes), 0),
            max_query_len=max(sizes),
        )

    def rows(self, model: Model, rope: RopeTable, images: ImageEmbeddings) -> ForwardBatch:
        levels = [model.decoder.embed(self._token_ids)]
        for prefill, start in zip(self._prefills, self._starts, strict=False):
            for image in prefill.images:
                parts = images[image.digest][image.start : image.end].split(levels[0].shape[1], 1)
                levels += [torch.zeros_like(levels[0]) for _ in parts[len(levels) :]]
                for level, part in zip(levels, parts, strict=True):
                    level.narrow(0, start + image.first_row, len(part)).copy_(part)
        cos_sin = rope.cos_sin(self._join([p.positions[:, 1:] for p in self._prefills]))
        return ForwardBatch(
            levels[0], AttentionMetadata(cos_sin, self._slots, self._attention), tuple(levels[1:])
        )

    def settled(self, inputs: Tensor, features: Tensor) -> AcceptedTokens:
        starts = self._attention.query_starts.long()
        return AcceptedTokens(
            req_indexes=self._attention.req_indexes.long(),
            firsts=starts[:-1],
            lasts=starts[1:] - 1,
            token_ids=self._token_ids,
            slots=self._slots,
            indexes=self._indexes,
            positions_before=self._join([p.positions[:, :-1] for p in self._prefills]),
            inputs=inputs,
            features=features,
        )

    def _upload(self, values: object) -> Tensor:
        return upload(values, self._tables.device, np.int32)

    def _join(self, arrays: list[np.ndarray]) -> Tensor:
        return self._upload(np.hstack(arrays))
