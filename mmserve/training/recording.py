"""Has the engine answer the training requests, and keeps its features as it goes."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace

import torch
from tqdm import tqdm

from mmserve.config import PAGE_SIZE, ConfigError, EngineOptions, ModelConfig
from mmserve.engine.admission import admit
from mmserve.engine.core import Engine
from mmserve.engine.frontend import PendingRequest
from mmserve.grammar.compiler import GrammarCompiler, grammar_vocabulary
from mmserve.inputs import PromptBuilder
from mmserve.inputs.qwen_messages import name_image_files, resolve_images
from mmserve.layers.decoder import FINAL_STATE
from mmserve.request import Delta, Request, RequestError
from mmserve.runner.drafter import AcceptedTokens
from mmserve.runner.loading import Model
from mmserve.runner.tables import SeqState
from mmserve.scheduler.sequence import Sequence
from mmserve.spec.head_files import default_aux_hidden_layers
from mmserve.spec.tree import DraftTreeConfig, Trees
from mmserve.training.answers import Answer, AnswerStore
from mmserve.training.data_file import Example

_BACKLOG = 16  # requests that wait, so that the batch stays full without decoding every picture


def aux_hidden_layers_for(target: ModelConfig) -> tuple[int, ...]:
    """EAGLE-3's usual layers, or the nearest that a very shallow model has."""
    layers = target.decoder.num_layers
    return tuple(min(max(tap, 0), layers) for tap in default_aux_hidden_layers(layers))


def answer_all(
    engine: Engine,
    model: Model,
    prompts: PromptBuilder,
    examples: list[Example],
    options: EngineOptions | None = None,
) -> Iterator[Delta]:
    """Yield each example's last Delta, with the example's name as its request id."""
    # A group's requests go together, while its picture is still in the caches.
    groups = {example.group: None for example in examples}
    rank = {group: index for index, group in enumerate(groups)}
    todo = sorted(examples, key=lambda example: -rank[example.group])
    options = options or EngineOptions(str(model.config.path))
    vocabulary = grammar_vocabulary(prompts.token_bytes(), model.config.eos_token_ids)
    compiler = GrammarCompiler(vocabulary, options.grammar_timeout)

    def build_request(example: Example) -> Request:
        tool_fields = ("tools", "tool_choice", "parallel_tool_calls")
        functions, tools = prompts.read_tools(*map(example.request_fields.get, tool_fields))
        with name_image_files(example.messages):
            messages = resolve_images(example.messages)
            prompt = prompts.chat(messages, functions=functions, **example.prompt_options)
        request = admit(prompt, example.params, model.config, engine.info)
        pending = PendingRequest(request, example.params, tools, prompts.thinking(prompt))
        return replace(pending.constrain(compiler, options), id=example.name)

    with closing(compiler):
        while todo or not engine.is_idle:
            while todo and engine.stats.num_waiting < _BACKLOG:
                example = todo.pop()
                try:
                    engine.add(build_request(example))
                except RequestError as error:
                    raise ConfigError(f"{example.place}: {error}") from error
            for delta in engine.step():
                if delta.finish_reason == "abort":
                    raise ConfigError(f"a request could not be answered: {delta.error}")
                if delta.finish_reason:
                    yield delta


def record_answers(
    model: Model,
    options: EngineOptions,
    prompts: PromptBuilder,
    examples: list[Example],
    store: AnswerStore,
) -> None:
    missing = [example for example in examples if example.name not in store]
    engine = recording_engine(model, options, prompts.token_bytes(), store)
    done = len(examples) - len(missing)
    with tqdm(desc="Answering", total=len(examples), initial=done, mininterval=1) as progress:
        for _ in answer_all(engine, model, prompts, missing, options):
            progress.update()


def recording_engine(
    model: Model, options: EngineOptions, token_bytes: list[bytes], store: AnswerStore
) -> Engine:
    # The features go to the host in every step, which rules out graphs and overlap.
    engine = Engine(model, replace(options, enforce_eager=True), token_bytes)
    recorder = _Recorder(model, store, engine.runner.tables.num_pages)
    engine.runner.drafter, engine.on_finish, engine.overlap = recorder, recorder.save, False
    return engine


class _Recorder:
    """A drafter that drafts nothing. It keeps features by KV slot, so cached prefixes have them."""

    def __init__(self, model: Model, store: AnswerStore, num_pages: int) -> None:
        config = model.config.decoder
        self.aux_hidden_layers: tuple[int, ...] = (
            *aux_hidden_layers_for(model.config),
            FINAL_STATE,
        )
        self._store, self._hidden = store, config.hidden_size
        shape = num_pages, PAGE_SIZE, len(self.aux_hidden_layers) * config.hidden_size
        self._by_page = torch.empty(shape, dtype=torch.bfloat16)

    def propose(self, at: SeqState, shape: DraftTreeConfig) -> Trees:
        return Trees.chains(at.root_ids[:, None])

    def extend(self, settled: AcceptedTokens) -> None:
        # A negative slot lands in the dummy page, which is the last.
        features = settled.features.to("cpu", torch.bfloat16)
        self._by_page.flatten(0, 1)[settled.slots.cpu()] = features

    def save(self, sequence: Sequence) -> None:
        if sequence.finisher.reason == "abort":
            return
        rows = self._by_page[sequence.pages].flatten(0, 1)[: len(sequence.token_ids) - 1]
        prompt_length = len(sequence.request.prompt.token_ids)
        answer = Answer(
            torch.tensor(sequence.token_ids),
            rows[:, : -self._hidden].contiguous(),
            rows[prompt_length:, -self._hidden :].contiguous(),
        )
        self._store.save(sequence.request.id, answer)
