"""All that a runner is told about a step. It is plain data, so other ranks can be sent it."""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from mmserve.adapter import NO_ADAPTER
from mmserve.request import MediaSpan
from mmserve.sampling.sampler import SamplerSettings
from mmserve.scheduler.adapter_pool import AdapterLoad
from mmserve.scheduler.encoder_cache import ImageSlice
from mmserve.spec.tree import NO_DRAFT, DraftTreeConfig


@dataclass(frozen=True)
class NewRequest:
    """A sequence that starts, or resumes after a preemption, and takes an entry of the tables."""

    req_index: int
    token_ids: NDArray[np.int64]
    prompt_length: int
    max_length: int
    position_offset: int  # After the prompt, a token's RoPE position is its index plus this.
    settings: SamplerSettings
    # For a hybrid model: the slot of its recurrent state, and of any snapshot to copy there.
    state_slot: int = -1
    snapshot_slot: int = -1
    adapter_slot: int = NO_ADAPTER


@dataclass(frozen=True)
class ImageChunk:
    """The part [start, end) of an image's tokens that falls in a prefill chunk."""

    digest: bytes
    start: int
    end: int
    offset: int  # where that part begins in the prefill chunk


@dataclass(frozen=True)
class Scoring:
    """The tokens [start, end) of a sequence, each of whose logits score the token after it."""

    start: int
    end: int
    top: int  # the number of alternatives


@dataclass(frozen=True)
class Prefill:
    """A chunk of a sequence's known tokens to compute, from index `start` on."""

    req_index: int
    start: int
    slots: NDArray[np.int32]  # -1 in a page from the prefix cache, which must not be written
    positions: NDArray[np.int32]  # [3, 1 + tokens], beginning with the token before `start`
    images: list[ImageChunk]
    # For a hybrid model: its slot, and each snapshot to take, as a token's index and a slot.
    state_slot: int = -1
    snapshots: list[tuple[int, int]] = field(default_factory=list)
    adapter_slot: int = NO_ADAPTER
    scoring: Scoring | None = None  # within this chunk


@dataclass(frozen=True)
class SamplingFlags:
    """Which of the costly parts of sampling a batch needs."""

    num_with_penalties: int = 0  # Only the first N sequences have penalties, bias or min_tokens.
    top_logprobs: int | None = None  # None if no sequence wants logprobs
    grammar: bool = False


@dataclass(frozen=True)
class SamplingBatch:
    """Sequences that sample together."""

    req_indexes: list[int] = field(default_factory=list)
    max_seq_len: int = 0  # an upper bound, since only the device knows the exact lengths
    flags: SamplingFlags = field(default_factory=SamplingFlags)


@dataclass(frozen=True)
class SchedulerOutput:
    new_requests: list[NewRequest] = field(default_factory=list)
    # Each is a req_index, an index in that sequence's page table, and the page to put there.
    new_pages: list[tuple[int, int, int]] = field(default_factory=list)
    images: list[MediaSpan] = field(default_factory=list)  # to encode whole
    image_slices: list[ImageSlice] = field(default_factory=list)
    prefills: list[Prefill] = field(default_factory=list)
    # The sequences whose prompt ends in this step, and which sample their first token.
    finished_prefills: SamplingBatch = field(default_factory=SamplingBatch)
    decodes: SamplingBatch = field(default_factory=SamplingBatch)
    # Each is a req_index, and the token index and slot of the next snapshot in its answer.
    decode_snapshots: list[tuple[int, int, int]] = field(default_factory=list)
    tree_config: DraftTreeConfig = NO_DRAFT
    digests_to_drop: list[bytes] = field(default_factory=list)  # images to free after the step
    adapter_loads: list[AdapterLoad] = field(default_factory=list)
