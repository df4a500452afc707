"""transformers' `generate` as a contender in compare.py. It runs in this process, with no HTTP."""

import json
import random
import time
from datetime import UTC, datetime
from typing import Any

import torch
from transformers import AutoModelForImageTextToText, AutoProcessor

from mmserve.api.bench.data import Dataset
from mmserve.api.bench.options import Load
from mmserve.api.bench.results import Run, summarise, timings
from mmserve.api.bench.stream import Answer


class TransformersBaseline:
    """Greedy and in float32. Concurrent requests become one padded batch, and nothing is cached."""

    def __init__(self, model: str, processor_kwargs: dict[str, Any]) -> None:
        self._name = model
        self._device = "cuda" if torch.cuda.is_available() else "cpu"
        self._model = AutoModelForImageTextToText.from_pretrained(model, dtype=torch.float32)
        self._model.to(self._device)
        self._processor = AutoProcessor.from_pretrained(model, **processor_kwargs)
        self._processor.tokenizer.padding_side = "left"

    async def measure(
        self, dataset: Dataset, load: Load, max_tokens: int, cache_buster: str
    ) -> Run:
        # As for a server, the pictures become data URLs before the clock starts.
        rng = random.Random(cache_buster)
        encoded = json.dumps(dataset.samples, default=lambda picture: picture.url(rng))
        conversations = [sample["messages"] for sample in json.loads(encoded)]
        started, batch_size = datetime.now(UTC), load.max_concurrency or len(conversations)
        answers = []
        for start in range(0, len(conversations), batch_size):
            answers += self._generate(conversations[start : start + batch_size], max_tokens)
        return Run(
            name="transformers",
            url="",
            model=self._name,
            started=started,
            dataset=dataset.name,
            load=load,
            settings={"max_tokens": max_tokens, "ignore_eos": True},
            figures=summarise(answers, max_tokens),
            repeatability=None,
            requests=timings(answers),
        )

    def _generate(self, conversations: list[Any], max_tokens: int) -> list[Answer]:
        sent = time.perf_counter()
        inputs = self._processor.apply_chat_template(
            conversations,
            add_generation_prompt=True,
            tokenize=True,
            return_dict=True,
            return_tensors="pt",
            processor_kwargs={"padding": True},
        ).to(self._device)
        limits = {"min_new_tokens": max_tokens, "max_new_tokens": max_tokens}
        self._model.generate(**inputs, **limits, do_sample=False).cpu()
        ended = time.perf_counter()
        # Nothing is streamed, so all of an answer's tokens arrive at its end.
        answer = Answer(sent, ended, token_times=[ended], completion_tokens=max_tokens)
        answer.steps = max_tokens
        return [answer] * len(conversations)
