"""Has the engine answer the training requests, and records its hidden states as it goes."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from typing import Self

import torch
from tqdm import tqdm

from mmserve.config import PAGE_SIZE, ConfigError, EngineOptions, ModelConfig
from mmserve.engine.core import Engine
from mmserve.engine.frontend import PendingRequest
from mmserve.engine.validation import make_request
from mmserve.grammar.compiler import GrammarCompiler, grammar_vocabulary
from mmserve.inputs import PromptBuilder
from mmserve.inputs.local_media import load_media, name_files_in_errors
from mmserve.layers.decoder import FINAL_STATE
from mmserve.request import Delta, Request
from mmserve.request_errors import RequestError
from mmserve.runner.drafter import AcceptedTokens
from mmserve.runner.loading import Model
from mmserve.runner.tables import RequestTables, SeqState
from mmserve.scheduler.sequence import Sequence
from mmserve.spec.head_files import default_aux_hidden_layers
from mmserve.spec.tree import DraftTreeConfig, Trees
from mmserve.training.answers import Answer, AnswerStore
from mmserve.training.data_file import Example

_BACKLOG = 16  # This many waiting requests keep the batch full, without decoding every picture.


def aux_hidden_layers_for(target: ModelConfig) -> tuple[int, ...]:
    """EAGLE-3's usual layers, or the nearest that a very shallow model has."""
    layers = target.decoder.num_layers
    return tuple(min(max(layer, 0), layers) for layer in default_aux_hidden_layers(layers))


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
    order = {group: index for index, group in enumerate(groups)}
    todo = sorted(examples, key=lambda example: -order[example.group])
    options = options or EngineOptions(str(model.config.path))
    vocabulary = grammar_vocabulary(prompts.token_bytes(), model.config.eos_token_ids)
    compiler = GrammarCompiler(vocabulary, options.grammar_timeout)

    def build_request(example: Example) -> Request:
        tool_fields = ("tools", "tool_choice", "parallel_tool_calls")
        functions, tools = prompts.read_tools(*map(example.request_fields.get, tool_fields))
        with name_files_in_errors(example.conversation):
            messages = load_media(example.conversation)
            prompt = prompts.chat(messages, functions=functions, **example.prompt_options)
        request = make_request(prompt, example.params, model.config, engine.info)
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
    num_recorded = len(examples) - len(missing)
    with tqdm(
        desc="Answering", total=len(examples), initial=num_recorded, mininterval=1
    ) as progress:
        for _ in answer_all(engine, model, prompts, missing, options):
            progress.update()


def recording_engine(
    model: Model, options: EngineOptions, token_bytes: list[bytes], store: AnswerStore
) -> Engine:
    recorder = _HiddenStateRecorder(model, store)
    # The hidden states go to the host in every step, which rules out graphs and overlap.
    return Engine(
        model,
        replace(options, enforce_eager=True),
        token_bytes,
        overlap=False,
        make_drafter=recorder.as_drafter,
        on_finish=recorder.save,
    )


class _HiddenStateRecorder:
    """A drafter that drafts nothing, and keeps the hidden states that it is given.

    It keeps them by KV slot, so a sequence also finds those of a cached prefix.
    """

    _by_page: torch.Tensor

    def __init__(self, model: Model, store: AnswerStore) -> None:
        self.aux_hidden_layers: tuple[int, ...] = (
            *aux_hidden_layers_for(model.config),
            FINAL_STATE,
        )
        self._store, self._hidden = store, model.config.decoder.hidden_size

    def as_drafter(self, tables: RequestTables) -> Self:
        """The runner calls this once the size of the KV pool is known."""
        width = len(self.aux_hidden_layers) * self._hidden
        self._by_page = torch.empty(tables.num_pages, PAGE_SIZE, width, dtype=torch.bfloat16)
        return self

    def propose(self, seqs: SeqState, tree_config: DraftTreeConfig) -> Trees:
        return Trees.chains(seqs.root_ids[:, None])

    def extend(self, accepted: AcceptedTokens) -> None:
        # A negative slot lands in the dummy page, which is the last.
        states = accepted.aux_hidden_states.to("cpu", torch.bfloat16)
        self._by_page.flatten(0, 1)[accepted.slots.cpu()] = states

    def save(self, sequence: Sequence) -> None:
        if sequence.finisher.reason == "abort":
            return
        states = self._by_page[sequence.pages].flatten(0, 1)[: len(sequence.token_ids) - 1]
        prompt_length = len(sequence.request.prompt.token_ids)
        answer = Answer(
            torch.tensor(sequence.token_ids),
            states[:, : -self._hidden].contiguous(),
            states[prompt_length:, -self._hidden :].contiguous(),
        )
        self._store.save(sequence.request.id, answer)
