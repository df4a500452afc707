"""Divides a GPU's memory: what the dry run counted comes first, and the KV pool gets the rest.

A hybrid model's recurrent states take up to half of that rest, or what a set pool leaves of it.
"""

from bisect import bisect_left
from dataclasses import dataclass
from typing import TYPE_CHECKING

from mmserve.config import GIB, MIB, PAGE_SIZE, EngineOptions
from mmserve.engine.pool_size import num_states_for, pages_for

if TYPE_CHECKING:
    from mmserve.engine.dry_run import DryRun

_CONTEXT_STEP = 256  # A context that has to be cut is cut to a multiple of this.
_LATER_RUNTIME_BYTES = 128 * MIB  # an allowance for the kernels that CUDA loads on first use
_ADVICE = (
    "try quantization int8 or int4, a larger tensor_parallel_size or gpu_memory_utilization, or a "
    "lower max_num_seqs, max_num_batched_tokens or max_pixels; `mmserve plan` shows where the "
    "memory goes"
)


@dataclass(frozen=True)
class MemoryPlan:
    """For one rank."""

    parts: dict[str, int]  # bytes; with `reserve` and `unused`, they add up to the GPU's
    max_model_len: int
    kv_tokens: int
    problem: str = ""  # why the engine cannot start, if it cannot
    num_states: int = 0


def plan_memory(
    dry_run: "DryRun", options: EngineOptions, gpu_bytes: int, runtime_bytes: int
) -> MemoryPlan:
    """`runtime_bytes` is all that the GPU holds beside the weights once they are loaded."""
    # A pool whose size the user set may use the reserve too.
    share = 1 if options.max_total_tokens else options.gpu_memory_utilization
    fixed = {
        "reserve": gpu_bytes - int(share * gpu_bytes),
        "runtime": runtime_bytes + _LATER_RUNTIME_BYTES,
        "weights": dry_run.weight_bytes,
    }
    if options.enable_lora:
        fixed["adapters"] = dry_run.adapter_bytes

    def what_fits(context: int) -> tuple[int, int]:
        """The pages and the recurrent states that fit, if no sequence is longer than this."""
        left = gpu_bytes - sum(fixed.values()) - sum(dry_run.memory_needs(context).values())
        if options.max_total_tokens:
            reserve = gpu_bytes - int(options.gpu_memory_utilization * gpu_bytes)
            for_states = left - reserve - options.max_total_tokens // PAGE_SIZE * dry_run.page_bytes
        elif options.max_model_len:
            for_states = min(left // 2, left - pages_for(context) * dry_run.page_bytes)
        else:
            for_states = left // 2
        num_states = num_states_for(options, dry_run.state_bytes, for_states)
        return max(0, left - num_states * dry_run.state_bytes) // dry_run.page_bytes, num_states

    def pages_that_fit(context: int) -> int:
        return what_fits(context)[0]

    def longest_that_fits() -> int:
        contexts = range(_CONTEXT_STEP, dry_run.longest_context, _CONTEXT_STEP)
        return _CONTEXT_STEP * bisect_left(
            contexts, True, key=lambda c: pages_that_fit(c) < pages_for(c)
        )

    context, problem = dry_run.longest_context, ""
    if options.max_total_tokens:
        pages = options.max_total_tokens // PAGE_SIZE
        if pages > (max_pages := pages_that_fit(min(context, pages * PAGE_SIZE))):
            problem = (
                f"max_total_tokens {options.max_total_tokens} takes "
                f"{pages * dry_run.page_bytes / GIB:.1f} GiB, and only "
                f"{max_pages * dry_run.page_bytes / GIB:.1f} GiB are free"
            )
            pages = max_pages
    else:
        if pages_that_fit(context) < pages_for(context):
            context = longest_that_fits()
            if not context:
                problem = f"the GPU has no memory left for a KV pool: {_ADVICE}"
            elif options.max_model_len:
                problem = (
                    f"max_model_len {options.max_model_len} does not fit in the GPU's memory, but "
                    f"{context} would. For more, {_ADVICE}"
                )
        pages = min(pages_that_fit(context), options.max_num_seqs * pages_for(context))

    parts = fixed | dry_run.memory_needs(min(context, pages * PAGE_SIZE))
    parts["kv_pool"] = pages * dry_run.page_bytes
    num_states = 0
    if dry_run.state_bytes:
        longest = min(context, pages * PAGE_SIZE) if options.max_total_tokens else context
        _, num_states = what_fits(longest)
        parts["recurrent_states"] = num_states * dry_run.state_bytes
        if problem and options.max_recurrent_states:
            size = parts["recurrent_states"] / GIB
            problem += f". max_recurrent_states {num_states} takes {size:.1f} GiB"
    parts["unused"] = gpu_bytes - sum(parts.values())
    return MemoryPlan(parts, context, pages * PAGE_SIZE, problem, num_states)
