"""Schedules each step, with continuous batching and chunked prefill.

There are no prefill and decode phases: a step spends one token budget on whatever is not yet
computed. A step may be scheduled before the last one is committed. Steps run in order on the
device, so a freed page or req_index can be reused at once, and only the lengths of the decoding
sequences are uncertain.
"""

import heapq
from collections import Counter, defaultdict
from dataclasses import dataclass, field, replace
from itertools import takewhile
from operator import attrgetter, itemgetter
from typing import NamedTuple

from mmserve.config import PAGE_SIZE
from mmserve.scheduler.adapter_pool import AdapterPool
from mmserve.scheduler.batch import PrefillChunk, ScheduledBatch, SchedulerLimits, SpecBudget
from mmserve.scheduler.encoder_cache import EncoderBatch, EncoderCache
from mmserve.scheduler.fair_queue import FairQueue
from mmserve.scheduler.pages import PagePool
from mmserve.scheduler.sequence import Sequence, SequenceGroup, SharedParams
from mmserve.scheduler.states import StateManager, max_running

_DECODE_SHARE = 0.75  # the most of a step's tokens that decodes may take while prompts wait
_SEQ_COST = 128  # what fair queuing charges for each sequence, in prefill tokens
_MASK_SECONDS = 0.1  # the time that one request's grammar masks may take in a step
_PRIORITY = attrgetter("priority")


class _MaskBudget:
    """Masks are made on the host within a step, so only some of a slow grammar's choices run."""

    def __init__(self) -> None:
        self._used: dict[SharedParams, float] = defaultdict(float)

    def take(self, sequence: Sequence, seconds: float) -> bool:
        if self._used[sequence.group.shared] >= _MASK_SECONDS:
            return False
        self._used[sequence.group.shared] += seconds
        return True


class _Hit(NamedTuple):
    """What the prefix cache has of a sequence."""

    pages: list[int]
    # The pages that are not computed again. They end at a hybrid's snapshot, and before any token
    # that has yet to be scored, since the cache has no hidden states.
    num_computed: int


@dataclass
class _PrefillState:
    """Working state while one step's prefills are scheduled and waiting sequences are admitted."""

    batch: ScheduledBatch
    spec: SpecBudget
    producers: dict[bytes | None, Sequence]  # by key, who will compute that page or snapshot
    scheduled: set[Sequence] = field(default_factory=set)
    skipped: list[Sequence] = field(default_factory=list)  # that wait for a producer's page
    preempted: list[Sequence] = field(default_factory=list)
    first_masks: _MaskBudget = field(default_factory=_MaskBudget)
    is_admitting: bool = True


class Scheduler:
    def __init__(self, limits: SchedulerLimits) -> None:
        self.limits = limits
        self.pool = PagePool(limits.num_pages, limits.max_cached_pages)
        self.states = limits.states and StateManager(limits.states, limits.prefix_caching)
        self.encoder_cache = EncoderCache(limits.encoder)
        self.adapters = AdapterPool(limits.max_adapters)
        self.waiting = FairQueue()
        self.running: list[Sequence] = []  # in order of admission
        self.num_preemptions = 0
        self._num_running = Counter[str]()  # by client
        num_seqs = limits.max_num_seqs
        if limits.states:
            num_seqs = min(num_seqs, max_running(limits.states.num_slots, limits.prefix_caching))
        self._free_req_indexes = list(reversed(range(num_seqs)))
        # For round-robin when not all sequences can decode: by req_index, when each was picked.
        self._last_decoded = [0] * limits.max_num_seqs
        self._decode_clock = 0

    @property
    def has_requests(self) -> bool:
        return bool(self.running or self.waiting)

    @property
    def num_decoding(self) -> int:
        return sum([sequence.is_decoding for sequence in self.running])

    def add(self, group: SequenceGroup) -> None:
        first = group.create_next()
        start, end = self._lookup(first).num_computed * PAGE_SIZE, len(first.token_ids)
        images = (i for i in first.images_in(start, end) if i not in self.encoder_cache)
        cost = _SEQ_COST + end - start + sum(map(self.limits.encoder.work_of, images))
        self.waiting.add(first, cost, group.num_uncreated * self._cost_of_next_choice(first))

    def schedule(self, spec: SpecBudget) -> ScheduledBatch:
        batch = ScheduledBatch(
            self.limits.max_num_batched_tokens, EncoderBatch(self.limits.encoder.work_per_step)
        )
        self._grow_or_preempt(batch, spec)
        prefills = sorted([s for s in self.running if not s.is_decoding], key=_PRIORITY)
        # Decodes are scheduled first, so that a long prefill never stalls them, but they leave part
        # of the budget to the prefills.
        budget = batch.token_budget
        if prefills or self.waiting:
            budget = int(_DECODE_SHARE * budget)
        budget = min(budget, self.limits.max_decode_tokens)
        decode_seqs = self._pick_decodes(max(1, budget // spec.num_tokens))
        batch.token_budget -= len(decode_seqs) * spec.num_tokens
        if prefills or self.waiting:
            self._add_prefills(batch, prefills, spec)
        # Admitting a sequence may have preempted some of those that were picked.
        batch.decode_seqs = [sequence for sequence in decode_seqs if sequence.req_index >= 0]
        for sequence in batch.decode_seqs:
            if self.states:
                snapshots = self.states.snapshots_in_decode(sequence, spec.max_new_tokens)
                batch.decode_snapshots += [(sequence.req_index, *each) for each in snapshots]
            sequence.num_pending_tokens += spec.max_new_tokens
        batch.digests_to_drop = self.encoder_cache.trim() + self.abandon_images()
        return batch

    def abandon_images(self) -> list[bytes]:
        """Stop encoding the images that no running sequence waits for, and return their digests."""
        return self.encoder_cache.abandon(sequence.awaited_image for sequence in self.running)

    def commit(self, sequence: Sequence, max_new_tokens: int) -> None:
        """Call this once a step's tokens are appended, with the most that it could have added."""
        sequence.num_pending_tokens -= max_new_tokens
        num_tokens = len(sequence.token_ids) - 1
        if sequence.req_index >= 0 and num_tokens // PAGE_SIZE > sequence.num_published_pages:
            self._set_computed(sequence, num_tokens)

    def _set_computed(self, sequence: Sequence, num_tokens: int) -> None:
        """Note how far the sequence is computed, and offer its full pages to the prefix cache."""
        sequence.num_computed_tokens = num_tokens
        while sequence.num_published_pages < num_tokens // PAGE_SIZE and self.limits.prefix_caching:
            page = sequence.num_published_pages
            self.pool.publish(sequence.pages[page], sequence.page_key(page))
            sequence.num_published_pages += 1
        if self.states:
            self.states.publish(sequence, num_tokens)

    def remove(self, sequence: Sequence) -> None:
        if sequence.remaining_cost:
            self.waiting.drop_client(sequence.client_id)
        if sequence.req_index < 0:
            self.waiting.remove(sequence)
            return
        self._stop_running(sequence)
        for name, pool in self._pools().items():
            if not self.running and pool.num_free != pool.num_pages:
                raise RuntimeError(f"{pool.num_pages - pool.num_free} {name} were lost")

    def reset_prefix_cache(self) -> None:
        for pool in self._pools().values():
            pool.reset_prefix_cache()

    def _pools(self) -> dict[str, PagePool]:
        return {"KV pages": self.pool} | ({"states": self.states.pool} if self.states else {})

    def preempt_all(self) -> None:
        """Recover from a step that failed midway, after which no cached value can be trusted.

        No other step may be in flight. The caller must clear the runner's image embeddings too.
        """
        self.encoder_cache.clear()
        for sequence in self.running[::-1]:
            self._stop_running(sequence)
            self._requeue(sequence)
        for sequence in self.waiting:
            sequence.num_pending_tokens = 0
            if sequence.group.scores:
                sequence.group.scores.rewind()
        self.adapters.clear()
        self.reset_prefix_cache()
        self.abandon_images()

    def _stop_running(self, sequence: Sequence) -> None:
        self.running.remove(sequence)
        self.pool.free(sequence.pages)
        if self.states:
            self.states.free(sequence)
        if sequence.group.adapter:
            self.adapters.release(sequence)
        self._free_req_indexes.append(sequence.req_index)
        self._num_running[sequence.client_id] -= 1
        if not self._num_running[sequence.client_id]:
            del self._num_running[sequence.client_id]
        sequence.req_index, sequence.pages, sequence.is_decoding = -1, [], False

    def _preempt(self, batch: ScheduledBatch, sequence: Sequence) -> None:
        batch.new_pages = [new for new in batch.new_pages if new[0] != sequence.req_index]
        self._stop_running(sequence)

    def _requeue(self, preempted: Sequence) -> None:
        work = self.encoder_cache.sliced_work(preempted.request.prompt.images)
        self.waiting.add_preempted(preempted, work)
        self.num_preemptions += 1

    def _grow_or_preempt(self, batch: ScheduledBatch, spec: SpecBudget) -> None:
        """Give each running sequence the pages that it needs for this step.

        If they run out, preempt the newest sequence of the client that has the most running.
        """
        outgrowing = [
            sequence
            for sequence in self.running
            if len(sequence.token_ids) + sequence.num_pending_tokens + spec.num_lookahead_slots
            > len(sequence.pages) * PAGE_SIZE
        ]
        for sequence in outgrowing:
            missing = _pages_needed(sequence, spec) - len(sequence.pages)
            while missing > 0 and sequence.req_index >= 0:
                if pages := self.pool.allocate(missing):
                    _append_pages(batch, sequence, pages)
                    break
                victim = max(reversed(self.running), key=lambda s: self._num_running[s.client_id])
                self._preempt(batch, victim)
                self._requeue(victim)

    def _pick_decodes(self, max_seqs: int) -> list[Sequence]:
        """If not all sequences fit, pick them round-robin.

        Drafts are never cut to fit, since a request's number of steps must not depend on the load.
        """
        decode_seqs = [
            sequence
            for sequence in self.running
            # Skip a sequence if the step in flight is sure to take it to max_tokens.
            if sequence.is_decoding
            and (not sequence.num_pending_tokens or sequence.finisher.remaining > 1)
        ]
        mask_seconds = sum([sequence.mask_seconds for sequence in decode_seqs])
        if len(decode_seqs) > max_seqs or mask_seconds > _MASK_SECONDS:
            decode_seqs.sort(key=lambda sequence: self._last_decoded[sequence.req_index])
            masks = _MaskBudget()
            decode_seqs = [s for s in decode_seqs if masks.take(s, s.mask_seconds)][:max_seqs]
            for sequence in decode_seqs:
                self._decode_clock += 1
                self._last_decoded[sequence.req_index] = self._decode_clock
        # The sampler applies penalties to the first N sequences, so the plain ones go last.
        decode_seqs.sort(key=lambda sequence: sequence.request.is_plain)
        return decode_seqs

    def _add_prefills(
        self, batch: ScheduledBatch, prefills: list[Sequence], spec: SpecBudget
    ) -> None:
        """Spend the rest of the budget on running prefills and waiting sequences, by priority."""
        producers = {self._next_key(s, s.num_published_pages): s for s in prefills}
        if self.states:
            producers |= {self.states.fork_key(s): s for s in prefills}
        state = _PrefillState(batch, spec, producers)
        self.adapters.start_step()
        queued = takewhile(lambda _: state.is_admitting, self.waiting.in_order())
        for sequence in heapq.merge(prefills, queued, key=_PRIORITY):
            if batch.token_budget <= 0:
                break
            if sequence.req_index >= 0:
                self._add_chunk(state, sequence)
            elif sequence not in state.preempted:
                self._admit(state, sequence)
        for sequence in reversed(state.skipped):
            self.waiting.push_front(sequence)
        for sequence in state.preempted:
            self._requeue(sequence)
        # Pages are published last, since no chunk may read one that another fills in the same step.
        for chunk in batch.chunks:
            self._set_computed(chunk.sequence, chunk.end)
        # An image that a prefill is halfway through should be the last to be evicted.
        for sequence in reversed(prefills + batch.new_seqs):
            start = sequence.num_computed_tokens
            for image in sequence.images_in(start, start + 1):
                self.encoder_cache.touch(image)

    def _admit(self, state: _PrefillState, sequence: Sequence) -> None:
        if (adapter := sequence.group.adapter) and not self.adapters.admits(adapter):
            return
        hit = self._lookup(sequence)
        # The keys of what it would compute first: a page, and a snapshot that its hit lacked.
        keys = [self._next_key(sequence, len(hit.pages))]
        if self.states and self.states.forks(hit.num_computed, len(hit.pages)):
            keys.append(sequence.page_key(len(hit.pages) - 1))
        # A prompt that is being scored starts from its first token, so it may be far from the key.
        found = (state.producers.get(key) for key in keys if key)
        producers = [p for p in found if p and p.group.next_row_to_score is None]
        if sequence.group.next_row_to_score is not None:
            producers = [*sequence.group.unfinished]  # Only another choice can score for it.
        if producer := next((p for p in producers if p.req_index >= 0), None):
            # Another sequence is computing that, so it will soon be a cache hit. This one waits,
            # and the producer runs with its priority.
            self.waiting.remove(sequence)
            state.skipped.append(sequence)
            self._add_chunk(state, producer)
        elif pages := self._try_allocate(state, sequence, hit):
            state.producers |= dict.fromkeys(keys, sequence)
            self._start_running(state, sequence, hit)
            _append_pages(state.batch, sequence, pages)
            self._add_chunk(state, sequence)
        elif not self._num_running[sequence.client_id]:
            state.is_admitting = False  # Otherwise smaller prompts could starve this one.

    def _try_allocate(
        self, state: _PrefillState, sequence: Sequence, hit: _Hit
    ) -> list[int] | None:
        """Allocate its pages, preempting others if that is fair. Returns None if it must wait."""
        if sequence.num_pending_tokens:  # It was preempted, and its last step is still in flight.
            return None
        images = sequence.images_in(hit.num_computed * PAGE_SIZE, len(sequence.token_ids))
        if state.batch.encoder.work_left <= 0 and any(i not in self.encoder_cache for i in images):
            return None  # It would only hold pages while it waits for the encoder.
        mask_seconds = sequence.group.shared.mask_seconds
        if sequence.grammar and not state.first_masks.take(sequence, mask_seconds):
            return None
        cached = hit.pages
        num_new = _pages_needed(sequence, state.spec) - len(cached)
        if (shortfall := self.pool.shortfall(num_new, cached)) or not self._free_req_indexes:
            for victim in self._victims(state, sequence, shortfall, cached):
                self._preempt(state.batch, victim)
                state.preempted.append(victim)
        if not self._free_req_indexes or (self.states and not self.states.pool.num_free):
            return None  # Snapshots that are being taken hold their slots for a few steps.
        return self.pool.allocate(num_new, cached)

    def _victims(
        self, state: _PrefillState, newcomer: Sequence, num_pages: int, cached: list[int]
    ) -> list[Sequence]:
        """The sequences whose preemption frees a req_index and this many pages, if there are any.

        They are the newest of the client with the most running. That client must have twice as many
        as the newcomer's client would, so that two clients cannot keep preempting each other.
        """
        client_id, num_running = max(self._num_running.items(), key=itemgetter(1), default=("", 0))
        max_victims = num_running + 1 - 2 * (self._num_running[newcomer.client_id] + 1)
        victims: list[Sequence] = []
        for sequence in reversed(self.running):
            if len(victims) >= max_victims:
                break
            if sequence.client_id == client_id and sequence not in state.scheduled:
                victims.append(sequence)
                num_pages -= self.pool.num_unshared(set(sequence.pages).difference(cached))
                if num_pages <= 0:
                    return victims
        return []

    def _start_running(self, state: _PrefillState, sequence: Sequence, hit: _Hit) -> None:
        self.waiting.remove(sequence)
        self.running.append(sequence)
        self._num_running[sequence.client_id] += 1
        state.batch.new_seqs.append(sequence)
        sequence.req_index = self._free_req_indexes.pop()
        if self.states:
            slots = self.states.allocate(sequence, hit.num_computed, len(hit.pages))
            sequence.state_slot, sequence.snapshot_slot = slots
        if adapter := sequence.group.adapter:
            self.adapters.acquire(sequence, adapter, state.batch.adapter_loads)
        sequence.num_published_pages = len(hit.pages)
        sequence.num_shared_tokens = len(hit.pages) * PAGE_SIZE
        num_cached = hit.num_computed * PAGE_SIZE
        sequence.num_computed_tokens = max(0, num_cached - state.spec.needs_hidden_states)
        if sequence.num_cached_tokens is None:  # It starts for the first time.
            sequence.num_cached_tokens = num_cached
            if sequence.group.num_uncreated:
                cost = self._cost_of_next_choice(sequence)
                self.waiting.add_next_choice(sequence.group.create_next(), sequence, cost)

    def _cost_of_next_choice(self, sequence: Sequence) -> int:
        return _SEQ_COST + len(sequence.token_ids) - self._num_cacheable_pages(sequence) * PAGE_SIZE

    def _lookup(self, sequence: Sequence) -> _Hit:
        pages = self.pool.lookup(map(sequence.page_key, range(self._num_cacheable_pages(sequence))))
        num_computed = len(pages)
        if (row := sequence.group.next_row_to_score) is not None:
            num_computed = min(num_computed, row // PAGE_SIZE)
        if self.states:
            num_computed = self.states.longest_hit(sequence, num_computed)
        return _Hit(pages, num_computed)

    def _num_cacheable_pages(self, sequence: Sequence) -> int:
        # The last token is always computed, for its logits.
        return (len(sequence.token_ids) - 1) // PAGE_SIZE if self.limits.prefix_caching else 0

    def _next_key(self, sequence: Sequence, page: int) -> bytes | None:
        return sequence.page_key(page) if page < self._num_cacheable_pages(sequence) else None

    def _add_chunk(self, state: _PrefillState, sequence: Sequence) -> None:
        if sequence in state.scheduled:
            return
        state.scheduled.add(sequence)
        batch, work_before = state.batch, state.batch.encoder.work_done
        # A resumed sequence prefills all but its last token, which roots the next tree, so its
        # drafts match an unpreempted run's.
        start, goal = sequence.num_computed_tokens, len(sequence.token_ids) - sequence.has_output
        end = self._schedule_images(batch, sequence, start, min(goal, start + batch.token_budget))
        if end > start:
            snapshots = self.states.snapshots_in_chunk(sequence, start, end) if self.states else []
            scored = sequence.group.scores.schedule(end) if sequence.group.scores else range(0)
            batch.chunks.append(PrefillChunk(sequence, start, end, snapshots, scored))
            batch.token_budget -= end - start
        sequence.is_decoding = end == goal
        if encoder_work := batch.encoder.work_done - work_before:
            batch.encoder_work.append((sequence, encoder_work))
        work = end - start + encoder_work
        self.waiting.charge(sequence, sequence.remaining_cost if sequence.is_decoding else work)
        if sequence.is_decoding and not sequence.has_output:
            batch.finished_prefills.append(sequence)
            sequence.num_pending_tokens += 1

    def _schedule_images(
        self, batch: ScheduledBatch, sequence: Sequence, start: int, end: int
    ) -> int:
        """Schedule the images in [start, end). Returns where the chunk must end to wait for one."""
        sequence.awaited_image, adapter = None, sequence.group.adapter
        for image in sequence.images_in(start, end) if end > start else ():
            if adapter and adapter.changes_tower:
                image = replace(image, adapter_slot=sequence.adapter_slot)
            if not self.encoder_cache.schedule(image, batch.encoder):
                sequence.awaited_image = image.digest
                return max(start, image.offset)
        return end


def _pages_needed(sequence: Sequence, spec: SpecBudget) -> int:
    num_slots = len(sequence.token_ids)
    if sequence.is_decoding or sequence.has_output:
        num_slots = min(num_slots + sequence.num_pending_tokens, sequence.max_length)
        num_slots += spec.num_lookahead_slots
    return -(-num_slots // PAGE_SIZE)


def _append_pages(batch: ScheduledBatch, sequence: Sequence, pages: list[int]) -> None:
    for page in pages:
        batch.new_pages.append((sequence.req_index, len(sequence.pages), page))
        sequence.pages.append(page)
