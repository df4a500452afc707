"""Static buffers for a batch with prefills, since a CUDA graph needs fixed sizes and addresses."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import zip_longest

import torch
from torch import Tensor

from mmserve.kernels.interface import STATE_COLUMNS, AttentionBatch, AttentionMetadata
from mmserve.runner.loading import Model
from mmserve.runner.prefill import ForwardBatch
from mmserve.runner.tables import RequestTables


class PaddedBatches:
    """One ForwardBatch for each bucket of token counts, all of them views of the same buffers.

    Padding tokens belong to no sequence and write no KV or state, so their values do not matter.
    """

    def __init__(
        self, model: Model, tables: RequestTables, buckets: list[int], max_path_len: int
    ) -> None:
        config, vision, max_tokens = model.config.decoder, model.config.vision, max(buckets)

        def zeros(*shape: int, dtype: torch.dtype = torch.int32) -> Tensor:
            return torch.zeros(shape, dtype=dtype, device=tables.device)

        num_embeds = 1 + len(vision.deepstack_layers if vision else ())
        embeds = zeros(num_embeds, max_tokens, config.hidden_size, dtype=model.kernels.dtype)
        cos_sin = zeros(max_tokens, config.rope.rotary_dim, dtype=torch.float32)
        slots, state_slots = zeros(max_tokens), zeros(max_tokens, STATE_COLUMNS)
        adapter_slots = zeros(max_tokens)
        largest = AttentionBatch(
            query_starts=zeros(max_tokens + 1),
            req_indexes=zeros(max_tokens),
            page_table=tables.pages,
            lengths=zeros(max_tokens),
            tree_starts=zeros(max_tokens),
            paths=zeros(max_tokens, max_path_len),
            max_query_len=max_tokens,
        )
        self._buckets: list[ForwardBatch] = []
        for num_tokens in sorted(buckets):
            # The decodes are padded too, so a batch may have more sequences than the tables hold.
            num_seqs = min(num_tokens, 2 * tables.num_reqs)
            attention = replace(
                largest,
                query_starts=largest.query_starts[: num_seqs + 1],
                req_indexes=largest.req_indexes[:num_seqs],
                lengths=largest.lengths[:num_tokens],
                tree_starts=largest.tree_starts[:num_seqs],
                paths=largest.paths[:num_tokens],
                max_query_len=num_tokens,
            )
            inputs_embeds, *deepstack = embeds[:, :num_tokens]
            metadata = AttentionMetadata(
                cos_sin[:num_tokens],
                slots[:num_tokens],
                attention,
                state_slots[:num_tokens] if config.delta_net else None,
                adapter_slots[:num_tokens] if model.adapters else None,
            )
            self._buckets.append(ForwardBatch(inputs_embeds, metadata, tuple(deepstack)))
        for buffer in slots, state_slots, adapter_slots:
            buffer.fill_(-1)

    def __iter__(self) -> Iterator[ForwardBatch]:
        """Each bucket, the largest first."""
        return reversed(self._buckets)

    def pad(self, batch: ForwardBatch) -> ForwardBatch | None:
        """Copy a batch into the smallest bucket that holds it. Returns None if none does."""
        num_tokens = batch.num_tokens
        padded = next((bucket for bucket in self._buckets if bucket.num_tokens >= num_tokens), None)
        if not padded:
            return None
        source, target = batch.metadata.attention, padded.metadata.attention
        padded.inputs_embeds[:num_tokens] = batch.inputs_embeds
        for buffer, values in zip_longest(padded.deepstack, batch.deepstack):
            if values is None:
                buffer.zero_()
            else:
                buffer[:num_tokens] = values
        padded.metadata.cos_sin[:num_tokens] = batch.metadata.cos_sin
        for name in "slots", "state_slots", "adapter_slots":
            if (buffer := getattr(padded.metadata, name)) is not None:
                buffer.fill_(-1)[:num_tokens] = getattr(batch.metadata, name)
        target.query_starts.fill_(num_tokens)[: len(source.query_starts)] = source.query_starts
        target.req_indexes[: len(source.req_indexes)] = source.req_indexes
        target.tree_starts[: len(source.tree_starts)] = source.tree_starts
        target.lengths[:num_tokens] = source.lengths
        target.paths[:num_tokens, : source.paths.shape[1]] = source.paths
        return padded
