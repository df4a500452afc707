"""A rank above 0. It decides nothing, not even its options: it executes rank 0's orders.

`python -m mmserve.engine.worker RANK SIZE RENDEZVOUS_FILE`, or `follow` under torchrun.
"""

import gc
import os
import sys
import threading
import time
from pathlib import Path
from typing import NoReturn

from mmserve.config import ConfigError
from mmserve.distributed.ranks import Ranks
from mmserve.engine.budgets import budget_for
from mmserve.engine.sizing import start_runner
from mmserve.engine.watchdog import give_up
from mmserve.engine.worker_group import WorkerGroup
from mmserve.models.model_config import load_model_config
from mmserve.runner.loading import load_model

_GRACE_SECONDS = 10  # for rank 0 to meet the same error, and be the one to report it


def follow(rank: int, size: int, rendezvous: Path | None = None) -> NoReturn:
    team = WorkerGroup(Ranks(rank, size), rendezvous)
    options = team.listen()
    try:
        ranks = team.start(options)
        config = load_model_config(options.model, with_weights=options.load_format != "dummy")
        model = load_model(config, options, ranks)
        team.report_weights(model)
        runner = start_runner(model, options, budget_for(model, options)).runner
    except ConfigError as error:
        time.sleep(_GRACE_SECONDS)
        give_up(f"rank {rank} cannot start: {error}")
    gc.freeze()
    try:
        while True:
            runner.execute(team.listen())
    except RuntimeError as error:
        give_up(f"rank {rank} stops: {error}")


def _exit_with_parent() -> None:
    os.read(0, 1)
    os._exit(0)


if __name__ == "__main__":
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    follow(int(sys.argv[1]), int(sys.argv[2]), Path(sys.argv[3]))
