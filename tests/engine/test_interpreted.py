"""The whole engine on the Triton kernels, under Triton's interpreter."""

import functools
import json
import os
import shutil
import subprocess
import sys

import pytest

from mmserve import LLM, SamplingParams
from mmserve.config import GIB
from mmserve.engine.budgets import BUDGETS
from support.adapters import merge_into, write_adapter
from support.edits import with_edited_tensor
from support.harness import ONE_TILE, TREE, Harness
from support.heads import write_random_head
from support.images import photo, user_turn
from support.interpreter import speed_up_interpreter
from support.pretend_gpu import PretendGpu, pretend_gpu
from support.quantized_checkpoints import FORMATS, quantize_checkpoint, twin_reference
from support.reference import Reference, assert_matches
from support.scoring import assert_scored_as_generated, scoring_request

TRITON = {"kernels": "triton", "dtype": "float32", "max_total_tokens": 256}
interpreted = pytest.mark.skipif(
    "TRITON_INTERPRET" not in os.environ, reason="the last test runs it"
)


@interpreted
@pytest.mark.parametrize("family", ["qwen3_vl", "idefics3"])
def test_interpreted_answers_match_transformers(checkpoint, tmp_path, family):
    speed_up_interpreter()
    folder, messages = checkpoint(family), [user_turn(photo("cat", (64, 32)), "what is this")]
    processor = ONE_TILE if family == "idefics3" else {"min_pixels": 1024}
    harness = Harness(folder, **TRITON)
    assert harness.engine.info.kernels == "triton"
    answer = assert_matches(harness, Reference(folder), messages, 4, **processor)
    request = harness.request(messages, processor, max_tokens=4, top_logprobs=5)
    head = write_random_head(folder, tmp_path / "head")
    drafting = Harness(folder, head, **TRITON, **TREE, max_num_batched_tokens=20)
    assert drafting.answer(request) == answer
    if family == "qwen3_vl":
        scoring = scoring_request(drafting, messages, answer, processor)
        assert_scored_as_generated(drafting.answer(scoring).prompt_logprobs, answer)


@interpreted
def test_an_interpreted_hybrid_with_experts_matches_transformers(checkpoint):
    """It keeps its bits in chunks, and with its MTP head's trees."""
    speed_up_interpreter()
    folder = checkpoint("qwen3_5_moe", published_layout=True)
    messages = [user_turn(photo("cat", (64, 32)), "what")]
    harness, processor = Harness(folder, **TRITON), {"min_pixels": 1024}
    answer = assert_matches(harness, Reference(folder), messages, 3, **processor)
    request = harness.request(messages, processor, max_tokens=3, top_logprobs=5)
    options = {"draft_steps": 2, "draft_topk": 2, "draft_tokens": 4, "max_num_batched_tokens": 16}
    drafting = Harness(folder, "auto", **TRITON, **options)
    assert drafting.answer(request) == answer and drafting.engine.stats.draft_tokens


@interpreted
def test_an_interpreted_adapter_on_quantised_experts_matches_peft(checkpoint, tmp_path):
    """Beside it in the batch, the base model has the bits that it has without adapters."""
    speed_up_interpreter()
    source, messages = checkpoint("qwen3_5_moe_text"), [user_turn("a cat")]
    folder = quantize_checkpoint(source, tmp_path / "model", "fp8-block")
    adapter = write_adapter(source, tmp_path / "adapter")
    twin = twin_reference(source, folder, FORMATS["fp8-block"])
    twin.model = merge_into(twin.model, adapter)
    plain, harness = Harness(folder, **TRITON), Harness(folder, **TRITON, enable_lora=True)
    request = plain.request(messages, max_tokens=2)
    beside = harness.load_adapters(tuned=adapter).add(request)
    harness.request = functools.partial(harness.request, adapter="tuned")
    assert_matches(harness, twin, messages, 2)
    assert beside == [plain.answer(request)]


@interpreted
def test_interpreted_float16_survives_an_overflow_in_the_towers_last_block(checkpoint, tmp_path):
    speed_up_interpreter()
    name = "visual.blocks.2.mlp.down_proj.weight"
    folder = with_edited_tensor(checkpoint("qwen2_5_vl"), tmp_path, name, lambda w: w[0].fill_(6e4))
    harness = Harness(folder, **TRITON | {"dtype": "float16"})
    request = harness.request(user_turn(photo("cat", (56, 56))), {"min_pixels": 784})
    assert harness.model.tower.encode(*request.prompt.images).isfinite().all()


@interpreted
def test_interpreted_on_the_gpus_path(checkpoint, tmp_path, monkeypatch):
    """Planned, tuned and profiled as on a GPU. Then images and EAGLE, with graphs and overlap."""
    speed_up_interpreter()
    folder, pixels = checkpoint("qwen2_vl"), {"min_pixels": 784, "max_pixels": 3136}
    plain = Harness(folder, **TRITON)
    first, second = ([user_turn(photo(name, (56, 56)), "the cat")] for name in ("astronaut", "cat"))
    requests = [
        plain.request(first, pixels, max_tokens=6, logprobs=False, top_logprobs=0),
        plain.request(second, pixels, max_tokens=3, presence_penalty=1),
    ]
    expected = plain.run(*requests)

    small = {"MATMUL_ROWS": (16,), "QUERY_LENGTHS": (2,), "SEQUENCES": 1, "CONTEXT": 20}
    for name, value in (small | {"WINDOW_LENGTHS": (8,), "PATCHES": 8}).items():
        monkeypatch.setattr(f"mmserve.kernels.triton.workloads.{name}", value)
    budget = {"tokens": 32, "patches": 32, "capturer": lambda: BUDGETS["cpu"].capturer()}
    pretend_gpu(monkeypatch, tmp_path, PretendGpu(8 * GIB, GIB), **budget)
    tree_options = {"draft_steps": 2, "draft_topk": 2, "draft_tokens": 4}
    options = TRITON | tree_options | {"max_num_seqs": 2, "mm_processor_kwargs": pixels}
    served = Harness(folder, os.environ["TRAINED_HEAD"], loop="graphs", **options)
    assert served.engine.memory_plan and served.engine.overlap and any(tmp_path.glob("tuning/*"))
    assert served.run(*requests) == expected
    assert served.engine.stats.accepted_draft_tokens


@interpreted
def test_interpreted_ranks_own_the_parts_of_a_deep_layer(checkpoint, tmp_path, capfd):
    folder = shutil.copytree(checkpoint("llama"), tmp_path / "deep")
    config = json.loads((folder / "config.json").read_text())
    config |= {"intermediate_size": 6200, "num_hidden_layers": 1, "mlp_bias": True}
    (folder / "config.json").write_text(json.dumps(config))
    # The prompt's rows are scattered among the ranks, and a decoding step's are gathered.
    prompt, params = list(range(35)), SamplingParams(max_tokens=2, logprobs=True, seed=0)
    answers = []
    for size in (1, 2):
        with LLM(folder, tp=size, load_format="dummy", draft="none", **TRITON) as llm:
            answers.append(llm.generate([prompt], params)[0].outputs[0].tokens)
    assert answers[0] == answers[1]


def test_the_engine_answers_through_triton(trained_head):
    # Both variables are read when their libraries load, so this needs a process of its own.
    env = os.environ | {"TRITON_INTERPRET": "1", "OPENBLAS_CORETYPE": "Nehalem"}
    command = [sys.executable, "-P", "-m", "pytest", "-q", __file__, "-k", "not through_triton"]
    env["TRAINED_HEAD"] = str(trained_head)
    result = subprocess.run(command, env=env, capture_output=True, text=True)
    assert result.returncode == 0 and "7 passed" in result.stdout, result.stdout + result.stderr
