"""Decides which LoRA adapter each slot on the device holds. The runner holds the tensors."""

from collections import OrderedDict

from mmserve.adapter import Adapter
from mmserve.scheduler.sequence import Sequence

AdapterLoad = tuple[int, Adapter]  # a slot, and the adapter to copy there before the step


class AdapterPool:
    """An adapter keeps its slot while sequences run with it, and then until another needs it."""

    def __init__(self, num_slots: int) -> None:
        self._num_slots = num_slots
        self._slots: OrderedDict[bytes, int] = OrderedDict()  # by digest, in LRU order
        self._users: list[set[Sequence]] = [set() for _ in range(num_slots)]
        # Within one step:
        self._draining: int | None = None
        self._evicted: set[bytes] = set()

    def start_step(self) -> None:
        self._draining = None
        self._evicted.clear()

    def admits(self, adapter: Adapter) -> bool:
        """Whether a sequence with this adapter may start. Ask in the order of the queue.

        Once one must wait, the slot that is sure to empty soonest takes no later sequence. The
        other slots and the base model go on.
        """
        if adapter.digest in self._slots:
            return self._slots[adapter.digest] != self._draining
        if adapter.digest in self._evicted:
            return False  # An image that is half encoded with its old slot must be dropped first.
        if len(self._slots) < self._num_slots or self._oldest_unused():
            return True
        self._draining = min(range(self._num_slots), key=self._most_tokens_left)
        return False

    def acquire(self, sequence: Sequence, adapter: Adapter, loads: list[AdapterLoad]) -> None:
        if adapter.digest not in self._slots:
            slot = len(self._slots)
            if slot == self._num_slots:
                self._evicted.add(oldest := self._oldest_unused())
                slot = self._slots.pop(oldest)
            self._slots[adapter.digest] = slot
            loads.append((slot, adapter))
        self._slots.move_to_end(adapter.digest)
        sequence.adapter_slot = self._slots[adapter.digest]
        self._users[sequence.adapter_slot].add(sequence)

    def release(self, sequence: Sequence) -> None:
        self._users[sequence.adapter_slot].remove(sequence)

    def clear(self) -> None:
        """Forget what the slots hold. No sequence may be running."""
        self._slots.clear()

    def _oldest_unused(self) -> bytes:
        return next((key for key, slot in self._slots.items() if not self._users[slot]), b"")

    def _most_tokens_left(self, slot: int) -> int:
        return max(sequence.finisher.remaining for sequence in self._users[slot])
