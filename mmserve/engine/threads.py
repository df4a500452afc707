"""Sets how many threads the kernels and torch compute on."""

import os

import torch

from mmserve.cores import usable_cores


def limit_threads(ranks: int = 1) -> None:
    """Take one rank's share of the usable cores. torch's default ignores a container's quota."""
    if not os.environ.get("OMP_NUM_THREADS"):
        default = torch.get_num_threads()
        if (threads := max(1, min(default, usable_cores()) // ranks)) < default:
            torch.set_num_threads(threads)
