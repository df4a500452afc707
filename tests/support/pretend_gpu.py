"""Stand-ins that let the engine take the GPU's code path on a machine without one."""

import json
import random
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from mmserve.check.random_weights import random_adapters
from mmserve.config import GIB, EngineOptions
from mmserve.distributed.ranks import SINGLE_RANK
from mmserve.engine.budgets import BUDGETS
from mmserve.engine.core import Engine
from mmserve.engine.validation import make_request
from mmserve.loading.dummy_weights import MetaWeights
from mmserve.models.model_config import load_model_config
from mmserve.request import MediaSpan, Prompt
from mmserve.runner.loading import build_model
from mmserve.sampling_params import SamplingParams
from support.grammars import compiled_grammar
from support.heads import head_settings, head_shapes, vocabulary_maps, write_head

META = torch.device("meta")
VOCAB_SIZE = 151936
# The grammar allows the first 94. Empty tokens would be special ones, which make a mask slow.
TOKEN_BYTES = (*(bytes([byte]) for byte in range(33, 127)), *[b" "] * (VOCAB_SIZE - 95), b"")
ANY_TEXT = json.dumps({"type": "regex", "pattern": "[!-~]*"})


@dataclass
class PretendGpu:
    total_bytes: int
    used: int = 0
    name: str = "a pretend GPU"

    def __post_init__(self):
        self._random = random.Random(0)

    def used_bytes(self):
        return self.used

    def time(self, launch):
        """At random, so that the tuner's choices differ from size to size."""
        return self._random.random()


def pretend_gpu(monkeypatch, cache_folder, gpu, **budget):
    monkeypatch.setattr("mmserve.engine.gpu.find_gpu", lambda device: gpu)
    monkeypatch.setitem(BUDGETS, "cuda", replace(BUDGETS["cuda"], **budget))
    monkeypatch.setenv("MMSERVE_CACHE_DIR", str(cache_folder))


def wide_config(folder):
    """The small Qwen3-VL in `folder`, with the widths and context of the 8B and its few layers."""
    config = load_model_config(str(folder))
    rope = replace(config.decoder.rope, inverse_frequencies=(0.5,) * 64, axes=(0, 1, 2, 0) * 16)
    sizes = {"hidden_size": 4096, "intermediate_size": 12288, "num_heads": 32, "num_kv_heads": 8}
    decoder = replace(
        config.decoder, **sizes, head_dim=128, rope=rope, vocab_size=VOCAB_SIZE, max_positions=2**18
    )
    sizes = {"hidden_size": 1152, "intermediate_size": 4304, "num_heads": 16, "patch_size": 16}
    vision = replace(config.vision, **sizes, position_table_side=48)
    return replace(
        config, decoder=decoder, vision=vision, eos_token_ids=frozenset([VOCAB_SIZE - 1])
    )


def write_meta_head(config, folder, layout):
    decoder = config.decoder
    names = ("vocab_size", "hidden_size", "intermediate_size", "rms_norm_eps")
    target = {name: getattr(decoder, name) for name in names} | {
        "num_attention_heads": decoder.num_heads,
        "num_key_value_heads": decoder.num_kv_heads,
        "max_position_embeddings": decoder.max_positions,
        "num_hidden_layers": decoder.num_layers,
    }
    settings = head_settings(target, layout, draft_vocab_size=32000 if layout == "eagle3" else None)
    shapes = head_shapes(settings, layout).items()
    tensors = {
        name: torch.empty(shape, dtype=torch.bfloat16, device=META) for name, shape in shapes
    }
    return write_head(folder, layout, settings, tensors | vocabulary_maps(settings))


def tensors_in(values):
    """Not torch's tree_leaves, which would take most of a test's time."""
    if isinstance(values, torch.Tensor):
        return [values]
    if isinstance(values, dict):
        values = tuple(values.values())
    is_nested = isinstance(values, tuple | list)
    return [tensor for value in values for tensor in tensors_in(value)] if is_nested else []


_RESULTS = {}


def _signature(value):
    if isinstance(value, torch.Tensor):
        return value.shape, value.stride(), value.dtype, value.is_meta
    return (
        tuple(map(_signature, value)) if isinstance(value, list | tuple) else (type(value), value)
    )


def _run_on_meta(operation, arguments, keywords):
    """torch works out most meta results in slow Python, so each one's layout is remembered."""
    if operation.is_view or not (arguments and getattr(arguments[0], "is_meta", False)):
        return operation(*arguments, **keywords)
    key = operation, _signature(arguments), _signature(tuple(keywords.items()))
    if key in _RESULTS:
        layout = _RESULTS[key]
        return (
            torch.empty_strided(*layout[:2], dtype=layout[2], device=META)
            if layout
            else arguments[0]
        )
    result = operation(*arguments, **keywords)
    if result is arguments[0]:
        _RESULTS[key] = None
    elif (
        torch.is_tensor(result)
        and result.is_meta
        and not torch._C._is_alias_of(result, arguments[0])
    ):
        _RESULTS[key] = _signature(result)
    return result


class MadeUpValues(TorchDispatchMode):
    """Answers the host's reads of meta tensors: every draft is a chain, and none is accepted."""

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        keywords, name = keywords or {}, operation.overloadpacket.__name__
        if name == "equal":
            return True
        if name in ("to", "_to_copy") and arguments[0].is_meta:
            targets = [x for x in (*arguments, *keywords.values()) if isinstance(x, torch.device)]
            if targets and targets[0].type == "cpu":
                shape, dtype = arguments[0].shape, arguments[0].dtype
                chain = (torch.arange(shape[-1]) - 1).clamp(min=0).expand(shape)
                return (torch.ones(shape) if len(shape) == 1 else chain).to(dtype)
        result = _run_on_meta(operation, arguments, keywords)
        self.note(operation, (arguments, keywords), result)
        return result

    def note(self, operation, inputs, result):
        pass


class MetaEngine:
    """The real engine and the Triton kernels' host code, on meta tensors. Use `MadeUpValues`."""

    def __init__(self, config, monkeypatch, cache_folder, gib, capturer, **options):
        from mmserve.kernels.triton.backend import TritonKernels

        options.setdefault("mm_processor_kwargs", {"max_pixels": 2**24})  # the 8B's
        options = EngineOptions(str(config.path), **options)
        kernels = TritonKernels(META, torch.bfloat16)
        self.model = build_model(config, options, SINGLE_RANK, kernels, MetaWeights())
        pretend_gpu(monkeypatch, cache_folder, PretendGpu(gib * GIB, 16 * GIB), capturer=capturer)
        self.engine = Engine(self.model, options, list(TOKEN_BYTES))
        self._grammar, self._count = compiled_grammar(TOKEN_BYTES, ANY_TEXT), 0
        self._adapters = [""]
        if self.model.adapters:  # Requests then take turns with these and the base model.
            for name, adapter in random_adapters(self.model.adapters.layers, 2).items():
                self.engine.load_adapter(name, adapter)
                self._adapters.append(name)

    def add(self, tokens=1, grids=(), grammar=False, **params):
        """A prompt of `tokens` text tokens of its own, and an image for each grid of tokens."""
        self._count += 1
        token_ids, images = [self._count] * tokens, []
        for rows, columns in grids:
            pixels = np.zeros((4 * rows * columns, 3, 256), np.uint8)
            digest, grid = f"{self._count} {len(images)}".encode(), (2 * rows, 2 * columns)
            images.append(MediaSpan(len(token_ids), rows * columns, digest, pixels, (1, *grid)))
            token_ids += [0] * (rows * columns)
        params = SamplingParams(**{"max_tokens": 500} | params)
        request = make_request(
            Prompt(token_ids, tuple(images)), params, self.model.config, self.engine.info
        )
        adapter = self._adapters[self._count % len(self._adapters)]
        self.engine.add(
            replace(request, grammar=self._grammar if grammar else None, adapter=adapter)
        )
        return request.id

    def step_until_all_decode(self):
        scheduler = self.engine.scheduler
        while self.engine.stats.num_waiting or not all(s.has_output for s in scheduler.running):
            self.engine.step()
