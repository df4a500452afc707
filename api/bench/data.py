"""The data sets that a benchmark can draw its requests from."""

import itertools
import json
import logging
import math
import random
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit
from urllib.request import url2pathname

from mmserve.config import ConfigError
from mmserve.training.data_file import read_examples

from .pictures import Picture

logger = logging.getLogger("mmserve")

# The repository's datasets/ in a checkout, and mmserve/datasets/ once installed.
BUNDLED = Path(__file__).parents[2] / "datasets"
STAND_IN = "bundled stand-in for VisionArena"
HUB_SETS = ("lmarena-ai/vision-arena-bench-v0.1", "lmarena-ai/VisionArena-Chat")
DESCRIBE = "Describe this image in detail."

_PROMPT_COLUMNS = ("turns", "conversation")
_SUFFIXES = {".jpg", ".jpeg", ".png", ".webp", ".avif", ".gif", ".tif", ".tiff", ".bmp", ".heic"}

# A request's `messages` and its other fields, with a Picture in place of each URL.
Sample = dict[str, Any]
PLACE = "place"  # a sample's file and line, which is not sent


@dataclass(frozen=True)
class Dataset:
    name: str
    samples: list[Sample]


def load_dataset(source: str | None, count: int, seed: int) -> Dataset:
    """Exactly `count` samples, in the seed's order. A set that is too small goes round again."""
    samples = list(_read(source, count))
    if not samples:
        raise ConfigError(f"{source} has no pictures")
    random.Random(seed).shuffle(samples)
    chosen = map(_page_by_page, samples)
    return Dataset(source or STAND_IN, list(itertools.islice(itertools.cycle(chosen), count)))


def about_picture(picture: Picture, prompt: str) -> Sample:
    # The picture comes first, so that a prompt's second use finds none of its text in a cache.
    parts = [{"type": "image_url", "image_url": {"url": picture}}, {"type": "text", "text": prompt}]
    return {"messages": [{"role": "user", "content": parts}]}


def token_limit(sample: Sample) -> float:
    """The sample's own, or infinity."""
    limits: list[float] = [sample.get(n, math.inf) for n in ("max_tokens", "max_completion_tokens")]
    return min(limits)


def _page_by_page(sample: Sample) -> Sample:
    """Pictures are sent as JPEG, so each page of a TIFF needs a part of its own."""

    def pages(part: dict[str, Any]) -> list[dict[str, Any]]:
        if part.get("type") != "image_url":
            return [part]
        image = part["image_url"]
        return [part | {"image_url": image | {"url": page}} for page in image["url"].pages()]

    for message in sample["messages"]:
        if isinstance(parts := message.get("content"), list):
            message["content"] = [page for part in parts for page in pages(part)]
    return sample


def _read(source: str | None, count: int) -> Iterable[Sample]:
    if source is None:
        return _stand_in()
    path = Path(source).expanduser()
    if path.is_file() and path.suffix.lower() != ".parquet":
        return _chat_requests(path)
    if path.is_dir():
        files = _files_under(path)
        shards = [file for file in files if file.suffix.lower() == ".parquet"]
        if not shards:
            pictures = (file for file in files if file.suffix.lower() in _SUFFIXES)
            return (about_picture(Picture(file, str(file)), DESCRIBE) for file in pictures)
        train = [file for file in shards if _is_train(file.relative_to(path).as_posix())]
        return _arena(train or shards, count)
    if path.is_file():
        return _arena([path], count)
    if source in HUB_SETS:
        return _arena(_hub_shards(source), count)
    raise ConfigError(f"{source} is not a file, a folder, {' or '.join(HUB_SETS)}")


def _files_under(folder: Path) -> list[Path]:
    """Without hidden ones, such as the ._cat.jpg that macOS leaves beside cat.jpg."""
    return sorted(
        file
        for file in folder.rglob("*")
        if file.is_file() and not any(part[0] == "." for part in file.relative_to(folder).parts)
    )


def _stand_in() -> Iterator[Sample]:
    for line in (BUNDLED / "arena" / "prompts.jsonl").read_bytes().splitlines():
        row = json.loads(line)
        picture = Picture(BUNDLED / row["picture"], row["picture"], row["long_side"])
        yield about_picture(picture, row["prompt"])


def _chat_requests(file: Path) -> Iterator[Sample]:
    for example in read_examples(file):
        for message in example.messages:
            if isinstance(parts := message.get("content"), list):
                message["content"] = [_chat_part(part, example.place) for part in parts]
        yield {"messages": example.messages, **example.request_fields, PLACE: example.place}


def _chat_part(part: dict[str, Any], place: str) -> dict[str, Any]:
    if part.get("type") != "image":
        return part
    # Other keys, such as max_pixels, stay. A data frame fills the keys of other parts with null.
    options = {key: value for key, value in part.items() if value is not None}
    source = options.pop("image")
    if source.startswith("file:"):
        source = Path(url2pathname(urlsplit(source).path))
    elif not source.startswith(("data:", "http:", "https:")):
        source = Path(source)
    detail = {"detail": options.pop("detail")} if "detail" in options else {}
    return options | {"type": "image_url", "image_url": {"url": Picture(source, place), **detail}}


def _is_train(shard: str) -> bool:
    return "train" in re.split("[^a-z]", shard)


def _hub_shards(name: str) -> Iterator[Path]:
    """Each is downloaded only when it is needed: the whole of a set can be tens of gigabytes."""
    import huggingface_hub

    try:
        for file in sorted(huggingface_hub.list_repo_files(name, repo_type="dataset")):
            if file.endswith(".parquet") and _is_train(file):
                yield Path(huggingface_hub.hf_hub_download(name, file, repo_type="dataset"))
    except Exception as error:  # the hub's client and its HTTP library share no narrower type
        raise ConfigError(
            f"cannot download {name} ({error}); --dataset also takes its Parquet files"
        ) from error


def _arena(shards: Iterable[Path], count: int) -> Iterator[Sample]:
    return itertools.islice(itertools.chain.from_iterable(map(_arena_rows, shards)), count)


def _arena_rows(file: Path) -> Iterator[Sample]:
    import pyarrow
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(file) as table:
            names = table.schema_arrow.names
            column = next((name for name in _PROMPT_COLUMNS if name in names), None)
            if column is None or "images" not in names:
                raise ConfigError(f"{file} needs the columns images, and turns or conversation")
            batches = table.iter_batches(batch_size=32, columns=["images", column])
            rows = (row for batch in batches for row in batch.to_pylist())
            for number, row in enumerate(rows, 1):
                place = f"{file}, row {number}"
                if row["images"]:
                    yield _arena_sample(row["images"], row[column], place)
                else:
                    logger.warning("%s has no picture, and is skipped", place)
    except (OSError, pyarrow.ArrowException) as error:
        raise ConfigError(f"cannot read {file} as Parquet: {error}") from error


def _arena_sample(images: Any, turns: Any, place: str) -> Sample:
    match images, turns:
        case [{"bytes": bytes(image)}, *_], [[{"content": str(prompt)}, *_], *_]:
            return about_picture(Picture(image, place), prompt)
    raise ConfigError(f'{place} needs images[0]["bytes"], and a first turn with text as "content"')
