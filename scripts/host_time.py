"""The host's work in a step of 256 streams: planning, orders, finishing, and the message out.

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
from mmserve.engine.admission import admit
from mmserve.engine.core import Engine
from mmserve.engine.messages import Update
from mmserve.engine.process import freeze_gc
from mmserve.inputs import PromptBuilder
from mmserve.kernels.transfer import AsyncHostCopy
from mmserve.models.model_config import load_model_config
from mmserve.request import SamplingParams
from mmserve.runner.loading import load_model
from mmserve.runner.verifier import Accepted

STREAMS, STEPS = 256, 200
TEXT = "A cup of coffee stands on a red saucer, with a spoon beside it. "


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--tokens-a-step", type=int, default=1)
    args = parser.parse_args()
    gain, config = args.tokens_a_step, load_model_config(args.model)
    options = EngineOptions(args.model, draft="ngram", draft_tokens=gain, draft_steps=gain)
    options = replace(options, max_num_batched_tokens=8192, max_total_tokens=STREAMS * 700)
    prompts = PromptBuilder(config)
    engine = Engine(load_model(config, options), options, prompts.token_bytes())
    words = torch.tensor(prompts.text(TEXT, add_special_tokens=False).token_ids)

    def ready(count: int, levels: int) -> AsyncHostCopy:
        counts, nodes = torch.full([count], levels), torch.arange(levels).repeat(count, 1)
        token_ids = words[torch.randint(len(words), (count, levels, 1))]
        return AsyncHostCopy(*Accepted(counts, counts - 1, nodes, token_ids, torch.empty(0)))

    engine.overlap, first, later = True, ready(STREAMS, 1), ready(STREAMS, gain)
    engine.runner.forward = lambda orders: (
        orders.finished_prefills.rows and first,
        orders.streams.rows and later,
    )
    engine.runner.conclude = lambda results, sequences: results
    params = SamplingParams(max_tokens=(STEPS + 2) * gain, temperature=0.6, ignore_eos=True)
    for number in range(STREAMS):
        engine.add(admit(prompts.text(f"{number} {TEXT}"), params, config, engine.info))
    freeze_gc()
    seconds = []
    for _ in range(STEPS):
        started = time.thread_time()
        deltas = engine.step()
        pickle.dumps(Update(engine.stats, deltas))
        seconds.append(time.thread_time() - started)
    assert len(deltas) == STREAMS
    tokens = sum(len(delta.tokens) for delta in deltas) // STREAMS
    mean, median = (1000 * average(seconds[2:]) for average in (statistics.mean, statistics.median))
    print(f"{STREAMS} streams, {tokens} tokens each: mean {mean:.2f} ms, median {median:.2f} ms")


if __name__ == "__main__":
    main()
