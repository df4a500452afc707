"""A LoRA adapter, as plain data that travels to the engine, its ranks and its replicas."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

NO_ADAPTER = -1  # in place of an adapter's slot, for the base model


@dataclass(frozen=True, eq=False)
class LoraModule:
    """One linear layer's output gains scale * (b @ a @ x)."""

    a: NDArray[np.float32]  # [rank, in]
    b: NDArray[np.float32]  # [out, rank]
    scale: float


@dataclass(frozen=True)
class Adapter:
    digest: bytes  # of its contents. Caches and slots go by this, since a name can be loaded again.
    modules: dict[str, LoraModule] = field(compare=False, repr=False)  # by the loader's names

    @cached_property
    def changes_tower(self) -> bool:
        return any(not name.startswith("layers.") for name in self.modules)
