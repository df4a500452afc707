"""The commands that change what an engine serves. It runs them in order, between steps."""

from dataclasses import dataclass
from pathlib import Path

from mmserve.adapter import Adapter
from mmserve.config import ConfigError
from mmserve.loading.folder import fetch_weights, find_folder


@dataclass(frozen=True)
class FlushCache:
    pass


@dataclass(frozen=True)
class LoadAdapter:
    name: str
    adapter: Adapter


@dataclass(frozen=True)
class UnloadAdapter:
    name: str


@dataclass(frozen=True)
class Pause:
    """It is done once the requests that had started have ended. The others wait for Resume."""

    abort: bool


@dataclass(frozen=True)
class Resume:
    pass


@dataclass(frozen=True)
class StageWeights:
    """Reads and checks new weights on every rank, or on none. The old ones still serve."""

    model: str  # a folder or a hub name
    folder: Path  # where the front end found it
    download_dir: str | None = None

    def local_folder(self) -> Path:
        """Downloads a hub model's weights, and on another machine its other files too."""
        folder = self.folder
        if not folder.is_dir():  # The hub's cache names a folder for its commit.
            folder = find_folder(self.model, folder.name, self.download_dir)
        if folder.name != self.folder.name:
            raise ConfigError(f"this machine found another revision of {self.model} on the hub")
        fetch_weights(self.model, folder, self.download_dir)
        return folder


@dataclass(frozen=True)
class CommitWeights:
    """Replaces the weights with the staged ones. The engine must be paused."""


@dataclass(frozen=True)
class DiscardWeights:
    pass


WeightsCommand = StageWeights | CommitWeights | DiscardWeights  # Every rank runs these.
Command = FlushCache | LoadAdapter | UnloadAdapter | Pause | Resume | WeightsCommand
