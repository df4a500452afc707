"""Times the candidate tiles on this GPU, for one model's shapes.

A candidate is accepted only if it gives the reference tile's bits at every size, so no choice made
here can change an answer. On a GPU whose bits depend on the tile's shape, every candidate of
another shape is rejected, and the reference serves all row counts.
"""

import logging
import math
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor
from tqdm import tqdm

from mmserve.kernels.triton.backend import TritonKernels
from mmserve.kernels.triton.choices import KernelShape, TileTable
from mmserve.kernels.triton.tiles import Tile
from mmserve.kernels.triton.tuning_cache import TuningCache, cache_folder
from mmserve.kernels.triton.workloads import Workload, workload_for

logger = logging.getLogger("mmserve")

TIME_LIMIT = 150.0  # seconds, which leaves the last candidate time to finish within 180
_MARGIN = 0.98  # a candidate must win by more than the noise, since each one costs a compilation

Timer = Callable[[Callable[[], Tensor]], float]


@dataclass
class TuningReport:
    tuned: int = 0
    cached: int = 0
    unfinished: int = 0  # these use what was accepted so far, and the next start goes on
    rejected: list[tuple[KernelShape, Tile]] = field(default_factory=list)  # their bits differed
    seconds: float = 0.0

    def __str__(self) -> str:
        return (
            f"{self.tuned} shapes tuned, {self.cached} cached and {self.unfinished} unfinished in "
            f"{self.seconds:.0f} s; {len(self.rejected)} candidates rejected for other bits"
        )


def tune(
    kernels: TritonKernels,
    shapes: Mapping[KernelShape, int],
    card: str,
    timer: Timer,
    quiet: bool = False,
) -> TuningReport:
    tuner = Tuner(kernels, TuningCache(cache_folder(), card, kernels.dtype), timer)
    report = tuner.tune(tqdm(list(shapes.items()), "Tuning kernels", disable=quiet))
    if report.unfinished or report.rejected:
        logger.warning("Tuning: %s", report)
    return report


class Tuner:
    def __init__(
        self,
        kernels: TritonKernels,
        cache: TuningCache,
        timer: Timer,
        time_limit: float = TIME_LIMIT,
    ) -> None:
        self._kernels, self._cache, self._timer = kernels, cache, timer
        self._started, self._time_limit = time.monotonic(), time_limit
        self._report = TuningReport()

    @torch.inference_mode()
    def tune(self, shapes: Iterable[tuple[KernelShape, int]]) -> TuningReport:
        """Each shape comes with its largest size. Every tile that is chosen is also compiled."""
        tuned = self._kernels.choices.tuned
        for shape, largest in shapes:
            if shape in tuned:
                continue
            table: TileTable = []
            try:
                table = self._tune_shape(shape, largest)
            except torch.OutOfMemoryError:
                logger.warning("too little memory to tune %s", shape)
                self._report.unfinished += 1
            tuned[shape] = table
        self._report.seconds = time.monotonic() - self._started
        return self._report

    def _tune_shape(self, shape: KernelShape, largest: int) -> TileTable:
        if self._is_late():
            self._report.unfinished += 1
            return []
        workload = workload_for(self._kernels, shape, largest)
        tiles = [workload.reference, *workload.candidates]
        # A cached choice is compared again: that costs little beside loading its binary.
        cached = self._cache.read(shape, workload.sizes, tiles)
        if cached and all(self._accepts(workload, tile) for tile in {tile for _, tile in cached}):
            self._report.cached += 1
            return cached

        best = dict.fromkeys(workload.sizes, (math.inf, workload.reference))
        for tile in tiles:
            if self._is_late():
                self._report.unfinished += 1
                return [(size, tile) for size, (_, tile) in best.items()]
            for size in _sizes(workload, tile) if self._accepts(workload, tile) else ():
                seconds = self._timer(self._launcher(workload, tile, size))
                if seconds < _MARGIN * best[size][0]:
                    best[size] = seconds, tile
        table = [(size, tile) for size, (_, tile) in best.items()]
        self._cache.write(shape, table)
        self._report.tuned += 1
        return table

    def _accepts(self, workload: Workload, tile: Tile) -> bool:
        for size in _sizes(workload, tile):
            expected = self._launcher(workload, workload.reference, size)()
            try:
                actual = self._launcher(workload, tile, size)()
            except torch.OutOfMemoryError:
                raise
            except Exception as error:  # the compiler's errors share no base class
                logger.warning("%s cannot run here for %s: %.200r", tile, workload.shape, error)
                return False
            if not torch.equal(actual.view(torch.uint8), expected.view(torch.uint8)):
                self._report.rejected.append((workload.shape, tile))
                return False
        return True

    def _launcher(self, workload: Workload, tile: Tile, size: int) -> Callable[[], Tensor]:
        """Launch through the back end's own methods, so that the binary is the one serving uses."""
        self._kernels.choices.tuned[workload.shape] = [(size, tile)]
        return workload.prepare(size)

    def _is_late(self) -> bool:
        return time.monotonic() - self._started >= self._time_limit


def _sizes(workload: Workload, tile: Tile) -> Iterable[int]:
    is_reference = tile == workload.reference
    return [size for size in workload.sizes if is_reference or workload.suits(tile, size)]
