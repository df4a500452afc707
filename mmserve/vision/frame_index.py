"""Which of a video's packets holds each frame, and where decoding can start."""

from array import array
from bisect import bisect_right

import numpy as np


class FrameIndex:
    """Packets are numbered in the order they are stored, and frames in the order they are shown.

    Call `add` for each packet, and then `finish`.
    """

    def __init__(self) -> None:
        self.times = array("d")  # in seconds, for each packet that is shown
        self.last_duration = 0.0
        self._packets = array("q")  # the numbers of those that are shown
        self._num_packets, self._last_time = 0, -np.inf
        self._key_packets, self._key_times = array("q"), array("d")

    def add(self, time: float, duration: float, is_keyframe: bool, is_discarded: bool) -> None:
        if is_keyframe:
            self._key_packets.append(self._num_packets)
            self._key_times.append(time)
        # An edit list discards packets, and a player skips those before the first keyframe.
        if not is_discarded and self._key_times and time >= self._key_times[0]:
            self.times.append(time)
            self._packets.append(self._num_packets)
            if time >= self._last_time:
                self._last_time, self.last_duration = time, duration
        self._num_packets += 1

    def finish(self) -> None:
        packets, times = np.asarray(self._packets), np.asarray(self.times)
        groups = np.searchsorted(self._key_packets, packets, "right") - 1
        # By group first, since times can overlap where two videos were joined.
        order = np.lexsort((times, groups))
        self.is_stored_in_order = bool((np.diff(order) > 0).all())
        self._is_leading = np.zeros(self._num_packets, bool)
        self._is_leading[packets] = times < np.asarray(self._key_times)[groups]
        self.num_leading = int(self._is_leading.sum())
        self._frames = np.full(self._num_packets, -1)
        self._frames[packets[order]] = np.arange(len(order))
        self._shown_keys = [packet for packet in self._key_packets if self._frames[packet] >= 0]

    @property
    def first_keyframe(self) -> int:
        """A packet's number."""
        return self._key_packets[0]

    def frame_in(self, packet: int) -> int:
        """-1 if the packet is not shown."""
        return int(self._frames[packet])

    def keyframe_before(self, frame: int) -> int:
        """The packet to start decoding from."""
        count = bisect_right(self._shown_keys, frame, key=self.frame_in)
        return self._shown_keys[count - 1] if count else 0

    def is_leading(self, packet: int) -> bool:
        """Such a frame is shown before its keyframe, and is lost where a video was cut."""
        return bool(self._is_leading[packet])
