"""Prepares a video as Qwen's processors do: each pair of frames is one span."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np
import torch

from mmserve.config import VisionConfig
from mmserve.request import MediaSpan
from mmserve.vision.decode import DecodedImage
from mmserve.vision.native_resolution import NativeResolutionPreprocessor
from mmserve.vision.preprocess import PreparedImage, frames_span
from mmserve.vision.resize import Resize, resample_filter, resize
from mmserve.vision.video import VideoPlan, evenly_spaced
from mmserve.vision.video_options import VideoOptions
from mmserve.vision.video_timeline import VideoInfo

_PAD, _START, _END = "<|video_pad|>", "<|vision_start|>", "<|vision_end|>"
_DEFAULT_FPS = 2.0  # Qwen's own code has this, where transformers would keep every frame.


class FramePairs:
    """Qwen2-VL's and 2.5-VL's rules: a size for each frame, and time in M-RoPE."""

    def __init__(
        self, config: VisionConfig, processor: Any, images: NativeResolutionPreprocessor
    ) -> None:
        """transformers' video processor gives the settings, and `images` bounds a frame's size."""
        self._config, self._processor, self._images = config, processor, images
        self._pair = config.temporal_patch_size
        self._token_side = config.patch_size * config.merge_size
        self._filter = resample_filter(processor.resample)
        self.default_fps = float(processor.fps or _DEFAULT_FPS)

    def sample(self, info: VideoInfo, options: VideoOptions) -> Sequence[int]:
        pair, count = self._pair, self._count(info, options)
        if options.num_frames and not options.fps:
            most = min(info.num_frames, options.max_frames or info.num_frames)
            count = min(round(count / pair) * pair, most)
        count = count // pair * pair or 1
        # As in transformers. Its rounding, which is alike on all x86 builds, can move an index by
        # one, or add one past the end.
        spaced = torch.arange(0, info.num_frames, info.num_frames / count)
        return [int(index) for index in spaced[:count].tolist()]

    def _count(self, info: VideoInfo, options: VideoOptions) -> int:
        count = options.num_frames
        if options.fps or not count:
            at_rate = int(info.seconds * (options.fps or self.default_fps))
            at_rate = max(at_rate, options.min_frames or self._processor.min_frames)
            count = min(at_rate, count or options.max_frames or self._processor.max_frames)
        return min(count, options.max_frames or count, info.num_frames)

    def plan(
        self, info: VideoInfo, indices: Sequence[int], options: VideoOptions, low: bool
    ) -> VideoPlan:
        num_pairs = math.ceil(len(indices) / self._pair)
        sizes = dict(options.sizes)
        bounds = {edge: self._processor.size[edge] for edge in ("shortest_edge", "longest_edge")}
        bounds |= sizes.pop("size", {})
        bounds["shortest_edge"] = min(bounds.values())
        total = sizes.pop("total_pixels", 2**52)
        # They are checked apart, since a request's max_pixels may be below the server's minimum.
        each = self._images.check({"min_pixels": sizes.pop("min_pixels", None)})
        each |= self._images.check(sizes)
        # As in qwen-vl-utils, a pair counts once in total_pixels.
        each["max_pixels"] = min(each.get("max_pixels", total), max(1, total // num_pairs))
        width, height = self._frame_size(info, num_pairs, bounds, each, low)
        num_tokens = num_pairs * width * height // self._token_side**2
        num_bytes = 3 * self._pair * num_pairs * width * height
        return VideoPlan(info, indices, Resize(width, height, self._filter), num_tokens, num_bytes)

    def _frame_size(
        self,
        info: VideoInfo,
        num_pairs: int,
        bounds: dict[str, int],
        each: dict[str, Any],
        low: bool,
    ) -> tuple[int, int]:
        """`bounds` is transformers' `size`, and `each` has an image's options for one frame."""
        most = min(each["max_pixels"], bounds["longest_edge"])
        options = {"min_pixels": bounds["shortest_edge"]} | each | {"max_pixels": most}
        step = self._images.plan(info.size, options, low).resize
        return step.width, step.height

    def markup(self, plan: VideoPlan) -> PreparedImage:
        return PreparedImage(_PAD * math.ceil(len(plan.indices) / self._pair), [])

    def spans(self, plan: VideoPlan, frames: Iterator[DecodedImage]) -> Iterator[MediaSpan]:
        resized = (resize(frame, plan.resize) for frame in frames)
        for number, pair in enumerate(iter(lambda: list(islice(resized, self._pair)), [])):
            span = frames_span(pair + pair[-1:] * (self._pair - len(pair)), self._config)
            yield replace(span, modality="video", time=self._time(plan, number))

    def _time(self, plan: VideoPlan, number: int) -> int:
        if not (per_second := self._config.time_positions_per_second):
            return number
        sampled_fps = len(plan.indices) / plan.info.num_frames * plan.info.fps
        # transformers multiplies in float32, which decides on which side of a whole number it is.
        step = np.float32(per_second) * np.float32(self._pair / sampled_fps)
        return int(np.float32(number) * step)


class TimestampedFramePairs(FramePairs):
    """Qwen3-VL's rules: a size for the whole video, and each pair's time written before it."""

    def __init__(
        self,
        config: VisionConfig,
        processor: Any,
        images: NativeResolutionPreprocessor,
        smart_resize: Callable[[int, int, int, int, int, int, int], tuple[int, int]],
    ) -> None:
        super().__init__(config, processor, images)
        self._smart_resize = smart_resize

    def sample(self, info: VideoInfo, options: VideoOptions) -> Sequence[int]:
        return evenly_spaced(info.num_frames, self._count(info, options))

    def _frame_size(
        self,
        info: VideoInfo,
        num_pairs: int,
        bounds: dict[str, int],
        each: dict[str, Any],
        low: bool,
    ) -> tuple[int, int]:
        count, pair = num_pairs * self._pair, self._pair
        shares = {edge: max(1, pixels // count) for edge, pixels in bounds.items()}
        by_share = super()._frame_size(info, num_pairs, shares, each, low)
        if low or each.keys() != {"max_pixels"}:
            return by_share
        # The shares are rounded, so transformers' own function decides unless a limit binds.
        width, height = info.size
        height, width = self._smart_resize(
            count, height, width, pair, self._token_side, *bounds.values()
        )
        fits = width * height <= min(each["max_pixels"], self._images.max_pixels)
        return (width, height) if fits else by_share

    def markup(self, plan: VideoPlan) -> PreparedImage:
        times = [index / plan.info.fps for index in plan.indices]
        pairs = (times[first : first + self._pair] for first in range(0, len(times), self._pair))
        markup = (f"<{(pair[0] + pair[-1]) / 2:.1f} seconds>{_START}{_PAD}{_END}" for pair in pairs)
        return PreparedImage("".join(markup), [], (_START, _END))

    def _time(self, plan: VideoPlan, number: int) -> int:
        return 0  # Each pair is placed as an image is.
