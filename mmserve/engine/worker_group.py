"""Starts and connects an engine's ranks, and exits this process if another dies or freezes."""

import os
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
from torch import distributed

from mmserve.config import ConfigError, EngineOptions, ModelConfig
from mmserve.distributed.ranks import Ranks
from mmserve.distributed.torchrun import torchrun_place
from mmserve.engine import wire
from mmserve.engine.threads import limit_threads
from mmserve.engine.watchdog import BEAT_SECONDS, STEP_TIMEOUT, exit_with_error, log_line
from mmserve.kernels import resolve_device
from mmserve.runner.loading import Model

_FOREVER = timedelta(days=3650)  # Waiting for a step never times out: the heartbeat sees faults.
_JOIN_TIMEOUT = timedelta(minutes=10)


class WorkerGroup:
    """The ranks find each other through the file `rendezvous`. Under torchrun it is None."""

    def __init__(self, ranks: Ranks, rendezvous: Path | None) -> None:
        self.ranks, self._rendezvous = ranks, rendezvous
        log_line(f"rank {ranks.rank} pid {os.getpid()}")
        if rendezvous or os.environ.get("LOCAL_WORLD_SIZE") == str(ranks.size):
            loopback = "lo0" if sys.platform == "darwin" else "lo"
            os.environ |= {"GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback}
        # torchrun sets OMP_NUM_THREADS wherever it starts several ranks on one machine.
        limit_threads(ranks.size if rendezvous else 1)
        self._local_rank = ranks.rank if rendezvous else int(os.environ["LOCAL_RANK"])
        distributed.init_process_group(
            "gloo",
            rendezvous.as_uri() if rendezvous else "env://",
            _JOIN_TIMEOUT,
            world_size=ranks.size,
            rank=ranks.rank,
        )
        self._message_group: Any = distributed.new_group(timeout=_FOREVER)

    def broadcast(self, message: wire.Message) -> None:
        data = wire.encode(message)
        distributed.broadcast(torch.tensor([len(data)]), 0, self._message_group)
        distributed.broadcast(torch.frombuffer(data, dtype=torch.uint8), 0, self._message_group)

    def receive(self) -> Any:
        size = torch.tensor([0])
        distributed.broadcast(size, 0, self._message_group)
        data = bytearray(int(size))
        distributed.broadcast(torch.frombuffer(data, dtype=torch.uint8), 0, self._message_group)
        return wire.decode(data)

    def start(self, options: EngineOptions, on_beat: Callable[[], None] = lambda: None) -> Ranks:
        """Begin the heartbeat, take this rank's device, and connect the model's collectives."""
        beats = distributed.new_group(timeout=timedelta(seconds=options.rank_timeout))
        threading.Thread(target=self._beat, args=(beats, on_beat), daemon=True).start()
        on_gpu = resolve_device(options.kernels, options.device) == "cuda"
        if on_gpu:
            torch.cuda.set_device(self._local_rank)
            # Otherwise NCCL's monitor would go on reading the rendezvous file after it is removed.
            os.environ.setdefault("TORCH_NCCL_DUMP_ON_TIMEOUT", "0")
        # The time-out also covers ranks that are slower to load their weights.
        group = distributed.new_group(timeout=STEP_TIMEOUT, backend="nccl" if on_gpu else "gloo")
        ranks = Ranks(self.ranks.rank, self.ranks.size, group)
        ranks.min_over_ranks(
            0, torch.device("cuda" if on_gpu else "cpu")
        )  # NCCL connects on first use.
        if self._rendezvous and not ranks.rank:
            shutil.rmtree(self._rendezvous.parent)  # The engine may be killed, so clean up now.
        return ranks

    def report_weights(self, model: Model) -> None:
        parts = ", ".join(f"{size} in the {part}" for part, size in model.weight_bytes.items())
        total = sum(model.weight_bytes.values())
        log_line(f"rank {self.ranks.rank} holds {total} bytes of weights: {parts}")

    def _beat(self, group: Any, on_beat: Callable[[], None]) -> None:
        """This runs in a thread, so it goes on during a long step and while the engine is idle."""
        try:
            while True:
                distributed.all_reduce(torch.zeros(1), group=group)
                on_beat()
                time.sleep(BEAT_SECONDS)
        except (RuntimeError, OSError):
            exit_with_error(f"rank {self.ranks.rank} stops: another process has died or is frozen")


def start_workers(options: EngineOptions, config: ModelConfig) -> WorkerGroup:
    """Become rank 0. Without torchrun, start the workers as child processes."""
    ranks = Ranks(0, options.tensor_parallel_size)
    ranks.split_heads(config.decoder)  # This refuses a bad size before any process starts.
    if place := torchrun_place(options):
        if place[0]:
            raise ConfigError("under torchrun, only `mmserve serve` can use tensor parallelism")
        workers = WorkerGroup(ranks, None)
    else:
        on_gpu = resolve_device(options.kernels, options.device) == "cuda"
        if on_gpu and ranks.size > torch.cuda.device_count():
            raise ConfigError(f"{ranks.size} ranks need as many GPUs: {torch.cuda.device_count()}")
        rendezvous = Path(tempfile.mkdtemp(prefix="mmserve-"), "rendezvous")
        for rank in range(1, ranks.size):
            arguments = map(str, (rank, ranks.size, rendezvous))
            command = [sys.executable, "-P", "-m", "mmserve.engine.worker", *arguments]
            child = subprocess.Popen(command, stdin=subprocess.PIPE)  # It exits when this closes.
            threading.Thread(target=_watch, args=(rank, child), daemon=True).start()
        workers = WorkerGroup(ranks, rendezvous)
    workers.broadcast(options)
    workers.broadcast(config)
    return workers


def _watch(rank: int, child: "subprocess.Popen[bytes]") -> None:
    exit_with_error(f"rank {rank} exited with status {child.wait()}")
