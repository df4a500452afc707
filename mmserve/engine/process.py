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

import torch

from mmserve.config import ConfigError
from mmserve.engine.core import Engine
from mmserve.engine.heap import trim_heap
from mmserve.engine.messages import Abort, Flush, Heartbeat, Update
from mmserve.engine.watchdog import Watchdog, give_up
from mmserve.engine.worker_group import lead
from mmserve.runner.loading import load_model

_IDLE_SECONDS = 30  # after which the memory that steps have freed goes back to the system


def main() -> None:
    # A signal to the whole group is the front end's to handle: it may still have answers to end.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    connection = Connection(int(sys.argv[1]))
    inbox: SimpleQueue[Any] = SimpleQueue()
    threading.Thread(target=_receive, args=(connection, inbox), daemon=True).start()
    options, config = inbox.get()
    sending = threading.Lock()  # the heartbeat has a thread of its own

    def send(message: object) -> None:
        with sending:
            connection.send(message)

    watchdog = Watchdog(lambda: send(Heartbeat(options.rank_timeout)))
    try:
        if options.tensor_parallel_size == 1:
            engine = Engine(load_model(config, options), options, *inbox.get())
            watchdog.start()
        else:
            team = lead(options, config)
            model = load_model(config, options, team.start(options, watchdog.beat))
            team.report_weights(model)
            token_bytes, special_tokens = inbox.get()
            engine = Engine(model, options, token_bytes, special_tokens, team.tell)
    except ConfigError as error:
        send(error)
        os._exit(0)
    engine.on_encode = lambda: send(Update(engine.stats, []))  # its request counts as running
    freeze_gc()
    send(Heartbeat(options.rank_timeout))
    send(engine.info)
    while True:
        if engine.is_idle or not inbox.empty():
            send(_handle_messages(engine, inbox))
        if not engine.is_idle:
            with watchdog.step():
                deltas = engine.step()
            send(Update(engine.stats, deltas))


def freeze_gc() -> None:
    gc.freeze()  # or each full collection would stall a step to walk all of torch
    gc.set_threshold(50_000)  # a step makes thousands of objects, and no cycle


def _receive(connection: Connection, inbox: SimpleQueue[Any]) -> None:
    try:
        while True:
            inbox.put(connection.recv())
    except (EOFError, OSError):
        os._exit(0)  # the front end is gone, so no work in hand is of use
    except Exception:
        traceback.print_exc()
        os._exit(1)


def _handle_messages(engine: Engine, inbox: SimpleQueue[Any]) -> Update:
    """Wait for a message, and handle it along with all that came with it."""
    try:
        first = inbox.get(timeout=_IDLE_SECONDS)
    except Empty:
        trim_heap()
        first = inbox.get()
    deltas, num_flushes = [], 0
    for message in [first, *(inbox.get() for _ in range(inbox.qsize()))]:
        if isinstance(message, Abort):
            deltas += engine.abort(message.request_id)
        elif isinstance(message, Flush):
            engine.flush_cache()
            num_flushes += 1
        else:
            engine.add(*message.requests)
    return Update(engine.stats, deltas, num_flushes)


if __name__ == "__main__":
    try:
        main()
    except ConnectionError:  # as in _receive
        os._exit(0)
    except torch.OutOfMemoryError as error:
        give_up(f"rank 0 stops: {error}")
    except Exception:
        traceback.print_exc()
        os._exit(1)  # without waiting for any collective
