"""Debian's packages are the source of openly licensed pictures and documents."""

import subprocess
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory


@contextmanager
def unpacked(packages: Iterable[str]) -> Iterator[Path]:
    """A temporary folder that holds a folder for each package. Nothing is installed."""
    with TemporaryDirectory() as name:
        folder = Path(name)
        subprocess.run(["apt-get", "download", *packages], cwd=folder, check=True)
        for package in folder.glob("*.deb"):
            target = folder / package.name.split("_")[0]
            subprocess.run(["dpkg-deb", "-x", package, target], check=True)
        yield folder
