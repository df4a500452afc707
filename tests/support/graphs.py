"""CUDA graphs, imitated on any device: a replay repeats each operation on the very same tensors.

As with the real thing, no Python runs again, so a value that a stage took from the host is stale.
"""

import contextlib
import inspect
from dataclasses import replace

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from mmserve.engine.budgets import BUDGETS
from mmserve.kernels.interface import Kernels, RecordsLayers, Routing, SumsInParts

KERNELS = [
    name
    for protocol in (Kernels, RecordsLayers, SumsInParts)
    for name, _ in inspect.getmembers(protocol, inspect.isfunction)
    if name[0] != "_"
]
_HOST_TRAFFIC = ("_local_scalar_dense", "item", "is_nonzero", "nonzero", "lift_fresh")


def _outputs(result):
    if isinstance(result, Routing):
        return vars(result).values()
    return result if isinstance(result, tuple | list) else (result,)


class Tape(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        assert not operation.__name__.startswith(_HOST_TRAFFIC), f"{operation} inside a graph"
        result = operation(*arguments, **keywords or {})
        self.calls.append((operation, arguments, keywords or {}, result))
        return result

    def taped(self, kernel):
        def call(*arguments):
            with _disable_current_modes():
                result = kernel(*arguments)
            self.calls.append((kernel, arguments, {}, result))
            return result

        return call

    def replay(self):
        for operation, arguments, keywords, recorded in self.calls:
            result = operation(*arguments, **keywords)
            for old, new in zip(_outputs(recorded), _outputs(result), strict=True):
                if isinstance(new, torch.Tensor) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)


class FakeGraphCapturer:
    def __init__(self, kernels):
        self._kernels = kernels

    def capture(self, stage):
        tape, kernels = Tape(), self._kernels
        names = [name for name in KERNELS if hasattr(kernels, name)]
        vars(kernels).update({name: tape.taped(getattr(kernels, name)) for name in names})
        try:
            with tape:
                return tape.replay, stage()
        finally:
            for name in names:
                delattr(kernels, name)


@contextlib.contextmanager
def like_a_gpu(kernels, overlap=True, graphs=True):
    """Engines made in here run their steps as they would on a GPU."""
    device, usual = kernels.device.type, dict(BUDGETS)
    capturer = (lambda: FakeGraphCapturer(kernels)) if graphs else None
    BUDGETS[device] = replace(
        usual["cpu"], native_trees=False, overlap=overlap, capturer=capturer, graph_tokens=64
    )
    try:
        yield
    finally:
        BUDGETS.clear()
        BUDGETS.update(usual)
