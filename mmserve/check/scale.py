"""How much work the checks and timings do on each kind of device."""

from dataclasses import dataclass

LOADS = (1, 32, 256)  # requests at once, in the timings of decoding


@dataclass(frozen=True)
class Scale:
    rows: int  # the most in one kernel call: enough to reach every choice of tile
    # Two powers of two, at which tiles and splits of the keys end.
    keys: int  # in the checks of attention
    context: int  # in its timings, and in the engine's checks
    compared_tokens: int  # of each answer in the engine's checks
    prompt_tokens: int  # of each request in the engine's timing
    answer_tokens: int
    uncached_bytes: int  # more than the device's caches hold
    most_copies: int  # of a kernel's data, made to reach that size
    timing_seconds: float  # spent on one kernel
    matmul_rows: tuple[int, ...]  # beyond LOADS; a size between powers of two shows wasted tiles
    prefill_tokens: tuple[int, ...]
    image_patches: tuple[int, ...]  # multiples of 64, the patches in a window


SCALES = {
    "cpu": Scale(
        rows=140,
        keys=512,
        context=256,
        compared_tokens=20,
        prompt_tokens=8,
        answer_tokens=24,
        uncached_bytes=2**28,
        most_copies=4,
        timing_seconds=0.03,
        matmul_rows=(288,),
        prefill_tokens=(300,),
        image_patches=(256,),
    ),
    "cuda": Scale(
        rows=2100,
        keys=8192,
        context=1024,
        compared_tokens=20,
        prompt_tokens=128,
        answer_tokens=64,
        uncached_bytes=2**30,
        most_copies=128,
        timing_seconds=0.2,
        matmul_rows=(96, 288, 512, 768, 1024, 1500, 2048, 5000, 8192),
        prefill_tokens=(512, 2048, 8192),
        image_patches=(1024, 5120, 16384),
    ),
}
