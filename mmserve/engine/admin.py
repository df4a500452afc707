"""The front end's calls that change what is served: adapters, a pause, and new weights."""

import logging
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from mmserve.adapter import Adapter
from mmserve.config import ConfigError, EngineOptions, ModelConfig
from mmserve.engine.client import EngineClient
from mmserve.engine.commands import (
    Command,
    CommitWeights,
    LoadAdapter,
    Pause,
    Resume,
    StageWeights,
    UnloadAdapter,
)
from mmserve.engine.fingerprint import digest, setup_digest, weights_digest
from mmserve.request import EngineInfo
from mmserve.request_errors import excerpt

logger = logging.getLogger("mmserve")

MAX_NAME_LENGTH = 256
PAUSE_MODES = ("wait", "abort")


class UnknownAdapter(ConfigError):
    pass


@dataclass(frozen=True)
class Source:
    """Where some weights came from, and when."""

    path: str
    digest: bytes = b""  # of an adapter's content
    loaded_at: int = field(default_factory=lambda: int(time.time()))


class Admin:
    """The methods block, run one at a time, and change nothing if they raise ConfigError.

    The attributes may be read from any thread: they are replaced, and never mutated.
    """

    def __init__(self, options: EngineOptions, config: ModelConfig, engine: EngineClient) -> None:
        """Reads the options' adapters, so that a bad one is reported before the weights load."""
        self._options, self._config, self._engine = options, config, engine
        self._lock = threading.Lock()
        self.weights = Source(options.model)
        self.weight_version = 0  # the number of reloads
        self.adapters: Mapping[str, Source] = {}
        self.is_paused = False
        self._setup_digest = self._weights_digest = b""
        self._first_adapters = [
            (name, path, self._read_adapter(name, path))
            for name, path in (options.lora_modules or {}).items()
        ]

    def start(self) -> None:
        """Call this once the engine is ready."""
        while self._first_adapters:
            self._add_adapter(*self._first_adapters.pop(0))

    def start_fingerprints(self, info: EngineInfo) -> None:
        """Fingerprints are empty until this is called. It reads all the weights."""
        is_dummy = self._options.load_format == "dummy"
        self._setup_digest = setup_digest(self._options, self._config, info)
        self._weights_digest = weights_digest(self._config.path, is_dummy)

    def fingerprint(self, adapter: str = "") -> str:
        """Names all that decides the bits of an answer that starts now, apart from its request."""
        return self.bind_fingerprint(adapter)()

    def bind_fingerprint(self, adapter: str = "") -> Callable[[], str]:
        """Call this as a request is submitted, and the result once its first delta has come.

        A request keeps the adapter that it arrived with, but a pause may hold it for new weights.
        """
        if not self._setup_digest:
            return lambda: ""
        source = self.adapters.get(adapter)
        bound = self._setup_digest, source.digest if source else b""
        return lambda: "fp_" + digest(bound, self._weights_digest).hex()[:16]

    def load_adapter(self, name: str, path: str, load_inplace: bool = False) -> None:
        with self._lock:
            if isinstance(name, str) and name in self.adapters and not load_inplace:
                raise ConfigError(f"the adapter {name!r} is loaded; load_inplace replaces it")
            self._add_adapter(name, path, self._read_adapter(name, path))

    def unload_adapter(self, name: str) -> None:
        with self._lock:
            if not (isinstance(name, str) and name in self.adapters):
                raise UnknownAdapter(f"no adapter named {excerpt(name)} is loaded")
            self.adapters = {key: value for key, value in self.adapters.items() if key != name}
            self._call(UnloadAdapter(name))
            logger.info("Unloaded the adapter %a", name)

    def pause(self, mode: str = "wait") -> None:
        if mode not in PAUSE_MODES:
            why = "keep would let an answer mix two sets of weights, so " * (mode == "keep")
            raise ConfigError(f"{why}mode must be wait or abort, not {excerpt(mode)}")
        with self._lock:
            self.is_paused = True
            self._call(Pause(abort=mode == "abort"))
            logger.info("Paused")

    def resume(self) -> None:
        with self._lock:
            self._call(Resume())
            self.is_paused = False
            logger.info("Resumed")

    def reload_weights(self, model: str, abort: bool = False) -> int:
        """Pauses for as long as it takes, and returns the new weight version."""
        from mmserve.models.model_config import check_same_model

        with self._lock:
            _check_path(model)
            options = self._options
            revision = options.revision if model == options.model else None
            folder = check_same_model(self._config, model, revision, options.download_dir)
            # A replica has another working directory.
            name = str(folder) if Path(model).expanduser().is_dir() else model
            was_paused, self.is_paused = self.is_paused, True
            try:
                self._call(Pause(abort))
                # Read now, since the folder may be written again while the pause waits.
                new_digest = weights_digest(folder) if self._setup_digest else b""
                self._call(StageWeights(name, folder, options.download_dir))
                self._call(CommitWeights())
                self._weights_digest = new_digest
                self.weights, self.weight_version = Source(model), self.weight_version + 1
            finally:
                if not was_paused:
                    self.is_paused = False
                    self._call(Resume())
            logger.info("Reloaded the weights from %a, as version %d", model, self.weight_version)
            return self.weight_version

    def _read_adapter(self, name: str, path: str) -> Adapter:
        options = self._options
        if not options.enable_lora:
            raise ConfigError("adapters need enable_lora")
        if not (isinstance(name, str) and 0 < len(name) <= MAX_NAME_LENGTH and name.isprintable()):
            raise ConfigError(
                f"an adapter's name needs 1 to {MAX_NAME_LENGTH} printable characters, "
                f"not {excerpt(name)}"
            )
        if name.rstrip("/") in (base.rstrip("/") for base in options.model_names):
            raise ConfigError(f"an adapter cannot have the base model's name, {name!r}")
        from mmserve.loading.adapter_files import read_adapter

        try:
            _check_path(path)
            return read_adapter(path, self._config, options.max_lora_rank, options.download_dir)
        except ConfigError as error:
            raise ConfigError(f"cannot load the adapter {name!r}: {error}") from None

    def _add_adapter(self, name: str, path: str, adapter: Adapter) -> None:
        try:
            self._call(LoadAdapter(name, adapter))
        except ConfigError as error:
            raise ConfigError(f"cannot load the adapter {name!r}: {error}") from None
        self.adapters = {**self.adapters, name: Source(path, adapter.digest)}
        logger.info("Loaded the adapter %a from %a", name, path)

    def _call(self, command: Command) -> None:
        self._engine.call(command).result()


def _check_path(path: str) -> None:
    """Refuses what pathlib would raise its own errors for."""
    if not path:  # It would mean the working directory.
        raise ConfigError("the path is empty")
    try:
        Path(path).expanduser().is_dir()
    except (OSError, RuntimeError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        raise ConfigError(f"cannot use the path {excerpt(path)}: {reason}") from None
