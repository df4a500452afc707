"""Which tile each launch uses: the tuner's choice where it has made one, or else the reference."""

from bisect import bisect_left

from mmserve.kernels.triton.attention import AttentionShape
from mmserve.kernels.triton.matmul import MatmulShape
from mmserve.kernels.triton.tiles import Tile
from mmserve.kernels.triton.windows import WindowShape

KernelShape = MatmulShape | AttentionShape | WindowShape
# By rising size: the tile for launches up to that size.
Ladder = list[tuple[int, Tile]]


class TileChoices:
    def __init__(self) -> None:
        self.tuned: dict[KernelShape, Ladder] = {}
        self.launched: dict[KernelShape, int] = {}  # the largest size of each: what to tune for

    def pick(self, shape: KernelShape, size: int, reference: Tile) -> Tile:
        if size > self.launched.get(shape, 0):
            self.launched[shape] = size
        if not (ladder := self.tuned.get(shape)):
            return reference
        level = bisect_left(ladder, size, key=lambda entry: entry[0])
        tile = ladder[min(level, len(ladder) - 1)][1]
        return tile if shape.allows(tile, size) else reference
