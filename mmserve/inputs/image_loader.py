"""Reads an image's header, and later decodes it within a memory budget that requests share."""

import math
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

from PIL import Image

from mmserve.config import MIB, EngineOptions, VisionConfig
from mmserve.cores import usable_cores
from mmserve.inputs.budget import Budget, SizeClass
from mmserve.inputs.context import PreprocessContext
from mmserve.inputs.conversation import MediaPart
from mmserve.inputs.image_cache import ImageCache, digest_of
from mmserve.inputs.pending_media import PendingMedia, salted
from mmserve.request_errors import Cancelled, RequestError, error_context
from mmserve.vision.decode import EncodedImage
from mmserve.vision.image_file import image_errors
from mmserve.vision.preprocess import PreparedImage, Preprocessor

# An image may take this many bytes of memory for each pixel of max_image_pixels.
MAX_BYTES_PER_PIXEL = 16  # WebP and AVIF need this much.
# The processor's copies of a resized image take about this many bytes for each pixel.
_PROCESSOR_BYTES_PER_PIXEL = 10


@dataclass(frozen=True)
class _Header:
    """An image that was not in the cache, with its header read."""

    part: MediaPart
    options: dict[str, Any]
    encoded: EncodedImage
    key: Hashable | None  # Its key in the image cache.
    salt: bytes
    memory: int  # The estimated peak, in bytes, of decoding and resizing it.


class ImageLoader:
    """It is thread-safe."""

    def __init__(
        self, config: VisionConfig, preprocessor: Preprocessor, cache: ImageCache, max_pixels: int
    ) -> None:
        self._bytes_per_token = config.bytes_per_token
        self._preprocessor, self._cache, self._max_pixels = preprocessor, cache, max_pixels
        self._max_memory = MAX_BYTES_PER_PIXEL * max(max_pixels, EngineOptions.max_image_pixels)
        # Each job takes a core from the engine.
        jobs = min(8, max(1, usable_cores() // 2))
        self.budget = Budget(  # A job's size is its peak memory in bytes.
            SizeClass(48 * MIB, jobs),
            SizeClass(160 * MIB, jobs),
            SizeClass(math.inf, jobs, jobs * 256 * MIB),
        )

    def inspect(
        self,
        part: MediaPart,
        options: dict[str, Any],
        salt: bytes,
        digests: dict[int, bytes],
        ctx: PreprocessContext,
    ) -> PendingMedia:
        """Returns the cached image, or reads the header.

        `digests` memoises the hash of each source by `id`, as the pages of a TIFF share one.
        """
        with error_context(f"{part.param}:", part.param):
            options = options | self._preprocessor.check(part.options)
        source, frame = part.source, part.frame
        assert isinstance(source, Image.Image | bytes | str)
        key = None
        if isinstance(source, str | bytes):  # A PIL image is mutable, so it is never cached.
            if id(source) not in digests:
                digests[id(source)] = digest_of(source)
            key = digests[id(source)], type(source), frame, repr(options), part.low_detail, salt
            if cached := self._cache.get(key):
                return PendingMedia.of_cached([cached])
        with image_errors(part.param, self._max_pixels):
            encoded = EncodedImage(source, self._max_pixels, frame, ctx.check_cancelled)
            plan = self._preprocessor.plan(encoded.size, options, part.low_detail)
            width, height = encoded.size
            memory = max(
                encoded.memory,
                4 * width * height + plan.resize.memory(encoded.size),
                _PROCESSOR_BYTES_PER_PIXEL * plan.resize.width * plan.resize.height,
            )
            if memory > self._max_memory:
                raise RequestError(
                    f"decoding and resizing this {width}x{height} {encoded.format or 'image'} "
                    f"would take {memory // MIB:,} MiB, and the limit is "
                    f"{self._max_memory // MIB:,} (max_image_pixels); send a smaller image"
                )
        header = _Header(part, options, encoded, key, salt, memory)
        num_bytes = plan.min_tokens * self._bytes_per_token
        return PendingMedia(plan.min_tokens, num_bytes, lambda: [self._load(header, ctx)])

    def _load(self, image: _Header, ctx: PreprocessContext) -> PreparedImage:
        with ctx.hold_slot(self.budget, image.memory):
            # An earlier part, or another request, may have brought the same image.
            if cached := self._cache.get(image.key):
                return cached
            try:
                prepared = salted(self._prepare(image), image.salt)
            except (RequestError, Cancelled) as error:
                # The traceback holds the pixels, which must be freed before the next job starts.
                error.__cause__ = error.__context__ = None
                raise error.with_traceback(None)  # noqa: B904
            if image.key:
                self._cache.put(image.key, prepared)
            return prepared

    def _prepare(self, image: _Header) -> PreparedImage:
        part = image.part
        with image_errors(part.param, self._max_pixels):
            decoded = image.encoded.decode()
            # The size in the header may have been that of an image stored sideways.
            plan = self._preprocessor.plan(decoded.size, image.options, part.low_detail)
            return self._preprocessor.prepare(decoded, plan, image.options, part.low_detail)
