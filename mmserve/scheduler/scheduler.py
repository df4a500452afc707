"""Plans each step. There are no phases: a step spends one budget on tokens not yet computed.

A step may be planned before the last is committed. Steps run in order on the device, so a page
or a row can be handed on at once, and only the streams' lengths are uncertain.
"""

import sys
from collections import deque
from dataclasses import dataclass, field

from mmserve.config import PAGE_SIZE
from mmserve.request import ImageSpan
from mmserve.scheduler.encoder_cache import EncoderCache
from mmserve.scheduler.pages import PagePool
from mmserve.scheduler.sequence import Sequence

_DRAFT_SHARE = 0.75  # of a step's tokens, while prompts wait


@dataclass(frozen=True)
class Limits:
    num_pages: int
    max_num_seqs: int
    tokens_per_step: int
    patches_per_step: int  # the encoder's budget; a step's first image may exceed it
    encoder_cache_tokens: int
    prefix_caching: bool = True
    stream_rows: int = sys.maxsize  # of a step's tokens, the most that streams and drafts may take


@dataclass(frozen=True)
class DraftRoom:
    """What speculation asks of the scheduler in one step."""

    rows: int = 1  # of the budget, for each decoding sequence
    slots: int = 0  # in its pages, beyond its known tokens
    gain: int = 1  # the most tokens that it can come to have more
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
    patches_left: int
    admitted: list[Sequence] = field(default_factory=list)
    new_pages: list[tuple[int, int, int]] = field(default_factory=list)  # row, place, page
    streams: list[Sequence] = field(default_factory=list)
    chunks: list[Chunk] = field(default_factory=list)
    starters: list[Sequence] = field(default_factory=list)  # whose chunk gives a first token
    images_to_encode: list[ImageSpan] = field(default_factory=list)
    digests_to_drop: list[bytes] = field(default_factory=list)  # after the step


class Scheduler:
    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.pool = PagePool(limits.num_pages)
        self.encoder_cache = EncoderCache(limits.encoder_cache_tokens)
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []  # in order of admission
        self.num_preemptions = 0
        self._free_rows = list(reversed(range(limits.max_num_seqs)))
        self._num_turns = 0
        self._last_turns = [0] * limits.max_num_seqs  # by row: when it last decoded

    def schedule(self, draft: DraftRoom) -> Plan:
        plan = Plan(self.limits.tokens_per_step, self.limits.patches_per_step)
        self._grow_or_preempt(plan, draft)
        # Streams go first, so that a long prefill never stops them.
        prefills = [sequence for sequence in self.running if not sequence.is_decoding]
        budget = plan.tokens_left
        if draft.rows > 1 and (prefills or (self.waiting and self._free_rows)):
            budget = int(_DRAFT_SHARE * budget)  # nor may their drafts shut new requests out
        self._add_streams(plan, max(1, min(budget, self.limits.stream_rows) // draft.rows), draft)
        for sequence in prefills:
            self._add_chunk(plan, sequence)
        self._admit(plan, draft)
        # Only now, since no chunk may count on a page that another is filling in the same step.
        for chunk in plan.chunks:
            self._record_computed(chunk.sequence, chunk.end)
        plan.digests_to_drop = self.encoder_cache.trim()
        return plan

    def commit(self, sequence: Sequence, gain: int) -> None:
        """The tokens of a step, which could have given it `gain`, are now in the sequence."""
        sequence.num_pending -= gain
        count = len(sequence.token_ids) - 1
        if sequence.row >= 0 and count // PAGE_SIZE > sequence.num_published_pages:
            self._record_computed(sequence, count)

    def _record_computed(self, sequence: Sequence, count: int) -> None:
        """Offer the pages that are now full to the prefix cache."""
        sequence.num_computed_tokens = count
        while sequence.num_published_pages < count // PAGE_SIZE and self.limits.prefix_caching:
            page = sequence.num_published_pages
            self.pool.publish(sequence.pages[page], sequence.page_key(page))
            sequence.num_published_pages += 1

    def remove(self, sequence: Sequence) -> None:
        if sequence.row < 0:
            self.waiting.remove(sequence)
            return
        self._evict(sequence)
        if not self.running and self.pool.num_free != self.pool.num_pages:
            raise RuntimeError(f"{self.pool.num_pages - self.pool.num_free} KV pages were lost")

    def restart(self) -> None:
        """A planned step did not run to its end, so nothing that it was to compute can be trusted.

        No other step may be in flight. The runner must drop its images' embeddings too.
        """
        while self.running:
            self._preempt_newest()
        for sequence in self.waiting:
            sequence.num_pending = 0
        self.pool.forget_keys()
        self.encoder_cache.clear()

    def _evict(self, sequence: Sequence) -> None:
        self.running.remove(sequence)
        self.pool.release(sequence.pages)
        self._free_rows.append(sequence.row)
        sequence.row, sequence.pages, sequence.is_decoding = -1, [], False

    def _grow_or_preempt(self, plan: Plan, draft: DraftRoom) -> None:
        """Give each sequence the pages for this step, oldest first, at the cost of the newest."""
        at_an_edge = [
            sequence
            for sequence in self.running
            if len(sequence.token_ids) + sequence.num_pending + draft.slots
            > len(sequence.pages) * PAGE_SIZE
        ]
        for sequence in at_an_edge:
            missing = _pages_needed(sequence, draft) - len(sequence.pages)
            while missing > 0 and sequence.row >= 0:
                if pages := self.pool.acquire(missing):
                    _give_pages(plan, sequence, pages)
                    break
                self._preempt_newest()

    def _preempt_newest(self) -> None:
        newest = self.running[-1]
        self._evict(newest)
        self.waiting.appendleft(newest)
        self.num_preemptions += 1

    def _admit(self, plan: Plan, draft: DraftRoom) -> None:
        if not self.waiting:
            return
        being_computed = {self._next_key(s, s.num_published_pages) for s in self.running}
        passed_over = []
        while self.waiting and self._free_rows and plan.tokens_left > 0:
            sequence = self.waiting[0]
            if sequence.num_pending:  # preempted, and its last tokens are still on their way
                break
            keys = map(sequence.page_key, range(self._num_cacheable_pages(sequence)))
            cached = self.pool.lookup(keys)
            next_key = self._next_key(sequence, len(cached))
            if next_key and next_key in being_computed:
                # A twin, such as another choice of one request: soon its prefix is a cache hit.
                passed_over.append(self.waiting.popleft())
                continue
            pages = self.pool.acquire(_pages_needed(sequence, draft) - len(cached), cached)
            if pages is None:
                break
            being_computed.add(next_key)
            self._start(plan, self.waiting.popleft(), len(cached), draft)
            _give_pages(plan, sequence, pages)
            self._add_chunk(plan, sequence)
        self.waiting.extendleft(reversed(passed_over))

    def _start(self, plan: Plan, sequence: Sequence, hits: int, draft: DraftRoom) -> None:
        self.running.append(sequence)
        plan.admitted.append(sequence)
        sequence.row, sequence.num_published_pages = self._free_rows.pop(), hits
        sequence.num_shared_tokens = hits * PAGE_SIZE
        sequence.num_computed_tokens = max(0, hits * PAGE_SIZE - draft.needs_features)
        if sequence.num_cached_tokens is None:
            sequence.num_cached_tokens = sequence.num_shared_tokens

    def _num_cacheable_pages(self, sequence: Sequence) -> int:
        # The last token is always computed, for its logits.
        return (len(sequence.token_ids) - 1) // PAGE_SIZE if self.limits.prefix_caching else 0

    def _next_key(self, sequence: Sequence, page: int) -> bytes | None:
        return sequence.page_key(page) if page < self._num_cacheable_pages(sequence) else None

    def _add_streams(self, plan: Plan, most: int, draft: DraftRoom) -> None:
        """They take turns, and no draft is cut: the step count must not follow the load."""
        streams = [
            sequence
            for sequence in self.running
            # Any step in flight gives a token, which may be the last that the limit allows.
            if sequence.is_decoding
            and (not sequence.num_pending or sequence.finisher.remaining > 1)
        ]
        if len(streams) > most:
            streams.sort(key=lambda sequence: self._last_turns[sequence.row])
            del streams[most:]
            for sequence in streams:
                self._num_turns += 1
                self._last_turns[sequence.row] = self._num_turns
        streams.sort(key=lambda sequence: sequence.request.is_plain)  # the sampler edits a prefix
        for sequence in streams:
            sequence.num_pending += draft.gain
        plan.streams = streams
        plan.tokens_left -= len(streams) * draft.rows

    def _add_chunk(self, plan: Plan, sequence: Sequence) -> None:
        # Back from preemption it stops one short, to go on with the very draft that it would have.
        start, goal = sequence.num_computed_tokens, len(sequence.token_ids) - sequence.has_output
        end = self._plan_images(plan, sequence, start, min(goal, start + max(0, plan.tokens_left)))
        if end > start:
            plan.chunks.append(Chunk(sequence, start, end))
            plan.tokens_left -= end - start
        sequence.is_decoding = end == goal
        if sequence.is_decoding and not sequence.has_output:
            plan.starters.append(sequence)
            sequence.num_pending += 1

    def _plan_images(self, plan: Plan, sequence: Sequence, start: int, end: int) -> int:
        """Have the images in [start, end) encoded; return how far the encoder's budget reaches."""
        for image in sequence.images_in(start, end) if end > start else ():
            if image not in self.encoder_cache:
                if plan.images_to_encode and image.num_patches > plan.patches_left:
                    return image.offset
                plan.images_to_encode.append(image)
                plan.patches_left -= image.num_patches
            self.encoder_cache.use(image)
        return end


def _pages_needed(sequence: Sequence, draft: DraftRoom) -> int:
    slots = len(sequence.token_ids)
    if sequence.is_decoding or sequence.has_output:
        slots = min(slots + sequence.num_pending, sequence.max_length) + draft.slots
    return -(-slots // PAGE_SIZE)


def _give_pages(plan: Plan, sequence: Sequence, pages: list[int]) -> None:
    for page in pages:
        plan.new_pages.append((sequence.row, len(sequence.pages), page))
        sequence.pages.append(page)
