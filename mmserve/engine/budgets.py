"""What one step may hold, and how it is run, on each kind of device."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from mmserve.config import EngineOptions
from mmserve.runner.graphs import CudaRecorder, Recorder, padded_size
from mmserve.runner.loading import Model
from mmserve.spec.shapes import ShapePolicy, shape_policy
from mmserve.spec.tree import Shape

ENCODER_CACHE_TOKENS = 16384
_MOST_DRAFT_ROWS = 1024  # that the engine chooses by itself: each has a row of logits


@dataclass(frozen=True)
class Budget:
    tokens: int
    patches: int
    cheap_rows: int  # that cost little more than one, since reading the weights takes longer
    overlap: bool = False  # launch a step before the last is read; a CPU would gain nothing
    recorder: Callable[[], Recorder] | None = None

    def shape_policy(self, options: EngineOptions) -> ShapePolicy:
        return shape_policy(options, self.cheap_rows, min(self.tokens, _MOST_DRAFT_ROWS))

    def decoding_steps(self, options: EngineOptions) -> list[tuple[int, Shape]]:
        """Every padded number of streams that a step can have, with every shape. Largest first."""
        policy = self.shape_policy(options)
        steps = {
            (padded_size(load), shape): None
            for load in range(1, options.max_num_seqs + 1)
            for shape in policy.shapes(load)
            if load == 1 or load * shape.tokens <= self.tokens
        }
        return sorted(steps, key=lambda step: -step[0] * step[1].tokens)


BUDGETS = {
    "cpu": Budget(tokens=512, patches=1024, cheap_rows=8),
    "cuda": Budget(tokens=8192, patches=32768, cheap_rows=16, overlap=True, recorder=CudaRecorder),
}


def budget_for(model: Model, options: EngineOptions) -> Budget:
    usual = BUDGETS[model.kernels.device.type]
    return replace(
        usual,
        tokens=options.max_num_batched_tokens or usual.tokens,
        patches=usual.patches * model.ranks.size,
        recorder=None if options.enforce_eager else usual.recorder,
    )
