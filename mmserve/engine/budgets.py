"""What one step may hold, and how it is run, on each kind of device."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from mmserve.config import GIB, EngineOptions
from mmserve.engine import gpu
from mmserve.request import MediaSpan
from mmserve.runner.graphs import CudaGraphCapturer, GraphCapturer
from mmserve.runner.loading import Model
from mmserve.scheduler.encoder_cache import EncoderLimits
from mmserve.spec.draft_policy import DraftPolicy, draft_policy


@dataclass(frozen=True)
class StepBudget:
    tokens: int  # through the decoder
    patches: int  # through each rank's image encoder
    cheap_tokens: int  # Up to here a pass is memory-bound, and costs little more than one token.
    draft_tokens: int = 1024  # in all the draft trees together. Each takes a row of logits.
    encoder_cache_tokens: int = 16384
    slice_flops: float | None = None  # A step does this much of one image. None encodes it whole.
    native_trees: bool = False  # Build and verify draft trees in C++, with the CPU's kernels.
    overlap: bool = False  # Launch each step before the last one's outputs are read.
    capturer: Callable[[], GraphCapturer] | None = None
    # A batch with prefills gets a graph up to this size. A larger one hides the launch overhead.
    graph_tokens: int = 0

    def draft_policy(self, options: EngineOptions) -> DraftPolicy:
        return draft_policy(options, self.cheap_tokens, min(self.tokens, self.draft_tokens))

    def encoder_limits(self, model: Model) -> EncoderLimits:
        per_step = self.patches * model.ranks.size
        if not (model.tower and self.slice_flops):
            return EncoderLimits(per_step, self.encoder_cache_tokens)
        flops = model.tower.flops
        per_patch = min(self.slice_flops, flops(self.patches)) / self.patches

        def work_of(image: MediaSpan) -> int:
            return max(image.num_patches, round(flops(image.num_patches) / per_patch))

        return EncoderLimits(per_step, self.encoder_cache_tokens, self.patches, work_of)

    def max_decode_tokens(self, options: EngineOptions) -> int:
        """If the decoding sequences' trees have more tokens than this, they run round-robin."""
        return min(self.tokens, max(self.draft_tokens, options.max_num_seqs))


BUDGETS = {
    "cpu": StepBudget(
        tokens=512, patches=1024, cheap_tokens=6, slice_flops=256e9, native_trees=True
    ),
    "cuda": StepBudget(
        8192, 32768, 16, overlap=True, capturer=CudaGraphCapturer, graph_tokens=1024
    ),
}
# Caps for GPUs with less memory than each size. They are slower too, so a smaller step still keeps
# them busy.
_SMALLER_GPUS = {
    30 * GIB: {"tokens": 2048, "patches": 8192, "draft_tokens": 384, "encoder_cache_tokens": 4096},
    60 * GIB: {"tokens": 4096, "patches": 16384, "draft_tokens": 768},
}


def choose_budget(options: EngineOptions, gpu_bytes: int | None) -> StepBudget:
    """`gpu_bytes` is None on a CPU."""
    budget = BUDGETS["cuda" if gpu_bytes else "cpu"]
    caps = next((c for size, c in _SMALLER_GPUS.items() if gpu_bytes and gpu_bytes < size), {})
    sizes: dict[str, Any] = {name: min(cap, getattr(budget, name)) for name, cap in caps.items()}
    if options.max_num_batched_tokens:
        sizes["tokens"] = options.max_num_batched_tokens
    if options.attention == "flashinfer":  # In a graph, it needs equal query lengths.
        sizes["graph_tokens"] = 0
    return replace(budget, capturer=None if options.enforce_eager else budget.capturer, **sizes)


def budget_for(model: Model, options: EngineOptions) -> StepBudget:
    """Every rank calls this, and gets the budget of the smallest GPU."""
    device = model.kernels.device
    found = gpu.find_gpu(device)
    return choose_budget(
        options, model.ranks.min_over_ranks(found.total_bytes, device) if found else None
    )
