"""New weights and adapters in a running engine: in this process, and on `LLM` with two ranks."""

import json
import resource
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import psutil
import pytest

from mmserve import LLM, ConfigError, EngineError, RequestError, SamplingParams
from mmserve.config import EngineOptions
from mmserve.engine.command_queue import CommandQueue
from mmserve.engine.commands import CommitWeights, Pause, Resume, StageWeights
from mmserve.engine.messages import Reply
from mmserve.engine.weight_reloader import WeightReloader
from support.adapters import write_adapter
from support.harness import CHAIN, TREE, Answer, Harness
from support.heads import write_random_head
from support.images import photo, user_turn
from support.next_round import next_round, without_a_tower_tensor
from support.quantized_checkpoints import quantize_checkpoint, read_tensors, write_copy

MESSAGE = user_turn(photo("cat", (84, 56)), "a cat " * 20)
# When noise decides the token, even a random draft head is often right.
HOT = {"temperature": 8, "seed": 1, "max_tokens": 20, "ignore_eos": True}
SHORT = HOT | {"max_tokens": 4}
PARAMS = SamplingParams(**SHORT, logprobs=True, top_logprobs=2)


@pytest.fixture(scope="module")
def adapters(qwen, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapters")
    return [write_adapter(qwen, folder / str(seed), seed=seed) for seed in range(2)]


@pytest.fixture(scope="module")
def trained(qwen, tmp_path_factory):
    return next_round(qwen, tmp_path_factory.mktemp("rounds") / "trained")


def with_adapters(model, folders, **options):
    """A harness whose adapters are named 0, 1 and so on."""
    by_name = {str(index): folder for index, folder in enumerate(folders)}
    return Harness(model, enable_lora=True, **options).load_adapters(**by_name)


def run_commands(harness, draft, *commands):
    """Runs them as the engine's process does, between steps. Returns each one's error."""
    options = EngineOptions(str(harness.model.config.path), draft=str(draft))
    queue, replies = CommandQueue(harness.engine, WeightReloader(harness.model, options)), []
    for command in commands:
        queue.add(command)
    while True:
        replies += [message.error for message in queue.run() if isinstance(message, Reply)]
        if len(replies) == len(commands):
            return replies
        harness.step()


@pytest.mark.parametrize("family", ["qwen2_vl", "qwen3_5_moe"])
def test_a_reload_gives_the_bits_of_a_fresh_start(checkpoint, tmp_path, family):
    """With graphs, a step in flight, drafts, and every cache full of the old weights' work."""
    is_hybrid = family == "qwen3_5_moe"
    # A copy, since harnesses of one folder share their model.
    old = shutil.copytree(checkpoint(family, published_layout=is_hybrid), tmp_path / "old")
    new = next_round(old, tmp_path / "new")
    draft, tree = ("auto", CHAIN) if is_hybrid else (write_random_head(old, tmp_path), TREE)
    options = {"draft": draft, "max_num_seqs": 2, **tree}
    harness, fresh = Harness(old, loop="graphs", **options), Harness(new, **options)
    request = harness.request(MESSAGE, **HOT)
    before, expected = harness.answer(request), fresh.answer(request)
    assert before != expected

    started = harness.add(request)
    harness.step()
    queued = harness.add(request)
    commands = Pause(abort=False), StageWeights(str(new), new), CommitWeights(), Resume()
    assert run_commands(harness, draft, *commands) == [None] * 4
    assert started == [before] and started[0].usage.cached_tokens
    assert queued == [Answer()]
    harness.finish()
    assert queued == [expected]
    assert queued[0].usage == expected.usage  # Nothing was cached, and the drafts were the same.
    assert expected.usage.accepted_draft_tokens


@pytest.mark.parametrize("name", ["ct-w4a16-asym", "fp8-block"])
def test_quantised_weights_are_reloaded_only_in_the_same_scheme(checkpoint, tmp_path, name):
    source = checkpoint("qwen3_moe")
    old = quantize_checkpoint(source, tmp_path / "old", name)
    new = quantize_checkpoint(next_round(source, tmp_path / "trained"), tmp_path / "new", name)
    other = quantize_checkpoint(source, tmp_path / "other", "ct-w8a8")
    harness = Harness(old)
    request = harness.request([5, 6, 7], **SHORT)
    before = harness.answer(request)
    (error,) = run_commands(harness, "none", StageWeights(str(other), other))
    assert "q_proj" in str(error) and harness.answer(request) == before
    assert run_commands(harness, "none", StageWeights(str(new), new), CommitWeights()) == [None] * 2
    assert harness.answer(request) == Harness(new).answer(request) != before


def test_a_trainers_float32_copy_can_follow_16_bit_weights(qwen, trained, tmp_path):
    harness = Harness(shutil.copytree(qwen, tmp_path / "old"))
    tensors = {name: tensor.float() * 1.001 for name, tensor in read_tensors(trained).items()}
    new, request = write_copy(trained, tmp_path / "new", tensors), harness.request(MESSAGE, **SHORT)
    assert run_commands(harness, "none", StageWeights(str(new), new), CommitWeights()) == [None] * 2
    assert harness.answer(request) == Harness(new).answer(request)


def test_a_request_keeps_the_adapter_that_it_came_to(qwen, adapters):
    harness = with_adapters(qwen, adapters, max_num_seqs=1)
    engine, request = harness.engine, replace(harness.request(MESSAGE, **HOT), adapter="0")
    old, new = harness.run(request, replace(request, adapter="1"))
    assert old != new

    running, queued = harness.add(request), harness.add(request)
    harness.step()
    engine.pause()
    harness.load_adapters(**{"0": adapters[1]})
    after = harness.add(request)
    engine.unload_adapter("0")
    (refusal,) = engine.add(request)
    engine.resume()
    harness.finish()
    assert (running, queued, after) == ([old], [old], [new])
    assert isinstance(refusal.error, RequestError) and "'0' was unloaded" in str(refusal.error)


@pytest.fixture(scope="module")
def two_ranks(qwen, adapters):
    options = {"enable_lora": True, "lora_modules": {"0": adapters[0]}, "max_loras": 1}
    others = set(psutil.Process().children(recursive=True))
    with LLM(qwen, tp=2, max_total_tokens=4096, draft="ngram", **CHAIN, **options) as llm:
        ours = set(psutil.Process().children(recursive=True)) - others
        (worker,) = (child for child in ours if "mmserve.engine.worker" in child.cmdline())
        yield llm, worker


@pytest.fixture
def llm(two_ranks):
    return two_ranks[0]


def answers_of(llm, names):
    results = llm.chat([[MESSAGE]] * len(names), PARAMS, adapter=names)
    return [result.outputs[0].tokens for result in results]


def fresh_answers(model, adapters, names):
    harness = with_adapters(model, adapters)
    request = harness.request(MESSAGE, **SHORT)
    return [harness.answer(replace(request, adapter=name or "")).tokens for name in names]


def test_llm_answers_with_adapters(llm, qwen, adapters):
    llm.load_adapter("1", adapters[1])
    names = ["1", None, "0", "1"]
    expected = fresh_answers(qwen, adapters, names)
    assert answers_of(llm, names) == expected and len(set(map(tuple, expected))) == 3
    deltas = llm.stream_chat([MESSAGE], PARAMS, adapter="0")
    assert [token for delta in deltas for token in delta.tokens] == expected[2]

    with pytest.raises(ConfigError, match="load_inplace"):
        llm.load_adapter("1", adapters[0])
    llm.load_adapter("1", adapters[0], load_inplace=True)
    base, first, second = llm.generate(["a cat"] * 3, PARAMS, adapter=[None, "0", "1"])
    assert base.outputs[0].tokens != first.outputs[0].tokens == second.outputs[0].tokens
    llm.unload_adapter("1")
    for adapter, problem in ("1", "no adapter named '1'"), (["0"] * 2, "2 adapters"), (0, "0"):
        with pytest.raises(RequestError, match=problem):
            llm.generate("a", adapter=adapter)


def test_a_failed_reload_leaves_the_old_weights_on_every_rank(two_ranks, qwen, trained, tmp_path):
    llm, worker = two_ranks
    before = answers_of(llm, [None, "0"])
    cut, other = (shutil.copytree(trained, tmp_path / name) for name in ("cut", "other"))
    with (cut / "model.safetensors").open("r+b") as file:
        file.truncate(100_000)
    config = json.loads((other / "config.json").read_text())
    config["text_config"]["rms_norm_eps"] = 0.01
    (other / "config.json").write_text(json.dumps(config))
    for folder, problem in (
        (without_a_tower_tensor(qwen, tmp_path / "partial"), "merger"),
        (cut, "model.safetensors"),
        (other, "eps"),
        (tmp_path / "missing", "not a folder"),
    ):
        with pytest.raises(ConfigError, match=problem):
            llm.reload_weights(folder)

    limits = worker.rlimit(resource.RLIMIT_NOFILE)
    worker.rlimit(resource.RLIMIT_NOFILE, (3, limits[1]))  # Rank 1 alone can open no file.
    with pytest.raises(ConfigError, match="rank 1 cannot load"):
        llm.reload_weights(trained)
    worker.rlimit(resource.RLIMIT_NOFILE, limits)
    llm.flush_cache()
    assert answers_of(llm, [None, "0"]) == before


def test_llm_pauses_reloads_and_resumes(llm, qwen, trained, adapters):
    names = [None, "0"]
    before = answers_of(llm, names)
    endless = llm.stream_chat([MESSAGE], SamplingParams(ignore_eos=True, n=4))
    next(endless)
    llm.pause("abort")
    with pytest.raises(EngineError, match="pause"):
        list(endless)
    with ThreadPoolExecutor() as threads:
        held = threads.submit(answers_of, llm, names)
        try:
            assert llm.reload_weights(trained) == 1
            assert not held.done()
        finally:
            llm.resume()
    assert held.result() == fresh_answers(trained, adapters, names) != before

    assert llm.reload_weights(qwen) == 2
    assert answers_of(llm, names) == before


def test_a_bad_adapter_is_refused_before_the_weights_load(qwen, adapters, tmp_path, capfd):
    for modules, problem in (
        ({"mine": tmp_path}, "cannot load the adapter 'mine'"),
        ({"base/": adapters[0]}, "the base model's name"),
    ):
        with pytest.raises(ConfigError, match=problem):
            LLM(qwen, served_model_name="base", enable_lora=True, lora_modules=modules)
    assert "Loading weights" not in capfd.readouterr().err
