"""Learns what a GPU must hold by running the real start-up on meta tensors, which have no values.

It counts real allocations and has no formula for a layer, so a new model or feature needs no change
here.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import TypeVar

import torch

from mmserve.config import MIB, PAGE_SIZE, EngineOptions, ModelConfig
from mmserve.distributed.ranks import Ranks
from mmserve.engine import profile_run
from mmserve.engine.allocations import AllocationCounter, Growth
from mmserve.engine.budgets import StepBudget
from mmserve.engine.largest_step import LargestStep, largest_step
from mmserve.engine.pool_size import new_tables, page_bytes, state_bytes, state_sizes
from mmserve.kernels.flashinfer.memory import planning_bytes
from mmserve.kernels.triton.backend import TritonKernels
from mmserve.kernels.triton.launches import launches_skipped
from mmserve.kernels.triton.matmul import MAX_SPLIT_K_BYTES
from mmserve.kernels.triton.tiles import Tiles
from mmserve.loading.dummy_weights import MetaWeights
from mmserve.loading.folder import has_weights
from mmserve.loading.weights import Weights
from mmserve.models.checkpoint import open_weights
from mmserve.runner.grammar_walk import MAX_ROWS_RESAMPLED
from mmserve.runner.graphs import Graphs
from mmserve.runner.loading import build_model
from mmserve.runner.runner import Runner
from mmserve.sampling.sampler import bitmask_words

T = TypeVar("T")

_GRAPH_BYTES = 4 * MIB  # an allowance for the driver's copy of one batch's graphs, and its results
_FRAGMENTATION = 1 / 8  # an allowance, as a share of the memory that is reused at changing sizes


class DryRun:
    def __init__(
        self,
        config: ModelConfig,
        options: EngineOptions,
        budget: StepBudget,
        ranks: Ranks,
        dtype: torch.dtype,
        tiles: Tiles | None = None,
    ) -> None:
        self._options, self._budget, self._counter = options, budget, AllocationCounter()
        kernels = TritonKernels(torch.device("meta"), dtype, tiles)
        self.kernel_shapes = kernels.choices.launched
        config, shapes = _weight_shapes(config, options)
        with self._measure() as weights:
            self._model = model = build_model(config, options, ranks, kernels, shapes)
        self.adapter_bytes = model.adapters.num_bytes if model.adapters else 0
        self.weight_bytes, self.page_bytes = weights.kept - self.adapter_bytes, page_bytes(model)
        self.state_bytes = state_bytes(model)
        self._state_sizes = state_sizes(model, options, budget, num_states=0)
        self.longest_context = options.max_model_len or config.decoder.max_positions
        self._largest = largest = largest_step(model, options, budget, self.longest_context)

        capturer = _PoolCapturer(self._counter)
        with self._measure():
            graphs = Graphs(capturer, largest.graph_tokens) if budget.capturer else None
            self._runner = self._new_runner(self.longest_context, graphs)
        with self._measure() as decoding:
            if graphs:  # Smaller graphs reuse the memory of the largest with the same tree config.
                largest_only = replace(largest, prefill_buckets=largest.prefill_buckets[-1:])
                profile_run.capture_graphs(self._runner, largest_only, largest.largest_of_each_tree)
            profile_run.run_largest_decodes(self._runner, model, largest)
        self._decode_peak = decoding.peak - decoding.kept
        self._pool_bytes = capturer.peak + MAX_SPLIT_K_BYTES if graphs else 0
        num_graphs = len(largest.decode_batches) + len(largest.prefill_buckets) if graphs else 0
        self._graph_bytes = decoding.kept + self._pool_bytes + num_graphs * _GRAPH_BYTES
        self._prefill_peaks: dict[int, int] = {}
        self._prefill_peak(largest)  # This adds the prefill's kernels to `kernel_shapes`.

    def memory_needs(self, context: int) -> dict[str, int]:
        """The bytes beside the weights and the pools, if no sequence is longer than `context`."""
        image_tokens = min(self._largest.image_tokens, context)
        largest = replace(self._largest, context=context, image_tokens=image_tokens)
        with self._measure() as tables:
            runner = self._new_runner(context)
        step = max(self._decode_peak, self._prefill_peak(largest)) + self._uncounted_bytes(largest)
        encoder_cache = self._encoder_cache_bytes(largest)
        memory_needs = {
            "tables": tables.kept,
            "encoder_cache": encoder_cache,
            "graphs": self._graph_bytes,
            "largest_step": step,
            "fragmentation": int((encoder_cache + self._pool_bytes + step) * _FRAGMENTATION),
        }
        if self._options.attention == "flashinfer":
            decoder = self._model.decoder
            query_bytes = decoder.num_heads * decoder.config.head_dim * self._itemsize
            memory_needs["flashinfer"] = planning_bytes(
                [(size, tree.num_tokens) for size, tree in largest.decode_batches],
                has_graphs=bool(self._budget.capturer),
                keys=runner.tables.pages.shape[1] * PAGE_SIZE,
                query_bytes=(largest.prefill_tokens + largest.decode_tokens) * query_bytes,
            )
        return memory_needs

    @property
    def _itemsize(self) -> int:
        return self._model.kernels.dtype.itemsize

    @contextmanager
    def _measure(self) -> Iterator[Growth]:
        with launches_skipped(), self._counter, self._counter.measure() as growth:
            yield growth

    def _new_runner(self, context: int, graphs: Graphs | None = None) -> Runner:
        tables = new_tables(self._model, self._options, self._budget, context, num_pages=0)
        return Runner(self._model, tables, self._budget.patches, graphs, None, self._state_sizes)

    def _prefill_peak(self, largest: LargestStep) -> int:
        """The context affects a step's memory only by limiting its images, so they are the key."""
        key = max(largest.image_tokens, largest.tower_tokens)
        if key not in self._prefill_peaks:
            with self._measure() as growth:
                step = replace(largest, context=self.longest_context)
                profile_run.run_largest_prefills(self._runner, self._model, step)
            self._prefill_peaks[key] = growth.peak
        return self._prefill_peaks[key]

    def _uncounted_bytes(self, largest: LargestStep) -> int:
        """A dry run cannot run grammars, which need values, or tuned tiles, which need a GPU."""
        vocab_size = self._model.config.decoder.vocab_size
        masks = max(largest.decode_tokens, largest.finished_prefills) * bitmask_words(vocab_size)
        return 4 * (masks + MAX_ROWS_RESAMPLED * vocab_size) + MAX_SPLIT_K_BYTES

    def _encoder_cache_bytes(self, largest: LargestStep) -> int:
        """The cache keeps its latest image however large, and a step adds other ranks' images."""
        config = self._model.config
        if not config.vision:
            return 0
        tokens = max(self._budget.encoder_cache_tokens, largest.image_tokens)
        tokens += (self._model.ranks.size - 1) * largest.tower_tokens
        num_embeds = 1 + len(config.vision.deepstack_layers)
        return tokens * num_embeds * config.decoder.hidden_size * self._itemsize


def _weight_shapes(config: ModelConfig, options: EngineOptions) -> tuple[ModelConfig, Weights]:
    """Which layers are quantised is read from the files' headers, if the files are there."""
    if config.quantization and options.load_format != "dummy" and has_weights(config.path):
        return open_weights(config, shapes_only=True)
    return config, MetaWeights(config.quantization)


class _PoolCapturer:
    """Graphs share a separate memory pool, which grows to the largest peak of any of them."""

    def __init__(self, counter: AllocationCounter) -> None:
        self._counter, self.peak = counter, 0

    def capture(self, stage: Callable[[], T]) -> tuple[Callable[[], None], T]:
        with self._counter.measure() as growth:
            result = stage()
        self.peak = max(self.peak, growth.peak)
        return lambda: None, result
