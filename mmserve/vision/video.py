"""What a video preprocessor does."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from mmserve.request import MediaSpan
from mmserve.vision.decode import DecodedImage
from mmserve.vision.preprocess import PreparedImage
from mmserve.vision.resize import Resize
from mmserve.vision.video_options import VideoOptions
from mmserve.vision.video_timeline import VideoInfo


@dataclass(frozen=True)
class VideoPlan:
    """What follows from a video's header, before it is decoded."""

    info: VideoInfo
    indices: Sequence[int]  # of the frames that are kept
    resize: Resize
    num_tokens: int  # in its spans
    num_bytes: int  # of their pixels


class VideoPreprocessor(Protocol):
    """Errors are RequestErrors with no `param`, as a Preprocessor's are."""

    default_fps: float

    def sample(self, info: VideoInfo, options: VideoOptions) -> Sequence[int]:
        """The ascending indices of the frames to keep."""

    def plan(
        self, info: VideoInfo, indices: Sequence[int], options: VideoOptions, low: bool
    ) -> VideoPlan:
        """`low` is OpenAI's low detail."""

    def markup(self, plan: VideoPlan) -> PreparedImage:
        """What stands for the video in the prompt, without its spans."""

    def spans(self, plan: VideoPlan, frames: Iterator[DecodedImage]) -> Iterator[MediaSpan]:
        """Takes one frame at a time, so that only resized ones stay in memory."""


def evenly_spaced(total: int, count: int) -> list[int]:
    """`count` indices into `total` frames, from the first to the last."""
    return [int(index) for index in np.linspace(0, total - 1, count).round()]
