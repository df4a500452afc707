"""A step's plan as plain data: all that a runner needs, on this rank or another."""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from mmserve.config import PAGE_SIZE
from mmserve.request import MediaSpan
from mmserve.sampling.sampler import Settings
from mmserve.scheduler.encoder_cache import ImageSlice
from mmserve.scheduler.plan import Chunk, Plan
from mmserve.scheduler.sequence import Sequence
from mmserve.spec.tree import NO_DRAFT, DraftTreeConfig


@dataclass(frozen=True)
class NewRequest:
    """A sequence takes over a row of the tables."""

    row: int
    token_ids: NDArray[np.int64]
    prompt_length: int
    max_length: int
    position_offset: int
    settings: Settings


@dataclass(frozen=True)
class ImageRows:
    """An image's tokens [start, end) are a prefill's rows from `first_row` on."""

    digest: bytes
    start: int
    end: int
    first_row: int


@dataclass(frozen=True)
class Prefill:
    """Known tokens to compute, from index `start` of a sequence on."""

    row: int
    start: int
    slots: NDArray[np.int32]  # negative in a page that came from the prefix cache
    positions: NDArray[np.int32]  # [3, 1 + tokens], from the token before `start`
    images: list[ImageRows]


@dataclass(frozen=True)
class SamplingFlags:
    """The costly parts of sampling that a group asks for."""

    steered: int = 0  # only the first N sequences have penalties, bias or min_tokens
    top_logprobs: int | None = None  # None if no logprob is wanted at all
    grammar: bool = False


@dataclass(frozen=True)
class Group:
    """Sequences that sample together."""

    rows: list[int] = field(default_factory=list)
    longest: int = 0  # none has more tokens
    needs: SamplingFlags = field(default_factory=SamplingFlags)


@dataclass(frozen=True)
class SchedulerOutput:
    new_requests: list[NewRequest] = field(default_factory=list)
    new_pages: list[tuple[int, int, int]] = field(default_factory=list)  # row, place, page
    images: list[MediaSpan] = field(default_factory=list)  # to encode whole
    image_slices: list[ImageSlice] = field(default_factory=list)
    prefills: list[Prefill] = field(default_factory=list)
    finished_prefills: Group = field(
        default_factory=Group
    )  # whose prefill ends, and gives a first token
    streams: Group = field(default_factory=Group)
    shape: DraftTreeConfig = NO_DRAFT
    digests_to_drop: list[bytes] = field(default_factory=list)


def scheduler_output(plan: Plan, shape: DraftTreeConfig) -> SchedulerOutput:
    return SchedulerOutput(
        [_admission(sequence) for sequence in plan.admitted],
        plan.new_pages,
        plan.encoder.images,
        plan.encoder.slices,
        [_prefill(chunk) for chunk in plan.chunks],
        _group(plan.finished_prefills),
        _group(plan.streams),
        shape,
        plan.digests_to_drop,
    )


def _admission(sequence: Sequence) -> NewRequest:
    request, shared = sequence.request, sequence.choices.shared
    token_ids = np.array(sequence.token_ids, np.int64)
    settings = Settings.of(
        request, sequence.index, token_ids, shared.stop_ids, shared.biased_ids, shared.biases
    )
    return NewRequest(
        sequence.row,
        token_ids,
        len(request.prompt.token_ids),
        sequence.max_length,
        sequence.choices.position_offset,
        settings,
    )


def _prefill(chunk: Chunk) -> Prefill:
    sequence, start, end = chunk.sequence, chunk.start, chunk.end
    indexes = np.arange(start - 1, end, dtype=np.int32).clip(min=0)
    pages, places = np.divmod(indexes[1:], PAGE_SIZE)
    slots = np.array(sequence.pages, np.int32)[pages] * PAGE_SIZE + places
    slots[indexes[1:] < sequence.num_shared_tokens] = -1
    positions = np.tile(indexes + sequence.choices.position_offset, (3, 1))
    if (table := sequence.request.prompt.positions) is not None:
        in_prompt = indexes < table.shape[1]
        positions[:, in_prompt] = table[:, indexes[in_prompt]]
    images = []
    for image in sequence.images_in(start, end):
        first, last = max(start, image.offset), min(end, image.end)
        images.append(
            ImageRows(image.digest, first - image.offset, last - image.offset, first - start)
        )
    return Prefill(sequence.row, start, slots, positions, images)


def _group(sequences: list[Sequence]) -> Group:
    if not sequences:
        return Group()
    longest = max([len(sequence.pages) for sequence in sequences]) * PAGE_SIZE
    steered, grammar, tops = 0, False, []
    for count, sequence in enumerate(sequences, 1):
        if (request := sequence.request).is_plain:
            continue
        if request.has_penalties or request.params.logit_bias or sequence.finisher.banned():
            steered = count
        if request.params.logprobs:
            tops.append(request.params.top_logprobs)
        grammar |= request.grammar is not None
    needs = SamplingFlags(steered, max(tops, default=None), grammar)
    return Group([sequence.row for sequence in sequences], longest, needs)
