"""The order in which waiting sequences start and prefills run: fair queuing among clients.

Imagine that all clients with work to do shared the engine equally. Each sequence's turn is the
virtual time at which its prefill would then end, and the real engine serves the earliest turn
first. So a short prompt passes long ones, equal prompts keep their order, a client with many
prompts gets one share, and nobody waits for ever.
"""

import heapq
import itertools
from collections import deque
from collections.abc import Iterator

from mmserve.scheduler.sequence import Sequence


class FairQueue:
    def __init__(self) -> None:
        self._queues: dict[str, deque[Sequence]] = {}  # by client
        self._time = 0.0  # virtual: the work that each busy client would have been given
        self._unshared_work = 0
        self._busy_until: dict[str, float] = {}  # by client
        self._arrivals = itertools.count(1)

    def __bool__(self) -> bool:
        return bool(self._queues)

    def __iter__(self) -> Iterator[Sequence]:
        return itertools.chain.from_iterable(self._queues.values())

    def add(self, sequence: Sequence, cost: int, cost_of_later_choices: int) -> None:
        """Queue a prompt's first choice, behind the client's other prompts."""
        now = self._now()
        end = self._busy_until.get(sequence.client_id, now) + cost
        sequence.turn, sequence.cost_left = (end, next(self._arrivals)), cost
        self._busy_until[sequence.client_id] = end + cost_of_later_choices
        self._queues.setdefault(sequence.client_id, deque()).append(sequence)

    def add_next_choice(self, sequence: Sequence, previous: Sequence, cost: int) -> None:
        end, arrival = previous.turn
        sequence.turn, sequence.cost_left = (end + cost, arrival), cost
        self.put_back(sequence)

    def add_preempted(self, sequence: Sequence, sliced_work: int) -> None:
        """One that was answering goes before all that wait, unless it has large images to redo.

        A shorter prompt that comes later may pass it. One that was still in prefill keeps its turn.
        """
        if not sequence.cost_left:
            now, ends = self._now(), [queue[0].turn[0] for queue in self._queues.values()]
            end = min([now + len(sequence.token_ids), *ends])
            if sliced_work:
                end, sequence.cost_left = now + sliced_work, sliced_work
                busy_until = self._busy_until.get(sequence.client_id, now)
                self._busy_until[sequence.client_id] = busy_until + sliced_work
            sequence.turn = end, -next(self._arrivals)
        self.put_back(sequence)

    def put_back(self, sequence: Sequence) -> None:
        self._queues.setdefault(sequence.client_id, deque()).appendleft(sequence)

    def remove(self, sequence: Sequence) -> None:
        queue = self._queues[sequence.client_id]
        queue.remove(sequence)
        if not queue:
            del self._queues[sequence.client_id]

    def in_turn(self) -> Iterator[Sequence]:
        """Each client's first sequence, and its next for as long as the caller removes them."""
        heads = [(queue[0].turn, client_id) for client_id, queue in self._queues.items()]
        heapq.heapify(heads)
        while heads:
            _, client_id = heapq.heappop(heads)
            head = self._queues[client_id][0]
            yield head
            if (queue := self._queues.get(client_id)) and queue[0] is not head:
                heapq.heappush(heads, (queue[0].turn, client_id))

    def charge(self, sequence: Sequence, work: int) -> None:
        """The sequence has been given this much of what it was queued for."""
        work = min(work, sequence.cost_left)
        sequence.cost_left -= work
        self._unshared_work += work

    def forget(self, client_id: str) -> None:
        """The client has left, with work undone."""
        self._now()
        self._busy_until.pop(client_id, None)

    def _now(self) -> float:
        """Move virtual time on, by sharing the work done since the last call among the clients."""
        work, self._unshared_work = float(self._unshared_work), 0
        while work > 0 and self._busy_until:
            first_end, count = min(self._busy_until.values()), len(self._busy_until)
            if self._time + work / count < first_end:
                self._time += work / count
                break
            work -= (first_end - self._time) * count
            self._time = first_end
            self._busy_until = {c: end for c, end in self._busy_until.items() if end > first_end}
        return self._time
