"""The order in which waiting sequences start and prefills run: fair queuing among clients.

Imagine that all clients with work to do shared the engine equally. A sequence's priority is the
virtual time at which its prefill would then end, and the real engine serves the earliest first.
So a short prompt overtakes long ones, equal prompts keep their order, a client with many prompts
gets one share, and nobody starves.
"""

import heapq
import itertools
from collections import deque
from collections.abc import Iterator

from mmserve.scheduler.sequence import Sequence


class FairQueue:
    def __init__(self) -> None:
        self._queues: dict[str, deque[Sequence]] = {}  # by client
        self._virtual_time = 0.0  # the work that each busy client would have been given
        self._recent_work = 0  # done since the virtual time last advanced
        self._busy_until: dict[str, float] = {}  # by client: when its work ends, in virtual time
        self._arrivals = itertools.count(1)

    def __bool__(self) -> bool:
        return bool(self._queues)

    def __iter__(self) -> Iterator[Sequence]:
        return itertools.chain.from_iterable(self._queues.values())

    def add(self, sequence: Sequence, cost: int, cost_of_later_choices: int) -> None:
        """Queue a prompt's first choice, behind the client's other prompts."""
        now = self._now()
        end = self._busy_until.get(sequence.client_id, now) + cost
        sequence.priority, sequence.remaining_cost = (end, next(self._arrivals)), cost
        self._busy_until[sequence.client_id] = end + cost_of_later_choices
        self._queues.setdefault(sequence.client_id, deque()).append(sequence)

    def add_next_choice(self, sequence: Sequence, previous: Sequence, cost: int) -> None:
        end, arrival = previous.priority
        sequence.priority, sequence.remaining_cost = (end + cost, arrival), cost
        self.push_front(sequence)

    def add_preempted(self, sequence: Sequence, sliced_work: int) -> None:
        """Queue a preempted sequence again. If it was still in prefill, it keeps its priority.

        If it was decoding, it goes before all that wait, although a shorter prompt that comes later
        may overtake it. If it has large images to encode again, it queues for that `sliced_work`.
        """
        if not sequence.remaining_cost:
            now, ends = self._now(), [queue[0].priority[0] for queue in self._queues.values()]
            end = min([now + len(sequence.token_ids), *ends])
            if sliced_work:
                end, sequence.remaining_cost = now + sliced_work, sliced_work
                busy_until = self._busy_until.get(sequence.client_id, now)
                self._busy_until[sequence.client_id] = busy_until + sliced_work
            sequence.priority = end, -next(self._arrivals)
        self.push_front(sequence)

    def push_front(self, sequence: Sequence) -> None:
        self._queues.setdefault(sequence.client_id, deque()).appendleft(sequence)

    def remove(self, sequence: Sequence) -> None:
        queue = self._queues[sequence.client_id]
        queue.remove(sequence)
        if not queue:
            del self._queues[sequence.client_id]

    def in_order(self) -> Iterator[Sequence]:
        """Each client's first sequence, by priority. Removing one brings up that client's next."""
        heads = [(queue[0].priority, client_id) for client_id, queue in self._queues.items()]
        heapq.heapify(heads)
        while heads:
            _, client_id = heapq.heappop(heads)
            head = self._queues[client_id][0]
            yield head
            if (queue := self._queues.get(client_id)) and queue[0] is not head:
                heapq.heappush(heads, (queue[0].priority, client_id))

    def charge(self, sequence: Sequence, work: int) -> None:
        """Note that the sequence has been served this much of the work that it was queued for."""
        work = min(work, sequence.remaining_cost)
        sequence.remaining_cost -= work
        self._recent_work += work

    def drop_client(self, client_id: str) -> None:
        """Stop reserving a share for a client that has left before its work was done."""
        self._now()
        self._busy_until.pop(client_id, None)

    def _now(self) -> float:
        """Move virtual time on, by sharing the work done since the last call among the clients."""
        work, self._recent_work = float(self._recent_work), 0
        while work > 0 and self._busy_until:
            first_end, count = min(self._busy_until.values()), len(self._busy_until)
            if self._virtual_time + work / count < first_end:
                self._virtual_time += work / count
                break
            work -= (first_end - self._virtual_time) * count
            self._virtual_time = first_end
            self._busy_until = {c: end for c, end in self._busy_until.items() if end > first_end}
        return self._virtual_time
