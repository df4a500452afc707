"""The slots of a hybrid model's recurrent states: one for each running sequence, and snapshots.

A state cannot be wound back, so a prefix is a cache hit only up to a page that has a snapshot. A
snapshot has the key of that page, and is evicted like one.
"""

from dataclasses import dataclass, field

import numpy as np

from mmserve.config import PAGE_SIZE
from mmserve.scheduler.pages import PagePool
from mmserve.scheduler.sequence import Sequence

# The pages between snapshots. In a prompt, each costs about as much memory as the KV between two.
# An answer keeps only its latest, which serves after a preemption or a tool call.
PROMPT_INTERVAL, ANSWER_INTERVAL = 128, 4

Snapshot = tuple[int, int]  # a token's index, and the slot that gets the state after that token


@dataclass(frozen=True)
class StateLimits:
    num_slots: int
    end_of_turn_ids: frozenset[int] = frozenset()
    # A draft head needs a cached prefix's last token recomputed, so snapshots stop one short.
    needs_hidden_states: bool = False


@dataclass
class _Running:
    slot: int
    wanted: set[int]  # The numbers of pages at which its prefill takes a snapshot.
    fork: int  # Its KV was cached for this many pages, though its state was not; or else 0.
    unpublished: dict[int, int] = field(default_factory=dict)  # by number of pages, the slot
    latest_in_answer: bytes = b""


class StateManager:
    def __init__(self, limits: StateLimits, prefix_caching: bool) -> None:
        self.pool = PagePool(limits.num_slots)
        self._limits, self._prefix_caching = limits, prefix_caching
        self._running: dict[Sequence, _Running] = {}

    def longest_hit(self, sequence: Sequence, num_pages: int) -> int:
        """How many of the sequence's first pages, whose KV is cached, lead up to a snapshot."""
        while num_pages and sequence.page_key(num_pages - 1) not in self.pool:
            num_pages -= 1
        return num_pages

    def allocate(self, sequence: Sequence, num_hit: int, num_pages: int) -> tuple[int, int]:
        """Returns the sequence's slot, and the snapshot to copy there or -1. One must be free.

        The snapshot may be evicted in this same step, so the copies are made first, in order.
        """
        snapshot = self.pool.touch(sequence.page_key(num_hit - 1)) if num_hit else None
        slots = self.pool.allocate(1)
        assert slots
        # Where one prompt left another's cached KV, a third is likely to leave it too.
        fork = num_pages if num_pages > num_hit else 0
        self._running[sequence] = _Running(slots[0], {fork, *self._prompt_ends(sequence)}, fork)
        return slots[0], -1 if snapshot is None else snapshot

    def fork_key(self, sequence: Sequence) -> bytes | None:
        """The key of the snapshot that this running prefill has yet to take within cached KV."""
        fork = self._running[sequence].fork
        is_ahead = sequence.num_computed_tokens < fork * PAGE_SIZE
        return sequence.page_key(fork - 1) if is_ahead else None

    def snapshots_in_chunk(self, sequence: Sequence, start: int, end: int) -> list[Snapshot]:
        running, snapshots = self._running[sequence], []
        for num_pages in self._pages_ending_in(start, end):
            is_wanted = num_pages in running.wanted or num_pages % PROMPT_INTERVAL == 0
            if is_wanted and num_pages * PAGE_SIZE <= len(sequence.token_ids):
                is_new = self.pool.touch(sequence.page_key(num_pages - 1)) is None
                snapshots += self._reserve(running, num_pages) if is_new else []
        return snapshots

    def snapshots_in_decode(self, sequence: Sequence, max_new_tokens: int) -> list[Snapshot]:
        """At most one, if this step may reach it. Whichever step does reach it will take it."""
        running = self._running[sequence]
        start = len(sequence.token_ids) - 1 + sequence.num_pending_tokens  # or it may be less
        for num_pages in self._pages_ending_in(start, start + max_new_tokens):
            if num_pages % ANSWER_INTERVAL == 0 and not running.unpublished:
                return self._reserve(running, num_pages)
        return []

    def publish(self, sequence: Sequence, num_tokens: int) -> None:
        """Offer the prefix cache the snapshots within the sequence's first `num_tokens`."""
        running = self._running[sequence]
        for num_pages in [n for n in running.unpublished if n * PAGE_SIZE <= num_tokens]:
            slot, key = running.unpublished.pop(num_pages), sequence.page_key(num_pages - 1)
            if key not in self.pool and num_pages * PAGE_SIZE > len(
                sequence.request.prompt.token_ids
            ):
                self.pool.discard(running.latest_in_answer)
                running.latest_in_answer = key
            self.pool.publish(slot, key)
            self.pool.free([slot])

    def free(self, sequence: Sequence) -> None:
        running = self._running.pop(sequence)
        self.pool.free([running.slot, *running.unpublished.values()])
        # A next turn is likeliest now, and a long answer must not have aged its prompt's snapshots.
        for num_pages in sorted(running.wanted - {0}):
            self.pool.touch(sequence.page_key(num_pages - 1))

    def _prompt_ends(self, sequence: Sequence) -> tuple[int, int]:
        """The pages that the same prompt would hit, and those before its generation prompt.

        A chat's next turn shares only the second, as templates rewrite an answer from its start.
        """
        length = len(sequence.request.prompt.token_ids)
        token_ids = np.array(sequence.token_ids[: length - 1])
        turn_ends = np.flatnonzero(np.isin(token_ids, list(self._limits.end_of_turn_ids)))
        num_in_turns = int(turn_ends[-1]) + 1 if len(turn_ends) else 0
        return (length - 1) // PAGE_SIZE, num_in_turns // PAGE_SIZE

    def _pages_ending_in(self, start: int, end: int) -> range:
        """The numbers of pages whose snapshot would follow one of the tokens [start, end)."""
        if not self._prefix_caching:
            return range(0)
        lag = self._limits.needs_hidden_states
        return range((start + lag) // PAGE_SIZE + 1, (end + lag) // PAGE_SIZE + 1)

    def _reserve(self, running: _Running, num_pages: int) -> list[Snapshot]:
        """If running sequences hold every slot, there is no snapshot."""
        if not (slots := self.pool.allocate(1)):
            return []
        running.unpublished[num_pages] = slots[0]
        return [(num_pages * PAGE_SIZE - 1 - self._limits.needs_hidden_states, slots[0])]
