"""Reads a client's video with PyAV. It runs only in a DecodePool's process."""

import os
import struct
from array import array
from bisect import bisect_right
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from fractions import Fraction
from itertools import chain
from typing import IO

import av
import av.filter
import av.logging
import numpy as np
from av.container import InputContainer
from av.video.frame import PictureType
from PIL import Image

from mmserve.request import RequestError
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


def probe(file: IO[bytes], limits: VideoLimits) -> Iterator[VideoInfo]:
    """Reads every packet, since headers miscount, and decodes one frame for its orientation."""
    video = _Video(file, limits)
    (first,) = video.frames([0])
    yield VideoInfo((first.width, first.height), video.timeline.num_frames, video.timeline.fps)


def decode(file: IO[bytes], limits: VideoLimits, indices: Sequence[int]) -> Iterator[Image.Image]:
    """Upright RGB frames, for ascending indices into what `probe` described."""
    video = _Video(file, limits)
    for frame in video.frames([video.timeline.stored_frame(index) for index in indices]):
        yield frame.to_image(threads=1)  # type: ignore[no-untyped-call]


class _Video:
    """Frames are numbered in the order they are shown, and packets in the order they are stored."""

    def __init__(self, file: IO[bytes], limits: VideoLimits) -> None:
        self._file, self._limits = file, limits
        self._format = _container_format(file)
        # This bounds a stream that is larger than its header says. FFmpeg counts its padding too.
        self._max_buffer_pixels = str(min(2 * limits.max_pixels + 2**20, 2**31 - 1))
        times, packet_numbers = array("d"), array("q")  # for each frame that is shown
        keyframes: list[tuple[float, int]] = []  # each one's time and packet number
        last = (-np.inf, 0.0)  # the last frame's time and duration
        with _refuse_matroska_errors(), self._open() as (container, stream):
            self._check_header(container, stream)
            stated_fps, unit = float(stream.average_rate or 0), float(stream.time_base or 0)
            for number, packet in enumerate(_packets(container, stream)):
                time = unit * ((packet.dts or 0) if packet.pts is None else packet.pts)
                if packet.is_keyframe:
                    keyframes.append((time, number))
                # An edit list discards packets, and a player skips those before the first keyframe.
                if not packet.is_discard and keyframes and time >= keyframes[0][0]:
                    times.append(time)
                    packet_numbers.append(number)
                    last = max(last, (time, unit * (packet.duration or 0)))
                    limits.check_seconds(time - times[0])
        if not times:
            raise _damaged("it has no frames")
        order = np.argsort(times, kind="stable")
        self.timeline = Timeline(array("d", sorted(times)), last[1], stated_fps)
        limits.check_seconds(self.timeline.num_frames / self.timeline.fps)
        self._packet_of = np.asarray(packet_numbers)[order]  # by frame
        self._frame_of = np.full(number + 1, -1)  # by packet; -1 if it is not shown
        self._frame_of[self._packet_of] = np.arange(len(order))
        self._is_stored_in_order = bool((np.diff(order) > 0).all())
        self._first_keyframe = keyframes[0][1]
        self._keyframes = [number for _, number in keyframes if self._frame_of[number] >= 0]

    def frames(self, numbers: Sequence[int]) -> Iterator[av.VideoFrame]:
        wanted = deque(numbers)
        # Some streams mark keyframes that decoding cannot start from. They are decoded whole.
        with suppress(av.FFmpegError, RequestError):
            yield from self._decode(wanted, skips=True)
        if wanted:
            yield from self._decode(wanted, skips=False)

    def _decode(self, wanted: deque[int], skips: bool) -> Iterator[av.VideoFrame]:
        """Removes each frame from `wanted` as it is yielded."""
        for frame in self._decoded_frames(wanted, skips):
            if frame.is_corrupt:
                raise _damaged("a frame cannot be decoded")
            self._limits.check_size(frame.width, frame.height)
            # A VP8 packet may hold no frame of its own, and then the next frame stands for it.
            while wanted[0] <= (frame.pts or 0):
                yield _upright(frame)
                wanted.popleft()
                if not wanted:
                    return
        raise _damaged("frames are missing")

    def _decoded_frames(self, wanted: deque[int], skips: bool) -> Iterator[av.VideoFrame]:
        """Each has its number as `pts`. With `skips`, groups with no wanted frame are left out."""
        with self._open() as (container, stream):
            codec = stream.codec_context
            codec.thread_count, codec.options = 1, {"max_pixels": self._max_buffer_pixels}
            # H.264's decoder marks damaged frames, and would "explode" on some that play well.
            if codec.name != "h264":
                codec.options["err_detect"] = "explode"
            start = expected = 0  # the frame that decoding started from, and the next one
            for number, packet in enumerate(chain(_packets(container, stream), [None])):
                if packet is not None:
                    packet.pts = int(self._frame_of[number])
                    if skips and number < (keyframe := self._keyframe_before(wanted[0])):
                        start = expected = int(self._frame_of[keyframe])
                        continue
                    # These refer to frames that are not in the file, or that were skipped.
                    if number < self._first_keyframe or 0 <= packet.pts < start:
                        continue
                    if start and packet.pts == start:
                        codec.flush_buffers()
                for frame in codec.decode(packet):
                    if frame.pts is None or frame.pts < 0:
                        continue
                    if start and expected == start and frame.pict_type != PictureType.I:
                        raise _damaged("a keyframe is missing")
                    if codec.has_b_frames and self._is_stored_in_order:  # Its times are wrong.
                        frame.pts = expected
                    if frame.pts != expected and codec.name in ("h264", "hevc"):
                        raise _damaged("frames are missing")
                    expected = frame.pts + 1
                    yield frame

    def _keyframe_before(self, frame: int) -> int:
        """The number of the packet that decoding must start from."""
        count = bisect_right(self._keyframes, frame, key=lambda number: self._frame_of[number])
        return self._keyframes[count - 1] if count else 0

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


def _upright(frame: av.VideoFrame) -> av.VideoFrame:
    """It is turned before it becomes RGB, since rows and columns of chroma are scaled unlike."""
    if not (matrix := frame.side_data.get("DISPLAYMATRIX")):
        return frame
    a, b, _, c, d = struct.unpack_from("5i", matrix)
    nearest = (a, 0, 0, d) if abs(a) >= abs(b) else (0, b, c, 0)  # at a right angle
    if not (steps := _CORRECTIONS.get(tuple(np.sign(nearest).tolist()))):
        return frame
    graph = av.filter.Graph()
    graph.threads = 1
    source = graph.add_buffer(None, frame.width, frame.height, frame.format, time_base=Fraction(1))
    graph.link_nodes(source, *(graph.add(*step) for step in steps), graph.add("buffersink"))
    graph.vpush(frame)
    return graph.vpull()


def _damaged(cause: str) -> RequestError:
    return RequestError(f"the file is damaged or cut short ({cause})")
