"""Which tile each launch uses: the tuner's choice where it has made one, or else the reference."""

from bisect import bisect_left

from mmserve.kernels.triton.attention import AttentionShape
from mmserve.kernels.triton.experts import ExpertsShape
from mmserve.kernels.triton.matmul import MatmulShape
from mmserve.kernels.triton.recurrence import RecurrenceShape
from mmserve.kernels.triton.tiles import Tile
from mmserve.kernels.triton.windows import WindowShape

KernelShape = MatmulShape | AttentionShape | WindowShape | RecurrenceShape | ExpertsShape
# Pairs of (size, tile) by rising size. Each tile serves the launches up to its size.
TileTable = list[tuple[int, Tile]]


class TileChoices:
    def __init__(self) -> None:
        self.tuned: dict[KernelShape, TileTable] = {}
        self.launched: dict[KernelShape, int] = {}  # the largest size seen, for the tuner

    def pick(self, shape: KernelShape, size: int, reference: Tile) -> Tile:
        if size > self.launched.get(shape, 0):
            self.launched[shape] = size
        if not (table := self.tuned.get(shape)):
            return reference
        level = bisect_left(table, size, key=lambda entry: entry[0])
        tile = table[min(level, len(table) - 1)][1]
        return tile if shape.allows(tile, size) else reference
