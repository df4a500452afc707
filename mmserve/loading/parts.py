"""Says which of a checkpoint's linear layers a matrix is made of."""

import math
from dataclasses import dataclass, field

from torch import Tensor
from torch.nn import functional as F


@dataclass(frozen=True)
class Part:
    """One layer in a matrix, which may fuse several that read the same input."""

    name: str
    out_features: int
    in_shape: tuple[int, ...]  # A convolution has several dimensions here.
    shard: slice | list[int] = field(default_factory=lambda: slice(None))  # this rank's outputs
    # Padding, with weights of zero.
    more_outputs: int = 0
    more_inputs: int = 0
    is_sensitive: bool = False  # It is small, and `--quantization int4` leaves it 8 bits.

    @property
    def in_features(self) -> int:
        return math.prod(self.in_shape)

    @property
    def num_own_outputs(self) -> int:
        shard = self.shard
        own = range(self.out_features)[shard] if isinstance(shard, slice) else shard
        return len(own) + self.more_outputs

    def own_outputs(self, values: Tensor) -> Tensor:
        """This rank's rows of [out_features, any] values, with the padding."""
        own = values[self.shard]
        return F.pad(own, (0, 0, 0, self.more_outputs)) if self.more_outputs else own
