"""Drives the real engine in the test's own process, one step at a time."""

import functools
from dataclasses import dataclass, field, replace

from mmserve.config import EngineOptions
from mmserve.engine.core import Engine
from mmserve.engine.validation import make_request
from mmserve.inputs import PromptBuilder
from mmserve.loading.adapter_files import read_adapter
from mmserve.loading.holdings import held_scheme
from mmserve.models.model_config import load_model_config
from mmserve.request import Prompt, PromptLogprobs, Usage
from mmserve.runner.loading import load_model
from mmserve.sampling_params import SamplingParams
from support.graphs import like_a_gpu

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
DOCLING = "ibm-granite/granite-docling-258M"
ONE_TILE = {"do_image_splitting": False}
CHAIN = {"draft_steps": 3, "draft_topk": 1, "draft_tokens": 4}
TREE = {"draft_steps": 4, "draft_topk": 2, "draft_tokens": 8}
LOOPS = {"plain": (False, False), "overlap": (True, False), "graphs": (True, True)}
LORA_OPTIONS = ("enable_lora", "max_loras", "max_lora_rank")
ENGINE_ARGUMENTS = ("broadcast", "draft_policy", "on_encode")


@dataclass
class Answer:
    """Equal answers have the same text, reason, tokens and logprobs, to the bit."""

    text: str = ""
    tokens: list = field(default_factory=list)
    reason: str | None = None
    usage: Usage | None = field(default=None, compare=False)
    stop_reason: str | int | None = None
    prompt_logprobs: PromptLogprobs | None = None  # The first choice holds the request's.

    @property
    def ids(self):
        return [token.id for token in self.tokens]


@functools.cache
def _prompt_builder(name):
    return PromptBuilder(load_model_config(name))


@functools.lru_cache(maxsize=4)
def _model(name, **options):
    return load_model(load_model_config(name), EngineOptions(name, **options))


def schemes_of(model):
    """By the name of each quantised matrix's first layer."""
    items = (item for holdings in model.holdings.values() for item in holdings.items)
    return {name: scheme for name, held in items if (scheme := held_scheme(held))}


class Harness:
    """A fresh engine. Speculation is off unless `draft` is given. See LOOPS for `loop`.

    The options are EngineOptions' fields, and any of ENGINE_ARGUMENTS.
    """

    def __init__(self, model, draft="none", dtype="auto", kernels="cpu", loop="plain", **options):
        name = str(model)
        loading = {"draft": str(draft), "dtype": dtype, "kernels": kernels}
        loading["quantization"] = options.pop("quantization", "none")
        loading["kv_cache_dtype"] = options.pop("kv_cache_dtype", "auto")
        arguments = {name: options.pop(name, None) for name in ENGINE_ARGUMENTS}
        loading |= {key: options.pop(key) for key in LORA_OPTIONS if key in options}
        # An engine writes to its model's adapter slots, so such a model is not shared.
        load = _model.__wrapped__ if loading.get("enable_lora") else _model
        head = "none" if draft == "ngram" else loading["draft"]  # Both load the same model.
        self.model, self.prompts = load(name, **loading | {"draft": head}), _prompt_builder(name)
        options = EngineOptions(name, **loading, **{"max_total_tokens": 4096} | options)
        with like_a_gpu(self.model.kernels, *LOOPS[loop]):
            vocabulary = self.prompts.token_bytes(), self.prompts.special_token_bytes()
            self.engine = Engine(self.model, options, *vocabulary, **arguments)
        if options.max_total_tokens <= 4096:  # so that reading an unwritten slot cannot go unseen
            self.engine.runner.caches.kv.keys.fill_(float("nan"))
            self.engine.runner.caches.kv.values.fill_(float("nan"))
            if states := self.engine.runner.caches.states:
                for values in states.recurrent, states.conv, states.drafts:
                    values.fill_(float("nan"))
        self.answers, self._begun = {}, set()

    def request(self, prompt, processor=None, cache_salt="", adapter="", **params):
        """`prompt` is a message, a list of messages, or token ids. Greedy unless told otherwise."""
        if isinstance(prompt, dict):
            prompt = [prompt]
        if isinstance(prompt[0], dict):
            prompt = self.prompts.chat(prompt, mm_processor_kwargs=processor)
        else:
            prompt = Prompt(list(prompt))
        defaults = {"temperature": 0, "max_tokens": 24, "logprobs": True, "top_logprobs": 2}
        params = SamplingParams(**defaults | params)
        request = make_request(prompt, params, self.model.config, self.engine.info, cache_salt)
        return replace(request, adapter=adapter)

    def load_adapters(self, **folders):
        for name, folder in folders.items():
            self.engine.load_adapter(name, read_adapter(str(folder), self.model.config, 512))
        return self

    def add(self, request):
        """Returns the choices' answers, which fill as the engine steps."""
        request = replace(request, id=str(len(self.answers)), client_id="")
        self.answers[request.id] = [Answer() for _ in range(request.params.n)]
        self._take(self.engine.add(request))
        return self.answers[request.id]

    def abort(self, answers):
        request_id = next(key for key, value in self.answers.items() if value is answers)
        self._take(self.engine.abort(request_id))

    def step(self):
        self._take(self.engine.step())

    def finish(self):
        while not self.engine.is_idle:
            self.step()
        stats = self.engine.stats
        assert (stats.num_running, stats.num_waiting, stats.kv_cache_usage) == (0, 0, 0)

    def run(self, *requests):
        """Run the requests together, and return the first choice of each."""
        answers = [self.add(request)[0] for request in requests]
        self.finish()
        return answers

    def answer(self, request):
        return self.run(request)[0]

    def _take(self, deltas):
        for delta in deltas:
            if delta.prompt_logprobs:
                assert delta.request_id not in self._begun, "scores came after the first delta"
                self.answers[delta.request_id][0].prompt_logprobs = delta.prompt_logprobs
            self._begun.add(delta.request_id)
            for index in range(delta.index, delta.index + delta.num_choices):
                answer = self.answers[delta.request_id][index]
                assert answer.reason is None, "an event came after the end"
                answer.text += delta.text
                answer.tokens += delta.tokens
                answer.reason, answer.usage = delta.finish_reason, delta.usage
                answer.stop_reason = delta.stop_reason
