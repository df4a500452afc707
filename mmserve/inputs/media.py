"""Checks a request's images, videos and PDFs against the limits, and loads them in order."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from mmserve.config import ConfigError, EngineOptions, ModelConfig
from mmserve.inputs.context import PreprocessContext
from mmserve.inputs.conversation import Conversation, MediaPart
from mmserve.inputs.file_jobs import FileJobs
from mmserve.inputs.image_cache import ImageCache, digest_of
from mmserve.inputs.image_loader import ImageLoader
from mmserve.inputs.pdf_loader import Pdf, PdfLoader
from mmserve.inputs.pending_media import PendingMedia, without_pixels
from mmserve.inputs.video_loader import VideoLoader
from mmserve.models.registry import vision_family
from mmserve.request_errors import RequestError, context_exceeded, error_context, excerpt
from mmserve.vision.image_file import image_errors, is_tiff, read_file, tiff_pages
from mmserve.vision.preprocess import PreparedImage
from mmserve.vision.video_options import VideoOptions, without_video_options


@dataclass(frozen=True)
class RequestMedia:
    """A request's media, counted and not yet decoded."""

    conversation: Conversation  # with an image part for each page of a TIFF or a PDF
    files: Sequence[MediaPart | Pdf]
    image_options: dict[str, Any]
    video_options: VideoOptions
    salt: bytes  # A digest of cache_salt, or empty.


class MediaLoader:
    """It is thread-safe."""

    def __init__(self, config: ModelConfig, options: EngineOptions) -> None:
        assert config.vision
        self._options, defaults = options, options.mm_processor_kwargs or {}
        try:
            self._video_options = VideoOptions().with_processor_kwargs(defaults)
            family = vision_family(config)
            self.preprocessor = family.load_preprocessor(config, without_video_options(defaults))
        except RequestError as error:
            raise ConfigError(f"mm_processor_kwargs: {error}") from error
        except (OSError, ValueError, KeyError) as error:
            raise ConfigError(f"cannot load the model's image processor: {error}") from error
        vision, preprocessor = config.vision, self.preprocessor
        self._cache, self._jobs = ImageCache(), FileJobs(options.decode_timeout)
        self._images = ImageLoader(vision, preprocessor, self._cache, options.max_image_pixels)
        self._pdfs = PdfLoader(vision, preprocessor, self._jobs, options.max_pdf_pages)
        self._videos = VideoLoader(config, preprocessor, self._jobs, options)

    def open(
        self,
        conversation: Conversation,
        mm_processor_kwargs: Mapping[str, Any] | None,
        video_fields: Mapping[str, object],
        cache_salt: str,
        ctx: PreprocessContext,
    ) -> RequestMedia:
        """`video_fields` are the request's other fields with video options, by their names."""
        if not isinstance(cache_salt, str):
            raise RequestError("cache_salt must be a string", "cache_salt")
        salt = digest_of(cache_salt) if cache_salt else b""
        kwargs = {} if mm_processor_kwargs is None else mm_processor_kwargs
        with error_context("mm_processor_kwargs:", "mm_processor_kwargs"):
            image_options = self.preprocessor.check(without_video_options(kwargs))
            video_options = self._video_options.with_processor_kwargs(kwargs)
        videos = [part for part in conversation.media if part.modality == "video"]
        _check_count(len(videos), self._options.max_videos, "videos")
        for name, options in video_fields.items():
            if videos and options is not None:
                with error_context(f"{name}:", name):
                    video_options = video_options.overridden(options)

        count, files = len(conversation.media) - len(videos), list[MediaPart | Pdf]()
        _check_count(count, self._options.max_images, "images")

        def split(part: MediaPart) -> list[MediaPart]:
            nonlocal count
            if part.modality == "pdf":
                files.append(pdf := self._pdfs.open(part, salt, ctx))
                pages = [replace(part, modality="image")] * len(pdf.pages)
            else:
                files.extend(pages := self._tiff_pages(part, ctx))
            count += len(pages) - 1
            note = ", counting each page of a TIFF or a PDF"
            _check_count(count, self._options.max_images, "images", note)
            return pages

        return RequestMedia(
            conversation.expand_media(split), files, image_options, video_options, salt
        )

    def _tiff_pages(self, part: MediaPart, ctx: PreprocessContext) -> list[MediaPart]:
        if part.modality != "image" or not isinstance(part.source, bytes | str):
            return [part]
        with image_errors(part.param, self._options.max_image_pixels):
            if not is_tiff(part.source):
                return [part]
            data = read_file(part.source, ctx.check_cancelled)
            frames = tiff_pages(data, ctx.check_cancelled)
            return [replace(part, source=data, frame=frame) for frame in frames]

    def load(
        self,
        media: RequestMedia,
        num_text_tokens: int,
        max_prompt_tokens: int | None,
        ctx: PreprocessContext,
    ) -> Iterator[PreparedImage]:
        """Reads all headers first, to refuse a prompt that cannot fit before any decoding."""
        salt = media.salt
        min_tokens, advice = num_text_tokens, ""

        def check_length() -> None:
            if max_prompt_tokens is not None and min_tokens > max_prompt_tokens:
                problem = f"the prompt has at least {min_tokens} tokens{advice}"
                raise context_exceeded(max_prompt_tokens, problem, "messages")

        inspected: list[PendingMedia] = []
        digests: dict[int, bytes] = {}
        for file in media.files:
            ctx.check_cancelled()
            check_length()
            if isinstance(file, Pdf):
                advice = "; choose fewer of the PDF's pages"
                pending = self._pdfs.inspect(file, media.image_options, salt, ctx)
            elif file.modality == "video":
                advice = "; a video takes fewer with a lower num_frames or a smaller size"
                pending = self._videos.inspect(file, media.video_options, salt, ctx)
            else:
                pending = self._images.inspect(file, media.image_options, salt, digests, ctx)
            inspected.append(pending)
            min_tokens += pending.num_tokens
        check_length()
        is_slow = any(pending.needs_decoder for pending in inspected)
        num_bytes = sum(pending.num_bytes for pending in inspected)
        ctx.reserve_pixels(num_bytes, self._jobs.pixel_budget if is_slow else None)
        for pending in inspected:
            check_length()
            loaded = pending.load()
            min_tokens += sum(one.num_tokens for one in loaded) - pending.num_tokens
            yield from loaded if ctx.needs_pixels else map(_without_pixels, loaded)

    def clear_caches(self) -> None:
        self._cache.clear()
        self._jobs.cache.clear()
        self._pdfs.measured.clear()

    def close(self) -> None:
        self._jobs.close()


def video_io_options(media_io_kwargs: object) -> object:
    """vLLM's field has options for each modality, and only a video's are supported."""
    options = {} if media_io_kwargs is None else media_io_kwargs
    if not isinstance(options, Mapping) or any(options[n] for n in options if n != "video"):
        problem = f'takes only {{"video": {{...}}}}, not {excerpt(options)}'
        raise RequestError(f"media_io_kwargs {problem}", "media_io_kwargs", "unsupported_parameter")
    return options.get("video")


def _check_count(count: int, most: int, noun: str, note: str = "") -> None:
    if count > most:
        message = f"messages take at most {most} {noun} (max_{noun}), not {count}{note}"
        raise RequestError(message, "messages")


def _without_pixels(image: PreparedImage) -> PreparedImage:
    return replace(image, spans=list(map(without_pixels, image.spans)))
