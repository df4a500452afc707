"""The vision tower: pixels in, the decoder's embeddings out.

Every family's tower is the same transformer, with other tensor names, positions and mergers.
A call encodes several spans. Every sum is in one of our kernels and stays within a span, so a
span's bits cannot follow the others.
"""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from mmserve.config import ModelConfig
from mmserve.kernels.interface import Kernels
from mmserve.kernels.transfer import upload
from mmserve.loading.weights import Weights
from mmserve.request import MediaSpan
from mmserve.vision.layers import (
    Attention,
    Block,
    BlockNames,
    Merger,
    Norm,
    TowerLoader,
    attention_flops,
    matmul_flops,
)
from mmserve.vision.patches import Windows, patch_coordinates, window_order
from mmserve.vision.slicing import Pieces, SlicedJob, Slicer

_PIECES_PER_SLICE = 2  # a slice runs over its share by at most one piece


def _qwen_names(up: tuple[str, ...], down: str) -> BlockNames:
    return BlockNames("visual.blocks", ("norm1", "norm2"), ("attn.qkv",), "attn.proj", up, down)


_BLOCK_NAMES = {
    "qwen2_vl": _qwen_names(("mlp.fc1",), "mlp.fc2"),
    "qwen2_5_vl": _qwen_names(("mlp.gate_proj", "mlp.up_proj"), "mlp.down_proj"),
    "qwen3_vl": _qwen_names(("mlp.linear_fc1",), "mlp.linear_fc2"),
    "idefics3": BlockNames(
        prefix="vision_model.encoder.layers",
        norms=("layer_norm1", "layer_norm2"),
        qkv=("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
        output="self_attn.out_proj",
        up=("mlp.fc1",),
        down="mlp.fc2",
    ),
}


class Tower:
    def __init__(self, loader: TowerLoader, family: str, output_size: int) -> None:
        config = self._config = loader.config
        self._kernels = loader.kernels
        self._interpolates_positions = family != "idefics3"
        statistics = torch.tensor([config.pixel_mean, config.pixel_std], device=self._device)
        self._pixel_mean, self._pixel_std = statistics[:, :, None]

        width, patch = config.hidden_size, config.patch_size
        if family == "idefics3":
            name, shape = "vision_model.embeddings.patch_embedding", [3, patch, patch]
            table = "vision_model.embeddings.position_embedding.weight"
        else:
            name, shape = "visual.patch_embed.proj", [3, config.temporal_patch_size, patch, patch]
            table = "visual.pos_embed.weight"
        has_bias = family in ("idefics3", "qwen3_vl")
        self._patch_embedding = loader.matrix([name], width, *shape, bias=has_bias)
        self._position_table = None
        if side := config.position_table_side:
            self._position_table = loader.tensor(table, side * side, width).view(side, side, width)

        self._blocks = [Block(loader, _BLOCK_NAMES[family], i) for i in range(config.num_layers)]
        self._merger = _load_merger(loader, family, output_size)
        self._deepstack_mergers = {
            layer: _load_merger(loader, family, output_size, deepstack_level=level)
            for level, layer in enumerate(config.deepstack_layers)
        }

    def encode(self, *spans: MediaSpan) -> Tensor:
        """The spans' tokens in turn: each one's embedding, then each deepstack feature."""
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
        config = self._config
        orders, coordinates, windows = zip(*map(self._layout, spans), strict=True)
        sizes = [span.num_patches for span in spans]
        order = np.concatenate(orders) + np.repeat(np.cumsum([0, *sizes[:-1]]), sizes)
        pixels = self._upload(np.concatenate([span.pixels for span in spans]))
        if config.window_size:
            pixels = pixels[self._upload(order)]
        x = yield from slicer.map_rows(
            self._embed_patches, pixels, matmul_flops(self._patch_embedding)
        )
        del pixels
        if self._position_table is not None:
            for span, rows, own in zip(spans, x.split(sizes), coordinates, strict=True):
                rows += self._learned_positions(self._position_table, span.grid[1:], own)
        rotation = None
        if config.rope_theta:
            rotation = torch.cat([self._rotation(own) for own in coordinates], dim=1)

        kernels = self._kernels
        full = Attention(config, kernels, rotation, [(1, size) for size in sizes])
        windowed = Attention(config, kernels, rotation, [run for own in windows for run in own])
        deepstack = []
        for layer, block in enumerate(self._blocks):
            yield from block(x, full if layer in config.full_attention_layers else windowed, slicer)
            if layer in self._deepstack_mergers:
                deepstack.append((yield from self._deepstack_mergers[layer](x, slicer)))
        if x.dtype == torch.float16:  # Qwen2.5-VL-3B's last block overflows, and a norm follows
            x.clamp_(torch.finfo(x.dtype).min, torch.finfo(x.dtype).max)
        tokens = torch.cat([(yield from self._merger(x, slicer)), *deepstack], dim=1)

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

    @property
    def _device(self) -> torch.device:
        return self._kernels.device

    def _upload(self, array: NDArray[np.generic]) -> Tensor:
        return upload(array, self._device)

    def _embed_patches(self, pixels: Tensor) -> Tensor:
        x = (pixels - self._pixel_mean).div_(self._pixel_std).to(self._kernels.dtype)
        frames = x.repeat(1, 1, self._config.temporal_patch_size)
        return self._kernels.linear(frames.flatten(1), self._patch_embedding)

    def _learned_positions(
        self, table: Tensor, grid: tuple[int, int], coordinates: NDArray[np.int64]
    ) -> Tensor:
        """Stretch the square table over the grid, one axis at a time."""
        if grid[0] > grid[1]:  # the short axis first, or a tall image would take gigabytes
            return self._learned_positions(table.transpose(0, 1), grid[::-1], coordinates[::-1])
        side = len(table)
        for size in grid:
            if self._interpolates_positions:
                places = np.arange(size) * (side - 1) / max(size - 1, 1)
                below = places.astype(np.int64)
                lower = table[self._upload(below)]
                upper = table[self._upload(np.minimum(below + 1, side - 1))]
                share = self._upload((places - below).astype(np.float32))
                table = upper.sub_(lower).mul_(share[:, None, None]).add_(lower)
                del lower
            else:
                table = table[self._upload(np.arange(size) * side // size)]
            table = table.transpose(0, 1)
        rows, columns = self._upload(coordinates)
        return table[rows, columns]

    def _rotation(self, coordinates: NDArray[np.int64]) -> Tensor:
        """[2, patches, head_dim / 2], cosines and sines: half turn by row and half by column."""
        per_axis = self._config.hidden_size // self._config.num_heads // 4
        frequencies = self._config.rope_theta ** (-np.arange(per_axis) / per_axis)
        # In NumPy, since the bits of torch's cosine may follow how threads share the elements.
        angles = np.outer(np.arange(coordinates.max() + 1), frequencies)
        table = self._upload(np.stack([np.cos(angles), np.sin(angles)]).astype(np.float32))
        return table[:, self._upload(coordinates.T)].flatten(2)


def load_tower(
    config: ModelConfig, weights: Weights, kernels: Kernels, quantize: bool = False
) -> Tower:
    assert config.vision
    loader = TowerLoader(config.vision, weights, kernels, quantize)
    return Tower(loader, config.family, config.decoder.hidden_size)


def _load_merger(
    loader: TowerLoader, family: str, output_size: int, deepstack_level: int | None = None
) -> Merger:
    width = loader.config.hidden_size
    merged = width * loader.config.merge_size**2
    if family == "idefics3":
        projection = "connector.modality_projection.proj"
        matrices = [loader.matrix([projection], output_size, merged, bias=False)]
        return Merger(loader.kernels, Norm(loader, "vision_model.post_layernorm", width), matrices)
    prefix = "visual.merger"
    if deepstack_level is not None:  # these norm a whole token, not each of its patches
        prefix, width = f"visual.deepstack_merger_list.{deepstack_level}", merged
    norm, first, second = (
        ("norm", "linear_fc1", "linear_fc2") if family == "qwen3_vl" else ("ln_q", "mlp.0", "mlp.2")
    )
    matrices = [
        loader.matrix([f"{prefix}.{first}"], merged, merged),
        loader.matrix([f"{prefix}.{second}"], output_size, merged),
    ]
    return Merger(loader.kernels, Norm(loader, f"{prefix}.{norm}", width), matrices)
