"""Works out the context and the KV pool from the options and the machine, and makes the runner."""

import logging
import platform
from typing import NamedTuple

import torch
from tqdm import tqdm

from mmserve.config import PAGE_SIZE, ConfigError, EngineOptions, ModelConfig
from mmserve.engine import gpu, profile_run
from mmserve.engine.budgets import StepBudget
from mmserve.engine.largest_step import largest_step
from mmserve.engine.memory_plan import MemoryPlan, plan_memory
from mmserve.engine.pool_size import cpu_pool_sizes, new_tables, state_sizes
from mmserve.request import EngineInfo
from mmserve.runner.graphs import Graphs
from mmserve.runner.loading import Model
from mmserve.runner.runner import DrafterFactory, Runner
from mmserve.scheduler.states import max_running

logger = logging.getLogger("mmserve")


class StartedRunner(NamedTuple):
    runner: Runner
    info: EngineInfo
    memory_plan: MemoryPlan | None  # on a GPU


def longest_context(config: ModelConfig, options: EngineOptions) -> int:
    limit = config.decoder.max_positions
    if (context := options.max_model_len or limit) > limit:
        raise ConfigError(f"max_model_len {context} is above the model's {limit}")
    return context


def start_runner(
    model: Model,
    options: EngineOptions,
    budget: StepBudget,
    make_drafter: DrafterFactory | None = None,
) -> StartedRunner:
    """Every rank calls this, and gets the same context and the same numbers of pages and states."""
    kernels, longest = model.kernels, longest_context(model.config, options)
    plan = None
    if device := gpu.find_gpu(kernels.device):
        plan = _tune_and_plan(model, options, budget, device)
        sizes = plan.max_model_len, plan.kv_tokens // PAGE_SIZE, plan.num_states
    else:
        sizes = longest, *cpu_pool_sizes(model, options, longest)
    context, pages, num_states = (
        model.ranks.min_over_ranks(size, kernels.device) for size in sizes
    )
    if context < longest and not model.ranks.rank:
        logger.warning(
            f"The context is cut from the model's {longest} tokens to {context}, which is what "
            "fits in the GPU's memory. `mmserve plan` shows where the memory goes"
        )
    if not model.ranks.rank:
        _warn_of_states(options, num_states)
    products = torch.int8 if options.quantization == "int8" else kernels.matmul_dtype
    info = EngineInfo(
        device=kernels.device.type,
        kernels=kernels.name,
        dtype=str(kernels.cache_dtype).removeprefix("torch."),
        products=str(products).removeprefix("torch."),
        draft=model.head.name if model.head else options.draft.replace("auto", "ngram"),
        max_model_len=context,
        max_total_tokens=pages * PAGE_SIZE,
        device_name=device.name if device else platform.machine(),
        threads=torch.get_num_threads(),
        instruction_set=getattr(kernels, "instruction_set", ""),
    )
    try:
        runner = _new_runner(
            model, options, budget, info, num_states, make_drafter, profiles=bool(device)
        )
    except torch.OutOfMemoryError as error:
        raise ConfigError(
            "the GPU ran out of memory in the profile run at start-up: stop other programs that "
            f"use it, or lower gpu_memory_utilization or max_total_tokens. {error}"
        ) from None
    return StartedRunner(runner, info, plan)


def _warn_of_states(options: EngineOptions, num_states: int) -> None:
    running = max_running(num_states, options.enable_prefix_caching)
    if options.max_recurrent_states and not num_states:
        logger.warning("max_recurrent_states has no effect: the model has no recurrent layers")
    elif 0 < running < options.max_num_seqs:
        logger.warning(
            f"At most {running} answers run at once: each needs one of the {num_states} recurrent "
            "states, and so do the prefix cache's snapshots. See max_recurrent_states"
        )


def _tune_and_plan(
    model: Model, options: EngineOptions, budget: StepBudget, device: gpu.Gpu
) -> MemoryPlan:
    # These import Triton, which a machine without a GPU may lack.
    from mmserve.engine.dry_run import DryRun
    from mmserve.kernels.triton.backend import TritonKernels
    from mmserve.kernels.triton.tuner import tune

    kernels = model.kernels
    assert isinstance(kernels, TritonKernels)
    dry_run = DryRun(model.config, options, budget, model.ranks, kernels.dtype, kernels.tiles)
    tune(kernels, dry_run.kernel_shapes, device.name, device.time, quiet=model.ranks.rank > 0)
    runtime_bytes = device.used_bytes() - dry_run.weight_bytes - dry_run.adapter_bytes
    plan = plan_memory(dry_run, options, device.total_bytes, runtime_bytes)
    if plan.problem:
        raise ConfigError(plan.problem)
    return plan


def _new_runner(
    model: Model,
    options: EngineOptions,
    budget: StepBudget,
    info: EngineInfo,
    num_states: int,
    make_drafter: DrafterFactory | None,
    profiles: bool,
) -> Runner:
    context = min(info.max_model_len, info.max_total_tokens)
    tables = new_tables(model, options, budget, context, info.max_total_tokens // PAGE_SIZE)
    states = state_sizes(model, options, budget, num_states)
    if not (budget.capturer or profiles):
        return Runner(model, tables, budget.patches, None, make_drafter, states)
    largest = largest_step(model, options, budget, context)
    graphs = Graphs(budget.capturer(), largest.graph_tokens) if budget.capturer else None
    runner = Runner(model, tables, budget.patches, graphs, make_drafter, states)
    if graphs:
        batches = tqdm(
            largest.decode_batches, "Capturing CUDA graphs", disable=model.ranks.rank > 0
        )
        profile_run.capture_graphs(runner, largest, batches)
    if profiles:
        profile_run.run_largest_decodes(runner, model, largest)
        profile_run.run_largest_prefills(runner, model, largest)
    return runner
