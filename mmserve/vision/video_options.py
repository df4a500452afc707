"""How a video is sampled and sized. The options have transformers' and the peers' names."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from mmserve.request_errors import RequestError, excerpt
from mmserve.vision.preprocess import positive_int, size_option

# Of mm_processor_kwargs, these are for videos alone. The others are for images.
_VIDEO_ONLY = (
    *("fps", "num_frames", "nframes", "min_frames", "max_frames", "total_pixels"),
    *("do_sample_frames", "videos_kwargs"),
)
_FOR_BOTH = ("min_pixels", "max_pixels", "size")
_SIZES = (*_FOR_BOTH, "total_pixels", "resized_height", "resized_width")
_COUNTS = ("num_frames", "min_frames", "max_frames", "total_num_frames")
_NAMES = (*_COUNTS, "fps", "do_sample_frames", "frames_indices", "duration", *_SIZES)
_SYNONYMS = {"nframes": "num_frames", "sample_fps": "fps"}  # qwen-vl-utils's
_IGNORED = ("backend", "video_backend")  # vLLM's choice of decoder
_RATE = frozenset({"fps", "num_frames"})
_UNSET = -1  # as vLLM writes it


@dataclass(frozen=True)
class VideoOptions:
    """None leaves a choice to the model."""

    fps: float | None = None  # frames to keep for each second
    num_frames: int | None = None  # beside `fps`, the most to keep
    min_frames: int | None = None
    max_frames: int | None = None
    do_sample_frames: bool = True
    # Where a list of frames came from: their indices in a video of this rate and length.
    source_fps: float | None = None  # the latest `fps`, which a count does not replace
    frames_indices: tuple[int, ...] | None = None
    total_num_frames: int | None = None
    duration: float | None = None
    sizes: dict[str, Any] = field(default_factory=dict)  # A model may take only some of these.

    def overridden(self, options: object) -> "VideoOptions":
        """A rate or a count replaces both."""
        given = _checked(options)
        sizes = {name: given.pop(name) for name in _SIZES if name in given}
        kept = replace(self, fps=None, num_frames=None) if given.keys() & _RATE else self
        source_fps = given.get("fps", self.source_fps)
        return replace(kept, **given, source_fps=source_fps, sizes=self.sizes | sizes)

    def with_processor_kwargs(self, options: Mapping[str, Any]) -> "VideoOptions":
        shared = {n: value for n, value in options.items() if n in (*_VIDEO_ONLY, *_FOR_BOTH)}
        nested = shared.pop("videos_kwargs", None)
        return self.overridden(shared).overridden({} if nested is None else nested)


def without_video_options(mm_processor_kwargs: Any) -> Any:
    """What is left for the image preprocessor, which refuses anything but a mapping."""
    if not isinstance(mm_processor_kwargs, Mapping):
        return mm_processor_kwargs
    return {n: value for n, value in mm_processor_kwargs.items() if n not in _VIDEO_ONLY}


def _checked(options: object) -> dict[str, Any]:
    if not isinstance(options, Mapping):
        raise RequestError(f"expected an object, not {excerpt(options)}")
    given: dict[Any, Any] = {
        _SYNONYMS.get(n, n): v for n, v in options.items() if v is not None and n not in _IGNORED
    }
    for name in given:
        if name not in _NAMES:
            raise RequestError(
                f"a video has no option {excerpt(name)}; these are: {', '.join(_NAMES)}"
            )
    if isinstance(rates := given.get("fps"), list) and len(rates) == 1:  # as qwen-vl-utils gives it
        given["fps"] = rates[0]
    given = {n: value for n, value in given.items() if not (n in _RATE and value == _UNSET)}
    for name, value in given.items():
        if name == "size":
            given[name] = size_option(given, ("shortest_edge", "longest_edge"))
        elif name in (*_COUNTS, *_SIZES):
            given[name] = positive_int(name, value)
        elif name in ("fps", "duration"):
            given[name] = _positive_number(name, value)
        elif name == "frames_indices":
            given[name] = _indices(value)
        elif name == "do_sample_frames" and not isinstance(value, bool):
            raise RequestError(f"{name} must be true or false, not {excerpt(value)}")
    if given.get("min_frames", 0) > given.get("max_frames", math.inf):
        raise RequestError("min_frames must not be above max_frames")
    return given


def _positive_number(name: str, value: object) -> float:
    if not isinstance(value, int | float) or isinstance(value, bool) or not 1e-6 <= value <= 1e6:
        raise RequestError(f"{name} must be a number from 1e-6 to 1e6, not {excerpt(value)}")
    return float(value)


def _indices(value: object) -> tuple[int, ...]:
    indices = tuple(value) if isinstance(value, list | tuple) else ()
    if not (indices and all(type(index) is int and 0 <= index < 2**31 for index in indices)):
        raise RequestError(f"frames_indices must be a list of indices, not {excerpt(value)}")
    if list(indices) != sorted(indices):
        raise RequestError("frames_indices must be in order")
    return indices
