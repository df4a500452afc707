"""Turns the scheduler's batch into a SchedulerOutput, so that the runner never sees a Sequence."""

import numpy as np

from mmserve.config import PAGE_SIZE
from mmserve.runner.scheduler_output import (
    ImageChunk,
    NewRequest,
    Prefill,
    SamplingBatch,
    SamplingFlags,
    SchedulerOutput,
    Scoring,
)
from mmserve.sampling.sampler import SamplerSettings
from mmserve.scheduler.batch import PrefillChunk, ScheduledBatch
from mmserve.scheduler.sequence import Sequence
from mmserve.spec.tree import DraftTreeConfig


def make_scheduler_output(batch: ScheduledBatch, tree_config: DraftTreeConfig) -> SchedulerOutput:
    return SchedulerOutput(
        new_requests=[_new_request(sequence) for sequence in batch.new_seqs],
        new_pages=batch.new_pages,
        images=batch.encoder.images,
        image_slices=batch.encoder.slices,
        prefills=[_prefill(chunk) for chunk in batch.chunks],
        finished_prefills=_sampling_batch(batch.finished_prefills),
        decodes=_sampling_batch(batch.decode_seqs),
        decode_snapshots=batch.decode_snapshots,
        tree_config=tree_config,
        digests_to_drop=batch.digests_to_drop,
        adapter_loads=batch.adapter_loads,
    )


def _new_request(sequence: Sequence) -> NewRequest:
    request, shared = sequence.request, sequence.group.shared
    token_ids = np.array(sequence.token_ids, np.int64)
    settings = SamplerSettings.from_request(
        request, sequence.index, token_ids, shared.stop_ids, shared.biased_ids, shared.biases
    )
    return NewRequest(
        sequence.req_index,
        token_ids,
        len(request.prompt.token_ids),
        sequence.max_length,
        sequence.group.position_offset,
        settings,
        sequence.state_slot,
        sequence.snapshot_slot,
        sequence.adapter_slot,
    )


def _prefill(chunk: PrefillChunk) -> Prefill:
    sequence, start, end = chunk.sequence, chunk.start, chunk.end
    # A draft head needs the position of the token before the chunk too.
    indexes = np.arange(start - 1, end, dtype=np.int32).clip(min=0)
    page_indexes, offsets = np.divmod(indexes[1:], PAGE_SIZE)
    slots = np.array(sequence.pages, np.int32)[page_indexes] * PAGE_SIZE + offsets
    slots[indexes[1:] < sequence.num_shared_tokens] = -1
    positions = np.tile(indexes + sequence.group.position_offset, (3, 1))
    if (prompt_positions := sequence.request.prompt.positions) is not None:
        in_prompt = indexes < prompt_positions.shape[1]
        positions[:, in_prompt] = prompt_positions[:, indexes[in_prompt]]
    images = []
    for image in sequence.images_in(start, end):
        first, last = max(start, image.offset), min(end, image.end)
        images.append(
            ImageChunk(image.digest, first - image.offset, last - image.offset, first - start)
        )
    scoring = None
    if chunk.scored and (scores := sequence.group.scores):
        scoring = Scoring(chunk.scored.start, chunk.scored.stop, scores.top)
    return Prefill(
        sequence.req_index,
        start,
        slots,
        positions,
        images,
        sequence.state_slot,
        chunk.snapshots,
        sequence.adapter_slot,
        scoring,
    )


def _sampling_batch(sequences: list[Sequence]) -> SamplingBatch:
    if not sequences:
        return SamplingBatch()
    max_seq_len = max([len(sequence.pages) for sequence in sequences]) * PAGE_SIZE
    num_with_penalties, has_grammar, top_logprobs = 0, False, []
    for count, sequence in enumerate(sequences, 1):
        if (request := sequence.request).is_plain:
            continue
        if request.has_penalties or request.params.logit_bias or sequence.finisher.banned():
            num_with_penalties = count
        if request.params.logprobs:
            top_logprobs.append(request.params.top_logprobs)
        has_grammar |= request.grammar is not None
    flags = SamplingFlags(num_with_penalties, max(top_logprobs, default=None), has_grammar)
    return SamplingBatch([sequence.req_index for sequence in sequences], max_seq_len, flags)
