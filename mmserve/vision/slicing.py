"""Runs a tower a piece at a time, so that the engine can step between the pieces.

On a CPU a large image takes seconds, during which no other request would get a token. The tower is
a generator that yields after each piece: some rows of one operation. A slice is the pieces that
run in one step. Rows are independent, so where the pieces are cut changes no bit.
"""

import math
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass
from typing import TypeVar

from torch import Tensor

T = TypeVar("T")
Pieces = Generator[float, None, T]  # yields each piece's FLOPs once it is done


@dataclass(frozen=True)
class Slicer:
    piece_flops: float = math.inf

    def num_pieces(self, flops: float) -> int:
        return max(1, math.ceil(flops / self.piece_flops))

    def split(self, num_rows: int, flops_per_row: float) -> Iterator[slice]:
        size = math.ceil(num_rows / self.num_pieces(num_rows * flops_per_row))
        return (slice(start, start + size) for start in range(0, num_rows, size))

    def map_rows(
        self, function: Callable[[Tensor], Tensor], x: Tensor, flops_per_row: float
    ) -> Pieces[Tensor]:
        """function(x), without ever holding the result twice."""
        out = None
        for rows in self.split(len(x), flops_per_row):
            piece = function(x[rows])
            if len(piece) == len(x):
                out = piece
            else:
                out = piece.new_empty(len(x), *piece.shape[1:]) if out is None else out
                out[rows] = piece
            yield len(piece) * flops_per_row
        assert out is not None
        return out


class SlicedJob:
    """One image's encoding, which can be run up to a fraction of its FLOPs and resumed."""

    def __init__(self, pieces: Pieces[Tensor], flops: float = math.inf) -> None:
        self._pieces, self._flops, self._flops_done = pieces, flops, 0.0
        self._result: Tensor | None = None

    def run_until(self, fraction: float) -> None:
        while self._result is None and self._flops_done < fraction * self._flops:
            try:
                self._flops_done += next(self._pieces)
            except StopIteration as end:
                self._result = end.value

    def finish(self) -> Tensor:
        self.run_until(math.inf)
        assert self._result is not None
        return self._result
