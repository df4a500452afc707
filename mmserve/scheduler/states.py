"""Decides where a hybrid model's sequences take snapshots of their recurrent states.

A state cannot be wound back, so a prefix is a cache hit only up to a page that has a snapshot. A
snapshot has the key of that page. Places in a sequence are counted here in whole pages.
"""

from dataclasses import dataclass, field

import numpy as np

from mmserve.config import PAGE_SIZE
from mmserve.scheduler.sequence import Sequence
from mmserve.scheduler.state_pool import StateSlotPool

# In pages. A state takes about as much memory as the KV of 128 pages. An answer keeps only its
# latest snapshot, so its interval can be short.
PROMPT_INTERVAL, ANSWER_INTERVAL = 128, 4

Snapshot = tuple[int, int]  # a token's index, and the slot that gets the state after that token


@dataclass(frozen=True)
class StateLimits:
    num_slots: int
    end_of_turn_ids: frozenset[int] = frozenset()
    # A draft head needs a cached prefix's last token recomputed, so snapshots stop one short.
    needs_hidden_states: bool = False


def max_running(num_slots: int, prefix_caching: bool) -> int:
    """A quarter of the slots is left to snapshots, or a full engine would have no cache hits."""
    return num_slots - num_slots // 4 * prefix_caching


@dataclass
class _Running:
    slot: int
    wanted: set[int]  # where its prefill takes the snapshots that are likely to be hit
    fork: int  # one of those, which lies within cached KV; or 0
    # The key of the snapshot at its fork, or else of the one that it started from. Others may
    # share that, so a burst of requests must not evict it for snapshots of their own.
    shared_key: bytes
    unpublished: dict[int, int] = field(default_factory=dict)  # the snapshots' slots, by place
    latest_in_answer: bytes = b""  # that snapshot's key


class StateManager:
    def __init__(self, limits: StateLimits, prefix_caching: bool) -> None:
        self.pool = StateSlotPool(limits.num_slots)
        self._limits, self._prefix_caching = limits, prefix_caching
        self._running: dict[Sequence, _Running] = {}

    def longest_hit(self, sequence: Sequence, kv_hit: int) -> int:
        """The place of the last snapshot within the `kv_hit` pages whose KV is cached, or 0."""
        places = range(kv_hit, 0, -1)
        return next((place for place in places if sequence.page_key(place - 1) in self.pool), 0)

    @staticmethod
    def forks(state_hit: int, kv_hit: int) -> bool:
        """Whether to take a snapshot where a prompt parts from an earlier one, as a third may."""
        return kv_hit - state_hit > ANSWER_INTERVAL  # or it would save too little

    def allocate(self, sequence: Sequence, state_hit: int, kv_hit: int) -> tuple[int, int]:
        """Returns the sequence's slot, and the snapshot to copy there or -1. One must be free.

        The snapshot may be evicted in this same step, so the copies are made first, in order.
        """
        ends, snapshot = self._prompt_ends(sequence), -1
        if state_hit:
            snapshot = self.pool.hit(sequence.page_key(state_hit - 1), max(ends) > state_hit)
        slot = self.pool.take()
        assert slot is not None
        fork = kv_hit if self.forks(state_hit, kv_hit) else 0
        shared_key = sequence.page_key(shared - 1) if (shared := fork or state_hit) else b""
        self._running[sequence] = _Running(slot, {fork, *ends} - {0}, fork, shared_key)
        return slot, snapshot

    def fork_key(self, sequence: Sequence) -> bytes | None:
        """The key of the snapshot that this running prefill has yet to take at its fork."""
        fork = self._running[sequence].fork
        is_ahead = sequence.num_computed_tokens < fork * PAGE_SIZE
        return sequence.page_key(fork - 1) if is_ahead else None

    def snapshots_in_chunk(self, sequence: Sequence, start: int, end: int) -> list[Snapshot]:
        running, snapshots = self._running[sequence], []
        places = self._places_in(start, end)
        wanted = [place for place in places if place in running.wanted]
        intervals = [p for p in places if p % PROMPT_INTERVAL == 0 and p not in running.wanted]
        for place in wanted + intervals:
            is_known = place * PAGE_SIZE <= len(sequence.token_ids)
            if is_known and self.pool.touch(sequence.page_key(place - 1)) is None:
                snapshots += self._reserve(running, place)
        return snapshots

    def snapshots_in_decode(self, sequence: Sequence, max_new_tokens: int) -> list[Snapshot]:
        """At most one, if this step may reach it. Whichever step does reach it will take it."""
        running = self._running[sequence]
        # The furthest that this step can start: the step in flight may yet accept all its drafts.
        start = len(sequence.token_ids) - 1 + sequence.num_pending_tokens
        for place in self._places_in(start, start + max_new_tokens):
            if place % ANSWER_INTERVAL == 0 and not running.unpublished:
                return self._reserve(running, place)
        return []

    def publish(self, sequence: Sequence, num_tokens: int) -> None:
        """Offer the prefix cache the snapshots within the sequence's first `num_tokens`."""
        running, prompt_length = self._running[sequence], len(sequence.request.prompt.token_ids)
        for place in [place for place in running.unpublished if place * PAGE_SIZE <= num_tokens]:
            slot, key = running.unpublished.pop(place), sequence.page_key(place - 1)
            if key not in self.pool and place * PAGE_SIZE > prompt_length:
                self.pool.discard(running.latest_in_answer)
                running.latest_in_answer = key
            self.pool.publish(slot, key)
            self.pool.free([slot])

    def free(self, sequence: Sequence) -> None:
        running = self._running.pop(sequence)
        self.pool.free([running.slot, *running.unpublished.values()])
        # A chat's next turn can come only now, so its snapshot counts as just used.
        for place in sorted(running.wanted):
            self.pool.touch(sequence.page_key(place - 1))

    def _prompt_ends(self, sequence: Sequence) -> set[int]:
        """The last page before the generation prompt, and the prompt's last if that is far on.

        A chat's next turn shares only the first, as templates rewrite an answer from its start.
        """
        length = len(sequence.request.prompt.token_ids)
        token_ids = np.array(sequence.token_ids[: length - 1])
        turn_ends = np.flatnonzero(np.isin(token_ids, list(self._limits.end_of_turn_ids)))
        turns = (int(turn_ends[-1]) + 1) // PAGE_SIZE if len(turn_ends) else 0
        last = (length - 1) // PAGE_SIZE
        return {turns} if turns and last - turns <= 1 else {turns, last}

    def _places_in(self, start: int, end: int) -> range:
        """The places whose snapshot would follow one of the tokens [start, end)."""
        if not self._prefix_caching:
            return range(0)
        lag = self._limits.needs_hidden_states
        return range((start + lag) // PAGE_SIZE + 1, (end + lag) // PAGE_SIZE + 1)

    def _reserve(self, running: _Running, place: int) -> list[Snapshot]:
        slot = self.pool.take(is_minor=place not in running.wanted, keep=running.shared_key)
        if slot is None:
            return []
        running.unpublished[place] = slot
        return [(place * PAGE_SIZE - 1 - self._limits.needs_hidden_states, slot)]
