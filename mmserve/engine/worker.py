"""A worker is a rank above 0. Rank 0 sends it the options, the config, each step and each reload.

It starts as `python -m mmserve.engine.worker RANK SIZE RENDEZVOUS_FILE`, or through `run_worker`
under torchrun.
"""

import gc
import os
import sys
import threading
import time
from dataclasses import replace
from pathlib import Path
from typing import NoReturn

if __name__ == "__main__":
    gc.disable()  # The imports below make many objects, and little garbage.

from mmserve.config import ConfigError
from mmserve.distributed.ranks import Ranks
from mmserve.engine.budgets import budget_for
from mmserve.engine.commands import WeightsCommand
from mmserve.engine.sizing import start_runner
from mmserve.engine.watchdog import exit_with_error
from mmserve.engine.weight_reloader import WeightReloader
from mmserve.engine.worker_group import WorkerGroup
from mmserve.loading.folder import fetch_weights, find_folder
from mmserve.runner.loading import load_model

_GRACE_SECONDS = 10  # time for rank 0 to hit the same error, and report it to the user


def run_worker(rank: int, size: int, rendezvous: Path | None = None) -> NoReturn:
    workers = WorkerGroup(Ranks(rank, size), rendezvous)
    options, config = workers.receive(), workers.receive()
    try:
        ranks = workers.start(options)
        # It may be on another machine.
        folder = find_folder(options.model, options.revision, options.download_dir)
        config = replace(config, path=folder)
        if options.load_format != "dummy":
            fetch_weights(options.model, folder, options.download_dir)
        model = load_model(config, options, ranks)
        workers.report_weights(model)
        runner = start_runner(model, options, budget_for(model, options)).runner
    except ConfigError as error:
        time.sleep(_GRACE_SECONDS)
        exit_with_error(f"rank {rank} cannot start: {error}")
    gc.freeze()
    reloader = WeightReloader(model, options)
    try:
        while True:
            if isinstance(message := workers.receive(), WeightsCommand):
                reloader.run(message)
            else:
                runner.execute(message)
    except RuntimeError as error:
        exit_with_error(f"rank {rank} stops: {error}")


def _exit_with_parent() -> None:
    os.read(0, 1)  # This returns when rank 0 exits, which closes the pipe.
    os._exit(0)


if __name__ == "__main__":
    gc.freeze()
    gc.enable()
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    run_worker(int(sys.argv[1]), int(sys.argv[2]), Path(sys.argv[3]))
