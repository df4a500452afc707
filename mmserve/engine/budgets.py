"""What one step may hold, and how it is run, on each kind of device."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from mmserve.config import GIB, EngineOptions
from mmserve.engine import card
from mmserve.request import MediaSpan
from mmserve.runner.graphs import CudaRecorder, Recorder
from mmserve.runner.loading import Model
from mmserve.scheduler.encoder_cache import EncoderLimits
from mmserve.spec.shapes import ShapePolicy, shape_policy


@dataclass(frozen=True)
class Budget:
    tokens: int
    patches: int  # for each rank
    cheap_rows: int  # that cost little more than one, since reading the weights takes longer
    draft_rows: int = 1024  # of all the streams' trees; each has a row of logits
    encoder_cache_tokens: int = 16384
    slice_flops: float | None = None  # a step's most for an image; without it none is sliced
    overlap: bool = False  # launch a step before the last is read; a CPU would gain nothing
    recorder: Callable[[], Recorder] | None = None
    graph_tokens: int = 0  # a pass with prefills has a graph up to here; a longer one hides Python

    def shape_policy(self, options: EngineOptions) -> ShapePolicy:
        return shape_policy(options, self.cheap_rows, min(self.tokens, self.draft_rows))

    def encoder_limits(self, model: Model) -> EncoderLimits:
        per_step = self.patches * model.ranks.size
        if not (model.tower and self.slice_flops):
            return EncoderLimits(per_step, self.encoder_cache_tokens)
        flops = model.tower.flops
        per_patch = min(self.slice_flops, flops(self.patches)) / self.patches

        def work_of(image: MediaSpan) -> int:
            return max(image.num_patches, round(flops(image.num_patches) / per_patch))

        return EncoderLimits(per_step, self.encoder_cache_tokens, self.patches, work_of)

    def stream_rows(self, options: EngineOptions) -> int:
        """Streams whose trees would have more rows than this take turns."""
        return min(self.tokens, max(self.draft_rows, options.max_num_seqs))


BUDGETS = {
    "cpu": Budget(tokens=512, patches=1024, cheap_rows=8, slice_flops=256e9),
    "cuda": Budget(8192, 32768, 16, overlap=True, recorder=CudaRecorder, graph_tokens=1024),
}
# For cards below each size. They are slower too, so a smaller step still keeps them busy.
_SMALLER_CARDS = {
    30 * GIB: {"tokens": 2048, "patches": 8192, "draft_rows": 384, "encoder_cache_tokens": 4096},
    60 * GIB: {"tokens": 4096, "patches": 16384, "draft_rows": 768},
}


def choose_budget(options: EngineOptions, card_bytes: int | None) -> Budget:
    """`card_bytes` is None on a CPU."""
    budget = BUDGETS["cuda" if card_bytes else "cpu"]
    caps = next((c for size, c in _SMALLER_CARDS.items() if card_bytes and card_bytes < size), {})
    sizes: dict[str, Any] = {name: min(cap, getattr(budget, name)) for name, cap in caps.items()}
    if options.max_num_batched_tokens:
        sizes["tokens"] = options.max_num_batched_tokens
    if options.attention == "flashinfer":  # its plan for a graph takes only equal query lengths
        sizes["graph_tokens"] = 0
    return replace(budget, recorder=None if options.enforce_eager else budget.recorder, **sizes)


def budget_for(model: Model, options: EngineOptions) -> Budget:
    """Every rank calls this, and gets the budget of the smallest card."""
    device = model.kernels.device
    gpu = card.find_card(device)
    return choose_budget(options, model.ranks.least(gpu.total_bytes, device) if gpu else None)
