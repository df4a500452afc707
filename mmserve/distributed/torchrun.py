"""Whether torchrun started this process as one of an engine's ranks. No torch here."""

import os

from mmserve.config import ConfigError, EngineOptions


def torchrun_place(options: EngineOptions) -> tuple[int, int] | None:
    """The rank, and the number of ranks."""
    if options.tensor_parallel_size == 1 or "TORCHELASTIC_RUN_ID" not in os.environ:
        return None
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    if size != options.tensor_parallel_size:
        raise ConfigError(
            f"torchrun started {size} ranks, but tensor_parallel_size is "
            f"{options.tensor_parallel_size}"
        )
    return rank, size
