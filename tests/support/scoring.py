"""Scores an answer as the end of its prompt, to compare that with how it was generated."""

from dataclasses import replace

from mmserve.engine.validation import make_request
from mmserve.sampling_params import SamplingParams


def scoring_request(harness, messages, answer, processor=None, adapter="", **params):
    prompt = harness.prompts.chat(
        messages, mm_processor_kwargs=processor, continue_token_ids=answer.ids
    )
    defaults = {"max_tokens": 0, "prompt_logprobs": len(answer.tokens[0].top_logprobs), "seed": 0}
    params = SamplingParams(**defaults | params)
    request = make_request(prompt, params, harness.model.config, harness.engine.info)
    return replace(request, adapter=adapter)


def assert_scored_as_generated(scores, answer):
    rows = slice(-len(answer.tokens), None)
    assert scores.logprobs[rows].tolist() == [token.logprob for token in answer.tokens]
    tops = map(zip, scores.top_ids[rows].tolist(), scores.top_logprobs[rows].tolist())
    assert list(map(tuple, tops)) == [token.top_logprobs for token in answer.tokens]
