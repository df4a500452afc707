"""Reads a video's header, chooses its frames, and later decodes them."""

from collections.abc import Generator, Hashable, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cached_property, partial

from PIL import Image

from mmserve.config import EngineOptions, ModelConfig
from mmserve.inputs import frame_list
from mmserve.inputs.context import PreprocessContext
from mmserve.inputs.conversation import MediaPart
from mmserve.inputs.file_jobs import File, FileJobs, file_size
from mmserve.inputs.image_cache import digest_of
from mmserve.inputs.media_parts import MAX_FRAMES
from mmserve.inputs.pending_media import PendingMedia, without_pixels
from mmserve.models.registry import vision_family
from mmserve.request_errors import RequestError, error_context
from mmserve.vision.decode import DecodedImage
from mmserve.vision.preprocess import PreparedImage, Preprocessor
from mmserve.vision.video import VideoPreprocessor
from mmserve.vision.video_options import VideoOptions
from mmserve.vision.video_timeline import VideoInfo, VideoLimits


@dataclass(frozen=True)
class _Sample:
    info: VideoInfo
    indices: Sequence[int]
    frames: Generator[DecodedImage, None, None]  # Nothing is decoded until it is read.


class VideoLoader:
    """It is thread-safe."""

    def __init__(
        self, config: ModelConfig, images: Preprocessor, jobs: FileJobs, options: EngineOptions
    ) -> None:
        self._config, self._images, self._jobs = config, images, jobs
        self._max_bytes, self._timeout = options.max_video_bytes, options.decode_timeout
        self._limits = VideoLimits(options.max_video_seconds, options.max_video_pixels)

    @cached_property
    def _preprocessor(self) -> VideoPreprocessor:
        """It loads with the first video, so that a fault in its settings does not stop images."""
        try:
            family = vision_family(self._config)
            preprocessor = family.load_video_preprocessor(self._config, self._images)
        except (OSError, ValueError, KeyError) as error:
            raise RequestError(f"the model's video processor cannot load: {error}") from error
        if preprocessor is None:
            raise RequestError("this model takes no video; send some frames as images")
        return preprocessor

    def inspect(
        self, part: MediaPart, options: VideoOptions, salt: bytes, ctx: PreprocessContext
    ) -> PendingMedia:
        with error_context(f"{part.param}:", part.param):
            preprocessor, options = self._preprocessor, options.overridden(part.options)
            frames = frame_list.listed_frames(part)
            sources = [file.source for file in part.files]
            files = [source for source in sources if isinstance(source, File)]
            if (size := sum(map(file_size, files))) > self._max_bytes:
                raise RequestError(
                    f"the video has {size:,} bytes, but may have {self._max_bytes:,} "
                    "(max_video_bytes)"
                )
            key: Hashable | None = None
            if not any(isinstance(source, Image.Image) for source in sources):  # They are mutable.
                digests = tuple((digest_of(file), isinstance(file, str)) for file in files)
                key = "video", digests, frames is None, repr(options), part.low_detail, salt
            if cached := self._jobs.cache.get(key):
                return PendingMedia.of_cached(cached)
            with self._jobs.slot(size, ctx):
                sample = (
                    self._sample_list(frames, options, ctx)
                    if frames
                    else self._sample_file(files[0], options, ctx)
                )
            plan = preprocessor.plan(sample.info, sample.indices, options, part.low_detail)

        def prepare() -> list[PreparedImage]:
            with error_context(f"{part.param}:", part.param), closing(sample.frames):
                spans = preprocessor.spans(plan, sample.frames)
                kept = list(spans if ctx.needs_pixels else map(without_pixels, spans))
            return [replace(preprocessor.markup(plan), spans=kept)]

        key = key if ctx.needs_pixels else None
        load = partial(self._jobs.load, key, prepare, size, salt, ctx)
        return PendingMedia(plan.num_tokens, plan.num_bytes, load, needs_decoder=True)

    def _sample_file(self, file: File, options: VideoOptions, ctx: PreprocessContext) -> _Sample:
        if options.frames_indices or options.total_num_frames or options.duration:
            raise RequestError(
                "frames_indices, total_num_frames and duration are for a list of frames"
            )
        with self._jobs.run("video_file.probe", file, self._limits, ctx=ctx) as results:
            (info,) = results
        indices: Sequence[int] = range(info.num_frames)
        if options.do_sample_frames or options.fps or options.num_frames:
            indices = self._preprocessor.sample(info, options)
        elif options.max_frames:
            indices = frame_list.kept_frames(info.num_frames, options)
        if len(indices) > MAX_FRAMES:
            raise RequestError(f"a video may give {MAX_FRAMES:,} frames, not {len(indices):,}")

        def frames() -> Generator[DecodedImage, None, None]:
            with self._jobs.run("video_file.decode", file, self._limits, indices, ctx=ctx) as job:
                yield from (DecodedImage(image, ctx.check_cancelled) for image in job)

        return _Sample(info, indices, frames())

    def _sample_list(
        self, frames: list[frame_list.Frame], options: VideoOptions, ctx: PreprocessContext
    ) -> _Sample:
        def decoded(places: Sequence[int]) -> Generator[DecodedImage, None, None]:
            limits = self._limits.max_pixels, self._timeout
            return frame_list.decode_frames(frames, places, *limits, ctx.check_cancelled)

        size, fps = next(decoded([0])).size, self._preprocessor.default_fps
        info, indices = frame_list.source_video(size, len(frames), options, fps)
        self._limits.check_seconds(info.seconds)
        places = frame_list.kept_frames(len(frames), options)
        return _Sample(info, [indices[place] for place in places], decoded(places))
