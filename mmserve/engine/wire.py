"""Encodes rank 0's messages as JSON and raw arrays, so nothing from the network is unpickled."""

import json
import math
from collections.abc import Callable
from dataclasses import fields
from pathlib import Path
from typing import Any

import numpy as np

from mmserve.adapter import Adapter, LoraModule
from mmserve.config import (
    DecoderConfig,
    DeltaNetConfig,
    EngineOptions,
    ModelConfig,
    MoeConfig,
    QuantizationConfig,
    QuantizationGroup,
    RopeConfig,
    VisionConfig,
)
from mmserve.engine.commands import CommitWeights, DiscardWeights, StageWeights, WeightsCommand
from mmserve.request import MediaSpan
from mmserve.runner.scheduler_output import (
    ImageChunk,
    NewRequest,
    Prefill,
    SamplingBatch,
    SamplingFlags,
    SchedulerOutput,
    Scoring,
)
from mmserve.sampling.sampler import SamplerSettings
from mmserve.scheduler.encoder_cache import ImageSlice
from mmserve.spec.tree import DraftTreeConfig

Message = SchedulerOutput | EngineOptions | ModelConfig | WeightsCommand

_RECORDS = (
    *(EngineOptions, ModelConfig, DecoderConfig, RopeConfig, VisionConfig),
    *(DeltaNetConfig, MoeConfig, QuantizationConfig, QuantizationGroup),
    *(SchedulerOutput, NewRequest, Prefill, Scoring, ImageChunk, ImageSlice, MediaSpan),
    *(SamplingBatch, SamplingFlags, SamplerSettings, DraftTreeConfig),
    *(Adapter, LoraModule, StageWeights, CommitWeights, DiscardWeights),
)
_CLASSES = {kind.__name__: kind for kind in _RECORDS}
_BUILT_INS: dict[str, Callable[[Any], Any]] = {
    "tuple": tuple,
    "frozenset": frozenset,
    "dict": dict,
    "bytes": bytes.fromhex,
    "path": Path,
}


def encode(message: Message) -> bytearray:
    arrays = bytearray()
    offsets: dict[int, int] = {}  # by id(), so that an array that choices share is sent once

    def tagged(value: Any) -> Any:
        if value is None or isinstance(value, int | float | str):
            return value
        if isinstance(value, list):
            return [tagged(item) for item in value]
        if isinstance(value, tuple | frozenset):
            return {type(value).__name__: tagged(list(value))}
        if isinstance(value, Path):
            return {"path": str(value)}
        if isinstance(value, dict):
            return {"dict": [[key, tagged(item)] for key, item in value.items()]}
        if isinstance(value, bytes):
            return {"bytes": value.hex()}
        if isinstance(value, np.ndarray):
            if id(value) not in offsets:
                offsets[id(value)] = len(arrays)
                arrays.extend(value.tobytes())
            return {"array": [value.dtype.str, value.shape, offsets[id(value)]]}
        return {type(value).__name__: tagged([getattr(value, f.name) for f in fields(value)])}

    return bytearray(json.dumps(tagged(message)).encode()) + b"\n" + arrays


def decode(data: bytearray) -> Any:
    header, _, arrays = data.partition(b"\n")

    def untagged(item: dict[str, Any]) -> Any:
        ((tag, value),) = item.items()
        if tag == "array":
            dtype, shape, offset = value
            return np.frombuffer(arrays, dtype, math.prod(shape), offset).reshape(shape)
        if tag in _CLASSES:
            return _CLASSES[tag](*value)
        return _BUILT_INS[tag](value)

    return json.loads(header, object_hook=untagged)
