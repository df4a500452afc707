"""What an image preprocessor does, and the parts that all of them share."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from torch import Tensor

from mmserve.config import VisionConfig
from mmserve.request import MediaSpan
from mmserve.request_errors import RequestError, excerpt
from mmserve.vision.decode import DecodedImage
from mmserve.vision.patches import cut_patches
from mmserve.vision.resize import Resize


@dataclass(frozen=True)
class ImagePlan:
    """What follows from an image's size, before it is decoded."""

    resize: Resize
    min_tokens: int  # the image will have at least this many


@dataclass(frozen=True)
class PreparedImage:
    """An image, a PDF's page or a whole video."""

    markup: str  # what stands for it in the prompt, with one placeholder token for each span
    spans: list[MediaSpan]  # each at offset 0
    # The tokens that a chat template puts around the placeholder, if the markup has its own.
    replaced_markers: tuple[str, str] = "", ""

    @property
    def num_tokens(self) -> int:
        return sum(span.num_tokens for span in self.spans)

    @property
    def num_bytes(self) -> int:
        return sum(span.pixels.nbytes for span in self.spans)


class Preprocessor(Protocol):
    """Options have transformers' names. The server's set the limits; a request can only lower them.

    Errors are RequestErrors with no `param`, since only the caller knows where an option came from.
    """

    image_token: str
    max_span_tokens: int

    def check(self, options: Mapping[str, Any]) -> dict[str, Any]:
        """The options in the form that `plan` and `prepare` take."""

    def plan(self, size: tuple[int, int], options: dict[str, Any], low: bool) -> ImagePlan:
        """`size` is the width and height. `low` is OpenAI's low detail."""

    def prepare(
        self, image: DecodedImage, plan: ImagePlan, options: dict[str, Any], low: bool
    ) -> PreparedImage:
        """Closes the image as soon as it can, to free its memory."""


def image_span(pixels: Tensor, config: VisionConfig) -> MediaSpan:
    """From [3, height, width] resized pixels."""
    return frames_span([pixels], config)


def frames_span(frames: Sequence[Tensor], config: VisionConfig) -> MediaSpan:
    """From frames that the tower reads together: one, or `temporal_patch_size` of them."""
    cut = [cut_patches(frame.numpy(), config.patch_size, config.merge_size) for frame in frames]
    patches = np.ascontiguousarray(cut[0] if len(cut) == 1 else np.concatenate(cut, axis=2))
    side = config.patch_size * config.merge_size
    rows, columns = frames[0].shape[1] // side, frames[0].shape[2] // side
    grid = 1, rows * config.merge_size, columns * config.merge_size
    digest = hashlib.sha256(repr((grid, patches.shape)).encode())
    digest.update(patches.data)
    return MediaSpan(0, rows * columns, digest.digest(), patches, grid)


def known_options(options: object, names: tuple[str, ...]) -> dict[str, Any]:
    if not isinstance(options, Mapping):
        raise RequestError(
            f"expected an object with {names[0]} or the like, not {excerpt(options)}"
        )
    for name, value in options.items():
        if value is not None and name not in names:
            known = ", ".join(names)
            raise RequestError(f"this model has no option {excerpt(name)}; it takes {known}")
    return {name: value for name, value in options.items() if value is not None}


def size_option(options: dict[str, Any], edges: tuple[str, ...]) -> dict[str, int]:
    size = known_options(options.get("size", {}), edges)
    return {edge: positive_int(f"size.{edge}", value) for edge, value in size.items()}


def positive_int(name: str, value: object) -> int:
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if not isinstance(value, int) or isinstance(value, bool) or not 0 < value < 2**53:
        raise RequestError(f"{name} must be a positive integer, not {excerpt(value)}")
    return value
