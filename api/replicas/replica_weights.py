"""Keeps one replica's engine on the weights that the front end says it must serve."""

import hashlib
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from mmserve.config import ConfigError
from mmserve.engine.client import EngineClient
from mmserve.engine.commands import (
    Command,
    CommitWeights,
    DiscardWeights,
    Pause,
    Resume,
    StageWeights,
)
from mmserve.loading.folder import weight_files

from .served import ServedWeights, Staged


class ReplicaWeights:
    """The methods block, and run one at a time."""

    def __init__(self, engine: EngineClient, current: ServedWeights) -> None:
        self._engine, self.current = engine, current
        self._staged_digest = ""
        self._lock = threading.RLock()

    def stage(self, source: StageWeights) -> Staged:
        with self._lock:
            self._staged_digest = ""
            try:
                here = replace(source, folder=source.local_folder())
                self._staged_digest = load_and_digest(here.folder, lambda: self._call(here))
            except ConfigError as error:
                return Staged(problem=str(error))
            return Staged(self._staged_digest)

    def discard(self) -> None:
        with self._lock:
            self._staged_digest = ""
            self._call(DiscardWeights())

    def catch_up(self, wanted: ServedWeights) -> None:
        """Commits the staged weights. A replica that missed the staging does that first."""
        with self._lock:
            if wanted.version < self.current.version or wanted == self.current:
                return
            is_staged = self._staged_digest and self._staged_digest == wanted.digest
            if is_staged or wanted.digest != self.current.digest:
                staged = Staged(wanted.digest) if is_staged else self.stage(wanted.source)
                if staged.digest != wanted.digest:
                    changed = f"{wanted.source.folder} has changed since the others loaded it"
                    raise ConfigError(f"this replica cannot catch up: {staged.problem or changed}")
                # Whatever still runs here is an attempt that the front end has cancelled.
                for command in Pause(abort=True), CommitWeights(), Resume():
                    self._call(command)
            self.current, self._staged_digest = wanted, ""

    def _call(self, command: Command) -> None:
        self._engine.call(command).result()


def load_and_digest(folder: Path, load: Callable[[], object]) -> str:
    """Calls `load`, and returns a hash of the weights that it read from the folder."""
    try:
        before = _file_states(folder)
        load()
        with ThreadPoolExecutor() as threads:
            digests = list(threads.map(_file_digest, before))
        if _file_states(folder) != before:
            raise ConfigError(f"the weights in {folder} changed while they were read")
    except OSError as error:
        raise ConfigError(f"cannot read the weights in {folder}: {error}") from None
    return hashlib.sha256(b"".join(digests)).hexdigest()


def _file_states(folder: Path) -> dict[Path, tuple[int, int, int]]:
    stats = {file: file.stat() for file in weight_files(folder)}
    return {file: (stat.st_ino, stat.st_size, stat.st_mtime_ns) for file, stat in stats.items()}


def _file_digest(file: Path) -> bytes:
    with file.open("rb") as contents:
        return hashlib.file_digest(contents, "sha256").digest()
