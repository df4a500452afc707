"""The sizes of a KV page and of the tables, and how large a pool a CPU gets."""

from pathlib import Path

from mmserve.config import GIB, PAGE_SIZE, ConfigError, EngineOptions
from mmserve.engine.budgets import Budget
from mmserve.runner.loading import Model
from mmserve.runner.tables import RequestTables

_USUAL_CPU_POOL = 4 * GIB  # the prefix cache fills any pool in time, so take no more unasked


def page_bytes(model: Model) -> int:
    config, head = model.config.decoder, model.head
    values: int = config.num_layers * model.decoder.num_kv_heads * config.head_dim
    values += head.num_kv_heads * head.config.layer.head_dim if head else 0
    itemsize: int = model.kernels.cache_dtype.itemsize
    return PAGE_SIZE * 2 * values * itemsize


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_SIZE)


def new_tables(
    model: Model, options: EngineOptions, budget: Budget, context: int, num_pages: int
) -> RequestTables:
    # Spare slots, so that a sequence that fills the context or the pool can still draft.
    spare = budget.shape_policy(options).max_slots
    # One more, for the step that an overlapped loop runs past a sequence's limit.
    length = max(context, PAGE_SIZE) + spare + 1
    return RequestTables(
        options.max_num_seqs, length, num_pages + pages_for(spare), model.kernels.device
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
    allowed = min(free // 2, max(_USUAL_CPU_POOL, pages_for(context) * size))
    if allowed < size:
        raise ConfigError("no memory is left for a KV pool")
    return min(allowed // size, options.max_num_seqs * pages_for(context))


def _free_host_memory() -> int:
    import psutil  # here, so that a GPU machine can do without it

    free: int = psutil.virtual_memory().available
    try:
        container_limit = int(Path("/sys/fs/cgroup/memory.max").read_text())
    except (OSError, ValueError):  # no container, or "max"
        return free
    return min(free, container_limit - psutil.Process().memory_info().rss)
