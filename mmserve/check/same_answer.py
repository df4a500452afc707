"""Checks the same-answer promise through the whole engine."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from mmserve.check.native_trees import check_native_trees
from mmserve.check.report import Mismatch, Report, Skip
from mmserve.check.scale import SCALES
from mmserve.check.workload import Subject, varied_requests
from mmserve.config import PAGE_SIZE
from mmserve.request import Delta, PromptLogprobs, Request, Token

Answers = dict[str, list[Token]]

_CHAIN = {"draft_steps": 3, "draft_topk": 1, "draft_tokens": 4}
_TREE = {"draft_steps": 3, "draft_topk": 4, "draft_tokens": 12}
_DRAFTERS: dict[str, dict[str, Any]] = {
    "batched": {},
    "n-gram drafts": {"draft": "ngram", **_CHAIN},
    "a head's trees": {"with_head": True, **_TREE},
}
_LOGPROB_TOLERANCE = 0.25  # Where the bits are not promised, this allows for 16-bit rounding.


def check_same_answer(report: Report, subject: Subject) -> None:
    runs = _Runs(report, subject)
    report.check("engine: each request alone", runs.alone)
    report.check("engine: pixels change the answer", runs.images_matter)
    if subject.adapters:
        report.check("engine: an adapter changes only its own answers", runs.adapters_matter)
    tight = {"max_total_tokens": runs.longest + 2 * PAGE_SIZE, "max_num_batched_tokens": 37}
    if subject.model.config.decoder.delta_net:
        tight["max_recurrent_states"] = 4  # so that snapshots are evicted
    fast = "graphs and overlap" if subject.model.kernels.device.type == "cuda" else "overlap"
    for is_eager, mode in ((True, "plain loop"), (False, fast)):
        for name, changes in (_DRAFTERS | {"small chunks, tight pool": tight}).items():
            report.check(f"engine: {name}, {mode}", runs.crowd, is_eager, changes)
    report.check("engine: scoring", runs.scoring)
    if subject.model.head and subject.model.kernels.name == "cpu":
        report.check("engine: draft trees in C++", check_native_trees, subject.model)


class _Runs:
    def __init__(self, report: Report, subject: Subject) -> None:
        self._report, self._subject = report, subject
        config, scale = subject.model.config, SCALES[subject.model.kernels.device.type]
        self._tokens = scale.compared_tokens
        context = min(scale.context, config.decoder.max_positions - self._tokens)
        self._requests = subject.with_adapters(varied_requests(config, context, self._tokens))
        if config.vision:  # The last two must still differ only in their pixels.
            adapter = next(iter(subject.adapters), "")
            self._requests[-2:] = [replace(each, adapter=adapter) for each in self._requests[-2:]]
        self.longest = max(len(r.prompt.token_ids) for r in self._requests) + self._tokens
        self._expected: Answers = {}

    def alone(self) -> str:
        answers = self._run(
            self._requests, enforce_eager=True, max_num_seqs=1, enable_prefix_caching=False
        )
        for name, tokens in answers.items():
            if not all(t.logprob is not None and math.isfinite(t.logprob) for t in tokens):
                raise Mismatch(f"the {name} request has a logprob that is not finite")
        self._expected = answers
        return f"{len(answers)} answers of {self._tokens} tokens, which the rest must match"

    def images_matter(self) -> str:
        if not self._subject.model.config.vision:
            raise Skip("the model takes no images")
        self._need_expected()
        if self._expected["image"] == self._expected["other image"]:
            raise Mismatch("two images gave the same logprobs")
        return "two images give other logprobs"

    def adapters_matter(self) -> str:
        self._need_expected()
        requests = [replace(each, adapter="") for each in self._requests]
        base = self._run(requests, enforce_eager=True, max_num_seqs=1, enable_prefix_caching=False)
        for each in self._requests:
            if not each.adapter:
                _require_same(each.id, self._expected[each.id], base[each.id])
            elif base[each.id] == self._expected[each.id]:
                raise Mismatch(f"the {each.id} request got the base model's logprobs")
        return f"{len(self._subject.adapters)} adapters give other logprobs than the base model"

    def crowd(self, is_eager: bool, changes: dict[str, Any]) -> str:
        if self._subject.options.enforce_eager and not is_eager:
            raise Skip("--enforce-eager was given")
        self._need_expected()
        answers = self._run(self._requests, enforce_eager=is_eager, **changes)
        is_promised = self._subject.options.attention != "flashinfer"
        for name, tokens in answers.items():
            (_require_same if is_promised else _require_near)(name, tokens, self._expected[name])
        verdict = "same tokens and logprobs, to the bit" if is_promised else "near logprobs"
        if "draft_tokens" not in changes:
            return verdict
        accepted = sum(token.drafted for tokens in answers.values() for token in tokens)
        if not accepted:
            raise Mismatch("no draft was accepted, so speculation went untested")
        return f"{verdict}; {accepted} drafts accepted"

    def scoring(self) -> str:
        self._need_expected()
        if self._subject.options.attention == "flashinfer":
            raise Skip("FlashInfer does not promise the bits")
        requests = [_to_score(each, self._expected[each.id]) for each in self._requests]
        scores = {
            delta.request_id: delta.prompt_logprobs
            for delta in self._deltas(requests, enforce_eager=self._subject.options.enforce_eager)
        }
        for each in requests:
            answer = self._expected[each.id]
            _require_same(each.id, _scored_tokens(each, scores.get(each.id), answer), answer)
        return "the answers score as they were generated, to the bit"

    def _need_expected(self) -> None:
        if not self._expected:
            raise Skip("there are no answers to match")

    def _run(self, requests: list[Request], **changes: Any) -> Answers:
        answers = defaultdict[str, list[Token]](list)
        for delta in self._deltas(requests, **changes):
            answers[delta.request_id] += delta.tokens
        for each in requests:
            if len(answers[each.id]) != each.max_tokens:
                raise Mismatch(f"the {each.id} request got {len(answers[each.id])} tokens")
        return answers

    def _deltas(self, requests: list[Request], **changes: Any) -> Iterator[Delta]:
        """A request arrives every other step, so prefills and decodes share the steps."""
        count = len(requests)
        sizes = {"max_model_len": self.longest, "max_total_tokens": count * self.longest}
        settings: dict[str, Any] = sizes | {"max_num_seqs": count} | changes
        engine = self._subject.engine(overlap=not settings["enforce_eager"], **settings)
        waiting = list(requests)
        while waiting or not engine.is_idle:
            self._report.need_time()
            if waiting:
                engine.add(waiting.pop(0))
            for _ in range(2):
                yield from () if engine.is_idle else engine.step()


def _to_score(request: Request, answer: list[Token]) -> Request:
    prompt = request.prompt.continued([token.id for token in answer])
    params = replace(request.params, prompt_logprobs=request.params.top_logprobs)
    return replace(request, prompt=prompt, params=params, max_tokens=0)


def _scored_tokens(
    request: Request, scores: PromptLogprobs | None, answer: list[Token]
) -> list[Token]:
    if scores is None:
        raise Mismatch(f"the {request.id} request was not scored")
    scored = list(scores.tokens(request.prompt.token_ids))[-len(answer) :]
    return [token.with_data(made.data) for token, made in zip(scored, answer, strict=True)]


def _require_same(name: str, tokens: list[Token], expected: list[Token]) -> None:
    for index, (token, alone) in enumerate(zip(tokens, expected, strict=True)):
        if token != alone:
            raise Mismatch(
                f"the {name} request differs at token {index}: id {token.id} with logprob "
                f"{token.logprob}, but {alone.id} with {alone.logprob} alone"
            )


def _require_near(name: str, tokens: list[Token], expected: list[Token]) -> None:
    """Compares the best logprob at each token, until rounding makes the answers diverge."""
    for index, (token, alone) in enumerate(zip(tokens, expected, strict=True)):
        gap = abs(token.top_logprobs[0][1] - alone.top_logprobs[0][1])
        if not gap <= _LOGPROB_TOLERANCE:
            raise Mismatch(f"the {name} request's logprob at token {index} is off by {gap:.2f}")
        if token.id != alone.id:
            return
