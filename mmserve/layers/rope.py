"""Rotary angles by position, for plain RoPE and M-RoPE."""

import numpy as np
import torch
from torch import Tensor

from mmserve.config import RopeConfig
from mmserve.kernels import portable_math

_POSITIONS_AT_ONCE = 256  # so that the temporary arrays stay in the cache


class RopeTable:
    """Computed once, so that a position's bits do not depend on the batch that it is in."""

    def __init__(self, config: RopeConfig, num_positions: int, device: torch.device) -> None:
        self._axes = torch.tensor(config.axes * 2, device=device) if any(config.axes) else None
        self.table = torch.empty(num_positions, 2 * len(config.axes), device=device)
        if self.table.is_meta:
            return
        # The angles round to float32 first, as they did when the model was trained.
        frequencies = np.array(config.inverse_frequencies, np.float32)
        for start in range(0, num_positions, _POSITIONS_AT_ONCE):
            rows = self.table[start : start + _POSITIONS_AT_ONCE]
            positions = np.arange(start, start + len(rows), dtype=np.float32)
            angles = np.outer(positions, frequencies).astype(np.float64)
            values = np.hstack(portable_math.cos_sin(angles)) * config.amplitude
            rows.copy_(torch.from_numpy(values.astype(np.float32)))

    def of_text(self, positions: Tensor) -> Tensor:
        """As `cos_sin`, for tokens whose three positions are equal."""
        return self.table.index_select(0, positions)

    def cos_sin(self, positions: Tensor) -> Tensor:
        """[3, rows] positions (time, height, width) to [rows, rotary_dim] cosines, then sines."""
        if self._axes is None:
            return self.of_text(positions[0])
        return self.table.gather(0, positions.T.long().index_select(1, self._axes))
