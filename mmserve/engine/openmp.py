"""How long the engine's idle OpenMP threads spin before they sleep."""

import os

# GCC's default is 300,000 turns, which is milliseconds. When anything else takes a core, such as
# the decoding of an image, the spinning thread then keeps the one with work off the other core at
# every kernel's end.
SPIN_COUNT = 10_000


def openmp_environment() -> dict[str, str]:
    """What to add to a rank's environment before it imports torch. An operator's choice stands."""
    if os.environ.keys() & {"GOMP_SPINCOUNT", "OMP_WAIT_POLICY"}:
        return {}
    return {"GOMP_SPINCOUNT": str(SPIN_COUNT)}
