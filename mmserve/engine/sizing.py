"""Works out the context and the KV pool from the options and the machine, and makes the runner."""

from pathlib import Path

import torch
from tqdm import tqdm

from mmserve.config import PAGE_SIZE, ConfigError, EngineOptions
from mmserve.engine.budgets import Budget
from mmserve.engine.trial import working_memory
from mmserve.request import EngineInfo
from mmserve.runner.graphs import Graphs
from mmserve.runner.loading import Model
from mmserve.runner.orders import Group, Needs
from mmserve.runner.runner import Runner
from mmserve.runner.tables import Tables

_GIB = 2**30
_USUAL_CPU_POOL = 4 * _GIB  # the prefix cache fills any pool in time, so take no more unasked


def start_runner(model: Model, options: EngineOptions, budget: Budget) -> tuple[Runner, EngineInfo]:
    """Every rank calls this, and gets a pool of the same number of pages."""
    kernels, most = model.kernels, model.config.decoder.max_positions
    context = options.max_model_len or most
    if context > most:
        raise ConfigError(f"max_model_len {context} is above the model's {most}")
    # Spare slots, so that a sequence that fills the context or the pool can still draft.
    spare = budget.shape_policy(options).max_slots
    pages = model.ranks.least(_pool_pages(model, options, budget, context, spare), kernels.device)
    products = torch.int8 if options.quantization == "int8" else kernels.product_dtype
    info = EngineInfo(
        device=kernels.device.type,
        kernels=kernels.name,
        dtype=str(kernels.cache_dtype).removeprefix("torch."),
        products=str(products).removeprefix("torch."),
        draft=model.head.name if model.head else options.draft.replace("auto", "ngram"),
        max_model_len=context,
        max_total_tokens=pages * PAGE_SIZE,
    )
    length = _table_length(min(context, pages * PAGE_SIZE), spare)
    tables = Tables(options.max_num_seqs, length, pages + -(-spare // PAGE_SIZE), kernels.device)
    if not budget.recorder:
        return Runner(model, tables), info

    runner = Runner(model, tables, Graphs(budget.recorder()))
    steps = budget.decoding_steps(options)
    # The largest and neediest first, since a graph's memory can be reused but never enlarged.
    # Other steps with such needs are recorded when they come.
    size, shape = steps[0]
    needs = Needs(size, True, options.max_top_logprobs)
    runner.record(Group([tables.dummy_row] * size, needs=needs), shape)
    for size, shape in tqdm(steps, "Recording graphs", disable=model.ranks.rank > 0):
        runner.record(Group([tables.dummy_row] * size), shape)
    return runner, info


def _table_length(tokens: int, spare: int) -> int:
    # One more, for the step that an overlapped loop runs past a sequence's limit.
    return max(tokens, PAGE_SIZE) + spare + 1


def _pool_pages(
    model: Model, options: EngineOptions, budget: Budget, context: int, spare: int
) -> int:
    config, head = model.config.decoder, model.head
    values = config.num_layers * model.decoder.num_kv_heads * config.head_dim
    values += head.num_kv_heads * head.config.layer.head_dim if head else 0
    page_bytes = PAGE_SIZE * 2 * values * model.kernels.cache_dtype.itemsize
    context_pages = -(-context // PAGE_SIZE)
    if model.kernels.device.type == "cuda":
        length = _table_length(min(context, options.max_total_tokens or context), spare)
        working = working_memory(model, options, budget, length)
        torch.cuda.empty_cache()
        free, total = torch.cuda.mem_get_info()
        free -= working
        allowed = int(free - (1 - options.gpu_memory_utilization) * total)
    else:
        free = _free_host_memory() // model.ranks.size
        allowed = min(free // 2, max(_USUAL_CPU_POOL, context_pages * page_bytes))

    if options.max_total_tokens:
        pages = options.max_total_tokens // PAGE_SIZE
        if pages * page_bytes > free:
            raise ConfigError(
                f"max_total_tokens {options.max_total_tokens} takes "
                f"{pages * page_bytes / _GIB:.1f} GiB, and only {free / _GIB:.1f} GiB are free"
            )
        return pages
    if allowed < page_bytes:
        raise ConfigError(
            "no memory is left for a KV pool: try a small max_total_tokens, or lower max_num_seqs, "
            "max_num_batched_tokens or the images' max_pixels"
        )
    return min(allowed // page_bytes, options.max_num_seqs * context_pages)


def _free_host_memory() -> int:
    import psutil  # here, so that a GPU machine can do without it

    free: int = psutil.virtual_memory().available
    try:
        container_limit = int(Path("/sys/fs/cgroup/memory.max").read_text())
    except (OSError, ValueError):  # no container, or "max"
        return free
    return min(free, container_limit - psutil.Process().memory_info().rss)
