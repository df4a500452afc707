"""Encodes a benchmark's videos, each tinted so that it misses the server's caches."""

import io
import logging
import mimetypes
import os
import random
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from fractions import Fraction
from itertools import chain
from pathlib import Path

import av
import numpy as np
from av.video.frame import PictureType
from PIL import Image, ImageOps

from mmserve.config import ConfigError
from mmserve.inputs.conversation import MediaPart
from mmserve.inputs.media_parts import JOINED_FRAMES, split_frames

from .pictures import TINT_STRENGTH, Picture, random_tint
from .sources import Source, data_url, is_remote, parse_source, read_source, unchanged_url

logger = logging.getLogger("mmserve")

# Other demuxers, such as a playlist's, would open the files and URLs that the data names.
_DEMUXERS = {"format_whitelist": "mov,matroska"}
# Keyframes are only where the frames ask for one, since they decide what a server's seek costs.
_X264_OPTIONS = {"preset": "veryfast", "x264-params": "keyint=infinite:scenecut=0"}
_PIXEL_FORMAT = "yuv420p"
_KEYFRAME_SECONDS = 2
_LAST_MARGIN = 0.2  # The share of each side that a synthetic video has cropped by its end.


@dataclass(frozen=True)
class Video:
    source: Source
    place: str  # for errors

    def url(self, tint_rng: random.Random | None) -> str:
        """New metadata would not make a video distinct: a cache may be keyed by decoded frames."""
        if tint_rng is None:
            name = self.source.name if isinstance(self.source, Path) else ""
            media_type = mimetypes.guess_type(name)[0] or "video/mp4"
            return unchanged_url(self.source, media_type, self.place)
        try:
            with self._decoded() as (frames, rate):
                return data_url(_encode(_tinted(frames, tint_rng), rate), "video/mp4")
        except (av.FFmpegError, ValueError) as error:  # Damage after the first frame shows here.
            cause = getattr(error, "strerror", error)
            logger.warning("%s: a video is sent as it is, not distinct (%s)", self.place, cause)
            return self.url(None)

    def can_be_tinted(self) -> bool:
        """Decodes only the first frame, since --reuse-images needs no more."""
        try:
            with self._decoded() as (frames, _):
                return next(frames, None) is not None
        except (av.FFmpegError, ValueError, ConfigError):
            return False

    @contextmanager
    def _decoded(self) -> Iterator[tuple[Iterator[av.VideoFrame], Fraction | None]]:
        """Yields the frames and their rate."""
        file = io.BytesIO(read_source(self.source, self.place))
        with av.open(file, "r", options=_DEMUXERS, metadata_errors="ignore") as container:
            if not container.streams.video:
                raise ValueError("it has no video track")
            stream = container.streams.video[0]
            yield container.decode(stream), stream.average_rate


@dataclass(frozen=True)
class FrameList:
    """A video that is given as its frames."""

    frames: tuple[Picture, ...]

    def url(self, tint_rng: random.Random | None) -> str | list[str]:
        """Joins the frames as vLLM takes them. Those at URLs can only be listed."""
        urls = [frame.url(tint_rng) for frame in self.frames]
        if any(map(is_remote, urls)):
            return urls
        return JOINED_FRAMES + ",".join(url.partition(",")[2] for url in urls)


def video_of(part: MediaPart, place: str) -> Video | FrameList | str | list[str]:
    """Returns the URL itself for a video that cannot be tinted, which the server may still take."""
    source = part.source
    if isinstance(source, str) and source.startswith(JOINED_FRAMES):
        source = split_frames(source)
    if isinstance(source, tuple):
        pictures = tuple(Picture(parse_source(str(frame)), place) for frame in source)
        listed = FrameList(pictures)
        return listed.url(None) if any(is_remote(p.source) for p in pictures) else listed
    video = Video(parse_source(str(source)), place)
    if isinstance(video.source, Path) and not os.path.isfile(video.source):
        return str(source)  # a file: URL on the server's machine
    return video if video.can_be_tinted() else video.url(None)


def synthetic_video(photo: Path, seconds: float, size: tuple[int, int], fps: int) -> Video:
    """A slow zoom into a photograph, so that no frame repeats."""
    with Image.open(photo) as file:
        image = ImageOps.fit(file.convert("RGB"), size)
    count, (width, height) = max(1, round(seconds * fps)), size

    def frame_at(index: int) -> av.VideoFrame:
        margin = _LAST_MARGIN * index / count
        box = (width * margin, height * margin, width * (1 - margin), height * (1 - margin))
        frame = _as_frame(image.resize(size, Image.Resampling.BILINEAR, box))
        frame.pts, frame.time_base = index, Fraction(1, fps)
        frame.pict_type = PictureType.NONE if index % (_KEYFRAME_SECONDS * fps) else PictureType.I
        return frame

    return Video(_encode(map(frame_at, range(count)), Fraction(fps)), photo.name)


def _tinted(frames: Iterator[av.VideoFrame], tint_rng: random.Random) -> Iterator[av.VideoFrame]:
    """Blends in YUV, which spares each frame two conversions."""
    tint = None
    for frame in frames:
        if tint is None:
            even_size = (frame.width + frame.width % 2, frame.height + frame.height % 2)
            tint = _as_frame(random_tint(even_size, tint_rng))  # yuv420p has no odd sides
        frame.pict_type = PictureType.I if frame.key_frame else PictureType.NONE
        frame = frame.reformat(tint.width, tint.height, _PIXEL_FORMAT)
        frame.make_writable()  # The decoder predicts later frames from the original.
        for plane, colours in zip(_planes(frame), _planes(tint), strict=True):
            plane[:] = Image.blend(Image.fromarray(plane), Image.fromarray(colours), TINT_STRENGTH)
        yield frame


def _as_frame(image: Image.Image) -> av.VideoFrame:
    return av.VideoFrame.from_ndarray(np.asarray(image), "rgb24").reformat(format=_PIXEL_FORMAT)


def _planes(frame: av.VideoFrame) -> Iterator[np.ndarray]:
    for plane in frame.planes:
        rows = np.frombuffer(memoryview(plane), np.uint8).reshape(plane.height, plane.line_size)
        yield rows[:, : plane.width]


def _encode(frames: Iterator[av.VideoFrame], rate: Fraction | None) -> bytes:
    """Returns H.264 in MP4, which every server decodes, with the frames' times and rotation."""
    if (first := next(frames, None)) is None:
        raise ValueError("it has no frames")
    file = io.BytesIO()
    with av.open(file, "w", format="mp4") as container:
        stream = container.add_stream("libx264", rate, _X264_OPTIONS)
        assert isinstance(stream, av.VideoStream) and first.time_base
        stream.width, stream.height, stream.pix_fmt = first.width, first.height, _PIXEL_FORMAT
        stream.set_display_rotation(first.rotation)
        encoder = stream.codec_context
        encoder.time_base, encoder.color_range = first.time_base, first.color_range
        for frame in chain([first], frames):
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    return file.getvalue()
