"""`mmserve draft train` from start to end: answer, train, write the head, and test it."""

import json
import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from mmserve.config import ConfigError, EngineOptions, ModelConfig, TrainingOptions
from mmserve.engine.core import Engine
from mmserve.engine.threads import limit_threads
from mmserve.inputs import PromptBuilder
from mmserve.loading.folder import read_json
from mmserve.models.model_config import model_config_for
from mmserve.runner.loading import load_model
from mmserve.spec.head_files import describe_target
from mmserve.training.answers import AnswerStore
from mmserve.training.data_file import Example, read_examples
from mmserve.training.export import write_head
from mmserve.training.recording import answer_all, aux_hidden_layers_for, record_answers
from mmserve.training.setup import choose_vocabulary, new_head
from mmserve.training.trainer import Trainer

logger = logging.getLogger("mmserve")

WORK_VERSION = 1  # of the recorded answers
_TEST_TREE = {"draft_steps": 4, "draft_topk": 2, "draft_tokens": 8}
_MAX_TEST_REQUESTS = 120


def train_head(options: EngineOptions, training: TrainingOptions, data: Path, out: Path) -> None:
    limit_threads()
    examples, held_out = _split(read_examples(data), training.held_out)
    target = model_config_for(options)
    # Hidden states are kept for every slot of the KV pool, so the pool holds only one full batch.
    pool = options.max_total_tokens or 32768
    options = replace(options, draft="none", max_total_tokens=pool)
    prompts = PromptBuilder.from_options(target, options)
    store = _open_work_folder(out / "work", options, target)
    device = _record(target, options, prompts, examples, store)

    outlines = {example.name: store.outline(example.name) for example in examples}
    outlines = {name: outline for name, outline in outlines.items() if len(outline.targets)}
    if not outlines:
        raise ConfigError("no answer has more than one token, so there is nothing to learn")
    targets = torch.cat([outline.targets for outline in outlines.values()])
    logger.info("Training on %d tokens of %d answers", len(targets), len(outlines))
    vocab_size = target.decoder.vocab_size
    vocabulary = choose_vocabulary(targets, vocab_size, training.draft_vocab_size)
    head = new_head(target, options, vocabulary, store, sorted(outlines), device)
    in_vocabulary = torch.isin(torch.arange(vocab_size), vocabulary).to(device)
    Trainer(head, in_vocabulary, store, outlines, training).train(out / "work" / "checkpoint.pt")
    write_head(head, vocabulary, aux_hidden_layers_for(target), target, out)
    del head

    report = _test(target, replace(options, draft=str(out)), prompts, held_out)
    (out / "report.json").write_text(json.dumps(report, indent=2) + "\n")
    logger.info(
        "Held out, greedy: %.2f tokens a step over %d requests. Serve it with --draft %s",
        report["tokens_per_step"],
        report["requests"],
        out,
    )


def _split(examples: list[Example], share: float) -> tuple[list[Example], list[Example]]:
    if len(examples) < 2:
        raise ConfigError("the data needs at least two requests, since some are held out")
    if len({example.group for example in examples}) < 2:
        logger.warning("All requests share one picture or text, so the held-out ones are not new")
        examples = [replace(example, group=example.name) for example in examples]
    groups = sorted({example.group for example in examples})  # Sorting digests shuffles them.
    held_out = set(groups[: max(1, int(share * len(groups)))])
    return [e for e in examples if e.group not in held_out], [
        e for e in examples if e.group in held_out
    ]


def _open_work_folder(folder: Path, options: EngineOptions, target: ModelConfig) -> AnswerStore:
    """Recorded answers are reused only by a run that would have recorded the same."""
    names = ("model", "load_format", "mm_processor_kwargs", "chat_template")
    origin = describe_target(target) | {name: getattr(options, name) for name in names}
    stored = read_json(folder, "origin.json")
    if stored.get("format_version", 0) > WORK_VERSION:
        raise ConfigError(f"{folder} was written by a newer mmserve")
    for name, value in origin.items():
        if stored.get(name, value) != value:
            raise ConfigError(
                f"{folder} holds answers recorded with {name} {stored[name]!r}, not {value!r}: "
                "choose another --out"
            )
    if not stored and (folder.parent / "config.json").exists():
        raise ConfigError(f"{folder.parent} already holds a model or a head: choose another --out")
    try:
        store = AnswerStore(folder / "answers")
        (folder / "origin.json").write_text(json.dumps({"format_version": WORK_VERSION} | origin))
    except OSError as error:
        raise ConfigError(f"cannot write to {folder}: {error.strerror}") from error
    return store


def _record(
    target: ModelConfig,
    options: EngineOptions,
    prompts: PromptBuilder,
    examples: list[Example],
    store: AnswerStore,
) -> torch.device:
    """The model is local to this function, so its memory is free again for training."""
    model = load_model(target, options)
    record_answers(model, options, prompts, examples, store)
    return model.kernels.device


def _test(
    target: ModelConfig, options: EngineOptions, prompts: PromptBuilder, examples: list[Example]
) -> dict[str, Any]:
    """Serve the head that was written, on requests that it never saw."""
    examples = examples[:: -(-len(examples) // _MAX_TEST_REQUESTS)]
    greedy = [replace(e, params=replace(e.params, temperature=0)) for e in examples]
    tree_options: dict[str, Any] = _TEST_TREE
    model = load_model(target, options)
    engine = Engine(model, replace(options, **tree_options), prompts.token_bytes())
    answers = answer_all(engine, model, prompts, greedy, options)
    deltas = tqdm(answers, "Testing", len(greedy), mininterval=1)
    usages = [delta.usage for delta in deltas if delta.usage]
    tokens, steps = sum(u.completion_tokens for u in usages), sum(u.steps for u in usages)
    counts = {"requests": len(usages), "tokens": tokens, "tokens_per_step": tokens / steps}
    return {"format_version": 1} | tree_options | counts
