"""Before a GPU serves, it captures every graph and runs the largest steps, on dummy sequences.

That compiles each kernel that a request can need, and proves that the planned memory is available.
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
    ImageChunk,
    Prefill,
    SamplingBatch,
    SamplingFlags,
    SchedulerOutput,
    Scoring,
)
from mmserve.sampling.sampler import bitmask_words


def capture_graphs(runner: Runner, largest: LargestStep, batches: Iterable[DecodeBatch]) -> None:
    """`batches` must have the largest first, since a graph's memory can be reused but not grown."""
    for size, tree_config in batches:
        runner.capture_decode(size, tree_config)
    if largest.prefill_buckets:
        path_lens = [
            tree_config.depth + 1
            for _, tree_config in largest.decode_batches
            if tree_config.topk > 1
        ]
        runner.capture_prefills(list(largest.prefill_buckets), max(path_lens, default=0))


def run_largest_decodes(runner: Runner, model: Model, largest: LargestStep) -> None:
    for size, tree_config in largest.largest_of_each_tree:
        runner.execute(
            SchedulerOutput(
                decodes=_costliest_batch(runner, largest, size), tree_config=tree_config
            )
        )
    vocab_size, device = model.config.decoder.vocab_size, model.kernels.device
    bitmask = np.zeros(bitmask_words(vocab_size), np.int32)
    runner.sampler.apply_bitmasks(torch.empty(1, vocab_size, device=device), {0: bitmask})


def run_largest_prefills(runner: Runner, model: Model, largest: LargestStep) -> None:
    """A whole budget of scored prefills with the largest image, beside the most decodes."""
    images = []
    if vision := model.config.vision:
        images = [_blank_image(vision, max(largest.image_tokens, largest.tower_tokens))]
    prefills = []
    for start in range(0, largest.prefill_tokens, largest.context):
        size = min(largest.context, largest.prefill_tokens - start)
        chunks = [ImageChunk(image.digest, 0, min(size, image.num_tokens), 0) for image in images]
        slots, positions = np.full(size, -1, np.int32), np.zeros((3, 1 + size), np.int32)
        prefill = Prefill(runner.tables.dummy_req_index, 0, slots, positions, chunks)
        prefills.append(replace(prefill, scoring=Scoring(0, size, largest.top_logprobs)))
    size, tree_config = largest.decode_batches[0]
    step = SchedulerOutput(
        images=images,
        prefills=prefills,
        finished_prefills=_costliest_batch(runner, largest, largest.finished_prefills),
        decodes=_costliest_batch(runner, largest, size),
        tree_config=tree_config,
        digests_to_drop=[image.digest for image in images],
    )
    steps = [step]
    if model.adapters and images:  # With an adapter, the tower runs other kernels.
        steps.append(replace(step, images=[replace(images[0], adapter_slot=0)]))
    for step in steps:
        for _ in range(model.ranks.size if images else 1):  # Each rank encodes the image once.
            runner.execute(step)
    # A batch of prefills alone uses a different attention kernel.
    plain = [replace(prefill, images=[], scoring=None) for prefill in prefills]
    runner.execute(SchedulerOutput(prefills=plain))


def _costliest_batch(runner: Runner, largest: LargestStep, size: int) -> SamplingBatch:
    flags = SamplingFlags(num_with_penalties=size, top_logprobs=largest.top_logprobs)
    return SamplingBatch([runner.tables.dummy_req_index] * size, sys.maxsize, flags)


def _blank_image(vision: VisionConfig, tokens: int) -> MediaSpan:
    """A nearly square span with at least this many tokens, and as many frames as one can have."""
    rows = math.isqrt(tokens)
    columns, merge = -(-tokens // rows), vision.merge_size
    width = vision.temporal_patch_size * vision.patch_size**2
    pixels = np.zeros((rows * columns * merge**2, 3, width), np.uint8)
    return MediaSpan(0, rows * columns, b"dummy", pixels, (1, rows * merge, columns * merge))
