"""Resizing and tiling by transformers' image processors, within the server's limits."""

import hashlib
import math
from collections.abc import Mapping
from dataclasses import dataclass
from importlib import import_module
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from mmserve.config import ModelConfig, VisionConfig
from mmserve.request import MediaSpan, RequestError, excerpt
from mmserve.vision.decode import DecodedImage
from mmserve.vision.patches import cut_patches
from mmserve.vision.resize import Resize, resize, resize_tensor

LOW_DETAIL_TOKENS = 128  # Qwen's; SmolVLM takes one tile
_MAX_ASPECT_RATIO = 200  # Qwen's

# The processor gets an image that is already resized. The tower normalises on its device, so that
# a pixel travels as one byte.
_RAW_PIXELS: dict[str, Any] = {
    "input_data_format": "channels_first",
    "do_resize": False,
    "do_rescale": False,
    "do_normalize": False,
    "return_tensors": "pt",
}


@dataclass(frozen=True)
class ImagePlan:
    """What follows from an image's size, before it is decoded."""

    resize: Resize
    min_tokens: int


@dataclass(frozen=True)
class PreparedImage:
    markup: str  # what stands for the image in the prompt, with one image token for each span
    spans: list[MediaSpan]  # each at offset 0

    @property
    def num_tokens(self) -> int:
        return sum(span.num_tokens for span in self.spans)


class Preprocessor(Protocol):
    """Options have transformers' names. The server's set the limits; a request can only lower them.

    Errors are RequestErrors with no `param`, since only the caller knows where an option came from.
    """

    image_token: str
    max_tokens: int  # in one span

    def check(self, options: Mapping[str, Any]) -> dict[str, Any]:
        """The options in the form that `plan` and `prepare` take."""

    def plan(self, size: tuple[int, int], options: dict[str, Any], low: bool) -> ImagePlan:
        """`size` is the width and height. `low` is OpenAI's low detail."""

    def prepare(self, image: DecodedImage, options: dict[str, Any], low: bool) -> PreparedImage:
        """Closes the image as soon as it can, to free its memory."""


def load_preprocessor(config: ModelConfig, options: Mapping[str, Any]) -> Preprocessor:
    assert config.vision is not None
    kind = _TilePreprocessor if config.family == "idefics3" else _QwenPreprocessor
    return kind(str(config.path), config.vision, options)


class _QwenPreprocessor:
    """One span for each image, near its own resolution."""

    image_token = "<|image_pad|>"

    def __init__(self, folder: str, config: VisionConfig, options: Mapping[str, Any]) -> None:
        from transformers.models.qwen2_vl import image_processing_qwen2_vl as qwen

        self._processor: Any = qwen.Qwen2VLImageProcessor.from_pretrained(folder)
        self._smart_resize = qwen.smart_resize
        self._config = config
        self._token_side = config.patch_size * config.merge_size
        options = self.check(options)
        if options.keys() & {"resized_height", "resized_width"}:
            raise RequestError("resized_height and resized_width belong to one image")
        size = self._processor.size
        self._max_pixels = options.get("max_pixels", size["longest_edge"])
        self._min_pixels = min(options.get("min_pixels", size["shortest_edge"]), self._max_pixels)
        # Rounding can pass the cap: a side has at least one token, and enlarging rounds both up.
        token_pixels = self._token_side**2
        least, most = self._min_pixels / token_pixels, self._max_pixels / token_pixels
        enlarged = least + math.sqrt(least) * (math.sqrt(_MAX_ASPECT_RATIO) + 1) + 1
        self.max_tokens = int(max(most, enlarged, math.sqrt(most * _MAX_ASPECT_RATIO)))

    def check(self, options: Mapping[str, Any]) -> dict[str, Any]:
        counts = ("min_pixels", "max_pixels", "resized_height", "resized_width")
        given = _allowed(options, (*counts, "size"))
        size = _size(given, ("shortest_edge", "longest_edge"))
        checked = {name: _count(name, given[name]) for name in counts if name in given}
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
        most = min(options.get("max_pixels", self._max_pixels), self._max_pixels)
        if low:
            most = min(most, LOW_DETAIL_TOKENS * side**2)
        least = min(options.get("min_pixels", self._min_pixels), most)
        height = options.get("resized_height", size[1])
        width = options.get("resized_width", size[0])
        if max(height, width) > _MAX_ASPECT_RATIO * min(height, width):
            raise RequestError(
                f"the model takes aspect ratios up to {_MAX_ASPECT_RATIO}, not {width}x{height}"
            )
        rows, columns = self._smart_resize(height, width, side, least, most)
        # Enlarging rounds up, and so can pass a cap.
        while rows * columns > self._max_pixels and least > self._min_pixels:
            least = max(least * 9 // 10, self._min_pixels)
            rows, columns = self._smart_resize(height, width, side, least, most)
        if low:
            while rows * columns > LOW_DETAIL_TOKENS * side**2 and least:
                least = least * 9 // 10
                rows, columns = self._smart_resize(height, width, side, least, most)
            # A thin image is one token thick, and may still be too long.
            rows, columns = (min(length, LOW_DETAIL_TOKENS * side) for length in (rows, columns))

        if "resized_height" in options:  # as qwen-vl-utils does it
            step = Resize(columns, rows, Image.Resampling.BICUBIC, by_pillow=True)
        else:
            step = Resize(columns, rows, Image.Resampling(self._processor.resample))
        return ImagePlan(step, rows * columns // side**2)

    def prepare(self, image: DecodedImage, options: dict[str, Any], low: bool) -> PreparedImage:
        pixels = resize(image, self.plan(image.size, options, low).resize)
        # One frame is enough, as all of an image's frames are the same.
        output = self._processor(images=[pixels], temporal_patch_size=1, **_RAW_PIXELS)
        _, grid_height, grid_width = output["image_grid_thw"][0].tolist()
        patches = output["pixel_values"].numpy().reshape(-1, 3, self._config.patch_size**2)
        span = _span(patches, (grid_height, grid_width), self._config)
        return PreparedImage(self.image_token, [span])


class _TilePreprocessor:
    """One span for each square tile, and a last one for the whole image shrunk to a tile."""

    image_token = "<image>"

    def __init__(self, folder: str, config: VisionConfig, options: Mapping[str, Any]) -> None:
        from transformers.models import idefics3
        from transformers.utils.import_utils import is_torchvision_greater_or_equal

        # As AutoProcessor chooses: an older torchvision would swap the Lanczos filter for another.
        self._by_pillow = not is_torchvision_greater_or_equal("0.27")
        kind = getattr(idefics3, "Idefics3ImageProcessor" + "Pil" * self._by_pillow)
        self._output_size = import_module(kind.__module__).get_resize_output_image_size
        self._processor: Any = kind.from_pretrained(folder)
        self.max_tokens = (config.position_table_side // config.merge_size) ** 2
        self._config = config
        options = self.check(options)
        self._splits = options.get("do_image_splitting", self._processor.do_image_splitting)
        self._longest_edge = options.get("longest_edge", self._processor.size["longest_edge"])

    def check(self, options: Mapping[str, Any]) -> dict[str, Any]:
        given = _allowed(options, ("do_image_splitting", "size"))
        splits = given.get("do_image_splitting", True)
        if not isinstance(splits, bool):
            raise RequestError(f"do_image_splitting must be true or false, not {excerpt(splits)}")
        size = _size(given, ("longest_edge",))
        return {name: value for name, value in given.items() if name != "size"} | size

    def plan(self, size: tuple[int, int], options: dict[str, Any], low: bool) -> ImagePlan:
        width, height = size
        if self._processor.do_resize:
            longest_edge = min(options.get("longest_edge", self._longest_edge), self._longest_edge)
            shape_only = torch.empty(3, height, width, device="meta")
            height, width = self._output_size(shape_only, longest_edge)
        tile = self._processor.max_image_size["longest_edge"]
        tiles = (width // tile) * (height // tile) if self._is_split(options, low) else 1
        step = Resize(width, height, Image.Resampling(self._processor.resample), self._by_pillow)
        return ImagePlan(step, max(tiles, 1) * self.max_tokens)

    def _is_split(self, options: dict[str, Any], low: bool) -> bool:
        return bool(self._splits and options.get("do_image_splitting", True) and not low)

    def prepare(self, image: DecodedImage, options: dict[str, Any], low: bool) -> PreparedImage:
        step, is_split = self.plan(image.size, options, low).resize, self._is_split(options, low)
        pixels = resize(image, step)
        if not (is_split or step.by_pillow):
            # The processor would do the same, but only after a slow change of the layout.
            tile = self._processor.max_image_size["longest_edge"]
            pixels = resize_tensor(pixels, tile, tile, step.filter)
        output = self._processor(
            images=[[pixels]],
            do_image_splitting=is_split,
            do_pad=False,
            return_row_col_info=True,
            **_RAW_PIXELS,
        )
        patch_size, merge_size = self._config.patch_size, self._config.merge_size
        tiles = output["pixel_values"][0].numpy()
        grid = (tiles.shape[2] // patch_size, tiles.shape[3] // patch_size)
        spans = [_span(cut_patches(t, patch_size, merge_size), grid, self._config) for t in tiles]
        return PreparedImage(_tile_markup(output["rows"][0][0], output["cols"][0][0]), spans)


def _tile_markup(rows: int, columns: int) -> str:
    edge = "<fake_token_around_image>"
    lines = [
        "".join(f"{edge}<row_{row + 1}_col_{column + 1}><image>" for column in range(columns))
        for row in range(rows)
    ]
    tiles = "\n".join(lines) + "\n\n" if lines else ""
    return f"{tiles}{edge}<global-img><image>{edge}"


def _span(pixels: NDArray[np.uint8], grid: tuple[int, int], config: VisionConfig) -> MediaSpan:
    pixels = np.ascontiguousarray(pixels, dtype=np.uint8)
    digest = hashlib.sha256(repr((grid, pixels.shape)).encode())
    digest.update(pixels.data)
    return MediaSpan(0, len(pixels) // config.merge_size**2, digest.digest(), pixels, (1, *grid))


def _allowed(options: object, names: tuple[str, ...]) -> dict[str, Any]:
    if not isinstance(options, Mapping):
        raise RequestError(f"expected an object with {' or '.join(names)}, not {excerpt(options)}")
    for name, value in options.items():
        if value is not None and name not in names:
            known = ", ".join(names)
            raise RequestError(f"this model has no option {excerpt(name)}; it takes {known}")
    return {name: value for name, value in options.items() if value is not None}


def _size(options: dict[str, Any], edges: tuple[str, ...]) -> dict[str, int]:
    size = _allowed(options.get("size", {}), edges)
    return {edge: _count(f"size.{edge}", value) for edge, value in size.items()}


def _count(name: str, value: object) -> int:
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if not isinstance(value, int) or isinstance(value, bool) or not 0 < value < 2**53:
        raise RequestError(f"{name} must be a positive integer, not {excerpt(value)}")
    return value
