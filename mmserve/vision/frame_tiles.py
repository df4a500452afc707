"""Prepares a video as SmolVLM2's processor does: each frame is one tile, after its time."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from datetime import timedelta
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mmserve.config import VisionConfig
from mmserve.request import MediaSpan
from mmserve.vision.decode import DecodedImage
from mmserve.vision.preprocess import PreparedImage, image_span, known_options, size_option
from mmserve.vision.resize import Resize, resample_filter, resize, resize_tensor
from mmserve.vision.video import VideoPlan
from mmserve.vision.video_options import VideoOptions
from mmserve.vision.video_timeline import VideoInfo

# The published models' settings, for a checkpoint that was saved without them.
_DEFAULT_FPS, _DEFAULT_MAX_FRAMES = 1.0, 64
_SKIPPED_SECONDS = 1  # at each end of a long video


class FrameTiles:
    def __init__(
        self,
        config: VisionConfig,
        processor: Any,
        output_size: Callable[[Tensor, int], tuple[int, int]],
        markup: Callable[[Sequence[float], timedelta], str],
    ) -> None:
        """transformers' video processor gives the settings, and `output_size` the first resize.

        `markup` writes the prompt's text for the frames' times and the video's length.
        """
        self._config, self._processor = config, processor
        self._output_size, self._markup = output_size, markup
        self._tile = config.position_table_side * config.patch_size
        self._filter = resample_filter(processor.resample)
        self.default_fps = float(processor.fps or _DEFAULT_FPS)

    def sample(self, info: VideoInfo, options: VideoOptions) -> Sequence[int]:
        limits = [count for count in (options.num_frames, options.max_frames) if count]
        most = min(limits, default=self._processor.num_frames or _DEFAULT_MAX_FRAMES)
        fps, count = options.fps or self.default_fps, most
        if options.fps or not options.num_frames:
            count = min(max(round(fps * info.seconds), options.min_frames or 1), most)
        first, last = 0, info.num_frames - 1
        if info.seconds - 2 * _SKIPPED_SECONDS > most * fps:
            skipped = _SKIPPED_SECONDS * info.fps
            if int(skipped) < (end := min(int(info.num_frames - skipped), last)):
                first, last = int(skipped), end
        spaced = np.linspace(first, last, min(count, last - first + 1), dtype=int)
        return [int(index) for index in np.unique(spaced)]

    def plan(
        self, info: VideoInfo, indices: Sequence[int], options: VideoOptions, low: bool
    ) -> VideoPlan:
        edge = self._processor.size["longest_edge"]
        size = size_option(known_options(options.sizes, ("size",)), ("longest_edge",))
        shape_only = torch.empty(3, info.size[1], info.size[0], device="meta")
        height, width = self._output_size(shape_only, min(size.get("longest_edge", edge), edge))
        tile_tokens = (self._config.position_table_side // self._config.merge_size) ** 2
        step, count = Resize(width, height, self._filter), len(indices)
        return VideoPlan(info, indices, step, count * tile_tokens, count * 3 * self._tile**2)

    def markup(self, plan: VideoPlan) -> PreparedImage:
        times = [index / plan.info.fps for index in plan.indices]
        return PreparedImage(self._markup(times, timedelta(seconds=int(plan.info.seconds))), [])

    def spans(self, plan: VideoPlan, frames: Iterator[DecodedImage]) -> Iterator[MediaSpan]:
        for frame in frames:
            tile = resize_tensor(resize(frame, plan.resize), self._tile, self._tile, self._filter)
            yield replace(image_span(tile, self._config), modality="video")
