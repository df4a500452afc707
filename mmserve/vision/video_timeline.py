"""When a video's frames are shown, and the constant rate at which the models count them."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass

from mmserve.request_errors import RequestError

_RESAMPLED_FPS = 30.0


@dataclass(frozen=True)
class VideoInfo:
    """A video at a constant rate: frame i is shown at i / fps."""

    size: tuple[int, int]  # upright width and height
    num_frames: int
    fps: float

    @property
    def seconds(self) -> float:
        return self.num_frames / self.fps


@dataclass(frozen=True)
class VideoLimits:
    max_seconds: float
    max_pixels: int  # in one frame

    def check_size(self, width: int, height: int) -> None:
        if width * height > self.max_pixels:
            raise RequestError(
                f"the video is {width}x{height}, but a frame may have {self.max_pixels:,} pixels "
                "(max_video_pixels)"
            )

    def check_seconds(self, seconds: float) -> None:
        if round(seconds, 3) > (most := self.max_seconds):
            raise RequestError(f"the video is over {most:g} seconds long (max_video_seconds)")


class Timeline:
    """The models' rules assume a constant rate, so a variable one is resampled to that.

    Otherwise they would sample a busy stretch more densely, and state the wrong times.
    """

    def __init__(self, starts: Sequence[float], last_duration: float, stated_fps: float) -> None:
        """`starts` are sorted seconds. The other two are 0 where the file does not state them."""
        self._starts, count = starts, len(starts)
        span = starts[-1] - starts[0]
        if not last_duration:
            last_duration = span / (count - 1) if span else 1 / (stated_fps or _RESAMPLED_FPS)
        seconds = span + last_duration
        self.num_frames, average = count, round(count / seconds, 9)
        # The stated rate comes first, because a container may round times to milliseconds.
        constant = (fps for fps in (stated_fps, average) if fps and self._has_rate(fps, seconds))
        self.fps = next(constant, 0.0)
        if not self.fps:
            self.fps = max(average, _RESAMPLED_FPS)
            self.num_frames = round(seconds * self.fps)

    def _has_rate(self, fps: float, seconds: float) -> bool:
        first = self._starts[0]
        on_time = (abs((start - first) * fps - i) < 0.5 for i, start in enumerate(self._starts))
        return abs(seconds * fps - len(self._starts)) <= 1 and all(on_time)

    def stored_frame(self, index: int) -> int:
        """The one that is on the screen halfway through frame `index` of the constant rate."""
        return bisect_right(self._starts, self._starts[0] + (index + 0.5) / self.fps) - 1
