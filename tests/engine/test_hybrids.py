"""The promise on models with recurrent layers and experts, and that its tests catch a fault."""

import json
import random
import shutil
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from mmserve.config import PAGE_SIZE, ConfigError
from mmserve.runner import prefill
from mmserve.runner.states import RecurrentStates
from support.checkpoints import MTP_FAMILIES
from support.crowd import each_alone, in_a_crowd, random_requests, steps
from support.harness import CHAIN, TREE, Harness
from support.heads import write_random_head
from support.images import photo, user_turn
from support.templates import PUBLISHED

FAMILY = "qwen3_5_moe"
needs_published = pytest.mark.skipif(not PUBLISHED.is_dir(), reason="needs the published templates")


@pytest.fixture(scope="module")
def folder(checkpoint):
    return checkpoint(FAMILY, published_layout=True)


@pytest.fixture(scope="module")
def workload(folder):
    """Requests, and the answer that each gets alone, with no drafts and nothing cached."""
    alone = Harness(folder, enable_prefix_caching=False)
    requests = random_requests(alone, random.Random(0), 5)
    # When noise decides the token, even a random head is often right, on any branch.
    hot = {"temperature": 8, "max_tokens": 90, "ignore_eos": True}
    requests += [alone.request(user_turn("a cat " * 20), seed=seed, **hot) for seed in range(3)]
    # With only three tokens to choose from, so are n-grams.
    few = {"logit_bias": dict.fromkeys([5, 6, 7], 100), "temperature": 3, "seed": 1}
    requests.append(alone.request([5, 6, 7], max_tokens=90, **few))
    return requests, each_alone(alone, requests)


@pytest.mark.parametrize("loop", ["plain", "graphs"])
@pytest.mark.parametrize("drafter", ["none", "ngram", "mtp chain", "mtp tree", "eagle tree"])
def test_each_drafter_under_preemption(folder, workload, tmp_path, drafter, loop):
    requests, expected = workload
    options = {
        "none": {},
        "ngram": {"draft": "ngram", **CHAIN},
        "mtp chain": {"draft": "auto", **CHAIN},
        "mtp tree": {"draft": "auto", **TREE},
        "eagle tree": {"draft": write_random_head(folder, tmp_path, head_dim=16), **TREE},
    }[drafter]
    tight = max(len(r.prompt.token_ids) + r.max_tokens for r in requests) + 48
    sizes = {"max_total_tokens": tight, "max_num_seqs": 3, "max_num_batched_tokens": 37}
    crowd = Harness(folder, loop=loop, max_recurrent_states=7, **sizes, **options)
    assert in_a_crowd(crowd, requests, random.Random(drafter)) == expected
    stats = crowd.engine.stats
    assert stats.num_preemptions and stats.cached_tokens
    assert drafter == "none" or 10 < stats.accepted_draft_tokens < stats.draft_tokens


def test_the_load_does_not_change_the_drafts(folder, workload):
    requests, _ = workload
    alone = each_alone(Harness(folder, "auto", enable_prefix_caching=False, **TREE), requests)
    crowd = Harness(folder, "auto", max_total_tokens=256, **TREE)
    assert steps(in_a_crowd(crowd, requests, random.Random(0))) == steps(alone)


@pytest.mark.parametrize("chunk", [1, 2, 3, 17])
def test_any_chunk_size(folder, workload, chunk):
    requests, expected = workload
    assert each_alone(Harness(folder, max_num_batched_tokens=chunk), requests[:1]) == expected[:1]


def test_one_state_is_enough(folder, workload):
    requests, expected = workload
    crowd = Harness(folder, max_recurrent_states=1)
    assert in_a_crowd(crowd, requests[:4], random.Random(0)) == expected[:4]


@pytest.mark.parametrize("options", [{}, {"draft": "auto", **TREE}], ids=["plain", "mtp"])
def test_a_prompt_that_continues_an_answer_hits_that_answers_snapshot(folder, options):
    warm, cold = Harness(folder, **options), Harness(folder)
    first = warm.request([5] * 20, temperature=8, seed=0, max_tokens=120, ignore_eos=True)
    second = warm.request([*first.prompt.token_ids, *warm.answer(first).ids, 9])
    answer = warm.answer(second)
    assert (answer, answer.usage.cached_tokens) == (cold.answer(second), 128)


@pytest.mark.parametrize("template", [None, pytest.param("Qwen3.5-35B-A3B", marks=needs_published)])
@pytest.mark.parametrize("draft", ["none", "auto"])
def test_a_second_turn_hits_the_cache_up_to_the_last_answer(folder, tmp_path, template, draft):
    if template:
        folder = shutil.copytree(folder, tmp_path / "model")
        shutil.copy(PUBLISHED / template / "chat_template.jinja", folder)
    warm, cold = Harness(folder, draft), Harness(folder, enable_prefix_caching=False)
    reply = {"role": "assistant", "content": "a cat", "reasoning_content": "it has whiskers"}
    last_page_is_rewritten = False
    for length in range(PAGE_SIZE):  # wherever the generation prompt falls in its page
        question = user_turn(photo("cat", (260, 200)), "describe" + " it" * length)
        first = warm.request([question], max_tokens=3)
        second = warm.request([question, reply, user_turn("and the dog")], max_tokens=3)
        one, two = list(first.prompt.token_ids), list(second.prompt.token_ids)
        shared = next(i for i, (a, b) in enumerate(zip(one, two, strict=False)) if a != b)
        last_page_is_rewritten |= shared < (len(one) - 1) // PAGE_SIZE * PAGE_SIZE
        warm.engine.flush_cache()
        warm.answer(first)
        answer = warm.answer(second)
        assert answer == cold.answer(second)
        question_end = len(one) - one[::-1].index(warm.prompts.text("<|im_end|>").token_ids[0])
        assert question_end - PAGE_SIZE < answer.usage.cached_tokens <= shared
        assert length < 14 or answer.usage.cached_tokens >= first.prompt.images[0].end
    assert last_page_is_rewritten


def stale_snapshot(harness, monkeypatch):
    slots_of = prefill.prefill_slots

    def one_token_early(chunk):
        snapshots = [(max(index - 1, chunk.start), slot) for index, slot in chunk.snapshots]
        return slots_of(replace(chunk, snapshots=snapshots))

    monkeypatch.setattr(prefill, "prefill_slots", one_token_early)


def rejected_draft_in_the_state(harness, monkeypatch):
    commit = RecurrentStates.commit

    def commit_all(states, seqs, num_nodes, output):
        chain = torch.arange(output.nodes.shape[1]).expand_as(output.nodes)
        count = (output.num_new_tokens + 1).clamp(max=chain.shape[1])
        commit(states, seqs, num_nodes, output._replace(nodes=chain, num_new_tokens=count))

    monkeypatch.setattr(RecurrentStates, "commit", commit_all)


def experts_summed_in_arrival_order(harness, monkeypatch):
    route = harness.model.kernels.route

    def route_by_arrival(*arguments):
        routing = route(*arguments)
        arrivals = list(dict.fromkeys(routing.experts.flatten().tolist()))
        order = routing.experts.clone().apply_(arrivals.index).argsort(dim=1)
        experts, weights = routing.experts.gather(1, order), routing.weights.gather(1, order)
        return replace(routing, experts=experts, weights=weights)

    monkeypatch.setattr(harness.model.kernels, "route", route_by_arrival)
    monkeypatch.setattr(harness.model.decoder, "tape", None)


@pytest.mark.parametrize(
    "plant", [stale_snapshot, rejected_draft_in_the_state, experts_summed_in_arrival_order]
)
def test_a_planted_fault_is_caught(folder, workload, monkeypatch, plant):
    """The fault is in both runs, so it shows only because it breaks the promise."""
    requests = [replace(request, max_tokens=12) for request in workload[0]]

    def keeps_the_promise(plant):
        alone = Harness(folder, enable_prefix_caching=False)
        crowd = Harness(folder, "auto", **CHAIN)
        with monkeypatch.context() as patch:
            for harness in (alone, crowd) if plant else ():
                plant(harness, patch)
            return in_a_crowd(crowd, requests, random.Random(0)) == each_alone(alone, requests)

    assert keeps_the_promise(None) and not keeps_the_promise(plant)


@pytest.mark.parametrize("family", MTP_FAMILIES)
def test_auto_takes_the_mtp_head_only_if_the_checkpoint_has_one(checkpoint, family):
    drafters = [Harness(checkpoint(family, x), "auto").engine.info.draft for x in (True, False)]
    assert drafters == ["mtp", "ngram"]


def test_half_an_mtp_head_is_refused_unless_it_is_not_needed(folder, tmp_path):
    copy = shutil.copytree(folder, tmp_path / "model")
    index = json.loads((copy / "model.safetensors.index.json").read_text())
    file = copy / index["weight_map"]["mtp.fc.weight"]
    save_file({k: v for k, v in load_file(file).items() if k != "mtp.fc.weight"}, file)
    with pytest.raises(ConfigError, match=r"try draft ngram.*no tensor mtp\.fc\.weight"):
        Harness(copy, "auto")
    assert Harness(copy, "ngram").engine.info.draft == "ngram"


def test_more_states_than_memory_holds_are_refused(folder):
    with pytest.raises(ConfigError, match=r"max_recurrent_states 10000000000 takes .* GiB"):
        Harness(folder, max_recurrent_states=10**10)
