"""Runs the tuner, so that the checks and timings see the tiles that a server would use."""

from typing import TYPE_CHECKING, cast

from mmserve.check.report import Skip
from mmserve.config import EngineOptions, ModelConfig
from mmserve.distributed.ranks import SINGLE_RANK
from mmserve.engine import gpu
from mmserve.engine.budgets import choose_budget
from mmserve.kernels.interface import Kernels

# Triton is imported only where there is a GPU, since other machines may lack it.
if TYPE_CHECKING:
    from mmserve.kernels.triton.backend import TritonKernels


def tune_for_model(kernels: Kernels, config: ModelConfig, options: EngineOptions) -> str:
    if not (device := gpu.find_gpu(kernels.device)):
        raise Skip("needs a GPU")
    from mmserve.engine.dry_run import DryRun
    from mmserve.kernels.triton.tuner import tune

    budget = choose_budget(options, device.total_bytes)
    shapes = DryRun(config, options, budget, SINGLE_RANK, kernels.dtype).kernel_shapes
    return str(tune(cast("TritonKernels", kernels), shapes, device.name, device.time, quiet=True))


def tune_launched(kernels: Kernels, largest: int) -> None:
    """Tune each shape that has been launched and is not yet tuned, for sizes up to `largest`."""
    if device := gpu.find_gpu(kernels.device):
        from mmserve.kernels.triton.tuner import tune

        kernels = cast("TritonKernels", kernels)
        shapes = dict.fromkeys(kernels.choices.launched, largest)
        tune(kernels, shapes, device.name, device.time, quiet=True)


def keep_reference_tiles(kernels: Kernels) -> None:
    """For a toy model, whose shapes are not worth minutes of compiling candidates."""
    if gpu.find_gpu(kernels.device):
        kernels = cast("TritonKernels", kernels)
        kernels.tiles = kernels.tiles.without_candidates()
