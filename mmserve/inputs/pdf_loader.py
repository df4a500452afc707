"""Turns a PDF into one image for each page, drawn at the size that the model will read."""

import math
import re
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

from mmserve.bounded_cache import BoundedCache
from mmserve.config import VisionConfig
from mmserve.inputs.context import PreprocessContext
from mmserve.inputs.conversation import MediaPart
from mmserve.inputs.file_jobs import FileJobs, file_size
from mmserve.inputs.image_cache import digest_of
from mmserve.inputs.media_parts import SIZE_OPTIONS
from mmserve.inputs.pending_media import PendingMedia
from mmserve.request_errors import RequestError, error_context, excerpt
from mmserve.vision.decode import DecodedImage
from mmserve.vision.preprocess import PreparedImage, Preprocessor

# A page is sized as an image of this many pixels would be, which is A4 at 144 dpi. Its own size
# is no guide, since scanners often write one point for each pixel.
PAGE_PIXELS = 2_000_000

_MAX_ASPECT_RATIO = 200
_RANGE = re.compile(r"\s*([0-9]{1,9})\s*(?:(-)\s*([0-9]{1,9})?\s*)?")
_MAX_RANGES_LENGTH = 4096
_OWN_OPTIONS = ("pages", "filename")
_MAX_MEASURED_PAGES, _MAX_MEASURED_FILES = 2**14, 256


Pages = tuple[tuple[int, tuple[float, float]], ...]  # each one's index, and its size in points


@dataclass(frozen=True)
class Pdf:
    """A PDF whose pages are counted and measured."""

    part: MediaPart
    file: bytes | str
    key: Hashable  # of the file, its page ranges and the cache salt
    pages: Pages


class PdfLoader:
    """It is thread-safe."""

    def __init__(
        self, config: VisionConfig, preprocessor: Preprocessor, jobs: FileJobs, max_pages: int
    ) -> None:
        self._config, self._preprocessor = config, preprocessor
        self._jobs, self._max_pages = jobs, max_pages
        self.measured: BoundedCache[Pages] = BoundedCache(
            _MAX_MEASURED_PAGES, _MAX_MEASURED_FILES, len
        )

    def open(self, part: MediaPart, salt: bytes, ctx: PreprocessContext) -> Pdf:
        with error_context(f"{part.param}:", part.param):
            if not isinstance(file := part.source, bytes | str):
                raise RequestError("file_data must be a PDF's bytes, path or URL")
            for name in part.options:
                if name not in (known := (*_OWN_OPTIONS, *SIZE_OPTIONS)):
                    problem = f"a PDF has no option {excerpt(name)}; these are: {', '.join(known)}"
                    raise RequestError(problem)
            ranges = _page_ranges(part.options.get("pages", "1-"))
            key = "pdf", digest_of(file), type(file), tuple(ranges), salt
            if not (pages := self.measured.get(key)):
                with (
                    self._jobs.slot(file_size(file), ctx),
                    self._jobs.run("pdf_file.probe", file, ranges, self._max_pages, ctx=ctx) as job,
                ):
                    self.measured.put(key, pages := tuple(job))
            return Pdf(part, file, key, pages)

    def inspect(
        self, pdf: Pdf, options: dict[str, Any], salt: bytes, ctx: PreprocessContext
    ) -> PendingMedia:
        """The pages are cached together, as PDFium's own caches may let one affect the next."""
        part, preprocessor, low = pdf.part, self._preprocessor, pdf.part.low_detail
        own = {n: value for n, value in part.options.items() if n not in _OWN_OPTIONS}
        with error_context(f"{part.param}:", part.param):
            options = options | preprocessor.check(own)
            plans = [preprocessor.plan(_pixel_size(size), options, low) for _, size in pdf.pages]
        key = pdf.key, repr(options), low
        if cached := self._jobs.cache.get(key):
            return PendingMedia.of_cached(cached)

        def prepare() -> list[PreparedImage]:
            sizes = [(plan.resize.width, plan.resize.height) for plan in plans]
            pages = [(index, size) for (index, _), size in zip(pdf.pages, sizes, strict=True)]
            with (
                error_context(f"{part.param}:", part.param),
                self._jobs.run("pdf_file.render", pdf.file, pages, ctx=ctx) as images,
            ):
                decoded = (DecodedImage(image, ctx.check_cancelled) for image in images)
                planned = zip(decoded, plans, strict=True)
                return [preprocessor.prepare(image, plan, options, low) for image, plan in planned]

        num_tokens = sum(plan.min_tokens for plan in plans)
        return PendingMedia(
            num_tokens,
            num_tokens * self._config.bytes_per_token,
            lambda: self._jobs.load(key, prepare, file_size(pdf.file), salt, ctx),
            needs_decoder=True,
        )


def _page_ranges(pages: object) -> list[tuple[int, int | None]]:
    """From text such as "1-3,7,10-". None is the last page."""
    text = str(pages) if type(pages) is int else pages
    error = RequestError(f'pages must be like "1-3,7,10-", counted from 1, not {excerpt(pages)}')
    if not isinstance(text, str) or len(text) > _MAX_RANGES_LENGTH:
        raise error
    ranges = []
    for item in text.split(","):
        if not (match := _RANGE.fullmatch(item)):
            raise error
        first = int(match[1])
        last = int(match[3]) if match[3] else None if match[2] else first
        if first < 1 or (last is not None and last < first):
            raise error
        ranges.append((first, last))
    return ranges


def _pixel_size(points: tuple[float, float]) -> tuple[int, int]:
    width, height = points
    if not 0 < max(points) <= _MAX_ASPECT_RATIO * min(points) < math.inf:
        raise RequestError(
            f"a page is {width:g}x{height:g} points, but its aspect ratio may be at most "
            f"{_MAX_ASPECT_RATIO}"
        )
    scale = math.sqrt(PAGE_PIXELS / (width * height))
    return round(width * scale), round(height * scale)
