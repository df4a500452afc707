"""What a step may hold, and what the scheduler puts in it."""

import sys
from dataclasses import dataclass, field

from mmserve.scheduler.encoder_cache import EncoderLimits, EncoderPlan
from mmserve.scheduler.sequence import Sequence


@dataclass(frozen=True)
class Limits:
    num_pages: int
    max_num_seqs: int
    tokens_per_step: int
    encoder: EncoderLimits
    prefix_caching: bool = True
    stream_rows: int = sys.maxsize  # of a step's tokens, the most that streams and drafts may take


@dataclass(frozen=True)
class SpecBudget:
    """What speculation asks of the scheduler in one step."""

    rows: int = 1  # of the budget, for each decoding sequence
    slots: int = 0  # in its pages, beyond its known tokens
    gain: int = 1  # the most tokens that one step can append
    needs_features: bool = False  # a draft head needs the state of the token before a cached prefix


@dataclass(frozen=True)
class Chunk:
    """The known tokens [start, end) of a sequence."""

    sequence: Sequence
    start: int
    end: int


@dataclass
class Plan:
    tokens_left: int
    encoder: EncoderPlan
    admitted: list[Sequence] = field(default_factory=list)
    new_pages: list[tuple[int, int, int]] = field(default_factory=list)  # row, place, page
    streams: list[Sequence] = field(default_factory=list)
    chunks: list[Chunk] = field(default_factory=list)
    finished_prefills: list[Sequence] = field(
        default_factory=list
    )  # whose chunk gives a first token
    digests_to_drop: list[bytes] = field(default_factory=list)  # after the step
