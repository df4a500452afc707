"""Scores a small multiple-choice task with lm-eval, through a server and through transformers.

It fails unless each choice gets the same log-likelihood and the same "is greedy" from both.
Start the server with --dtype float32.
"""

import argparse
import sys
from pathlib import Path
from typing import Any

import lm_eval
from lm_eval.tasks import TaskManager

import datasets

TOLERANCE = 1e-3  # Both compute in float32, but add in different orders.
TASK = "sentence_endings"


def load_items(**_: Any) -> dict[str, datasets.Dataset]:
    """A line has a sentence's start, its right ending and two wrong ones."""
    lines = Path(__file__).with_name(f"{TASK}.txt").read_text(encoding="utf-8").splitlines()
    rows = (line.split(" | ") for line in lines)
    items = [{"start": start, "endings": endings} for start, *endings in rows]
    return {"test": datasets.Dataset.from_list(items)}


def evaluate(backend: str, **model_args: Any) -> list[tuple[float, bool]]:
    """Returns each choice's log-likelihood, and whether greedy decoding would write it."""
    task = {
        "task": TASK,
        "custom_dataset": load_items,
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "start",
        "doc_to_choice": "endings",
        "doc_to_target": 0,
        "metric_list": [{"metric": "acc"}],
    }
    results = lm_eval.simple_evaluate(
        backend, model_args, [task], device="cpu", task_manager=TaskManager(include_defaults=False)
    )
    samples = sorted(results["samples"][TASK], key=lambda sample: sample["doc_id"])
    print(f"{backend}: accuracy {results['results'][TASK]['acc,none']:.4f} on {len(samples)} items")
    return [score for sample in samples for score in sample["filtered_resps"]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url", help="such as http://127.0.0.1:8000")
    parser.add_argument("model", help="the server's model, under its Hugging Face name")
    args = parser.parse_args()

    expected = evaluate("hf", pretrained=args.model, dtype="float32")
    base_url = f"{args.url}/v1/completions"
    served = evaluate("local-completions", model=args.model, base_url=base_url, num_concurrent=4)
    pairs = list(zip(expected, served, strict=True))
    gaps = [abs(ours[0] - theirs[0]) for theirs, ours in pairs]
    num_differing = sum(ours[1] != theirs[1] for theirs, ours in pairs)
    print(f"{len(pairs)} choices: the log-likelihoods differ by {max(gaps):.2g} at most")
    print(f"{sum(greedy for _, greedy in expected)} are greedy, and {num_differing} differ in that")
    if num_differing or not all(gap <= TOLERANCE for gap in gaps):
        sys.exit("the back ends disagree")


if __name__ == "__main__":
    main()
