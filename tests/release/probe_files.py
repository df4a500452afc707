"""The commands that write stored files. The recorder and the tests run the same ones."""

import json

from mmserve import LLM, SamplingParams
from release.probe_cli import run_mmserve
from release.probe_http import API_KEY

# The paths are relative, since the work folder remembers its model's path.
TRAIN_COMMAND = ["draft", "train", "model", "--data", "requests.jsonl", "--out", "interrupted"]
TRAIN_COMMAND += ["--epochs", "80", "--batch-tokens", "32", "--draft-vocab-size", "96"]
TRAIN_COMMAND += ["--learning-rate", "0.02", "--max-total-tokens", "1024", "--device", "cpu"]


def run_bench(server, results_file):
    flags = ["--num-prompts", 2, "--max-tokens", 4, "--ignore-eos", "--repeatability"]
    flags += ["--api-key", API_KEY, "--dataset", "requests.jsonl", "--json", results_file]
    run_mmserve("bench", f"tiny={server.url}", *flags)


def accepted_draft_tokens(training_folder, head):
    """Counts them over the requests that the head was trained on, which it knows by heart."""
    lines = (training_folder / "requests.jsonl").read_text().splitlines()
    requests = [json.loads(line) for line in lines]
    conversations = [request.pop("messages") for request in requests]
    options = {"draft": str(head), "draft_steps": 3, "draft_topk": 1, "max_total_tokens": 1024}
    with LLM(str(training_folder / "model"), device="cpu", **options) as llm:
        results = llm.chat(conversations, [SamplingParams(**request) for request in requests])
    return sum(result.outputs[0].usage.accepted_draft_tokens for result in results)
