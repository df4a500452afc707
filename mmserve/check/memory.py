"""Starts at default flags, ramps up to the largest step, and holds the GPU to the memory plan."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from mmserve.check.report import Mismatch, Report
from mmserve.check.workload import Subject, image_prompt, random_image, request
from mmserve.config import GIB, MIB
from mmserve.engine.budgets import budget_for
from mmserve.engine.core import Engine
from mmserve.engine.largest_step import LargestStep, largest_step
from mmserve.request import Prompt, Request
from mmserve.runner.loading import Model
from mmserve.spec.draft_policy import DraftPolicy
from mmserve.spec.tree import DraftTreeConfig

_ANSWER_TOKENS = 24
_LATE_KERNEL_BYTES = 64 * MIB  # kept from torch, for its kernels that CUDA has yet to load


def check_memory(report: Report, subject: Subject, with_head: bool) -> str:
    changes: dict[str, Any] = {} if with_head else {"draft": "ngram"}
    model, options = subject.loaded(with_head), subject.settings(with_head, **changes)
    budget = budget_for(model, options)
    policy = _LargestTree(budget.draft_policy(options))
    engine = subject.engine(with_head, draft_policy=policy, **changes)
    plan, info = engine.memory_plan, engine.info
    assert plan
    context = min(info.max_model_len, info.max_total_tokens)
    largest = largest_step(model, options, budget, context)
    planned = sum(size for name, size in plan.parts.items() if name not in ("reserve", "unused"))
    max_load, rng = options.max_num_seqs - 1, np.random.default_rng(0)
    loads = sorted({min(load, max_load) for load in (1, 8, largest.decode_batches[0][0], max_load)})
    with _held_to(planned) as peak, _compilations() as compiled:
        for load in loads:
            decodes = [
                _costly_request(Prompt([i]), rng, largest, _ANSWER_TOKENS) for i in range(load)
            ]
            prompts = [
                _costly_request(_largest_prompt(model, largest, rng), rng, largest, 2) for _ in "ab"
            ]
            _run(report, engine, subject.with_adapters(decodes), subject.with_adapters(prompts))
    verdict = f"peak {peak.bytes / GIB:.2f} GiB (plan {planned / GIB:.2f})"
    if peak.bytes > planned:
        raise Mismatch(verdict)
    if compiled:
        raise Mismatch(f"compiled after start-up: {', '.join(sorted(set(compiled)))}")
    return (
        f"{verdict} with up to {max_load} decoding requests and a "
        f"{largest.image_tokens}-token image; "
        f"{info.max_total_tokens} tokens of KV; nothing compiled after start-up"
    )


class _LargestTree:
    def __init__(self, policy: DraftPolicy) -> None:
        self._policy, self.max_lookahead_slots = policy, policy.max_lookahead_slots

    def select(self, batch_size: int) -> DraftTreeConfig:
        return self.candidates(max(batch_size, 1))[-1]

    def candidates(self, batch_size: int) -> list[DraftTreeConfig]:
        return self._policy.candidates(batch_size)

    def observe(self, tree_config: DraftTreeConfig, seconds: float, paths: list[list[int]]) -> None:
        pass


def _costly_request(
    prompt: Prompt, rng: np.random.Generator, largest: LargestStep, tokens: int
) -> Request:
    needs = {"presence_penalty": 0.5, "logprobs": True, "top_logprobs": largest.top_logprobs}
    return request(rng.bytes(8).hex(), prompt, tokens, temperature=1.0, top_p=0.9, **needs)


def _largest_prompt(model: Model, largest: LargestStep, rng: np.random.Generator) -> Prompt:
    """The largest image, and text to fill at least one step."""
    config, room = model.config, largest.context - 3
    image_tokens = min(largest.image_tokens, room)
    length = max(1, min(largest.prefill_tokens, room) - image_tokens)
    text = rng.integers(config.decoder.vocab_size, size=length).tolist()
    if not config.vision:
        return Prompt(text)
    rows = math.isqrt(image_tokens)
    image = random_image(config.vision, length, (rows, image_tokens // rows), rng)
    return image_prompt(config, text, image, [])


def _run(report: Report, engine: Engine, decodes: list[Request], prompts: list[Request]) -> None:
    """The prompts arrive once the other requests are decoding."""
    for requests, steps in ((decodes, 3), (prompts, math.inf)):
        for each in requests:
            engine.add(each)
        while steps and not engine.is_idle:
            report.need_time()
            steps -= 1
            if problems := [delta.problem for delta in engine.step() if delta.problem]:
                raise Mismatch(f"with {len(decodes)} decoding requests, {problems[0]}")


@dataclass
class _Peak:
    bytes: int = 0


@contextmanager
def _held_to(planned: int) -> Iterator[_Peak]:
    """torch keeps freed memory for as long as the GPU has more, so it is told the plan's limit."""
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    peak, outside_torch = _Peak(), _bytes_outside_torch()
    torch.cuda.set_per_process_memory_fraction(
        (planned - outside_torch - _LATE_KERNEL_BYTES) / torch.cuda.mem_get_info()[1]
    )
    try:
        yield peak
        peak.bytes = torch.cuda.max_memory_reserved() + _bytes_outside_torch()
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


def _bytes_outside_torch() -> int:
    free, total = torch.cuda.mem_get_info()
    return total - free - torch.cuda.memory_reserved()


@contextmanager
def _compilations() -> Iterator[list[str]]:
    from triton import knobs

    names: list[str] = []
    with knobs.runtime.scope():
        knobs.runtime.jit_post_compile_hook = lambda *, fn, **_: names.append(fn.name)
        yield names
