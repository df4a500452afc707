"""The engine's process: `python -m mmserve.engine.process SOCKET_FD`."""

import gc
import os
import signal
import sys
import threading
import traceback
from multiprocessing.connection import Connection
from queue import Empty, SimpleQueue
from typing import Any

if __name__ == "__main__":
    gc.disable()  # The imports below make many objects, and little garbage.

import torch

from mmserve.config import ConfigError
from mmserve.engine.command_queue import CommandQueue
from mmserve.engine.core import Engine
from mmserve.engine.heap import trim_heap
from mmserve.engine.messages import Abort, Heartbeat, Submit, Update
from mmserve.engine.prefault import Prefaulter
from mmserve.engine.threads import limit_threads
from mmserve.engine.watchdog import Watchdog, exit_with_error
from mmserve.engine.weight_reloader import WeightReloader
from mmserve.engine.worker_group import start_workers
from mmserve.request import EngineStats
from mmserve.runner.loading import load_model

_PAUSE_SECONDS = 0.1  # A client that sends one request after another is back sooner than this.
_IDLE_SECONDS = 30  # After this long without work, freed memory is given back to the system.


def main() -> None:
    # The front end handles a signal to the process group, since it may have answers to finish.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    connection = Connection(int(sys.argv[1]))
    inbox: SimpleQueue[Any] = SimpleQueue()
    threading.Thread(target=_receive, args=(connection, inbox), daemon=True).start()
    options, config = inbox.get()
    send_lock = threading.Lock()  # The heartbeat is sent from another thread.

    def send(message: object) -> None:
        with send_lock:
            connection.send(message)

    def send_stats(stats: EngineStats) -> None:
        """Encoding an image may take long, and its request should count as running meanwhile."""
        send(Update(stats, []))

    watchdog = Watchdog(lambda: send(Heartbeat(options.rank_timeout)))
    try:
        if options.tensor_parallel_size == 1:
            limit_threads()
            broadcast, model = None, load_model(config, options)
            engine = Engine(model, options, *inbox.get(), on_encode=send_stats)
            watchdog.start()
        else:
            workers = start_workers(options, config)
            model = load_model(config, options, workers.start(options, watchdog.beat))
            workers.report_weights(model)
            broadcast = workers.broadcast
            engine = Engine(model, options, *inbox.get(), broadcast=broadcast, on_encode=send_stats)
    except ConfigError as error:
        send(error)
        os._exit(0)
    commands = CommandQueue(engine, WeightReloader(model, options), broadcast)
    freeze_gc()
    send(Heartbeat(options.rank_timeout))
    send(engine.info)
    prefaulter = Prefaulter(engine.runner.caches.kv, engine.scheduler.pool)
    while True:
        if engine.is_idle or not inbox.empty():
            send(_handle_messages(engine, commands, _wait_for_messages(inbox, prefaulter)))
        if not engine.is_idle:
            with watchdog.step():
                deltas = engine.step()
            send(Update(engine.stats, deltas))
        for message in commands.run():
            send(message)


def freeze_gc() -> None:
    gc.freeze()  # Otherwise each full collection would stall a step to walk torch's objects.
    gc.set_threshold(50_000)  # A step makes thousands of objects, but no cycles.


def _receive(connection: Connection, inbox: SimpleQueue[Any]) -> None:
    try:
        while True:
            inbox.put(connection.recv())
    except (EOFError, OSError):
        os._exit(0)  # The front end is gone, so nobody would read the results.
    except Exception:
        traceback.print_exc()
        os._exit(1)


def _wait_for_messages(inbox: SimpleQueue[Any], prefaulter: Prefaulter) -> list[Any]:
    """The next message, and all that came with it. A long wait is used to tend the memory."""

    def receive(timeout: float | None) -> list[Any]:
        try:
            return [inbox.get(timeout=timeout), *(inbox.get() for _ in range(inbox.qsize()))]
        except Empty:
            return []

    if messages := receive(_PAUSE_SECONDS):
        return messages
    while inbox.empty() and prefaulter.touch_more():
        pass
    if messages := receive(_IDLE_SECONDS):
        return messages
    trim_heap()
    return receive(None)


def _handle_messages(engine: Engine, commands: CommandQueue, messages: list[Any]) -> Update:
    deltas = []
    for message in messages:
        if isinstance(message, Abort):
            deltas += engine.abort(message.request_id)
        elif isinstance(message, Submit):
            deltas += engine.add(*message.requests)
        else:
            commands.add(message)
    return Update(engine.stats, deltas)


if __name__ == "__main__":
    gc.freeze()
    gc.enable()
    try:
        main()
    except ConnectionError:  # The front end is gone.
        os._exit(0)
    except torch.OutOfMemoryError as error:
        exit_with_error(f"rank 0 stops: {error}")
    except Exception:
        traceback.print_exc()
        os._exit(1)  # A normal exit could wait for a collective that never ends.
