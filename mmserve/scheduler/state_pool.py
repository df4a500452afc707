"""The pool of a hybrid model's recurrent states, and which snapshot goes when it is full."""

from mmserve.scheduler.pages import PagePool

_MINOR_SHARE = 0.25  # of the slots that running sequences leave


class StateSlotPool(PagePool):
    """Evicts the least recently used snapshot, as a pool of pages does, with one exception.

    A minor snapshot is unlikely to be hit. Those may fill empty slots, but they are evicted first
    while they have over their share. So one long prompt cannot push out every chat's snapshot.
    """

    def __init__(self, num_slots: int) -> None:
        super().__init__(num_slots)
        self._minor: set[int] = set()
        self._was_hit: set[int] = set()

    def take(self, is_minor: bool = False, keep: bytes = b"") -> int | None:
        """A slot for a running sequence or for a new snapshot, if one can be had.

        The snapshot with the key `keep` is not evicted for it, unless it is minor.
        """
        kept = self.touch(keep)
        if self.num_free == 1 and kept in self._evictable and kept not in self._minor:
            return None
        if not self._unkeyed:
            share = _MINOR_SHARE * (self.num_free + len(self._minor.difference(self._evictable)))
            if len(self._minor) + is_minor > share:
                oldest = next((slot for slot in self._evictable if slot in self._minor), None)
                if oldest is not None:
                    self.discard(self._key_of[oldest])
                elif is_minor:
                    return None
        if not (slots := self.allocate(1)):
            return None
        self._was_hit.discard(slots[0])
        self._set_minor(slots[0], is_minor)
        return slots[0]

    def hit(self, key: bytes, is_superseded: bool = False) -> int:
        """The snapshot's slot. A chat's turn supersedes the snapshot that it starts from, unless
        an earlier hit has shown that others start there too.
        """
        slot = self.touch(key)
        assert slot is not None
        self._set_minor(slot, is_superseded and slot not in self._was_hit)
        self._was_hit.add(slot)
        return slot

    def _set_minor(self, slot: int, is_minor: bool) -> None:
        if is_minor:
            self._minor.add(slot)
        else:
            self._minor.discard(slot)
