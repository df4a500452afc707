"""A video that is sent as a list of images, which the client has already sampled."""

import time
from collections.abc import Generator, Sequence

from PIL import Image

from mmserve.inputs.conversation import MediaPart
from mmserve.inputs.media_parts import JOINED_FRAMES, MAX_FRAMES, split_frames
from mmserve.request_errors import RequestError
from mmserve.vision.decode import DecodedImage, EncodedImage
from mmserve.vision.decode_pool import decoding_too_slow
from mmserve.vision.image_file import Check, image_errors
from mmserve.vision.video import evenly_spaced
from mmserve.vision.video_options import VideoOptions
from mmserve.vision.video_timeline import VideoInfo

Frame = Image.Image | bytes | str


def listed_frames(part: MediaPart) -> list[Frame] | None:
    """None if the part is a video file."""
    source = part.source
    if isinstance(source, str) and source[: len(JOINED_FRAMES)].lower() == JOINED_FRAMES:
        if (count := source.count(",")) > MAX_FRAMES:
            raise RequestError(f"a video may have {MAX_FRAMES:,} frames, not {count:,}")
        return [*split_frames(source)]
    if isinstance(source, tuple | Image.Image):
        return [file.source for file in part.files if isinstance(file.source, Frame)]
    return None


def kept_frames(count: int, options: VideoOptions) -> list[int]:
    """All of them, unless the options ask for fewer."""
    most = min(count, options.num_frames or count, options.max_frames or count)
    return evenly_spaced(count, most)


def source_video(
    size: tuple[int, int], count: int, options: VideoOptions, default_fps: float
) -> tuple[VideoInfo, Sequence[int]]:
    """The video that `count` frames were taken from, and their indices in it."""
    indices: Sequence[int] = options.frames_indices or range(count)
    if len(indices) != count:
        raise RequestError(f"frames_indices has {len(indices)} entries for {count} frames")
    fps, seconds = options.source_fps, options.duration
    by_duration = round(seconds * fps) if seconds and fps else 0
    total = options.total_num_frames or max(by_duration, indices[-1] + 1)
    if not options.frames_indices:
        indices = evenly_spaced(total, count)
    if indices[-1] >= total:
        raise RequestError(f"frames_indices goes past total_num_frames, which is {total}")
    return VideoInfo(size, total, fps or (total / seconds if seconds else default_fps)), indices


def decode_frames(
    frames: Sequence[Frame], places: Sequence[int], max_pixels: int, timeout: float, check: Check
) -> Generator[DecodedImage, None, None]:
    start = time.thread_time()
    for place in places:
        if time.thread_time() - start > timeout:
            raise decoding_too_slow(timeout)
        with image_errors(f"frame {place + 1} of {len(frames)}", max_pixels):
            image = EncodedImage(frames[place], max_pixels, check=check).decode()
        yield image
