"""Runs the front end's commands on rank 0."""

from collections import deque
from collections.abc import Callable, Iterator

from mmserve.config import ConfigError
from mmserve.engine.commands import (
    Command,
    CommitWeights,
    FlushCache,
    LoadAdapter,
    Pause,
    Resume,
    UnloadAdapter,
    WeightsCommand,
)
from mmserve.engine.core import Engine
from mmserve.engine.messages import Reply, Update
from mmserve.engine.weight_reloader import WeightReloader


class CommandQueue:
    def __init__(
        self,
        engine: Engine,
        reloader: WeightReloader,
        broadcast: Callable[[WeightsCommand], None] | None = None,
    ) -> None:
        self._engine, self._reloader, self._broadcast = engine, reloader, broadcast
        self._commands: deque[Command] = deque()

    def add(self, command: Command) -> None:
        self._commands.append(command)

    def run(self) -> Iterator[Update | Reply]:
        """Call this between steps. It stops at a pause that still waits for some answers."""
        engine = self._engine
        while self._commands:
            command, deltas, error = self._commands[0], [], None
            if isinstance(command, Pause):
                deltas = engine.pause(command.abort)
                if not engine.is_idle:
                    return
            else:
                error = self._execute(command)
            self._commands.popleft()
            yield Update(engine.stats, deltas)
            yield Reply(error)

    def _execute(self, command: Command) -> ConfigError | None:
        engine = self._engine
        if isinstance(command, WeightsCommand):
            return self._change_weights(command)
        if isinstance(command, LoadAdapter):
            try:
                engine.load_adapter(command.name, command.adapter)
            except ConfigError as error:
                return error
        elif isinstance(command, UnloadAdapter):
            engine.unload_adapter(command.name)
        elif isinstance(command, FlushCache):
            engine.flush_cache()
        elif isinstance(command, Resume):
            engine.resume()
        return None

    def _change_weights(self, command: WeightsCommand) -> ConfigError | None:
        if isinstance(command, CommitWeights):
            assert self._engine.is_idle, "an answer would mix two sets of weights"
            self._engine.flush_cache()
        if self._broadcast:
            self._broadcast(command)
        return self._reloader.run(command)
