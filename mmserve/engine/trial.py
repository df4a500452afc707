"""Runs the largest steps that can ever come, to learn how much of a GPU the KV pool may take."""

import gc
import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch

from mmserve.config import EngineOptions, ModelConfig, VisionConfig
from mmserve.engine.budgets import ENCODER_CACHE_TOKENS, Budget
from mmserve.request import ImageSpan
from mmserve.runner.loading import Model
from mmserve.runner.orders import Group, ImageRows, Needs, Orders, Prefill
from mmserve.runner.runner import Runner
from mmserve.runner.tables import Tables
from mmserve.vision.preprocess import load_preprocessor

_SLACK = 2**30  # for fragmentation, kernels' code and the collectives' buffers


def working_memory(model: Model, options: EngineOptions, budget: Budget, length: int) -> int:
    """The bytes needed beside the weights and the pool, for sequences of up to `length` tokens."""
    decoding, mixed = largest_steps(model, options, budget, length)
    needed = _SLACK + _peak(lambda: rehearse(model, options, length, mixed))
    rehearse(model, options, length, *warm_up_steps(model.config, mixed))
    width = model.config.decoder.hidden_size * model.kernels.dtype.itemsize
    if vision := model.config.vision:
        tokens = ENCODER_CACHE_TOKENS + budget.patches // vision.merge_size**2
        needed += tokens * width * (1 + len(vision.deepstack_layers))
    if budget.recorder:
        # Graphs have a pool of their own, and each keeps its inputs, final states and features.
        kept = 2 + (len(model.head.config.taps) if model.head else 0)
        needed += (
            sum(size * shape.tokens for size, shape in budget.decoding_steps(options))
            * kept
            * width
        )
        needed += _peak(lambda: rehearse(model, options, length, decoding))
    return needed


def largest_steps(
    model: Model, options: EngineOptions, budget: Budget, length: int
) -> tuple[Orders, Orders]:
    """One that only decodes, and the same beside prefills and an image. All rows are dummies."""
    dummy = options.max_num_seqs
    size, shape = budget.decoding_steps(options)[0]

    def group(size: int) -> Group:
        return Group([dummy] * size, length, Needs(size, True, options.max_top_logprobs))

    decoding = Orders(streams=group(size), shape=shape)
    images = [
        replace(image, digest=bytes([rank]))
        for image in _largest_image(model.config, options, budget, length)
        for rank in range(model.ranks.size)
    ]
    prefills = []
    for done in range(0, budget.tokens, length):
        size = min(length, budget.tokens - done)
        rows = [ImageRows(image.digest, 0, min(size, image.num_tokens), 0) for image in images]
        slots, positions = np.full(size, -1, np.int32), np.zeros((3, 1 + size), np.int32)
        prefills.append(Prefill(dummy, 0, slots, positions, rows))
    starters = group(min(dummy, budget.tokens))
    return decoding, replace(decoding, images=images, prefills=prefills, starters=starters)


def warm_up_steps(config: ModelConfig, largest: Orders) -> list[Orders]:
    """A prefill and an image at each power of two, which compiles every tile of the matmul."""
    prefill, steps = largest.prefills[0], []
    for power in range(4, len(prefill.slots).bit_length()):
        size = 2**power
        cut = Prefill(prefill.row, 0, prefill.slots[:size], prefill.positions[:, : 1 + size], [])
        images = []
        if config.vision and config.family != "idefics3":  # whose tiles have one size
            patches = min(size, largest.images[0].num_patches)
            images = [_blank_image(config.vision, patches)] * len(largest.images)
        steps.append(Orders(prefills=[cut], images=images))
    return steps


def rehearse(model: Model, options: EngineOptions, length: int, *steps: Orders) -> None:
    runner = Runner(model, Tables(options.max_num_seqs, length, 0, model.kernels.device))
    for orders in steps:
        runner.execute(orders)


def _largest_image(
    config: ModelConfig, options: EngineOptions, budget: Budget, length: int
) -> list[ImageSpan]:
    if not (vision := config.vision):
        return []
    patches = budget.patches
    if config.family == "idefics3":
        patches = vision.position_table_side**2
    elif any(config.path.glob("*processor_config.json")):
        most = load_preprocessor(config, options.mm_processor_kwargs or {}).most_pixels
        patches = min(most // vision.patch_size**2, length * vision.merge_size**2)
    return [_blank_image(vision, patches)]


def _blank_image(vision: VisionConfig, patches: int) -> ImageSpan:
    tokens_a_side = math.ceil(math.sqrt(patches) / vision.merge_size)
    side = tokens_a_side * vision.merge_size
    pixels = np.zeros((side**2, 3, vision.patch_size**2), np.uint8)
    return ImageSpan(0, tokens_a_side**2, b"", pixels, (side, side))


def _peak(work: Callable[[], None]) -> int:
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_reserved()
    work()
    peak = torch.cuda.max_memory_reserved() - before
    gc.collect()
    torch.cuda.empty_cache()
    return peak
