"""Prepares each image as one span, near its own resolution, as Qwen's processor does."""

import math
from collections.abc import Callable, Mapping
from typing import Any

from PIL import Image

from mmserve.config import ModelConfig
from mmserve.request_errors import RequestError
from mmserve.vision.decode import DecodedImage
from mmserve.vision.preprocess import (
    ImagePlan,
    PreparedImage,
    image_span,
    known_options,
    positive_int,
    size_option,
)
from mmserve.vision.resize import Resize, resample_filter, resize

LOW_DETAIL_TOKENS = 128
_MAX_ASPECT_RATIO = 200  # smart_resize refuses more


class NativeResolutionPreprocessor:
    def __init__(
        self,
        config: ModelConfig,
        options: Mapping[str, Any],
        processor: Any,
        smart_resize: Callable[[int, int, int, int, int], tuple[int, int]],
        image_token: str,
    ) -> None:
        """transformers' image processor gives the settings, and its `smart_resize` the size."""
        assert config.vision
        self._config, self._processor, self._smart_resize = config.vision, processor, smart_resize
        self.image_token = image_token
        self._token_side = config.vision.patch_size * config.vision.merge_size
        self._filter = resample_filter(processor.resample)
        options = self.check(options)
        if options.keys() & {"resized_height", "resized_width"}:
            raise RequestError("resized_height and resized_width belong to one image")
        size = self._processor.size
        self.max_pixels = options.get("max_pixels", size["longest_edge"])
        self._min_pixels = min(options.get("min_pixels", size["shortest_edge"]), self.max_pixels)
        # Rounding can exceed max_pixels: a side has at least one token, and enlarging rounds up.
        token_pixels = self._token_side**2
        min_tokens, max_tokens = self._min_pixels / token_pixels, self.max_pixels / token_pixels
        enlarged = min_tokens + math.sqrt(min_tokens) * (math.sqrt(_MAX_ASPECT_RATIO) + 1) + 1
        self.max_span_tokens = int(
            max(max_tokens, enlarged, math.sqrt(max_tokens * _MAX_ASPECT_RATIO))
        )

    def check(self, options: Mapping[str, Any]) -> dict[str, Any]:
        counts = ("min_pixels", "max_pixels", "resized_height", "resized_width")
        given = known_options(options, (*counts, "size"))
        size = size_option(given, ("shortest_edge", "longest_edge"))
        checked = {name: positive_int(name, given[name]) for name in counts if name in given}
        for edge, name in ("shortest_edge", "min_pixels"), ("longest_edge", "max_pixels"):
            if edge in size:
                checked.setdefault(name, size[edge])
        if "max_pixels" in checked and checked.get("min_pixels", 0) > checked["max_pixels"]:
            raise RequestError("min_pixels must not be above max_pixels")
        if ("resized_height" in checked) != ("resized_width" in checked):
            raise RequestError("resized_height and resized_width must be given together")
        return checked

    def plan(self, size: tuple[int, int], options: dict[str, Any], low: bool) -> ImagePlan:
        side = self._token_side
        max_pixels = min(options.get("max_pixels", self.max_pixels), self.max_pixels)
        if low:
            max_pixels = min(max_pixels, LOW_DETAIL_TOKENS * side**2)
        min_pixels = min(options.get("min_pixels", self._min_pixels), max_pixels)
        height = options.get("resized_height", size[1])
        width = options.get("resized_width", size[0])
        if max(height, width) > _MAX_ASPECT_RATIO * min(height, width):
            raise RequestError(
                f"the model takes aspect ratios up to {_MAX_ASPECT_RATIO}, not {width}x{height}"
            )
        rows, columns = self._smart_resize(height, width, side, min_pixels, max_pixels)
        # Enlarging rounds up, and so can exceed max_pixels.
        while rows * columns > self.max_pixels and min_pixels > self._min_pixels:
            min_pixels = max(min_pixels * 9 // 10, self._min_pixels)
            rows, columns = self._smart_resize(height, width, side, min_pixels, max_pixels)
        if low:
            while rows * columns > LOW_DETAIL_TOKENS * side**2 and min_pixels:
                min_pixels = min_pixels * 9 // 10
                rows, columns = self._smart_resize(height, width, side, min_pixels, max_pixels)
            # A thin image is one token thick, and may still be too long.
            rows, columns = (min(length, LOW_DETAIL_TOKENS * side) for length in (rows, columns))

        if "resized_height" in options:  # as qwen-vl-utils does it
            step = Resize(columns, rows, Image.Resampling.BICUBIC, by_pillow=True)
        else:
            step = Resize(columns, rows, self._filter)
        return ImagePlan(step, rows * columns // side**2)

    def prepare(
        self, image: DecodedImage, plan: ImagePlan, options: dict[str, Any], low: bool
    ) -> PreparedImage:
        pixels = resize(image, plan.resize)
        return PreparedImage(self.image_token, [image_span(pixels, self._config)])
