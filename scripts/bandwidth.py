"""Measures how fast the CPU's threads read memory. It needs GCC."""

import ctypes
import subprocess
import tempfile
from functools import partial
from pathlib import Path

import torch
from engine_timing import timed

from mmserve.kernels.huge_pages import HugePages

LINE_BYTES = 64
STREAMS = (1, 4, 8, 16)  # for each thread; the best number depends on the CPU


class BandwidthMeter:
    def __init__(self, size: int = 2**30) -> None:
        source = Path(__file__).with_name("read_memory.c")
        with tempfile.NamedTemporaryFile(suffix=".so") as library:
            flags = ["-O2", "-march=native", "-fopenmp", "-shared", "-fPIC"]
            subprocess.run(["gcc", *flags, source, "-o", library.name], check=True)
            self._read_lines = ctypes.CDLL(library.name).read_lines
        self._read_lines.argtypes = [ctypes.c_int64] * 4
        self._read_lines.restype = ctypes.c_int64
        self._threads = torch.get_num_threads()
        streams = max(STREAMS) * self._threads
        # Streams that are a power of two apart would compete for the same sets of the cache.
        self._lines = streams * (size // LINE_BYTES // streams + 67)
        self.memory = HugePages().empty(self._lines * LINE_BYTES // 8, dtype=torch.int64).fill_(1)

    def read(self, streams: int) -> int:
        """The sum of `memory`."""
        return self._read_lines(self.memory.data_ptr(), self._lines, self._threads, streams)

    def measure(self, repeats: int) -> float:
        """The bytes a second of the fastest read."""
        fastest = min(timed(partial(self.read, streams)) for streams in STREAMS * repeats)
        return self.memory.nbytes / fastest
