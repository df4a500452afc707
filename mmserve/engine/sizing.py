"""Works out the context and the KV pool from the options and the machine, and makes the runner."""

import logging
from typing import NamedTuple

import torch
from tqdm import tqdm

from mmserve.config import PAGE_SIZE, ConfigError, EngineOptions, ModelConfig
from mmserve.engine import card, trial
from mmserve.engine.budgets import Budget
from mmserve.engine.largest_step import largest_step
from mmserve.engine.memory_plan import MemoryPlan, plan_memory
from mmserve.engine.pool_size import cpu_pool_pages, new_tables
from mmserve.request import EngineInfo
from mmserve.runner.graphs import Graphs
from mmserve.runner.loading import Model
from mmserve.runner.runner import Runner

logger = logging.getLogger("mmserve")


class Started(NamedTuple):
    runner: Runner
    info: EngineInfo
    memory_plan: MemoryPlan | None  # on a GPU


def longest_context(config: ModelConfig, options: EngineOptions) -> int:
    most = config.decoder.max_positions
    if (context := options.max_model_len or most) > most:
        raise ConfigError(f"max_model_len {context} is above the model's {most}")
    return context


def start_runner(model: Model, options: EngineOptions, budget: Budget) -> Started:
    """Every rank calls this, and gets the same context and the same number of pages."""
    kernels, longest = model.kernels, longest_context(model.config, options)
    plan = None
    if gpu := card.find_card(kernels.device):
        plan = _tune_and_plan(model, options, budget, gpu)
        sizes = plan.max_model_len, plan.kv_tokens // PAGE_SIZE
    else:
        sizes = longest, cpu_pool_pages(model, options, longest)
    context, pages = (model.ranks.least(size, kernels.device) for size in sizes)
    if context < longest and not model.ranks.rank:
        logger.warning(
            f"The context is cut from the model's {longest} tokens to {context}, which is what "
            "fits in the GPU's memory. `mmserve plan` shows where the memory goes"
        )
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
    try:
        runner = _new_runner(model, options, budget, info, runs_trials=bool(gpu))
    except torch.OutOfMemoryError as error:
        raise ConfigError(
            "the GPU ran out of memory in the start-up trial: stop other programs that use it, or "
            f"lower gpu_memory_utilization or max_total_tokens. {error}"
        ) from None
    return Started(runner, info, plan)


def _tune_and_plan(
    model: Model, options: EngineOptions, budget: Budget, gpu: card.Card
) -> MemoryPlan:
    # These import Triton, which a machine without a GPU may lack.
    from mmserve.engine.dry_run import DryRun
    from mmserve.kernels.triton.backend import TritonKernels
    from mmserve.kernels.triton.tuner import tune

    kernels = model.kernels
    assert isinstance(kernels, TritonKernels)
    dry_run = DryRun(model.config, options, budget, model.ranks, kernels.dtype, kernels.tiles)
    tune(kernels, dry_run.kernel_shapes, gpu.name, gpu.time, quiet=model.ranks.rank > 0)
    runtime_bytes = gpu.used_bytes() - dry_run.weight_bytes
    plan = plan_memory(dry_run, options, gpu.total_bytes, runtime_bytes)
    if plan.problem:
        raise ConfigError(plan.problem)
    return plan


def _new_runner(
    model: Model, options: EngineOptions, budget: Budget, info: EngineInfo, runs_trials: bool
) -> Runner:
    context = min(info.max_model_len, info.max_total_tokens)
    tables = new_tables(model, options, budget, context, info.max_total_tokens // PAGE_SIZE)
    if not (budget.recorder or runs_trials):
        return Runner(model, tables, budget.patches)
    largest = largest_step(model, options, budget, context)
    graphs = Graphs(budget.recorder(), largest.graph_rows) if budget.recorder else None
    runner = Runner(model, tables, budget.patches, graphs)
    if graphs:
        batches = tqdm(largest.decode_batches, "Recording graphs", disable=model.ranks.rank > 0)
        trial.record_graphs(runner, largest, batches)
    if runs_trials:
        trial.run_decode_trials(runner, model, largest)
        trial.run_prefill_trials(runner, model, largest)
    return runner
