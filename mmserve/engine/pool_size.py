"""The sizes of a KV page, a recurrent state and the tables, and how large a CPU's pools are."""

from pathlib import Path

from mmserve.config import GIB, PAGE_SIZE, ConfigError, EngineOptions
from mmserve.engine.budgets import StepBudget
from mmserve.engine.largest_step import decode_batches
from mmserve.kernels.cpu import CpuKernels
from mmserve.kernels.native import load_extension
from mmserve.runner.loading import Model
from mmserve.runner.native_trees import NativeTables
from mmserve.runner.states import StateSizes
from mmserve.runner.tables import RequestTables

_DEFAULT_CPU_POOL = 4 * GIB  # The prefix cache fills any pool in time, so the default is modest.
_STATES_PER_SEQ = 4  # its own, and snapshots for it and for chats that are between turns


def page_bytes(model: Model) -> int:
    config, head = model.config.decoder, model.head
    values: int = config.num_attention_layers * model.decoder.num_kv_heads * config.head_dim
    values += head.num_kv_heads * head.config.layer.head_dim if head else 0
    itemsize: int = model.kernels.cache_dtype.itemsize
    return PAGE_SIZE * 2 * values * itemsize


def state_bytes(model: Model) -> int:
    """One slot's, on this rank. It is 0 for a model without recurrent layers."""
    sizes = model.decoder.delta_net
    return len(model.config.decoder.recurrent_layers) * sizes.state_bytes if sizes else 0


def num_states_for(options: EngineOptions, size: int, memory: int) -> int:
    """The number that was asked for, or else as many states of this size as `memory` holds."""
    if not size:
        return 0
    fitting = min(memory // size, _STATES_PER_SEQ * options.max_num_seqs)
    return options.max_recurrent_states or max(1, fitting)


def state_sizes(
    model: Model, options: EngineOptions, budget: StepBudget, num_states: int
) -> StateSizes | None:
    if not model.decoder.delta_net:
        return None
    batches = decode_batches(model, options, budget)
    draft_rows = max((size * tree.num_tokens for size, tree in batches if tree.depth), default=0)
    return StateSizes(num_states, draft_rows)


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_SIZE)


def new_tables(
    model: Model, options: EngineOptions, budget: StepBudget, context: int, num_pages: int
) -> RequestTables:
    # With extra slots, a sequence that fills the context or the pool can still draft.
    lookahead = budget.draft_policy(options).max_lookahead_slots
    # One more is for the step that the overlapped loop may run past a sequence's limit.
    length = max(context, PAGE_SIZE) + lookahead + 1
    sizes = options.max_num_seqs, length, num_pages + pages_for(lookahead)
    if budget.native_trees and isinstance(model.kernels, CpuKernels):
        return NativeTables(load_extension(model.kernels.instruction_set), *sizes)
    return RequestTables(*sizes, model.kernels.device)


def cpu_pool_sizes(model: Model, options: EngineOptions, context: int) -> tuple[int, int]:
    """The numbers of KV pages and of recurrent states."""
    free, size = _free_host_memory() // model.ranks.size, state_bytes(model)
    num_states = num_states_for(options, size, min(free // 3, _DEFAULT_CPU_POOL))
    if num_states * size > free:
        raise ConfigError(
            f"max_recurrent_states {num_states} takes {num_states * size / GIB:.1f} GiB, and only "
            f"{free / GIB:.1f} GiB are free"
        )
    return _cpu_pages(model, options, context, free - num_states * size), num_states


def _cpu_pages(model: Model, options: EngineOptions, context: int, free: int) -> int:
    size = page_bytes(model)
    if options.max_total_tokens:
        pages = options.max_total_tokens // PAGE_SIZE
        if pages * size > free:
            raise ConfigError(
                f"max_total_tokens {options.max_total_tokens} takes "
                f"{pages * size / GIB:.1f} GiB, and only {free / GIB:.1f} GiB are free"
            )
        return pages
    allowed = min(free // 2, max(_DEFAULT_CPU_POOL, pages_for(context) * size))
    if allowed < size:
        raise ConfigError("no memory is left for a KV pool")
    return min(allowed // size, options.max_num_seqs * pages_for(context))


def _free_host_memory() -> int:
    import psutil  # It is imported here so that a machine with a GPU can do without it.

    free: int = psutil.virtual_memory().available
    try:
        container_limit = int(Path("/sys/fs/cgroup/memory.max").read_text())
    except (OSError, ValueError):  # no container, or "max"
        return free
    return min(free, container_limit - psutil.Process().memory_info().rss)
