"""Requests made of random tokens and pixels, and engines to run them on. No tokenizer is needed."""

import hashlib
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import cycle
from typing import Any

import numpy as np

from mmserve.adapter import Adapter
from mmserve.check.random_model import HEAD_VOCABULARY
from mmserve.check.random_weights import random_adapters
from mmserve.check.report import release_memory
from mmserve.config import EngineOptions, ModelConfig, VisionConfig
from mmserve.engine.core import Engine
from mmserve.request import MediaSpan, Prompt, Request
from mmserve.runner.loading import Model
from mmserve.sampling_params import SamplingParams
from mmserve.spec.draft_policy import DraftPolicy
from mmserve.vision.positions import mrope_positions


@dataclass(frozen=True)
class Subject:
    """The model, loaded once with a draft head, and the options that it was loaded with."""

    model: Model
    options: EngineOptions

    @cached_property
    def adapters(self) -> dict[str, Adapter]:
        """Random ones, which every engine gets, if the model has room for adapters."""
        slots = self.model.adapters
        return random_adapters(slots.layers, self.options.max_lora_rank) if slots else {}

    def with_adapters(self, requests: list[Request]) -> list[Request]:
        """The requests take turns with the adapters and the base model."""
        names = cycle([*self.adapters, ""])
        return [replace(each, adapter=next(names)) for each in requests]

    def loaded(self, with_head: bool) -> Model:
        return self.model if with_head else replace(self.model, head=None)

    def settings(self, with_head: bool, **changes: Any) -> EngineOptions:
        return replace(self.options, **changes if with_head else {"draft": "none"} | changes)

    def engine(
        self,
        with_head: bool = False,
        overlap: bool | None = None,
        draft_policy: DraftPolicy | None = None,
        **changes: Any,
    ) -> Engine:
        release_memory()
        token_bytes = [b"."] * self.model.config.decoder.vocab_size
        model, options = self.loaded(with_head), self.settings(with_head, **changes)
        engine = Engine(model, options, token_bytes, overlap=overlap, draft_policy=draft_policy)
        for name, adapter in self.adapters.items():
            engine.load_adapter(name, adapter)
        return engine


def request(name: str, prompt: Prompt, tokens: int, **sampling: Any) -> Request:
    greedy = SamplingParams(temperature=0.0, top_p=1.0, top_k=0, seed=0, ignore_eos=True)
    return Request(name, prompt, replace(greedy, **sampling), tokens)


def varied_requests(config: ModelConfig, context: int, answer_tokens: int) -> list[Request]:
    """The two with images, if the model takes any, come last and differ only in their pixels."""
    rng = np.random.default_rng(0)

    def text(length: int, vocab: int = config.decoder.vocab_size) -> list[int]:
        return [int(token_id) for token_id in rng.integers(vocab, size=length)]

    def among(vocab: int) -> dict[str, Any]:
        # Logprobs are taken before the bias, so they still show every bit of the model's work.
        return {"logit_bias": dict.fromkeys(range(vocab), 100.0)}

    opening = text(35)
    filters = {"temperature": 0.8, "top_p": 0.9, "top_k": 40, "min_p": 0.02}
    penalties = {"temperature": 0.6, "repetition_penalty": 1.2, "frequency_penalty": 0.4}
    cases: dict[str, tuple[Prompt, dict[str, Any]]] = {
        "greedy": (Prompt(opening + text(5)), {}),
        "long": (Prompt(text(context - 10)), {"temperature": 5.0, **among(HEAD_VOCABULARY)}),
        "repetitive": (Prompt(text(30, vocab=2)), {"temperature": 5.0, **among(2)}),
        "filtered": (Prompt(opening + text(14)), filters),
        "penalised": (Prompt(text(1)), penalties | among(HEAD_VOCABULARY)),
    }
    if config.decoder.has_mtp_head:
        # This head drafts any token. It shares the sampler's noise, which here decides alone.
        cases["hot"] = Prompt(text(20)), {"temperature": 100.0}
    if vision := config.vision:
        ending = text(6)
        for name in ("image", "other image"):
            image = random_image(vision, len(opening), (5, 7), rng)
            sampling = {"temperature": 5.0, **among(HEAD_VOCABULARY)}
            cases[name] = image_prompt(config, opening, image, ending), sampling
    return [
        request(name, prompt, answer_tokens, logprobs=True, top_logprobs=2, **sampling)
        for name, (prompt, sampling) in cases.items()
    ]


def image_prompt(
    config: ModelConfig, before: list[int], image: MediaSpan, after: list[int]
) -> Prompt:
    assert config.vision
    token_ids = before + [config.vision.image_token_id] * image.num_tokens + after
    positions = None
    if any(config.decoder.rope.axes):
        positions = mrope_positions(len(token_ids), [image], config.vision.merge_size)
    return Prompt(token_ids, (image,), positions)


def random_image(
    vision: VisionConfig, offset: int, size: tuple[int, int], rng: np.random.Generator
) -> MediaSpan:
    """`size` is the height and width in tokens."""
    grid = size[0] * vision.merge_size, size[1] * vision.merge_size
    if vision.tiled:
        grid = vision.position_table_side, vision.position_table_side
    pixels = rng.integers(256, size=(grid[0] * grid[1], 3, vision.patch_size**2), dtype=np.uint8)
    digest = hashlib.sha256(pixels.tobytes()).digest()
    return MediaSpan(offset, len(pixels) // vision.merge_size**2, digest, pixels, (1, *grid))
