"""The vision tower: pixels in, the decoder's embeddings out.

Every family's tower is the same transformer, with other tensor names, positions and mergers.
A call encodes one span alone, so its bits cannot follow the other images in the step.
"""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from mmserve.config import ModelConfig
from mmserve.kernels.interface import Kernels
from mmserve.kernels.transfer import upload
from mmserve.model.weights import Weights
from mmserve.request import ImageSpan
from mmserve.vision.layers import Attention, Block, BlockNames, Merger, Norm, TowerLoader
from mmserve.vision.patches import patch_coordinates, window_order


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

    @torch.no_grad()
    def encode(self, span: ImageSpan) -> Tensor:
        """[tokens, (1 + deepstack levels) * hidden]: the embedding, then each deepstack feature."""
        config = self._config
        pixels = self._upload(span.pixels)
        coordinates = patch_coordinates(span.grid, config.merge_size)
        whole_image = windows = [(1, span.num_patches)]
        if config.window_size:
            order, windows = window_order(coordinates, config.window_size * config.merge_size)
            pixels, coordinates = pixels[self._upload(order)], coordinates[:, order]

        x = self._embed_patches(pixels)
        if self._position_table is not None:
            x += self._learned_positions(self._position_table, span.grid, coordinates)
        rotation = self._rotation(coordinates) if config.rope_theta else None
        full, windowed = (Attention(self._kernels, rotation, w) for w in (whole_image, windows))
        deepstack = []
        for layer, block in enumerate(self._blocks):
            block(x, full if layer in config.full_attention_layers else windowed)
            if layer in self._deepstack_mergers:
                deepstack.append(self._deepstack_mergers[layer](x))
        tokens = torch.cat([self._merger(x), *deepstack], dim=1)

        if config.window_size:
            tokens = tokens[self._upload(np.argsort(order[:: config.merge_size**2]))]
        return tokens

    @property
    def _device(self) -> torch.device:
        return self._kernels.device

    def _upload(self, array: NDArray[np.generic]) -> Tensor:
        return upload(array, self._device)

    def _embed_patches(self, pixels: Tensor) -> Tensor:
        x = ((pixels - self._pixel_mean) / self._pixel_std).to(self._kernels.dtype)
        frames = x.repeat(1, 1, self._config.temporal_patch_size)
        return self._kernels.linear(frames.flatten(1), self._patch_embedding)

    def _learned_positions(
        self, table: Tensor, grid: tuple[int, int], coordinates: NDArray[np.int64]
    ) -> Tensor:
        """Stretch the square table over the grid, one axis at a time."""
        side = len(table)
        for size in grid:
            if self._interpolates_positions:
                places = np.arange(size) * (side - 1) / max(size - 1, 1)
                below = places.astype(np.int64)
                lower = table[self._upload(below)]
                upper = table[self._upload(np.minimum(below + 1, side - 1))]
                share = self._upload((places - below).astype(np.float32))
                table = lower + (upper - lower) * share[:, None, None]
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
        return table[:, self._upload(coordinates.T)].flatten(2).contiguous()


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
