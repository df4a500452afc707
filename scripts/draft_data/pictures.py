"""Openly licensed pictures, taken from unpacked Debian packages."""

import io
import random
import re
from collections.abc import Iterator
from pathlib import Path

from PIL import Image

PACKAGES = (
    "gcompris-qt-data",
    "gimp-help-en",
    "gnome-user-docs",
    "lomiri-wallpapers-16.04",
    "mate-backgrounds",
    "tuxpaint-stamps-default",
)
_PHOTO_BUNDLES = ("categorization", "clickgame", "erase", "explore_*", "solar_system")


def _files(folder: Path, pattern: str, min_side: int = 200) -> list[Image.Image]:
    images = [Image.open(file) for file in sorted(folder.rglob(pattern)) if not file.is_symlink()]
    return [image for image in images if min(image.size) >= min_side]


def _bundled(root: Path, pattern: str) -> Iterator[Image.Image]:
    """GCompris keeps its WebP files uncompressed inside Qt resource bundles."""
    for bundle in sorted((root / "gcompris-qt-data").rglob(f"{pattern}.rcc")):
        data = bundle.read_bytes()
        for found in re.finditer(rb"RIFF(....)WEBP", data, re.DOTALL):
            end = found.start() + 8 + int.from_bytes(found[1], "little")
            image = Image.open(io.BytesIO(data[found.start() : end]))
            if min(image.size) >= 150:
                yield image


def _flatten(image: Image.Image, background: Image.Image | None = None) -> Image.Image:
    image = image.convert("RGBA")
    image.thumbnail((768, 768))
    canvas = Image.new("RGB", image.size, "white")
    if background:
        canvas = background.resize((image.width * 3 // 2, image.height * 3 // 2))
    canvas.paste(image, ((canvas.width - image.width) // 2, canvas.height - image.height), image)
    return canvas


def photographs_and_drawings(root: Path, rng: random.Random) -> list[Image.Image]:
    scenery = _files(root / "lomiri-wallpapers-16.04", "*.jpg")
    scenery = [_flatten(image) for image in scenery + _files(root / "mate-backgrounds", "*.jpg")]
    photos = [image for pattern in _PHOTO_BUNDLES for image in _bundled(root, pattern)]
    drawings = rng.sample(list(_bundled(root, "lang")), 50)
    stamps = rng.sample(_files(root / "tuxpaint-stamps-default", "*.png", min_side=130), 150)
    return [
        *scenery,
        *map(_flatten, photos + drawings),
        *(
            _flatten(stamp, rng.choice(scenery) if i % 2 else None)
            for i, stamp in enumerate(stamps)
        ),
    ]


def screenshots(root: Path, rng: random.Random) -> list[Image.Image]:
    gimp = rng.sample(_files(root / "gimp-help-en", "*.png", min_side=300), 40)
    gnome = rng.sample(_files(root / "gnome-user-docs", "*.png"), 15)
    return [_flatten(image) for image in gimp + gnome]
