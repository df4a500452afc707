"""The options of `mmserve bench`."""

import itertools
import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from mmserve.config import ConfigError, option

DEFAULT_URL = "http://127.0.0.1:8000"
REPLAYS = 16
_MIN_VIDEO_SIDE, _MAX_VIDEO_SIDE = 32, 4096
# The measurement depends on these fields, so --extra-body cannot set them.
_OWN_FIELDS = {"messages", "stream", "stream_options", "n", "max_completion_tokens"}

Number = TypeVar("Number", int, float)


@dataclass(frozen=True)
class Load:
    """How requests arrive. None is no limit."""

    request_rate: float | None = None
    max_concurrency: int | None = None

    def __str__(self) -> str:
        rate = self.request_rate and f"{self.request_rate:g} a second"
        concurrency = self.max_concurrency and f"{self.max_concurrency} at a time"
        return ", ".join(text for text in (rate, concurrency) if text) or "all at once"


@dataclass(frozen=True)
class BenchOptions:
    """Each field is a flag of `mmserve bench`."""

    dataset: str | None = option(
        None,
        "a VisionArena set's hub name or Parquet, a JSONL file of chat requests, or a folder of "
        "pictures (default: a bundled stand-in for VisionArena)",
    )
    video_seconds: float | None = option(None, "send synthetic videos of this length instead")
    video_size: str = option("640x360", "the width and height of the synthetic videos")
    video_fps: int = option(30, "the frame rate at which the synthetic videos are encoded")
    num_prompts: int = option(32, "requests in each run")
    request_rate: str = option("inf", "Poisson arrivals a second; a list such as 1,2,4 is a sweep")
    max_concurrency: str = option("inf", "requests open at once; a list is a sweep")
    max_tokens: int = option(128, "the limit of each answer")
    ignore_eos: bool = option(False, "ask for answers of exactly that length")
    seed: int = option(0, "fixes the order of the prompts and the times of arrival")
    reuse_images: bool = option(
        False, "do not make each request's images and videos distinct", short="reuse-media"
    )
    repeatability: bool = option(False, f"replay {REPLAYS} requests alone, and compare the answers")
    model: str | None = option(None, "the model's name (default: the first that the server lists)")
    api_key: str | None = option(None, "sent to every URL")
    extra_body: dict[str, Any] | None = option(None, "fields to add to each request")
    timeout: float = option(3600.0, "seconds for one request, its wait in the server included")
    json: Path | None = option(None, "the file to save the results in")
    html: Path | None = option(None, "the file to write a page of plots to")

    def __post_init__(self) -> None:
        for name in ("num_prompts", "max_tokens", "timeout", "video_seconds", "video_fps"):
            if (value := getattr(self, name)) is not None and not 0 < value < math.inf:
                raise ConfigError(f"{name} must be a positive number: {value!r}")
        self.video_sides()
        if self.video_seconds and self.dataset:
            raise ConfigError("video_seconds makes its own data, so it cannot go with dataset")
        for name in ("video_size", "video_fps"):
            if not self.video_seconds and getattr(self, name) != getattr(BenchOptions, name):
                raise ConfigError(f"{name} is for synthetic videos, which need video_seconds")
        if self.api_key is not None and not re.fullmatch("[!-~]+", self.api_key):
            raise ConfigError("api_key must be one or more ASCII characters, with no spaces")
        if not isinstance(self.extra_body, dict | None):
            raise ConfigError("extra_body must be a JSON object")
        if taken := _OWN_FIELDS.intersection(self.extra_body or {}):
            raise ConfigError(f"extra_body cannot set {', '.join(sorted(taken))}")
        for file in (self.json, self.html):
            if file and (file.is_dir() or not file.parent.is_dir()):
                raise ConfigError(f"cannot write {file}: name a file in a folder that exists")
        self.loads()

    def video_sides(self) -> tuple[int, int]:
        match = re.fullmatch(r"(\d{1,9})x(\d{1,9})", self.video_size)
        width, height = map(int, match.groups()) if match else (0, 0)
        allowed = range(_MIN_VIDEO_SIDE, _MAX_VIDEO_SIDE + 1, 2)
        if width not in allowed or height not in allowed:
            raise ConfigError(
                f"video_size must be two even numbers from {_MIN_VIDEO_SIDE} to {_MAX_VIDEO_SIDE}, "
                f"such as 640x360: {self.video_size!r}"
            )
        return width, height

    def loads(self) -> list[Load]:
        rates = _sweep("request_rate", self.request_rate, float)
        limits = _sweep("max_concurrency", self.max_concurrency, int)
        return list(itertools.starmap(Load, itertools.product(rates, limits)))


def _sweep(name: str, text: str, kind: Callable[[str], Number]) -> list[Number | None]:
    try:
        values = [None if float(item) == math.inf else kind(item) for item in text.split(",")]
    except ValueError:
        values = []
    if not values or not all(value is None or value > 0 for value in values):
        raise ConfigError(f"{name} must be positive numbers or inf, such as 1,4,inf: {text!r}")
    return values
