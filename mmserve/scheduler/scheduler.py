"""Plans each step. There are no phases: a step spends one budget on tokens not yet computed.

A step may be planned before the last is committed. Steps run in order on the device, so a page
or a row can be handed on at once, and only the streams' lengths are uncertain.
"""

import heapq
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from itertools import takewhile
from operator import attrgetter, itemgetter

from mmserve.config import PAGE_SIZE
from mmserve.scheduler.encoder_cache import EncoderCache, EncoderPlan
from mmserve.scheduler.fair_queue import FairQueue
from mmserve.scheduler.pages import PagePool
from mmserve.scheduler.plan import Chunk, Limits, Plan, SpecBudget
from mmserve.scheduler.sequence import Choices, Sequence, SharedParams

_STREAM_SHARE = 0.75  # of a step's tokens, while prompts wait
_ROW_COST = 128  # what a place in the batch counts for in fair queuing, in prefill tokens
_MASK_SECONDS = 0.1  # of a step, for one request's grammar masks
_TURN = attrgetter("turn")


class _MaskBudget:
    """The host makes grammar masks within the step, so a slow grammar's choices take turns."""

    def __init__(self) -> None:
        self._used: dict[SharedParams, float] = defaultdict(float)

    def take(self, sequence: Sequence, seconds: float) -> bool:
        if self._used[sequence.choices.shared] >= _MASK_SECONDS:
            return False
        self._used[sequence.choices.shared] += seconds
        return True


@dataclass
class _Step:
    """What the scheduler notes while it goes through one step's prefills and newcomers."""

    plan: Plan
    draft: SpecBudget
    computing: dict[bytes | None, Sequence]  # who is about to fill the page with each key
    served: set[Sequence] = field(default_factory=set)
    passed_over: list[Sequence] = field(default_factory=list)
    preempted: list[Sequence] = field(default_factory=list)
    first_masks: _MaskBudget = field(default_factory=_MaskBudget)
    is_admitting: bool = True


class Scheduler:
    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.pool = PagePool(limits.num_pages)
        self.encoder_cache = EncoderCache(limits.encoder)
        self.waiting = FairQueue()
        self.running: list[Sequence] = []  # in order of admission
        self.num_preemptions = 0
        self._rows_held = Counter[str]()  # by client
        self._free_rows = list(reversed(range(limits.max_num_seqs)))
        self._num_turns = 0
        self._last_turns = [0] * limits.max_num_seqs  # by row: when it last decoded

    def add(self, choices: Choices) -> None:
        first = choices.make_next()
        start, end = len(self._cached_pages(first)) * PAGE_SIZE, len(first.token_ids)
        images = (i for i in first.images_in(start, end) if i not in self.encoder_cache)
        cost = _ROW_COST + end - start + sum(map(self.limits.encoder.work_of, images))
        self.waiting.add(first, cost, choices.num_unmade * self._cost_of_next_choice(first))

    def schedule(self, draft: SpecBudget) -> Plan:
        plan = Plan(self.limits.tokens_per_step, EncoderPlan(self.limits.encoder.work_per_step))
        self._grow_or_preempt(plan, draft)
        prefills = sorted([s for s in self.running if not s.is_decoding], key=_TURN)
        # Streams go first, so that a long prefill never stops them, but they leave it a share.
        budget = plan.tokens_left
        if prefills or self.waiting:
            budget = int(_STREAM_SHARE * budget)
        streams = self._pick_streams(max(1, min(budget, self.limits.stream_rows) // draft.rows))
        plan.tokens_left -= len(streams) * draft.rows
        if prefills or self.waiting:
            self._add_prefills(plan, prefills, draft)
        plan.streams = [sequence for sequence in streams if sequence.row >= 0]
        for sequence in plan.streams:
            sequence.num_pending += draft.gain
        plan.digests_to_drop = self.encoder_cache.trim() + self.abandon_images()
        return plan

    def abandon_images(self) -> list[bytes]:
        """Stop encoding those that no running sequence waits for, and return their digests."""
        return self.encoder_cache.abandon(sequence.awaited_image for sequence in self.running)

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
        if sequence.cost_left:
            self.waiting.forget(sequence.client_id)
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
        self.encoder_cache.clear()
        for sequence in self.running[::-1]:
            self._evict(sequence)
            self._requeue(sequence)
        for sequence in self.waiting:
            sequence.num_pending = 0
        self.pool.forget_keys()
        self.abandon_images()

    def _evict(self, sequence: Sequence) -> None:
        self.running.remove(sequence)
        self.pool.release(sequence.pages)
        self._free_rows.append(sequence.row)
        self._rows_held[sequence.client_id] -= 1
        if not self._rows_held[sequence.client_id]:
            del self._rows_held[sequence.client_id]
        sequence.row, sequence.pages, sequence.is_decoding = -1, [], False

    def _preempt(self, plan: Plan, sequence: Sequence) -> None:
        plan.new_pages = [new for new in plan.new_pages if new[0] != sequence.row]
        self._evict(sequence)

    def _requeue(self, preempted: Sequence) -> None:
        work = self.encoder_cache.sliced_work(preempted.request.prompt.images)
        self.waiting.add_preempted(preempted, work)
        self.num_preemptions += 1

    def _grow_or_preempt(self, plan: Plan, draft: SpecBudget) -> None:
        """Give each sequence its pages for this step. The largest client's newest gives way."""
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
                victim = max(reversed(self.running), key=lambda s: self._rows_held[s.client_id])
                self._preempt(plan, victim)
                self._requeue(victim)

    def _pick_streams(self, most: int) -> list[Sequence]:
        """They take turns, and no draft is cut: the step count must not follow the load."""
        streams = [
            sequence
            for sequence in self.running
            # Any step in flight gives a token, which may be the last that the limit allows.
            if sequence.is_decoding
            and (not sequence.num_pending or sequence.finisher.remaining > 1)
        ]
        if len(streams) > most or sum([s.mask_seconds for s in streams]) > _MASK_SECONDS:
            streams.sort(key=lambda sequence: self._last_turns[sequence.row])
            masks = _MaskBudget()
            streams = [s for s in streams if masks.take(s, s.mask_seconds)][:most]
            for sequence in streams:
                self._num_turns += 1
                self._last_turns[sequence.row] = self._num_turns
        streams.sort(key=lambda sequence: sequence.request.is_plain)  # the sampler edits a prefix
        return streams

    def _add_prefills(self, plan: Plan, prefills: list[Sequence], draft: SpecBudget) -> None:
        """Spend the rest of the budget on running prefills and newcomers alike, in turn."""
        step = _Step(plan, draft, {self._next_key(s, s.num_published_pages): s for s in prefills})
        queued = takewhile(lambda _: step.is_admitting, self.waiting.in_turn())
        for sequence in heapq.merge(prefills, queued, key=_TURN):
            if plan.tokens_left <= 0:
                break
            if sequence.row >= 0:
                self._add_chunk(step, sequence)
            elif sequence not in step.preempted:
                self._admit(step, sequence)
        for sequence in reversed(step.passed_over):
            self.waiting.put_back(sequence)
        for sequence in step.preempted:
            self._requeue(sequence)
        # Only now, since no chunk may count on a page that another is filling in the same step.
        for chunk in plan.chunks:
            self._record_computed(chunk.sequence, chunk.end)
        # An image that is half read should be the last to leave the cache.
        for sequence in reversed(prefills + plan.admitted):
            start = sequence.num_computed_tokens
            for image in sequence.images_in(start, start + 1):
                self.encoder_cache.touch(image)

    def _admit(self, step: _Step, sequence: Sequence) -> None:
        cached = self._cached_pages(sequence)
        next_key = self._next_key(sequence, len(cached))
        if next_key and (twin := step.computing.get(next_key)) and twin.row >= 0:
            # Soon its prefix is a cache hit. It lends its turn to the sequence that computes that.
            self.waiting.remove(sequence)
            step.passed_over.append(sequence)
            self._add_chunk(step, twin)
        elif pages := self._take_room(step, sequence, cached):
            step.computing[next_key] = sequence
            self._start(step, sequence, len(cached))
            _give_pages(step.plan, sequence, pages)
            self._add_chunk(step, sequence)
        elif not self._rows_held[sequence.client_id]:
            step.is_admitting = False  # or smaller prompts could keep it out for ever

    def _take_room(self, step: _Step, sequence: Sequence, cached: list[int]) -> list[int] | None:
        """Its pages, if it can start now."""
        if sequence.num_pending:  # preempted, and its last tokens are still on their way
            return None
        images = sequence.images_in(len(cached) * PAGE_SIZE, len(sequence.token_ids))
        if step.plan.encoder.work_left <= 0 and any(i not in self.encoder_cache for i in images):
            return None  # it would only hold pages while it waits for the encoder
        mask_seconds = sequence.choices.shared.mask_seconds
        if sequence.matcher and not step.first_masks.take(sequence, mask_seconds):
            return None
        num_new = _pages_needed(sequence, step.draft) - len(cached)
        if (shortfall := self.pool.shortfall(num_new, cached)) or not self._free_rows:
            for victim in self._victims(step, sequence, shortfall, cached):
                self._preempt(step.plan, victim)
                step.preempted.append(victim)
        return self.pool.acquire(num_new, cached) if self._free_rows else None

    def _victims(
        self, step: _Step, newcomer: Sequence, num_pages: int, cached: list[int]
    ) -> list[Sequence]:
        """The largest client's newest sequences, if they free a row and this many pages.

        It gives way only while it has twice the newcomer's rows, so the two cannot swap for ever.
        """
        client_id, held = max(self._rows_held.items(), key=itemgetter(1), default=("", 0))
        spare = held + 1 - 2 * (self._rows_held[newcomer.client_id] + 1)
        victims: list[Sequence] = []
        for sequence in reversed(self.running):
            if len(victims) >= spare:
                break
            if sequence.client_id == client_id and sequence not in step.served:
                victims.append(sequence)
                num_pages -= self.pool.num_unshared(set(sequence.pages).difference(cached))
                if num_pages <= 0:
                    return victims
        return []

    def _start(self, step: _Step, sequence: Sequence, hits: int) -> None:
        self.waiting.remove(sequence)
        self.running.append(sequence)
        self._rows_held[sequence.client_id] += 1
        step.plan.admitted.append(sequence)
        sequence.row, sequence.num_published_pages = self._free_rows.pop(), hits
        sequence.num_shared_tokens = hits * PAGE_SIZE
        sequence.num_computed_tokens = max(0, hits * PAGE_SIZE - step.draft.needs_features)
        if sequence.num_cached_tokens is None:
            sequence.num_cached_tokens = sequence.num_shared_tokens
            if sequence.choices.num_unmade:
                cost = self._cost_of_next_choice(sequence)
                self.waiting.add_next_choice(sequence.choices.make_next(), sequence, cost)

    def _cost_of_next_choice(self, sequence: Sequence) -> int:
        return _ROW_COST + len(sequence.token_ids) - self._num_cacheable_pages(sequence) * PAGE_SIZE

    def _cached_pages(self, sequence: Sequence) -> list[int]:
        return self.pool.lookup(map(sequence.page_key, range(self._num_cacheable_pages(sequence))))

    def _num_cacheable_pages(self, sequence: Sequence) -> int:
        # The last token is always computed, for its logits.
        return (len(sequence.token_ids) - 1) // PAGE_SIZE if self.limits.prefix_caching else 0

    def _next_key(self, sequence: Sequence, page: int) -> bytes | None:
        return sequence.page_key(page) if page < self._num_cacheable_pages(sequence) else None

    def _add_chunk(self, step: _Step, sequence: Sequence) -> None:
        if sequence in step.served:
            return
        step.served.add(sequence)
        plan, encoder_work = step.plan, step.plan.encoder.work_done
        # A resumed sequence prefills all but its last token, which roots the next tree, so its
        # drafts match an unpreempted run's.
        start, goal = sequence.num_computed_tokens, len(sequence.token_ids) - sequence.has_output
        end = self._plan_images(plan, sequence, start, min(goal, start + plan.tokens_left))
        if end > start:
            plan.chunks.append(Chunk(sequence, start, end))
            plan.tokens_left -= end - start
        sequence.is_decoding = end == goal
        work = end - start + plan.encoder.work_done - encoder_work
        self.waiting.charge(sequence, sequence.cost_left if sequence.is_decoding else work)
        if sequence.is_decoding and not sequence.has_output:
            plan.finished_prefills.append(sequence)
            sequence.num_pending += 1

    def _plan_images(self, plan: Plan, sequence: Sequence, start: int, end: int) -> int:
        """Have the images in [start, end) encoded; return how far the encoder's budget reaches."""
        sequence.awaited_image = None
        for image in sequence.images_in(start, end) if end > start else ():
            if not self.encoder_cache.prepare(image, plan.encoder):
                sequence.awaited_image = image.digest
                return max(start, image.offset)
        return end


def _pages_needed(sequence: Sequence, draft: SpecBudget) -> int:
    slots = len(sequence.token_ids)
    if sequence.is_decoding or sequence.has_output:
        slots = min(slots + sequence.num_pending, sequence.max_length) + draft.slots
    return -(-slots // PAGE_SIZE)


def _give_pages(plan: Plan, sequence: Sequence, pages: list[int]) -> None:
    for page in pages:
        plan.new_pages.append((sequence.row, len(sequence.pages), page))
        sequence.pages.append(page)
