"""The host's work in a step of 256 decodes: scheduling, processing outputs and pickling them.

The device's work is left out: the engine is given ready results in place of a runner's. On a GPU,
one upload, three graph launches and the download come on top.
"""

import argparse
import pickle
import statistics
import time
from dataclasses import replace

import torch

from mmserve.config import EngineOptions
from mmserve.engine.core import Engine
from mmserve.engine.messages import Update
from mmserve.engine.process import freeze_gc
from mmserve.engine.validation import make_request
from mmserve.inputs import PromptBuilder
from mmserve.kernels.transfer import AsyncHostCopy
from mmserve.models.model_config import load_model_config
from mmserve.runner.loading import load_model
from mmserve.runner.runner import ForwardOutput
from mmserve.runner.verifier import SamplerOutput
from mmserve.sampling_params import SamplingParams

BATCH_SIZE, STEPS = 256, 200
TEXT = "A cup of coffee stands on a red saucer, with a spoon beside it. "


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    # With more, the draft budget would not let the whole batch decode in one step.
    parser.add_argument("--tokens-a-step", type=int, default=1, choices=range(1, 5))
    args = parser.parse_args()
    new_tokens, config = args.tokens_a_step, load_model_config(args.model)
    options = EngineOptions(
        args.model, draft="ngram", draft_tokens=new_tokens, draft_steps=new_tokens
    )
    options = replace(options, max_num_batched_tokens=8192, max_total_tokens=BATCH_SIZE * 900)
    prompts = PromptBuilder(config)
    engine = Engine(load_model(config, options), options, prompts.token_bytes(), overlap=True)
    words = torch.tensor(prompts.text(TEXT, add_special_tokens=False).token_ids)

    def ready(count: int, path_len: int) -> AsyncHostCopy:
        counts, nodes = torch.full([count], path_len), torch.arange(path_len).repeat(count, 1)
        token_ids = words[torch.randint(len(words), (count, path_len, 1))]
        output = SamplerOutput(counts, counts - 1, nodes, token_ids, torch.empty(0))
        return AsyncHostCopy(*output)

    first, later = ready(BATCH_SIZE, 1), ready(BATCH_SIZE, new_tokens)
    engine.runner.forward = lambda step: ForwardOutput(
        step.finished_prefills.req_indexes and first, step.decodes.req_indexes and later
    )
    engine.runner.sample = lambda host_copy, grammars: host_copy
    params = SamplingParams(max_tokens=(STEPS + 2) * new_tokens, temperature=0.6, ignore_eos=True)
    for number in range(BATCH_SIZE):
        engine.add(make_request(prompts.text(f"{number} {TEXT}"), params, config, engine.info))
    freeze_gc()
    seconds = []
    for _ in range(STEPS):
        started = time.thread_time()
        deltas = engine.step()
        pickle.dumps(Update(engine.stats, deltas))
        seconds.append(time.thread_time() - started)
    assert len(deltas) == BATCH_SIZE
    tokens = sum(len(delta.tokens) for delta in deltas) // BATCH_SIZE
    mean, median = (1000 * average(seconds[2:]) for average in (statistics.mean, statistics.median))
    print(f"{BATCH_SIZE} decodes, {tokens} tokens each: mean {mean:.2f} ms, median {median:.2f} ms")


if __name__ == "__main__":
    main()
