"""The data sets that a benchmark can draw its requests from."""

import itertools
import json
import logging
import math
import random
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from mmserve.config import ConfigError
from mmserve.inputs.conversation import Conversation, MediaPart, Message, TextPart
from mmserve.inputs.messages import to_openai
from mmserve.training.data_file import Example, read_examples

from .pdfs import Pdf
from .pictures import Picture
from .sources import parse_source

logger = logging.getLogger("mmserve")

# The repository's datasets/ in a checkout, and mmserve/datasets/ once installed.
BUNDLED = Path(__file__).parents[2] / "datasets"
STAND_IN = "bundled stand-in for VisionArena"
HUB_SETS = ("lmarena-ai/vision-arena-bench-v0.1", "lmarena-ai/VisionArena-Chat")
DESCRIBE = "Describe this image in detail."
DESCRIBE_VIDEO = "Describe this video in detail."

_PROMPT_COLUMNS = ("turns", "conversation")
_SUFFIXES = {".jpg", ".jpeg", ".png", ".webp", ".avif", ".gif", ".tif", ".tiff", ".bmp", ".heic"}

# A request body, with a Picture, a Video or a Pdf in place of each URL that needs encoding.
Sample = dict[str, Any]
PLACE = "place"  # The key of a sample's file and line. It is for errors, and is not sent.
# Making a sample opens its images to count their pages, so only the chosen ones are made.
_LazySample = Callable[[], Sample]


@dataclass(frozen=True)
class Dataset:
    name: str
    samples: list[Sample]


def load_dataset(source: str | None, count: int, seed: int) -> Dataset:
    """Returns exactly `count` samples, shuffled by `seed`. A smaller set is repeated."""
    samples = list(_read(source, count))
    if not samples:
        raise ConfigError(f"{source} has no pictures")
    return Dataset(source or STAND_IN, _choose(samples, count, seed))


def synthetic_videos(
    seconds: float, size: tuple[int, int], fps: int, count: int, seed: int
) -> Dataset:
    """One video for each bundled photograph. Its name holds the settings, for the results."""

    from .videos import synthetic_video  # It imports PyAV.

    def about_video(photo: Path) -> Sample:
        video = synthetic_video(photo, seconds, size, fps)
        message = Message("user", (MediaPart("video", "", video.place), TextPart(DESCRIBE_VIDEO)))
        return {"messages": to_openai(Conversation((message,)), lambda _: [video])}

    samples: list[_LazySample] = [partial(about_video, p) for p in _files_under(BUNDLED / "photos")]
    name = f"synthetic videos of {seconds:g} s, {size[0]}x{size[1]}, {fps} fps"
    return Dataset(name, _choose(samples, count, seed))


def about_picture(picture: Picture, prompt: str) -> Sample:
    # The image comes first, so that a repeated prompt gets no prefix cache hit on its text.
    message = Message("user", (MediaPart("image", "", picture.place), TextPart(prompt)))
    return {"messages": to_openai(Conversation((message,)), lambda _: picture.pages())}


def token_limit(sample: Sample) -> float:
    """Returns the limit that the sample sets, or infinity."""
    limits: list[float] = [sample.get(n, math.inf) for n in ("max_tokens", "max_completion_tokens")]
    return min(limits)


def has_pdf(sample: Sample) -> bool:
    return bool(_parts(sample, "file"))


def has_untinted_video(sample: Sample) -> bool:
    urls = (part["video_url"]["url"] for part in _parts(sample, "video_url"))
    return any(isinstance(url, str | list) for url in urls)


def _parts(sample: Sample, kind: str) -> list[dict[str, Any]]:
    contents = (message["content"] for message in sample["messages"])
    return [part for c in contents if isinstance(c, list) for part in c if part.get("type") == kind]


def _choose(samples: list[_LazySample], count: int, seed: int) -> list[Sample]:
    random.Random(seed).shuffle(samples)
    chosen = (make() for make in samples)
    return list(itertools.islice(itertools.cycle(chosen), count))


def _read(source: str | None, count: int) -> Iterable[_LazySample]:
    if source is None:
        return _stand_in()
    path = Path(source).expanduser()
    if path.is_file() and path.suffix.lower() != ".parquet":
        examples = read_examples(path, keeps_opaque_parts=True)  # Another server may take them.
        return (partial(_chat_sample, example) for example in examples)
    if path.is_dir():
        files = _files_under(path)
        shards = [file for file in files if file.suffix.lower() == ".parquet"]
        if not shards:
            pictures = (file for file in files if file.suffix.lower() in _SUFFIXES)
            return (partial(about_picture, Picture(file, str(file)), DESCRIBE) for file in pictures)
        train = [file for file in shards if _is_train(file.relative_to(path).as_posix())]
        return _arena(train or shards, count)
    if path.is_file():
        return _arena([path], count)
    if source in HUB_SETS:
        return _arena(_hub_shards(source), count)
    raise ConfigError(f"{source} is not a file, a folder, {' or '.join(HUB_SETS)}")


def _files_under(folder: Path) -> list[Path]:
    """Skips hidden files, such as the ._cat.jpg that macOS leaves beside cat.jpg."""
    return sorted(
        file
        for file in folder.rglob("*")
        if file.is_file() and not any(part[0] == "." for part in file.relative_to(folder).parts)
    )


def _stand_in() -> Iterator[_LazySample]:
    for line in (BUNDLED / "arena" / "prompts.jsonl").read_bytes().splitlines():
        row = json.loads(line)
        picture = Picture(BUNDLED / row["picture"], row["picture"], row["long_side"])
        yield partial(about_picture, picture, row["prompt"])


def _chat_sample(example: Example) -> Sample:
    messages = to_openai(example.conversation, partial(_media, place=example.place))
    return {"messages": messages, **example.request_fields, PLACE: example.place}


def _media(part: MediaPart, place: str) -> Iterable[object]:
    """Returns what stands for the URL in each content part that `part` is sent as."""
    if part.modality == "video":
        from .videos import video_of  # It imports PyAV.

        return [video_of(part, place)]
    source = parse_source(str(part.source))
    return [Pdf(source, place)] if part.modality == "pdf" else Picture(source, place).pages()


def _is_train(shard: str) -> bool:
    return "train" in re.split("[^a-z]", shard)


def _hub_shards(name: str) -> Iterator[Path]:
    """Downloads each shard on demand, since a whole set can be tens of gigabytes."""
    import huggingface_hub

    try:
        for file in sorted(huggingface_hub.list_repo_files(name, repo_type="dataset")):
            if file.endswith(".parquet") and _is_train(file):
                yield Path(huggingface_hub.hf_hub_download(name, file, repo_type="dataset"))
    except Exception as error:  # the hub's client and its HTTP library share no narrower type
        raise ConfigError(
            f"cannot download {name} ({error}); --dataset also takes its Parquet files"
        ) from error


def _arena(shards: Iterable[Path], count: int) -> Iterator[_LazySample]:
    return itertools.islice(itertools.chain.from_iterable(map(_arena_rows, shards)), count)


def _arena_rows(file: Path) -> Iterator[_LazySample]:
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


def _arena_sample(images: Any, turns: Any, place: str) -> _LazySample:
    match images, turns:
        case [{"bytes": bytes(image)}, *_], [[{"content": str(prompt)}, *_], *_]:
            return partial(about_picture, Picture(image, place), prompt)
    raise ConfigError(f'{place} needs images[0]["bytes"], and a first turn with text as "content"')
