"""Loads a decoder with random weights on the CPU, and times the engine's steps without HTTP."""

import json
import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from mmserve.check.workload import Subject, request
from mmserve.config import EngineOptions
from mmserve.engine.core import Engine
from mmserve.models.model_config import load_model_config
from mmserve.request import Prompt
from mmserve.runner.loading import load_model

PROMPT_TOKENS, ANSWER_TOKENS = 32, 32
RANDOM = np.random.default_rng(0)


def load(model_type: str, text_config: dict[str, Any], **options: Any) -> Subject:
    with tempfile.TemporaryDirectory() as folder:
        settings = {"model_type": model_type, "text_config": text_config}
        Path(folder, "config.json").write_text(json.dumps(settings))
        config = replace(load_model_config(folder), vision=None)
    options = {
        "device": "cpu",
        "draft": "none",
        "load_format": "dummy",
        "max_num_seqs": 1,
    } | options
    chosen = EngineOptions(model_type, max_model_len=2048, enable_prefix_caching=False, **options)
    return Subject(load_model(config, chosen), chosen)


def timed(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def step_times(
    engine: Engine, prompt_tokens: int, answer_tokens: int, adapters: Sequence[str] = ("",)
) -> list[float]:
    """One request for each of the adapters' names, where an empty name is the base model."""
    for index, adapter in enumerate(adapters):
        prompt = Prompt(RANDOM.integers(1024, size=prompt_tokens).tolist())
        timed_request = request(str(index), prompt, answer_tokens, temperature=1.0)
        engine.add(replace(timed_request, adapter=adapter))
    times = []
    while not engine.is_idle:
        times.append(timed(engine.step))
    return times


def decode_seconds(engine: Engine) -> float:
    return statistics.mean(step_times(engine, PROMPT_TOKENS, ANSWER_TOKENS)[1:])


def show(name: str, values: list[float], style: str) -> None:
    low, middle, high = min(values), statistics.median(values), max(values)
    print(f"{name:<44}{middle:{style}} ({low:{style}} to {high:{style}})", flush=True)
