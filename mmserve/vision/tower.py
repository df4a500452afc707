"""The vision tower: pixels in, the decoder's embeddings out.

A family assembles one from the parts in layers.py. A call may encode several spans. Every sum is
in one of our kernels and stays within a span, so a span's bits do not depend on the others.
"""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from mmserve.config import VisionConfig
from mmserve.kernels import portable_math
from mmserve.kernels.interface import Kernels
from mmserve.kernels.transfer import upload
from mmserve.layers.projection import Projection
from mmserve.request import MediaSpan
from mmserve.vision.layers import (
    Attention,
    Block,
    Merger,
    attention_flops,
    matmul_flops,
)
from mmserve.vision.patches import Windows, patch_coordinates, window_order
from mmserve.vision.position_embedding import PositionEmbedding
from mmserve.vision.slicing import Pieces, SlicedJob, Slicer

_PIECES_PER_SLICE = 2  # a slice exceeds its FLOPs by at most one piece


class Tower:
    def __init__(
        self,
        config: VisionConfig,
        kernels: Kernels,
        patch_embedding: Projection,
        blocks: Sequence[Block],
        merger: Merger,
        position_embedding: PositionEmbedding | None = None,
        deepstack_mergers: Sequence[Merger] = (),
    ) -> None:
        """2D RoPE and attention windows need no part: they follow from `config`."""
        self._config, self._kernels = config, kernels
        statistics = torch.tensor([config.pixel_mean, config.pixel_std], device=kernels.device)
        self._pixel_mean, self._pixel_std = statistics[:, :, None]
        self._patch_embedding, self._position_embedding = patch_embedding, position_embedding
        self._blocks, self._merger = blocks, merger
        self._deepstack_mergers = dict(zip(config.deepstack_layers, deepstack_mergers, strict=True))
        if config.rope_theta:
            per_axis = config.hidden_size // config.num_heads // 4
            exponents = -np.arange(per_axis) / per_axis
            self._frequencies = portable_math.powers(config.rope_theta, exponents)

    def encode(self, *spans: MediaSpan) -> Tensor:
        """One row for each of the spans' tokens: its embedding, then its DeepStack features.

        The spans must have the same adapter.
        """
        return SlicedJob(self._run(spans, Slicer())).finish()

    def encode_in_slices(self, span: MediaSpan, num_slices: int) -> SlicedJob:
        flops = self.flops(span.num_patches)
        return SlicedJob(self._run((span,), Slicer(flops / num_slices / _PIECES_PER_SLICE)), flops)

    def flops(self, num_patches: int) -> int:
        """For one span. Windows at its edges are counted as whole ones."""
        config = self._config
        window = min(num_patches, (config.window_size * config.merge_size) ** 2 or num_patches)
        num_full = len(config.full_attention_layers)
        seen = num_full * num_patches + (config.num_layers - num_full) * window
        mergers = self._merger, *self._deepstack_mergers.values()
        per_patch = (
            matmul_flops(self._patch_embedding)
            + sum(block.flops_per_patch for block in self._blocks)
            + attention_flops(config, seen)
            + sum(merger.flops_per_token for merger in mergers) // config.merge_size**2
        )
        return num_patches * per_patch

    @torch.no_grad()
    def _run(self, spans: tuple[MediaSpan, ...], slicer: Slicer) -> Pieces[Tensor]:
        config, slot = self._config, spans[0].adapter_slot
        orders, coordinates, windows = zip(*map(self._layout, spans), strict=True)
        sizes = [span.num_patches for span in spans]
        order = np.concatenate(orders) + np.repeat(np.cumsum([0, *sizes[:-1]]), sizes)
        pixels = self._upload(_joined_pixels(spans))
        if config.window_size:
            pixels = pixels[self._upload(order)]
        x = yield from slicer.map_rows(
            partial(self._embed_patches, slot=slot), pixels, matmul_flops(self._patch_embedding)
        )
        del pixels
        if self._position_embedding:
            for span, rows, places in zip(spans, x.split(sizes), coordinates, strict=True):
                rows += self._position_embedding(*span.grid[1:], places)
        rotation = None
        if config.rope_theta:
            rotation = torch.cat([self._rotation(places) for places in coordinates], dim=1)

        kernels = self._kernels
        full = Attention(config, kernels, rotation, [(1, size) for size in sizes])
        windowed = Attention(config, kernels, rotation, [run for runs in windows for run in runs])
        deepstack = []
        for layer, block in enumerate(self._blocks):
            attention = full if layer in config.full_attention_layers else windowed
            yield from block(x, attention, slicer, slot)
            if layer in self._deepstack_mergers:
                deepstack.append((yield from self._deepstack_mergers[layer](x, slicer, slot)))
        if x.dtype == torch.float16:  # Qwen2.5-VL-3B's last block overflows, and a norm follows
            x.clamp_(torch.finfo(x.dtype).min, torch.finfo(x.dtype).max)
        tokens = torch.cat([(yield from self._merger(x, slicer, slot)), *deepstack], dim=1)

        if config.window_size:
            tokens = tokens[self._upload(np.argsort(order[:: config.merge_size**2]))]
        return tokens

    def _layout(self, span: MediaSpan) -> tuple[NDArray[np.int64], NDArray[np.int64], Windows]:
        """The order in which the patches are read, their coordinates in it, and the windows."""
        config = self._config
        coordinates = patch_coordinates(span.grid[1:], config.merge_size)
        if not config.window_size:
            return np.arange(span.num_patches), coordinates, [(1, span.num_patches)]
        order, windows = window_order(coordinates, config.window_size * config.merge_size)
        return order, coordinates[:, order], windows

    def _upload(self, array: NDArray[np.generic]) -> Tensor:
        return upload(array, self._kernels.device)

    def _embed_patches(self, pixels: Tensor, slot: int) -> Tensor:
        x = (pixels - self._pixel_mean).div_(self._pixel_std).to(self._kernels.dtype)
        # An image is read as equal frames.
        num_frames = x.shape[2] // self._config.patch_size**2
        frames = x.repeat(1, 1, self._config.temporal_patch_size // num_frames)
        return self._patch_embedding(frames.flatten(1), slot)

    def _rotation(self, coordinates: NDArray[np.int64]) -> Tensor:
        """[2, patches, head_dim / 2], cosines and sines: half turn by row and half by column."""
        angles = np.outer(np.arange(coordinates.max() + 1), self._frequencies)
        table = self._upload(np.stack(portable_math.cos_sin(angles)).astype(np.float32))
        return table[:, self._upload(coordinates.T)].flatten(2)


def _joined_pixels(spans: Sequence[MediaSpan]) -> NDArray[np.uint8]:
    """Beside a pair of frames, an image is repeated to match."""
    width = max(span.pixels.shape[2] for span in spans)
    arrays = [span.pixels for span in spans]
    return np.concatenate(
        [a if a.shape[2] == width else np.tile(a, width // a.shape[2]) for a in arrays]
    )
