"""The sizes of a KV page and of the tables, and how large a pool a CPU gets."""

from pathlib import Path

from mmserve.config import GIB, PAGE_SIZE, ConfigError, EngineOptions
from mmserve.engine.budgets import StepBudget
from mmserve.runner.loading import Model
from mmserve.runner.tables import RequestTables

_DEFAULT_CPU_POOL = 4 * GIB  # The prefix cache fills any pool in time, so the default is modest.


def page_bytes(model: Model) -> int:
    config, head = model.config.decoder, model.head
    values: int = config.num_layers * model.decoder.num_kv_heads * config.head_dim
    values += head.num_kv_heads * head.config.layer.head_dim if head else 0
    itemsize: int = model.kernels.cache_dtype.itemsize
    return PAGE_SIZE * 2 * values * itemsize


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_SIZE)


def new_tables(
    model: Model, options: EngineOptions, budget: StepBudget, context: int, num_pages: int
) -> RequestTables:
    # With extra slots, a sequence that fills the context or the pool can still draft.
    lookahead = budget.draft_policy(options).max_lookahead_slots
    # One more is for the step that the overlapped loop may run past a sequence's limit.
    length = max(context, PAGE_SIZE) + lookahead + 1
    return RequestTables(
        options.max_num_seqs, length, num_pages + pages_for(lookahead), model.kernels.device
    )


def cpu_pool_pages(model: Model, options: EngineOptions, context: int) -> int:
    free, size = _free_host_memory() // model.ranks.size, page_bytes(model)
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
