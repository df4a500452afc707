"""Times a decoding step of the engine, beside transformers and the memory-bandwidth floor."""

import functools
import math
import time
import uuid
from collections import Counter
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mmserve.check.machine import free_host_memory
from mmserve.check.report import Report, Skip
from mmserve.check.results import FLOOR, OURS
from mmserve.check.scale import LOADS, SCALES
from mmserve.check.shapes import cache_traffic, weight_traffic, weights_in_a_step
from mmserve.check.workload import Subject, request
from mmserve.config import PAGE_SIZE, ConfigError, ModelConfig
from mmserve.engine.core import Engine
from mmserve.kernels.interface import Kernels
from mmserve.request import Prompt

_NAME = "engine, one step"
_CPU_SECONDS_PER_WEIGHT = 5e-8  # for transformers' initialisation, which cannot be interrupted


def time_engine(report: Report, subject: Subject, bandwidth: float) -> None:
    config, kernels = subject.model.config.decoder, subject.model.kernels
    scale = SCALES[kernels.device.type]
    length = scale.prompt_tokens + scale.answer_tokens

    @functools.cache
    def engine() -> Engine:
        try:
            return subject.engine(
                max_num_seqs=max(LOADS),
                max_model_len=length,
                max_total_tokens=max(LOADS) * (length + PAGE_SIZE),
                enable_prefix_caching=False,
            )
        except ConfigError as error:  # such as too little memory
            raise Skip(str(error)) from error

    def measure(batch_size: int) -> float:
        states = engine().runner.caches.states
        if states and len(states.recurrent) < batch_size:
            raise Skip(f"there is memory for only {len(states.recurrent)} recurrent states")
        # Twice, since the first run may compile kernels and capture graphs.
        return min(_step_seconds(report, engine(), subject, batch_size) for _ in range(2))

    mean_length = length - scale.answer_tokens / 2
    cache_bytes = cache_traffic(config, mean_length, kernels.cache_dtype.itemsize)
    for batch_size in LOADS:
        report.time(_NAME, batch_size, OURS, measure, batch_size)
        if report.timings[-1].seconds is None:
            engine.cache_clear()  # It may have stopped in the middle of a run.
        weight_bytes = weight_traffic(subject.model.holdings["decoder"], config.moe, batch_size)
        floor = (weight_bytes + batch_size * cache_bytes) / bandwidth
        report.time(_NAME, batch_size, FLOOR, float, floor)


def time_transformers(report: Report, kernels: Kernels, config: ModelConfig) -> None:
    model = functools.cache(lambda: _transformers_model(report, kernels, config))
    for batch_size in LOADS:
        report.time(_NAME, batch_size, "transformers", _generate_seconds, report, model, batch_size)


def _step_seconds(report: Report, engine: Engine, subject: Subject, batch_size: int) -> float:
    """The mean time of a step, from when every request is decoding until the first one ends."""
    scale, rng = SCALES[subject.model.kernels.device.type], np.random.default_rng(0)
    vocab = subject.model.config.decoder.vocab_size
    for token_ids in rng.integers(vocab, size=(batch_size, scale.prompt_tokens)).tolist():
        engine.add(request(uuid.uuid4().hex, Prompt(token_ids), scale.answer_tokens))
    counts, timestamps, has_ended = Counter[str](), [], False
    while not engine.is_idle:
        report.need_time()
        for delta in engine.step():
            counts[delta.request_id] += len(delta.tokens)
            has_ended |= delta.finish_reason is not None
        if len(counts) == batch_size and min(counts.values()) > 1 and not has_ended:
            timestamps.append((time.perf_counter(), counts.total()))
    if len(timestamps) < 2:
        raise Skip("the requests never ran all at once")
    (started, before), (ended, after) = timestamps[0], timestamps[-1]
    return (ended - started) * batch_size / (after - before)


def _transformers_model(report: Report, kernels: Kernels, config: ModelConfig) -> Any:
    """The model with random weights, which run as fast as real ones."""
    if kernels.device.type == "cpu":
        weights = weights_in_a_step(config.decoder, math.inf)
        report.need_time(weights * _CPU_SECONDS_PER_WEIGHT)
        if 2 * weights * kernels.dtype.itemsize > free_host_memory():
            raise Skip("too little memory")
    import transformers

    kind: Any = transformers.AutoModelForCausalLM
    if config.vision:
        kind = transformers.AutoModelForImageTextToText
    settings = transformers.AutoConfig.from_pretrained(config.path)
    with kernels.device:
        return kind.from_config(settings, dtype=kernels.dtype).eval()


def _generate_seconds(report: Report, load_model: Any, batch_size: int) -> float:
    model, timestamps = load_model(), list[float]()
    scale = SCALES[model.device.type]

    def note_time(token_ids: Tensor, scores: Tensor) -> Tensor:
        report.need_time()
        timestamps.append(time.perf_counter())
        return scores

    prompts = torch.randint(16, (batch_size, scale.prompt_tokens), device=model.device)
    model.generate(
        input_ids=prompts,
        attention_mask=torch.ones_like(prompts),
        do_sample=False,
        min_new_tokens=scale.answer_tokens,
        max_new_tokens=scale.answer_tokens,
        pad_token_id=16,
        logits_processor=[note_time],
    )
    return float(np.median(np.diff(timestamps)))
