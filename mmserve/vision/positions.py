"""M-RoPE: the time, height and width position of each token in a prompt."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from mmserve.request import MediaSpan


def mrope_positions(length: int, spans: Sequence[MediaSpan], merge_size: int) -> NDArray[np.int32]:
    """[3, length]. Text advances all three axes by one, and goes on after media's highest position.

    Adjacent spans of a video have the same height and width positions, and differ in time.
    """
    positions = np.empty((3, length), np.int32)
    start = origin = next_position = 0
    for span in spans:
        positions[:, start : span.offset] = next_position + np.arange(span.offset - start)
        if span.offset > start or span.modality != "video":
            origin = next_position + span.offset - start
        rows, columns = span.grid[1] // merge_size, span.grid[2] // merge_size
        within = np.indices((1, rows, columns)).reshape(3, -1)
        within[0] = span.time
        positions[:, span.offset : span.end] = origin + within
        start, next_position = span.end, origin + max(rows, columns, span.time + 1)
    positions[:, start:] = next_position + np.arange(length - start)
    return positions
