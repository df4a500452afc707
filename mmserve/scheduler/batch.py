"""The limits of a step, and the batch that the scheduler fills within them."""

import sys
from dataclasses import dataclass, field

from mmserve.scheduler.adapter_pool import AdapterLoad
from mmserve.scheduler.encoder_cache import EncoderBatch, EncoderLimits
from mmserve.scheduler.sequence import Sequence
from mmserve.scheduler.states import Snapshot, StateLimits


@dataclass(frozen=True)
class SchedulerLimits:
    num_pages: int
    max_num_seqs: int
    max_num_batched_tokens: int
    encoder: EncoderLimits
    prefix_caching: bool = True
    max_decode_tokens: int = sys.maxsize  # in one step, drafts included
    states: StateLimits | None = None  # for a hybrid model
    max_adapters: int = 0  # different ones among the running sequences
    max_cached_pages: int | None = None  # free pages that stay in the prefix cache


@dataclass(frozen=True)
class SpecBudget:
    """What each decoding sequence needs in one step. The defaults are those without drafts."""

    num_tokens: int = 1  # of the step's token budget
    num_lookahead_slots: int = 0  # KV slots beyond its known tokens
    max_new_tokens: int = 1  # the most tokens that one step can append
    # A draft head needs the hidden state of a cached prefix's last token, so that is recomputed.
    needs_hidden_states: bool = False


@dataclass(frozen=True)
class PrefillChunk:
    """The known tokens [start, end) of a sequence."""

    sequence: Sequence
    start: int
    end: int
    snapshots: list[Snapshot] = field(default_factory=list)
    scored: range = range(0)  # the tokens whose logits score the prompt's next token


@dataclass
class ScheduledBatch:
    """One step's work. The engine turns it into a SchedulerOutput for the runner."""

    token_budget: int  # what is left of it
    encoder: EncoderBatch
    new_seqs: list[Sequence] = field(default_factory=list)  # that start or resume
    # Each is a req_index, an index in that sequence's page table, and the page to put there.
    new_pages: list[tuple[int, int, int]] = field(default_factory=list)
    decode_seqs: list[Sequence] = field(default_factory=list)
    # Each is a req_index, and the token index and slot of the next snapshot in its answer.
    decode_snapshots: list[tuple[int, int, int]] = field(default_factory=list)
    chunks: list[PrefillChunk] = field(default_factory=list)
    # The sequences whose prompt ends in this step, and which sample their first token.
    finished_prefills: list[Sequence] = field(default_factory=list)
    digests_to_drop: list[bytes] = field(default_factory=list)  # images to free after the step
    adapter_loads: list[AdapterLoad] = field(default_factory=list)
    # Each sequence for which images are encoded, and its part of `encoder.work_done`.
    encoder_work: list[tuple[Sequence, int]] = field(default_factory=list)
