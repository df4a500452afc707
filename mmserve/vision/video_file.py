"""Reads a client's video with PyAV. It runs only in a DecodePool's process."""

import os
import struct
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from fractions import Fraction
from typing import IO

import av
import av.filter
import av.logging
import numpy as np
from av.container import InputContainer
from av.video.frame import PictureType
from PIL import Image

from mmserve.request_errors import RequestError
from mmserve.vision.frame_index import FrameIndex
from mmserve.vision.video_timeline import Timeline, VideoInfo, VideoLimits

# By FFmpeg's name for the decoder. The others are little used, and so little tested.
CODECS = {
    "h264": "H.264",
    "hevc": "HEVC",
    "vp8": "VP8",
    "vp9": "VP9",
    "libdav1d": "AV1",
    "mpeg4": "MPEG-4 Part 2",
    "prores": "ProRes",
    "mjpeg": "Motion JPEG",
    "ffv1": "FFV1",
}
_MATROSKA_MAGIC = b"\x1a\x45\xdf\xa3"
_FIRST_BOXES = (b"ftyp", b"moov", b"mdat", b"free", b"skip", b"wide", b"pnot")
_IMAGE_BRANDS = (b"heic", b"heix", b"mif1", b"avif")
# The filters that make a frame upright, by the signs of its display matrix's a, b, c and d.
_CORRECTIONS = {
    (0, 1, -1, 0): [("transpose", "clock")],
    (0, -1, 1, 0): [("transpose", "cclock")],
    (0, 1, 1, 0): [("transpose", "cclock_flip")],
    (0, -1, -1, 0): [("transpose", "clock_flip")],
    (-1, 0, 0, 1): [("hflip", "")],
    (1, 0, 0, -1): [("vflip", "")],
    (-1, 0, 0, -1): [("hflip", ""), ("vflip", "")],
}

_NumberedPacket = tuple[int, "av.Packet[av.VideoStream] | None"]


def probe(file: IO[bytes], limits: VideoLimits) -> Iterator[VideoInfo]:
    """Reads every packet, since headers miscount, and decodes one frame for its orientation."""
    video = _Video(file, limits)
    first = next(video.frames([0]))
    size = _to_image(first, _corrections(first)).size
    yield VideoInfo(size, video.timeline.num_frames, video.timeline.fps)


def decode(file: IO[bytes], limits: VideoLimits, indices: Sequence[int]) -> Iterator[Image.Image]:
    """Upright RGB frames, for ascending indices into what `probe` described."""
    video = _Video(file, limits)
    frames = video.frames([0, *map(video.timeline.stored_frame, indices)])
    corrections = _corrections(next(frames))  # Some files state them only for the first frame.
    for frame in frames:
        yield _to_image(frame, corrections)


class _Video:
    """A packet is given its frame's number as `pts`, which the decoder copies to that frame."""

    def __init__(self, file: IO[bytes], limits: VideoLimits) -> None:
        self._file, self._limits = file, limits
        self._format = _container_format(file)
        # This bounds a stream that is larger than its header says. FFmpeg counts its padding too.
        self._max_buffer_pixels = str(min(2 * limits.max_pixels + 2**20, 2**31 - 1))
        self._index = index = FrameIndex()
        with _refuse_matroska_errors(), self._open() as (container, stream):
            self._check_header(container, stream)
            stated_fps, unit = float(stream.average_rate or 0), float(stream.time_base or 0)
            has_b_frames = stream.codec_context.has_b_frames
            for packet in _packets(container, stream):
                time = unit * ((packet.dts or 0) if packet.pts is None else packet.pts)
                index.add(
                    time, unit * (packet.duration or 0), packet.is_keyframe, packet.is_discard
                )
                if index.times:
                    limits.check_seconds(index.times[-1] - index.times[0])
        if not index.times:
            raise _damaged("it has no frames")
        index.finish()
        # A copy from AVI or from a raw stream has its B-frames' times in the order of storage.
        self._has_true_times = not (has_b_frames and index.is_stored_in_order)
        self.timeline = Timeline(sorted(index.times), index.last_duration, stated_fps)
        limits.check_seconds(self.timeline.num_frames / self.timeline.fps)

    def frames(self, numbers: Sequence[int]) -> Iterator[av.VideoFrame]:
        """Skipping relies on the file's times and keyframes. If they mislead, all is decoded."""
        wanted = deque(numbers)
        if self._has_true_times:
            with suppress(av.FFmpegError, RequestError):
                for number, frame in self._decode_skipping(wanted):
                    yield from self._if_wanted(number, frame, wanted)
                    if not wanted:
                        return
        for number, frame in self._decode_all():
            yield from self._if_wanted(number, frame, wanted)

    def _if_wanted(
        self, number: int, frame: av.VideoFrame, wanted: deque[int]
    ) -> Iterator[av.VideoFrame]:
        """A frame also stands for any wanted ones before it that the decoder had no picture for."""
        if frame.is_corrupt:
            raise _damaged("a frame cannot be decoded")
        self._limits.check_size(frame.width, frame.height)
        while wanted and wanted[0] <= number:
            yield frame
            wanted.popleft()

    def _decode_skipping(self, wanted: deque[int]) -> Iterator[tuple[int, av.VideoFrame]]:
        """Goes on to the keyframe before the next wanted frame whenever it can."""
        index, start, expected, has_skipped = self._index, 0, 0, False
        with self._open_decoder() as (codec, packets):
            for number, packet in packets:
                if packet is not None:
                    if number < (keyframe := index.keyframe_before(wanted[0])):
                        if not has_skipped:
                            codec.flush_buffers()
                        start = expected = index.frame_in(keyframe)
                        has_skipped = True
                        continue
                    if 0 <= index.frame_in(number) < start:  # It needs the skipped group.
                        continue
                for frame in _shown(codec.decode(packet)):
                    if frame.pts != expected or (has_skipped and frame.pict_type != PictureType.I):
                        raise _damaged("its frames are out of order")
                    yield expected, frame
                    expected, has_skipped = expected + 1, False

    def _decode_all(self) -> Iterator[tuple[int, av.VideoFrame]]:
        """Numbers the frames as they come out, which is what transformers does."""
        index, count = self._index, 0
        with self._open_decoder() as (codec, packets):
            for number, packet in packets:
                with suppress(av.FFmpegError) if index.is_leading(number) else nullcontext():
                    for frame in _shown(codec.decode(packet)):
                        yield count, frame
                        count += 1
            # In VP8 and MPEG-4 Part 2, a packet may hold no frame of its own.
            may_lack = len(index.times) if codec.name in ("vp8", "mpeg4") else index.num_leading
        if not count or len(index.times) - count > may_lack:
            raise _damaged("frames are missing")
        yield len(index.times), frame

    @contextmanager
    def _open_decoder(self) -> Iterator[tuple[av.VideoCodecContext, Iterator[_NumberedPacket]]]:
        """Gives the packets from the first keyframe on, and then None, which ends decoding."""

        def packets() -> Iterator[_NumberedPacket]:
            for number, packet in enumerate(_packets(container, stream)):
                if number >= self._index.first_keyframe:
                    packet.pts = self._index.frame_in(number)
                    yield number, packet
            yield number, None

        with self._open() as (container, stream):
            codec = stream.codec_context
            codec.thread_count, codec.options = 1, {"max_pixels": self._max_buffer_pixels}
            # H.264's decoder marks damaged frames, and would "explode" on some that play well.
            if codec.name != "h264":
                codec.options["err_detect"] = "explode"
            yield codec, packets()

    @contextmanager
    def _open(self) -> Iterator[tuple[InputContainer, av.VideoStream]]:
        """The format is named and no protocol is allowed, so FFmpeg can open nothing else."""
        self._file.seek(0)
        options = {
            "protocol_whitelist": "none",
            "codec_whitelist": ",".join(CODECS),
            "max_pixels": self._max_buffer_pixels,
        }
        with av.open(self._file, "r", self._format, options, metadata_errors="ignore") as container:
            stream = container.streams.best("video")
            is_cover = stream and stream.disposition & av.stream.Disposition.attached_pic
            if is_cover or not isinstance(stream, av.VideoStream):
                raise RequestError("the file has no video track")
            yield container, stream

    def _check_header(self, container: InputContainer, stream: av.VideoStream) -> None:
        name = stream.codec_context.name if stream.codec_context else "unknown"
        if name not in CODECS:
            raise RequestError(f"the video's codec is {name}; send {', '.join(CODECS.values())}")
        self._limits.check_size(stream.width, stream.height)
        ends = (e.pos + e.size for track in container.streams for e in track.index_entries)
        if max(ends, default=0) > os.fstat(self._file.fileno()).st_size:
            raise _damaged("its index goes past its end")


def _container_format(file: IO[bytes]) -> str:
    file.seek(0)
    start = file.read(12)
    if start.startswith(_MATROSKA_MAGIC):
        return "matroska"
    if start[4:8] in _FIRST_BOXES and start[8:12] not in _IMAGE_BRANDS:
        return "mov"
    raise RequestError(
        "the data is not an MP4, MOV, WebM or MKV video" if start else "the video is empty"
    )


@contextmanager
def _refuse_matroska_errors() -> Iterator[None]:
    """FFmpeg skips a damaged or missing part of a Matroska file, and says so only in its log."""
    av.logging.set_level(av.logging.ERROR)
    with av.logging.Capture() as log:
        yield
    av.logging.set_level(None)
    if any(source.startswith("matroska") for _, source, _ in log):
        raise _damaged("a part of it cannot be read")


def _packets(
    container: InputContainer, stream: av.VideoStream
) -> Iterator["av.Packet[av.VideoStream]"]:
    for packet in container.demux(stream):
        if packet.is_corrupt:
            raise _damaged("a frame is incomplete")
        if packet.size:
            yield packet


def _shown(frames: list[av.VideoFrame]) -> list[av.VideoFrame]:
    return [frame for frame in frames if frame.pts is not None and frame.pts >= 0]


def _corrections(frame: av.VideoFrame) -> list[tuple[str, str]]:
    if not (matrix := frame.side_data.get("DISPLAYMATRIX")):
        return []
    a, b, _, c, d = struct.unpack_from("5i", matrix)
    nearest = (a, 0, 0, d) if abs(a) >= abs(b) else (0, b, c, 0)  # at a right angle
    return _CORRECTIONS.get(tuple(np.sign(nearest).tolist()), [])


def _to_image(frame: av.VideoFrame, corrections: list[tuple[str, str]]) -> Image.Image:
    """It is turned first, because conversion to RGB treats rows and columns differently."""
    if corrections:
        graph = av.filter.Graph()
        graph.threads = 1
        size = frame.width, frame.height
        source = graph.add_buffer(None, *size, frame.format, time_base=Fraction(1))
        filters = [graph.add(*correction) for correction in corrections]
        graph.link_nodes(source, *filters, graph.add("buffersink"))
        graph.vpush(frame)
        frame = graph.vpull()
    try:
        image: Image.Image = frame.to_image(threads=1)  # type: ignore[no-untyped-call]
    except av.FFmpegError as error:
        raise RequestError("the video's colour space cannot be converted to RGB") from error
    return image


def _damaged(cause: str) -> RequestError:
    return RequestError(f"the file is damaged or cut short ({cause})")
