"""Before a GPU serves, it records every graph and runs the largest steps, all on dummy rows.

That compiles each kernel that a request can need, and shows that the memory is really there.
"""

import math
import sys
from collections.abc import Iterable
from dataclasses import replace

import numpy as np
import torch

from mmserve.config import VisionConfig
from mmserve.engine.largest_step import DecodeBatch, LargestStep
from mmserve.request import MediaSpan
from mmserve.runner.loading import Model
from mmserve.runner.runner import Runner
from mmserve.runner.scheduler_output import (
    Group,
    ImageRows,
    Prefill,
    SamplingFlags,
    SchedulerOutput,
)
from mmserve.sampling.sampler import bitmask_words


def record_graphs(runner: Runner, largest: LargestStep, batches: Iterable[DecodeBatch]) -> None:
    """The largest come first, since a graph's memory can be reused but never enlarged."""
    for size, shape in batches:
        runner.record_streams(size, shape)
    if largest.prefill_buckets:
        levels = [shape.depth + 1 for _, shape in largest.decode_batches if shape.topk > 1]
        runner.record_prefills(list(largest.prefill_buckets), max(levels, default=0))


def run_decode_trials(runner: Runner, model: Model, largest: LargestStep) -> None:
    for size, shape in largest.largest_of_each_shape:
        runner.execute(SchedulerOutput(streams=_neediest(runner, largest, size), shape=shape))
    vocab_size, device = model.config.decoder.vocab_size, model.kernels.device
    bitmask = np.zeros(bitmask_words(vocab_size), np.int32)
    runner.sampler.mask(torch.empty(1, vocab_size, device=device), {0: bitmask})


def run_prefill_trials(runner: Runner, model: Model, largest: LargestStep) -> None:
    """A whole budget of prefills with the largest image, beside the largest batch of streams."""
    images = []
    if vision := model.config.vision:
        images = [_blank_image(vision, max(largest.image_tokens, largest.tower_tokens))]
    prefills = []
    for done in range(0, largest.prefill_tokens, largest.context):
        size = min(largest.context, largest.prefill_tokens - done)
        rows = [ImageRows(image.digest, 0, min(size, image.num_tokens), 0) for image in images]
        slots, positions = np.full(size, -1, np.int32), np.zeros((3, 1 + size), np.int32)
        prefills.append(Prefill(runner.tables.dummy_row, 0, slots, positions, rows))
    size, shape = largest.decode_batches[0]
    orders = SchedulerOutput(
        images=images,
        prefills=prefills,
        finished_prefills=_neediest(runner, largest, largest.finished_prefills),
        streams=_neediest(runner, largest, size),
        shape=shape,
        digests_to_drop=[image.digest for image in images],
    )
    for _ in range(model.ranks.size if images else 1):  # the ranks take turns to encode
        runner.execute(orders)
    # Without trees beside it, a prefill has another attention kernel.
    runner.execute(SchedulerOutput(prefills=[replace(prefill, images=[]) for prefill in prefills]))


def _neediest(runner: Runner, largest: LargestStep, size: int) -> Group:
    needs = SamplingFlags(steered=size, top_logprobs=largest.top_logprobs)
    return Group([runner.tables.dummy_row] * size, sys.maxsize, needs)


def _blank_image(vision: VisionConfig, tokens: int) -> MediaSpan:
    """Nearly square, with at least this many tokens."""
    rows = math.isqrt(tokens)
    columns, merge = -(-tokens // rows), vision.merge_size
    pixels = np.zeros((rows * columns * merge**2, 3, vision.patch_size**2), np.uint8)
    return MediaSpan(0, rows * columns, b"trial", pixels, (1, rows * merge, columns * merge))
