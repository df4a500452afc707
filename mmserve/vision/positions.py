"""M-RoPE: the time, height and width position of each token in a prompt."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from mmserve.request import MediaSpan


def mrope_positions(length: int, spans: Sequence[MediaSpan], merge_size: int) -> NDArray[np.int32]:
    """[3, length]. Text advances all three axes by one, and an image by its longer side."""
    positions = np.tile(np.arange(length, dtype=np.int32), (3, 1))
    for span in spans:
        rows, columns = span.grid[1] // merge_size, span.grid[2] // merge_size
        within = np.indices((1, rows, columns)).reshape(3, -1)
        positions[:, span.offset : span.end] = positions[0, span.offset] + within
        positions[:, span.end :] -= span.num_tokens - max(rows, columns)
    return positions
