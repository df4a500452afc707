"""Prepares each image as square tiles, and a last one of the whole image shrunk to a tile."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from mmserve.config import ModelConfig
from mmserve.request_errors import RequestError, excerpt
from mmserve.vision.decode import DecodedImage
from mmserve.vision.preprocess import (
    ImagePlan,
    PreparedImage,
    image_span,
    known_options,
    size_option,
)
from mmserve.vision.resize import Resize, resample_filter, resize, resize_tensor


class TilePreprocessor:
    def __init__(
        self,
        config: ModelConfig,
        options: Mapping[str, Any],
        processor: Any,
        output_size: Callable[[Tensor, int], tuple[int, int]],
        image_token: str,
        markup: Callable[[int, int], str],
    ) -> None:
        """transformers' image processor gives the settings, and `output_size` the first resize.

        `markup` writes the prompt's text for so many rows and columns of tiles; 0 for none.
        """
        assert config.vision
        self._config, self._processor, self._output_size = config.vision, processor, output_size
        self.image_token, self._markup = image_token, markup
        self._tile = processor.max_image_size["longest_edge"]
        self.max_span_tokens = (config.vision.position_table_side // config.vision.merge_size) ** 2
        self._filter = resample_filter(processor.resample)
        options = self.check(options)
        self._splits = options.get("do_image_splitting", self._processor.do_image_splitting)
        self._longest_edge = options.get("longest_edge", self._processor.size["longest_edge"])

    def check(self, options: Mapping[str, Any]) -> dict[str, Any]:
        given = known_options(options, ("do_image_splitting", "size"))
        splits = given.get("do_image_splitting", True)
        if not isinstance(splits, bool):
            raise RequestError(f"do_image_splitting must be true or false, not {excerpt(splits)}")
        size = size_option(given, ("longest_edge",))
        return {name: value for name, value in given.items() if name != "size"} | size

    def plan(self, size: tuple[int, int], options: dict[str, Any], low: bool) -> ImagePlan:
        width, height = size
        if self._processor.do_resize:
            longest_edge = min(options.get("longest_edge", self._longest_edge), self._longest_edge)
            shape_only = torch.empty(3, height, width, device="meta")
            height, width = self._output_size(shape_only, longest_edge)
        tiles = (
            (width // self._tile) * (height // self._tile) if self._is_split(options, low) else 1
        )
        step = Resize(width, height, self._filter)
        return ImagePlan(step, max(tiles, 1) * self.max_span_tokens)

    def _is_split(self, options: dict[str, Any], low: bool) -> bool:
        return bool(self._splits and options.get("do_image_splitting", True) and not low)

    def prepare(
        self, image: DecodedImage, plan: ImagePlan, options: dict[str, Any], low: bool
    ) -> PreparedImage:
        step, tile = plan.resize, self._tile
        pixels, rows, columns, tiles = resize(image, step), 0, 0, []
        if self._is_split(options, low) and max(step.height, step.width) > tile:
            rows, columns = self._tile_grid(step.height, step.width)
            pixels = resize_tensor(pixels, rows * tile, columns * tile, step.filter)
            tiles = [part for row in pixels.split(tile, 1) for part in row.split(tile, 2)]
        tiles.append(resize_tensor(pixels, tile, tile, step.filter))
        spans = [image_span(part, self._config) for part in tiles]
        return PreparedImage(self._markup(rows, columns), spans)

    def _tile_grid(self, height: int, width: int) -> tuple[int, int]:
        """The long side is rounded up to whole tiles, and then the short side, in proportion."""
        tile, aspect_ratio = self._tile, width / height
        if width >= height:
            columns = math.ceil(width / tile)
            return max(1, math.ceil(int(columns * tile / aspect_ratio) / tile)), columns
        rows = math.ceil(height / tile)
        return rows, max(1, math.ceil(int(rows * tile * aspect_ratio) / tile))
