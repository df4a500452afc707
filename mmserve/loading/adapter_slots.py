"""The room for LoRA adapters on a device. The scheduler says which adapter each slot holds."""

from collections.abc import Callable, Sequence

import torch
from torch.nn import functional as F

from mmserve.adapter import Adapter, LoraModule
from mmserve.config import ConfigError
from mmserve.kernels.interface import Kernels, LoraFactors, LoraSlots
from mmserve.loading.parts import Part


class AdapterSlots:
    """An adapter is never merged into the weights, so one batch can mix several."""

    def __init__(
        self, kernels: Kernels, num_slots: int, max_rank: int, rename: Callable[[str], str]
    ) -> None:
        """`rename` is the family's `tensor_name`."""
        self._kernels, self._num_slots, self._max_rank = kernels, num_slots, max_rank
        self._rename = rename
        self._matrices: list[tuple[Sequence[Part], LoraSlots]] = []

    @property
    def num_bytes(self) -> int:
        return sum(lora.a.nbytes + lora.b.nbytes for _, lora in self._matrices)

    @property
    def layers(self) -> dict[str, Part]:
        """Those that an adapter may change."""
        return {part.name: part for parts, _ in self._matrices for part in parts}

    def add(self, parts: Sequence[Part]) -> LoraSlots:
        """Every rank holds all of a, and the rows of b for its own outputs."""
        for known, lora in self._matrices:
            if known == parts:  # A reload builds the layers again.
                return lora
        width = parts[0].in_features + parts[0].more_inputs
        sizes = [part.num_own_outputs for part in parts]
        lora = self._kernels.new_lora(self._num_slots, self._max_rank, width, sizes)
        self._matrices.append((parts, lora))
        return lora

    def check(self, adapter: Adapter) -> None:
        layers = self.layers
        for name, module in self._modules(adapter).items():
            if name not in layers:
                raise ConfigError(f"the adapter changes {name}, {_why_not(name)}")
            shape = len(module.b), module.a.shape[1]
            if shape != (own := (layers[name].out_features, layers[name].in_features)):
                raise ConfigError(
                    f"the adapter is for another model: its {name} is {shape[0]} x {shape[1]}, "
                    f"not {own[0]} x {own[1]}"
                )
            if len(module.a) > self._max_rank:
                raise ConfigError(f"{name} has a rank above max_lora_rank, {self._max_rank}")

    def fill(self, slot: int, adapter: Adapter) -> None:
        modules = self._modules(adapter)
        for parts, lora in self._matrices:
            factors = [_factors(modules[p.name], p) if p.name in modules else None for p in parts]
            self._kernels.set_lora(lora, slot, factors)

    def _modules(self, adapter: Adapter) -> dict[str, LoraModule]:
        return {self._rename(name): module for name, module in adapter.modules.items()}


def _factors(module: LoraModule, part: Part) -> LoraFactors:
    a, b = torch.tensor(module.a), torch.tensor(module.b)
    return LoraFactors(F.pad(a, (0, part.more_inputs)), part.own_outputs(b), module.scale)


def _why_not(name: str) -> str:
    if name == "lm_head":
        return "and LoRA on the LM head is not supported"
    if ".experts" in name or name.endswith("mlp.gate"):
        return "and LoRA on routed experts or their router is not supported"
    return "which is not a linear layer of this model"
