"""A tower's learned positions: a square table, stretched over each image's grid of patches."""

from typing import Literal

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from mmserve.config import VisionConfig
from mmserve.kernels.transfer import upload
from mmserve.loading.loader import Loader

# As in torch's interpolate, whose own bits would follow the processor.
Interpolation = Literal["nearest", "bilinear", "bilinear_aligned_corners"]


class PositionEmbedding:
    def __init__(
        self, loader: Loader, config: VisionConfig, name: str, interpolation: Interpolation
    ) -> None:
        side, width = config.position_table_side, config.hidden_size
        self._table = loader.tensor(f"{name}.weight", side * side, width).view(side, side, width)
        self._interpolation = interpolation

    def __call__(self, height: int, width: int, coordinates: NDArray[np.int64]) -> Tensor:
        """The embeddings of the patches at these [2, patches] rows and columns of the grid."""
        table = self._table
        if height > width:  # the short axis goes first, or a tall image would take gigabytes
            table, height, width = table.transpose(0, 1), width, height
            coordinates = coordinates[::-1]
        for size in height, width:
            table = self._stretch(table, size).transpose(0, 1)
        rows, columns = upload(coordinates, table.device)
        return table[rows, columns]

    def _stretch(self, table: Tensor, size: int) -> Tensor:
        """Resizes the first axis."""
        side, indexes, device = len(table), np.arange(size), table.device
        if self._interpolation == "nearest":
            return table[upload(indexes * side // size, device)]
        if self._interpolation == "bilinear":
            sources = ((indexes + 0.5) * side / size - 0.5).clip(0, side - 1)
        else:
            sources = indexes * (side - 1) / max(size - 1, 1)
        below = sources.astype(np.int64)
        lower = table[upload(below, device)]
        upper = table[upload(np.minimum(below + 1, side - 1), device)]
        fractions = upload(sources - below, device, np.float32)
        return upper.sub_(lower).mul_(fractions[:, None, None]).add_(lower)
