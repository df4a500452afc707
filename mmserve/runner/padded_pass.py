"""The inputs of a pass with prefills, at the fixed sizes and addresses that a graph needs."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import zip_longest

import torch
from torch import Tensor

from mmserve.kernels.interface import AttentionBatch, AttentionMetadata
from mmserve.runner.loading import Model
from mmserve.runner.prefill import ForwardBatch
from mmserve.runner.tables import RequestTables


class PaddedPass:
    """The padding rows belong to no sequence and store nothing, so their values do not matter."""

    def __init__(
        self, model: Model, tables: RequestTables, buckets: list[int], tree_levels: int
    ) -> None:
        config, vision, size = model.config.decoder, model.config.vision, max(buckets)

        def zeros(*shape: int, dtype: torch.dtype = torch.int32) -> Tensor:
            return torch.zeros(shape, dtype=dtype, device=tables.device)

        levels = 1 + len(vision.deepstack_layers if vision else ())
        embeddings = zeros(levels, size, config.hidden_size, dtype=model.kernels.dtype)
        cos_sin, slots = zeros(size, config.head_dim, dtype=torch.float32), zeros(size)
        whole = AttentionBatch(
            query_starts=zeros(size + 1),
            req_indexes=zeros(size),
            page_table=tables.pages,
            lengths=zeros(size),
            tree_starts=zeros(size),
            paths=zeros(size, tree_levels),
            max_query_len=size,
        )
        self._buckets: list[ForwardBatch] = []
        for bucket in sorted(buckets):
            # Padded streams may bring the sequences to more than the tables have rows.
            sequences = min(bucket, 2 * tables.num_rows)
            attention = replace(
                whole,
                query_starts=whole.query_starts[: sequences + 1],
                req_indexes=whole.req_indexes[:sequences],
                lengths=whole.lengths[:bucket],
                tree_starts=whole.tree_starts[:sequences],
                paths=whole.paths[:bucket],
                max_query_len=bucket,
            )
            inputs, *deepstack = embeddings[:, :bucket]
            placement = AttentionMetadata(cos_sin[:bucket], slots[:bucket], attention)
            self._buckets.append(ForwardBatch(inputs, placement, tuple(deepstack)))
        slots.fill_(-1)

    def __iter__(self) -> Iterator[ForwardBatch]:
        """Each bucket, the largest first."""
        return reversed(self._buckets)

    def fill(self, rows: ForwardBatch) -> ForwardBatch | None:
        """Copy a pass into the smallest bucket that holds it, if there is one."""
        count, source = len(rows.inputs), rows.placement.attention
        padded = next((bucket for bucket in self._buckets if len(bucket.inputs) >= count), None)
        if not padded:
            return None
        target = padded.placement.attention
        padded.inputs[:count] = rows.inputs
        for level, values in zip_longest(padded.deepstack, rows.deepstack):
            if values is None:
                level.zero_()
            else:
                level[:count] = values
        padded.placement.cos_sin[:count] = rows.placement.cos_sin
        padded.placement.slots.fill_(-1)[:count] = rows.placement.slots
        target.query_starts.fill_(count)[: len(source.query_starts)] = source.query_starts
        target.req_indexes[: len(source.req_indexes)] = source.req_indexes
        target.tree_starts[: len(source.tree_starts)] = source.tree_starts
        target.lengths[:count] = source.lengths
        target.paths[:count, : source.paths.shape[1]] = source.paths
        return padded
