"""`mmserve plan`: the memory plan for a GPU of a given size. It needs no GPU to run."""

import json
import math
from pathlib import Path
from typing import Any

import torch

from mmserve.config import GIB, MIB, ConfigError, EngineOptions
from mmserve.distributed.ranks import Ranks
from mmserve.engine.budgets import choose_budget
from mmserve.engine.memory_plan import plan_memory
from mmserve.engine.sizing import longest_context
from mmserve.kernels import check_triton_cache_dtype
from mmserve.kernels.flashinfer.memory import LOADED_BYTES
from mmserve.models.model_config import load_model_config
from mmserve.scheduler.states import max_running

FORMAT_VERSION = 1
# Allowances for what a server measures on its GPU: CUDA's context, and NCCL's buffers.
_CONTEXT_BYTES, _NCCL_BYTES = 512 * MIB, 512 * MIB
_MEANINGS = {
    "reserve": "left alone by --gpu-memory-utilization",
    "runtime": "CUDA's context, kernels and libraries (an estimate)",
    "weights": "the decoder, the vision tower and any draft head",
    "adapters": "--max-loras slots of --max-lora-rank",
    "tables": "each running sequence's tokens, pages and penalties, and a hybrid's drafts",
    "encoder_cache": "the latest images' embeddings",
    "graphs": "CUDA graphs and their buffers",
    "largest_step": "the largest image or batch, with penalties, logprobs and grammars",
    "fragmentation": "an allowance for torch's allocator",
    "flashinfer": "FlashInfer's wrappers and masks",
    "kv_pool": "keys and values",
    "recurrent_states": "each running sequence's, and the prefix cache's snapshots",
    "unused": "more than the pool can use, or if negative the shortfall",
}


def make_plan(options: EngineOptions, gpu_memory: float) -> dict[str, Any]:
    """For rank 0, whose share of the model is the largest. `gpu_memory` is in GiB."""
    if not (math.isfinite(gpu_memory) and gpu_memory >= 1):
        raise ConfigError(f"gpu_memory is one GPU's memory in GiB, at least 1: {gpu_memory}")
    if "cpu" in (options.device, options.kernels):
        raise ConfigError("a plan is for a GPU, so neither device nor kernels can be cpu")
    try:
        from mmserve.engine.dry_run import DryRun
    except ModuleNotFoundError as error:
        raise ConfigError(f"a plan needs the {error.name} package") from error

    config = load_model_config(
        options.model,
        revision=options.revision,
        download_dir=options.download_dir,
        with_weights=False,
    )
    longest, gpu_bytes = longest_context(config, options), int(gpu_memory * GIB)
    budget, ranks = choose_budget(options, gpu_bytes), Ranks(0, options.tensor_parallel_size)
    dtype = getattr(torch, options.dtype.replace("auto", "bfloat16"))
    check_triton_cache_dtype(options.kv_cache_dtype, dtype)
    runtime_bytes = _CONTEXT_BYTES + _NCCL_BYTES * (ranks.size > 1)
    runtime_bytes += LOADED_BYTES * (options.attention == "flashinfer")
    dry_run = DryRun(config, options, budget, ranks, dtype)
    plan = plan_memory(dry_run, options, gpu_bytes, runtime_bytes)
    return {
        "format_version": FORMAT_VERSION,
        "model": options.model,
        "gpu_memory_bytes": gpu_bytes,
        "tensor_parallel_size": ranks.size,
        "bytes": plan.parts,
        "max_num_batched_tokens": budget.tokens,
        "max_model_len": plan.max_model_len,
        "uncut_max_model_len": longest,
        "kv_tokens": plan.kv_tokens,
        "full_contexts": plan.kv_tokens // max(1, plan.max_model_len),
        "recurrent_states": plan.num_states,
        "problem": plan.problem or None,
    }


def run_plan(options: EngineOptions, gpu_memory: float, json_file: Path | None) -> None:
    plan = make_plan(options, gpu_memory)
    ranks, context = plan["tensor_parallel_size"], plan["max_model_len"]
    gpus = f"each of {ranks} GPUs" if ranks > 1 else "a GPU"
    print(f"{options.model} on {gpus} of {gpu_memory:g} GiB\n")
    for name, size in plan["bytes"].items():
        print(f"  {name.replace('_', ' '):<17}{size / GIB:7.2f} GiB  {_MEANINGS[name]}")
    uncut = plan["uncut_max_model_len"]
    print(f"\nContext: {context:,} tokens" + (f", cut from {uncut:,}" if context < uncut else ""))
    print(f"KV pool: {plan['kv_tokens']:,} tokens; full contexts: {plan['full_contexts']}")
    if count := plan["recurrent_states"]:
        running = min(options.max_num_seqs, max_running(count, options.enable_prefix_caching))
        print(f"Recurrent states: {count:,}; running at once: {running:,}")
    print(f"A step: {plan['max_num_batched_tokens']:,} tokens", flush=True)
    if json_file:
        try:
            json_file.write_text(json.dumps(plan, indent=2) + "\n", encoding="utf-8")
        except OSError as error:
            raise ConfigError(f"cannot write {json_file}: {error.strerror}") from None
    if plan["problem"]:
        raise ConfigError(plan["problem"])
