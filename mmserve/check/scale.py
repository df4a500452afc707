"""How much work the checks and timings do on each kind of device."""

from dataclasses import dataclass

LOADS = (1, 32, 256)  # requests at once, in every timing


@dataclass(frozen=True)
class Scale:
    rows: int  # the most in one kernel call: enough to reach every choice of tile
    # Two powers of two, at which tiles and splits of the keys end.
    keys: int  # in the checks of attention
    context: int  # in its timings, and in the engine's checks
    prompt_tokens: int  # of each request in the engine's timing
    answer_tokens: int
    uncached_bytes: int  # more than the device's caches hold
    most_copies: int  # of a kernel's data, made to reach that size
    timing_seconds: float  # spent on one kernel


SCALES = {
    "cpu": Scale(140, 512, 256, 8, 24, 2**28, 4, 0.03),
    "cuda": Scale(2100, 8192, 1024, 128, 64, 2**30, 128, 0.2),
}
