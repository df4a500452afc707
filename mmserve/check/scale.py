"""The problem sizes of the checks and timings, for each kind of device."""

from dataclasses import dataclass

LOADS = (1, 32, 256)  # The batch sizes at which decoding is timed.


@dataclass(frozen=True)
class Scale:
    rows: int  # The most rows in one kernel call, enough to reach every tile size.
    # `keys` and `context` are powers of two, because attention's tiles and KV splits end there.
    keys: int  # The KV length in the attention checks.
    context: int  # The KV length in the attention timings and the engine checks.
    compared_tokens: int  # The answer length in the engine checks.
    prompt_tokens: int  # The prompt length in the engine timing.
    answer_tokens: int
    uncached_bytes: int  # More than the device's caches hold.
    max_copies: int  # The most copies of a kernel's inputs made to reach that size.
    timing_seconds: float  # The time spent on each kernel.
    # Timed in addition to LOADS. Sizes between powers of two expose partly filled tiles.
    matmul_rows: tuple[int, ...]
    prefill_tokens: tuple[int, ...]
    image_patches: tuple[int, ...]  # Multiples of 64, the patches in a window.


SCALES = {
    "cpu": Scale(
        rows=140,
        keys=512,
        context=256,
        compared_tokens=20,
        prompt_tokens=8,
        answer_tokens=24,
        uncached_bytes=2**28,
        max_copies=4,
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
        max_copies=128,
        timing_seconds=0.2,
        matmul_rows=(96, 288, 512, 768, 1024, 1500, 2048, 5000, 8192),
        prefill_tokens=(512, 2048, 8192),
        image_patches=(1024, 5120, 16384),
    ),
}
