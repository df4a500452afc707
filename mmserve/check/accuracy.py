"""Compares the engine's logprobs with those of transformers in float32, on the same weights."""

import math
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from safetensors import safe_open
from torch import Tensor

from mmserve.check.compare import coarser, matmul_precision
from mmserve.check.dequantized import DequantizedTwin
from mmserve.check.machine import free_host_memory
from mmserve.check.quantized_layers import has_quantized_layers
from mmserve.check.report import Mismatch, Report, Skip, release_memory
from mmserve.check.rounding import add_rounding
from mmserve.check.seeded_checkpoint import write_seeded_checkpoint
from mmserve.check.transformers_model import (
    answer_logprobs,
    load_transformers_model,
    transformers_knows,
)
from mmserve.check.tuning import keep_reference_tiles
from mmserve.check.workload import Subject, random_image, request
from mmserve.config import PAGE_SIZE, EngineOptions, ModelConfig
from mmserve.models.model_config import load_model_config
from mmserve.request import Prompt, Token
from mmserve.runner.loading import kernels_for, load_model
from mmserve.vision.positions import mrope_positions

# The same on every device, so that errors measured on one hold for the others.
_IMAGE_SIZES = ((9, 14), (11, 6))  # in tokens; the edges cut Qwen2.5-VL's windows short
_TEXT_TOKENS = 30  # before, between and after the images
_PROMPT_TOKENS = 280  # at least; more than one split of the keys
_CHUNK_TOKENS = 100  # so chunks end inside the images
_ANSWER_TOKENS, _TOP_LOGPROBS = 16, 20

# The limit of the RMS error is _FLOAT32_ERROR + _MARGIN * the error that rounding explains.
# The margin allows for an engine that rounds in more places than `add_rounding` does.
_FLOAT32_ERROR, _MARGIN = 5e-4, 3
_HOST_BYTES_A_WEIGHT = 5  # float32, and room for the largest matrix's copies and the activations


def compare_named_model(report: Report, config: ModelConfig, options: EngineOptions) -> str:
    if options.load_format == "dummy":
        raise Skip("--load-format dummy leaves no weights to compare on")
    release_memory()
    needed, free = _HOST_BYTES_A_WEIGHT * _num_weights(config.path), free_host_memory()
    if needed > free:
        raise Skip(
            f"transformers in float32 needs {needed / 2**30:.1f} GiB of host memory, and "
            f"{free / 2**30:.1f} GiB are free"
        )
    try:
        return _compare(report, config, options)
    except torch.OutOfMemoryError as error:
        raise Skip("the model does not fit on this device") from error


def compare_seeded_model(report: Report, family: str, folder: Path, options: EngineOptions) -> str:
    if not transformers_knows(family):
        raise Skip(f"the installed transformers has no {family}: upgrade it")
    if not folder.exists():
        write_seeded_checkpoint(family, folder)
    options = replace(options, model=str(folder), load_format="auto")
    return _compare(report, load_model_config(str(folder)), options, is_toy=True)


def _compare(
    report: Report, config: ModelConfig, options: EngineOptions, is_toy: bool = False
) -> str:
    prompt = _prompt(config)
    twin = DequantizedTwin(config) if has_quantized_layers(config, options) else None
    tokens = _engine_answer(report, config, options, prompt, is_toy, twin)
    release_memory()
    # Both sides are read at the engine's likeliest tokens, and at the one that it chose.
    pairs = [[(token.id, token.logprob), *token.top_logprobs] for token in tokens]
    ids = torch.tensor([[token_id for token_id, _ in row] for row in pairs])
    actual = torch.tensor([[logprob for _, logprob in row] for row in pairs], dtype=torch.float64)
    model = twin.load_transformers_model() if twin else load_transformers_model(config)

    def reference() -> Tensor:
        report.need_time()
        return answer_logprobs(model, config, prompt, [t.id for t in tokens]).gather(1, ids)

    expected, explained = reference(), 0.0
    kernels, int8 = kernels_for(options), options.quantization == "int8"
    weight_dtype = getattr(torch, options.dtype.replace("auto", "float32"))
    precision = coarser(matmul_precision(kernels), kernels.cache_dtype, weight_dtype)
    if int8 or precision != torch.float32:
        add_rounding(model, kernels, precision, int8)
        explained = _rms(reference() - expected, config)
    error, limit = _rms(actual - expected, config), _FLOAT32_ERROR + _MARGIN * explained
    verdict = f"RMS error {error:.1e} (limit {limit:.1e})"
    if not error <= limit < math.inf:  # so that NaN fails
        raise Mismatch(verdict)
    return f"{verdict}; {len(prompt.token_ids)} + {len(tokens)} tokens, {len(prompt.images)} images"


def _prompt(config: ModelConfig) -> Prompt:
    rng, vision = np.random.default_rng(0), config.vision
    # Vocabularies end in special and untrained tokens.
    ordinary = np.arange(config.decoder.vocab_size // 2)
    if not vision:
        return Prompt(rng.choice(ordinary, _PROMPT_TOKENS).tolist())
    ordinary = ordinary[ordinary != vision.image_token_id]
    token_ids, images = rng.choice(ordinary, _TEXT_TOKENS).tolist(), []
    for size in _IMAGE_SIZES:
        images.append(random_image(vision, len(token_ids), size, rng))
        token_ids += [vision.image_token_id] * images[-1].num_tokens
        token_ids += rng.choice(ordinary, _TEXT_TOKENS).tolist()
    token_ids += rng.choice(ordinary, max(0, _PROMPT_TOKENS - len(token_ids))).tolist()
    positions = None
    if any(config.decoder.rope.axes):
        positions = mrope_positions(len(token_ids), images, vision.merge_size)
    return Prompt(token_ids, tuple(images), positions)


def _engine_answer(
    report: Report,
    config: ModelConfig,
    options: EngineOptions,
    prompt: Prompt,
    is_toy: bool,
    twin: DequantizedTwin | None,
) -> list[Token]:
    release_memory()
    options, length = replace(options, draft="none"), len(prompt.token_ids) + _ANSWER_TOKENS
    model = twin.load_engine_model(options) if twin else load_model(config, options)
    if is_toy:
        keep_reference_tiles(model.kernels)
    engine = Subject(model, options).engine(
        max_num_seqs=1,
        max_model_len=length,
        max_total_tokens=length + 2 * PAGE_SIZE,
        max_num_batched_tokens=_CHUNK_TOKENS,
    )
    # transformers would look for an image at an image token in the answer.
    bias = {config.vision.image_token_id: -100.0} if config.vision else {}
    # Sampled, since greedy text of random weights repeats one token.
    sampling = {"temperature": 1.0, "logprobs": True, "top_logprobs": _TOP_LOGPROBS}
    engine.add(request("accuracy", prompt, _ANSWER_TOKENS, logit_bias=bias, **sampling))
    tokens: list[Token] = []
    while not engine.is_idle:
        report.need_time()
        for delta in engine.step():
            if delta.problem:
                raise Mismatch(delta.problem)
            tokens += delta.tokens
    if len(tokens) != _ANSWER_TOKENS:
        raise Mismatch(f"the answer has {len(tokens)} tokens, not {_ANSWER_TOKENS}")
    return tokens


def _rms(errors: Tensor, config: ModelConfig) -> float:
    """With experts it is the median token's, since rounding sends a few tokens to other experts."""
    by_token = errors.square().mean(1)
    return (by_token.median() if config.decoder.moe else by_token.mean()).sqrt().item()


def _num_weights(folder: Path) -> int:
    count = 0
    for file in folder.glob("*.safetensors"):
        with safe_open(file, "pt") as tensors:
            names = tensors.keys()
            for tensor in map(tensors.get_slice, names):  # An int32 holds up to 8 codes.
                count += math.prod(tensor.get_shape()) * (8 if tensor.get_dtype() == "I32" else 1)
    return count
