"""Resizes a decoded image in strips, to the same bits as one call would give."""

from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image
from torch.nn import functional as F

from mmserve.vision.decode import STRIP_PIXELS, DecodedImage

# The filter's weights are computed again for each strip, which costs as much as this many lines.
_MIN_STRIP_LINES = 8
FILTERS = {
    Image.Resampling.BILINEAR: "bilinear",
    Image.Resampling.BICUBIC: "bicubic",
    Image.Resampling.LANCZOS: "lanczos",
}


@dataclass(frozen=True)
class Resize:
    width: int
    height: int
    filter: Image.Resampling
    by_pillow: bool = False  # or else by torch, which rounds differently

    def memory(self, size: tuple[int, int]) -> int:
        """About what `resize` needs beside a decoded image of this size, in either orientation."""
        halfway = max(size) * self.width
        if self.by_pillow:
            return 4 * max(size[0] * size[1], halfway)
        return 3 * size[1] * self.width


def resample_filter(resample: int) -> Image.Resampling:
    """From the `resample` setting of transformers' image processors."""
    if resample not in FILTERS:
        known = ", ".join(f"{code.value} ({name})" for code, name in FILTERS.items())
        raise ValueError(f"resample {resample} is not supported; these are: {known}")
    return Image.Resampling(resample)


def resize(image: DecodedImage, to: Resize) -> torch.Tensor:
    """[3, height, width] in uint8. It closes the image."""
    if to.by_pillow:  # its versions differ in which pass comes first, so it gets the whole image
        whole = image.whole()
        image.close()
        return _to_tensor(whole.resize((to.width, to.height), to.filter))

    width, height = image.size
    if width * height <= STRIP_PIXELS and max(height, to.height) * to.width <= 4 * STRIP_PIXELS:
        # Strips would save a small image little memory, and double its time.
        pixels = _to_tensor(image.whole())
        image.close()
        return resize_tensor(pixels, to.height, to.width, to.filter)

    # torch resizes the rows, rounds to bytes, and then resizes the columns.
    halfway = _channels_last(height, to.width)
    for top, strip in image.strips(_lines_per_strip(max(width, to.width))):
        rows = resize_tensor(_to_tensor(strip), strip.height, to.width, to.filter)
        halfway[:, top : top + strip.height] = rows
    image.close()
    if height == to.height:
        return halfway
    result = torch.empty(3, to.height, to.width, dtype=torch.uint8)
    step = _lines_per_strip(max(height, to.height))
    for source, target in zip(halfway.split(step, 2), result.split(step, 2), strict=True):
        image.check()
        columns = _channels_last(height, source.shape[2]).copy_(source)
        target.copy_(resize_tensor(columns, to.height, source.shape[2], to.filter))
    return result


def _lines_per_strip(length: int) -> int:
    return max(STRIP_PIXELS // length, _MIN_STRIP_LINES)


def _channels_last(height: int, width: int) -> torch.Tensor:
    """An empty image, laid out so that torch can resize it without repacking."""
    return torch.empty(height, width, 3, dtype=torch.uint8).permute(2, 0, 1)


def _to_tensor(image: Image.Image) -> torch.Tensor:
    return torch.from_numpy(np.array(image)).permute(2, 0, 1)


def resize_tensor(
    pixels: torch.Tensor, height: int, width: int, filter: Image.Resampling
) -> torch.Tensor:
    """torch resizes bytes in integer arithmetic, so the result is the same on every processor.

    transformers calls the same function through torchvision, which changes to floats on some.
    """
    if pixels.shape[1:] == (height, width):
        return pixels
    batch = pixels.permute(1, 2, 0).contiguous()[None].permute(0, 3, 1, 2)  # channels last
    resized: torch.Tensor = F.interpolate(
        batch, (height, width), mode=FILTERS[filter], antialias=True
    )
    return resized[0]
