"""Times the engine on a CPU at Qwen3.5's shapes, with random weights and no drafts.

It reports one stream against the memory floor, the recurrence's share of a prefill, and how a step
of experts follows their number. Each figure is the median of the rounds, with their range.
"""

import argparse
import time
from dataclasses import replace
from typing import Any
from unittest import mock

import torch
from bandwidth import BandwidthMeter
from engine_timing import (
    ANSWER_TOKENS,
    PROMPT_TOKENS,
    decode_seconds,
    load,
    show,
    step_times,
)

from mmserve.check.shapes import cache_traffic, weights_in_a_step
from mmserve.check.workload import Subject

LONG_PROMPT_TOKENS = 1024
# The settings in which the published models differ from transformers' defaults.
QWEN35_08B = {
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_hidden_layers": 24,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "linear_num_value_heads": 16,
    "tie_word_embeddings": True,
}
# Qwen3.5-35B-A3B's widths, with so little else that the experts are much of a step.
EXPERT_LAYERS = {
    "num_hidden_layers": 2,
    "layer_types": ["full_attention"] * 2,
    "num_attention_heads": 2,
    "vocab_size": 1024,
}
EXPERT_COUNTS = [(32, 8), (256, 8), (256, 32)]  # that exist, and that a token uses


def time_one_stream(subject: Subject, rounds: int) -> None:
    model, engine = subject.model, subject.engine()
    config, kernels, lm_head = model.config.decoder, model.kernels, model.decoder.lm_head
    size = weights_in_a_step(config, 1) * lm_head.matrix.data.itemsize
    size += cache_traffic(config, PROMPT_TOKENS + ANSWER_TOKENS / 2, kernels.cache_dtype.itemsize)
    meter = BandwidthMeter()
    decode_seconds(engine)
    seconds, bandwidths = [], []
    for _ in range(rounds):
        seconds.append(decode_seconds(engine))
        bandwidths.append(meter.measure(2))
    print(f"A decoding step moves {size / 1e9:.2f} GB")
    show("Memory bandwidth, GB/s", [each / 1e9 for each in bandwidths], ".1f")
    show("One stream, tok/s", [1 / each for each in seconds], ".1f")
    shares = [size / each / step for each, step in zip(bandwidths, seconds, strict=True)]
    show("Share of the memory floor", shares, ".0%")


def time_prefill(subject: Subject, rounds: int) -> None:
    """The layers run in Python here, so that one kernel's calls can be timed in a real pass."""
    model, inside = replace(subject.model, decoder=subject.model.decoder.eager()), list[float]()
    engine, delta_net = replace(subject, model=model).engine(), model.kernels.delta_net

    def timed_delta_net(*arguments: Any) -> torch.Tensor:
        started = time.perf_counter()
        result = delta_net(*arguments)
        inside.append(time.perf_counter() - started)
        return result

    rates, shares = [], []
    with mock.patch.object(model.kernels, "delta_net", timed_delta_net):
        for _ in range(rounds):
            inside.clear()
            seconds = sum(step_times(engine, LONG_PROMPT_TOKENS, 1))
            rates.append(LONG_PROMPT_TOKENS / seconds)
            shares.append(sum(inside) / seconds)
    show(f"Prefill of {LONG_PROMPT_TOKENS} tokens, tok/s", rates, ".0f")
    show("Share of the convolution and recurrence", shares, ".1%")


def time_experts(rounds: int, **options: Any) -> None:
    engines = {}
    for count, used in EXPERT_COUNTS:
        sizes = EXPERT_LAYERS | {"num_experts": count, "num_experts_per_tok": used}
        engines[count, used] = load("qwen3_5_moe", sizes, **options).engine()
    times = [[1e3 * decode_seconds(engine) for engine in engines.values()] for _ in range(rounds)]
    for (count, used), values in zip(engines, zip(*times, strict=True), strict=True):
        show(f"A step with {used} of {count} experts, ms", list(values), ".2f")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--quantization", default="none", choices=("none", "int8"))
    arguments = parser.parse_args()
    subject = load("qwen3_5", QWEN35_08B, quantization=arguments.quantization)
    time_one_stream(subject, arguments.rounds)
    time_prefill(subject, arguments.rounds)
    del subject
    time_experts(arguments.rounds, quantization=arguments.quantization)


if __name__ == "__main__":
    main()
