"""`mmserve draft train`, on the small checkpoints."""

import json
import shutil
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file

from mmserve.api.cli import main
from mmserve.config import ConfigError, EngineOptions, TrainingOptions
from mmserve.training import recording, trainer
from mmserve.training.answers import AnswerStore
from mmserve.training.data_file import read_examples
from mmserve.training.export import write_head
from mmserve.training.pipeline import train_head
from mmserve.training.setup import new_head
from support.harness import CHAIN, TREE, Harness
from support.heads import write_random_head
from support.images import photo, user_turn
from support.training import write_requests

QUICK = TrainingOptions(epochs=2, draft_vocab_size=100, batch_tokens=64)


def test_a_trained_head_beats_a_random_one(checkpoint, trained_head, tmp_path):
    qwen = checkpoint("qwen2_vl")
    accepted = []
    for head in (write_random_head(qwen, tmp_path), trained_head):
        harness = Harness(qwen, head, **TREE)
        messages = [user_turn(photo("cat", (60 + i, 90)), "a dog " * i) for i in range(12)]
        harness.run(*(harness.request(m, max_tokens=48, ignore_eos=True) for m in messages))
        accepted.append(harness.engine.stats.accepted_draft_tokens)
    assert accepted[1] > 4 * accepted[0] + 20
    assert json.loads((trained_head / "report.json").read_text())["tokens_per_step"] > 1.1


@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_5_moe", "qwen3_moe", "qwen3_vl_moe"])
def test_hybrids_and_mixtures_of_experts_train_a_head(checkpoint, tmp_path, family):
    folder, data = checkpoint(family, published_layout=True), tmp_path / "requests.jsonl"
    bodies = [{"messages": [{"role": "user", "content": "a cat " * (10 + i)}]} for i in range(8)]
    data.write_text("\n".join(json.dumps(b | {"temperature": 0, "max_tokens": 24}) for b in bodies))
    training = replace(QUICK, epochs=12, unroll_steps=1)
    train_head(EngineOptions(str(folder), max_total_tokens=2048), training, data, tmp_path / "head")
    plain, drafted = Harness(folder), Harness(folder, tmp_path / "head", **TREE)
    requests = [plain.request(body["messages"]) for body in bodies]
    assert drafted.run(*requests) == plain.run(*requests)
    stats = drafted.engine.stats
    assert stats.accepted_draft_tokens > stats.generation_tokens / 4


def test_the_head_has_the_published_layout(trained_head):
    tensors = load_file(trained_head / "model.safetensors")
    layer = [f"self_attn.{x}_proj" for x in "qkvo"] + [
        f"mlp.{x}_proj" for x in ("gate", "up", "down")
    ]
    layer += ["input_layernorm", "hidden_norm", "post_attention_layernorm"]
    names = ["fc", "norm", "lm_head", *(f"midlayer.{name}" for name in layer)]
    assert tensors.keys() == {"d2t", "t2d", *(f"{name}.weight" for name in names)}
    assert (tensors["d2t"] + torch.arange(256)).tolist() == tensors["t2d"].nonzero()[:, 0].tolist()


def test_training_unrolls_what_serving_drafts(checkpoint, tmp_path, monkeypatch):
    """The two forward passes share no code, and must give the same logits at every depth."""
    qwen, store = checkpoint("qwen2_vl"), AnswerStore(tmp_path / "answers")
    plain = Harness(qwen)
    target, options = (
        plain.model.config,
        EngineOptions(str(qwen), draft="none", max_total_tokens=256),
    )
    request = plain.request(
        user_turn(photo("cat", (90, 60)), "hello"), max_tokens=8, ignore_eos=True
    )
    engine = recording.recording_engine(plain.model, options, plain.prompts.token_bytes(), store)
    engine.add(replace(request, id="answer"))
    while not engine.is_idle:
        engine.step()
    answer, vocabulary = store.load("answer", torch.device("cpu")), torch.arange(5, 300)
    head = new_head(target, options, vocabulary, store, ["answer"], torch.device("cpu"))
    head.down_proj.weight.data.normal_(std=0.1)
    write_head(head, vocabulary, recording.aux_hidden_layers_for(target), target, tmp_path)
    with torch.no_grad():
        # Two answers in a batch, and the second is the one compared.
        unrolled = [logits[7:] for logits, _ in head.unroll([answer, answer], 3)]

    served, drafted = Harness(qwen, tmp_path, **CHAIN), []

    def follow_the_answer(logits, seqs, depth, k):
        index = int(seqs.root_indexes) + 1 + depth
        if depth < seqs.max_depths:
            drafted.append((depth, index - answer.prompt_length - 1, logits[0]))
        return answer.token_ids[min(index, len(answer.token_ids) - 1)].view(1, 1), torch.zeros(1, 1)

    monkeypatch.setattr(served.engine.runner.drafter, "_top_children", follow_the_answer)
    assert served.answer(request).usage.steps == 3
    assert [(depth, row) for depth, row, _ in drafted] == [(0, 0), (1, 1), (2, 2), (0, 4), (1, 5)]
    for depth, row, logits in drafted:
        # The file and the recorded features are bfloat16.
        assert (logits - unrolled[depth][row]).norm() < 0.03 * logits.norm()


@pytest.mark.parametrize("stage", ["answering", "training"])
def test_an_interrupted_run_resumes_to_the_same_head(checkpoint, tmp_path, monkeypatch, stage):
    options, data = EngineOptions(str(checkpoint("idefics3"))), write_requests(tmp_path, 16, 12)
    options = replace(options, mm_processor_kwargs={"do_image_splitting": False})
    owner, method = (AnswerStore, "save") if stage == "answering" else (trainer.Trainer, "_update")
    real, calls = getattr(owner, method), []

    def counted(*args):
        calls.append(args)
        if len(calls) == interrupt_at:
            raise KeyboardInterrupt
        return real(*args)

    monkeypatch.setattr(owner, method, counted)
    monkeypatch.setattr(trainer, "_SAVE_SECONDS", 0)
    interrupt_at = None
    train_head(options, QUICK, data, tmp_path / "whole")
    work = len(calls)
    interrupt_at = work + 4
    with pytest.raises(KeyboardInterrupt):
        train_head(options, QUICK, data, tmp_path / "resumed")
    train_head(options, QUICK, data, tmp_path / "resumed")
    assert len(calls) == 2 * work + 1  # only the interrupted piece was done twice
    whole, resumed = (tmp_path / name / "model.safetensors" for name in ("whole", "resumed"))
    assert whole.read_bytes() == resumed.read_bytes()


def test_the_command_refuses_to_mix_runs_or_overwrite_a_model(checkpoint, tmp_path):
    model, data = checkpoint("qwen3"), tmp_path / "text.jsonl"
    requests = [{"messages": [user_turn("a " * i)], "max_tokens": 8} for i in range(1, 7)]
    data.write_text("\n".join(map(json.dumps, requests)))

    def train(model, out, *flags):
        main(["draft", "train", str(model), "--data", str(data), "--out", str(out), *flags])

    train(model, tmp_path / "head", "--epochs", "1")
    assert Harness(model, tmp_path / "head").engine.info.draft == "eagle3"
    with pytest.raises(SystemExit, match="other data or training options"):
        train(model, tmp_path / "head", "--epochs", "2")
    with pytest.raises(SystemExit, match="recorded with family 'qwen3', not 'llama'"):
        train(checkpoint("llama"), tmp_path / "head")
    with pytest.raises(SystemExit, match="already holds a model"):
        train(model, shutil.copytree(model, tmp_path / "copy"))


def test_tools_in_the_data_reach_the_prompt(checkpoint, tmp_path):
    ask = {"messages": [user_turn("hello")], "max_tokens": 2}
    tools = [{"type": "function", "function": {"name": "look"}}]
    (tmp_path / "data.jsonl").write_text(
        json.dumps(ask) + "\n" + json.dumps(ask | {"tools": tools})
    )
    harness, lengths = Harness(checkpoint("qwen2")), []
    for example in read_examples(tmp_path / "data.jsonl"):
        list(recording.answer_all(harness.engine, harness.model, harness.prompts, [example]))
        lengths.append(harness.engine.stats.prompt_tokens - sum(lengths))
    assert lengths[1] > lengths[0] + 50


def test_a_request_that_the_model_cannot_take_names_its_line(checkpoint, tmp_path):
    with pytest.raises(ConfigError, match=r"requests.jsonl:\d+: .* only text"):
        options = EngineOptions(str(checkpoint("llama")))
        train_head(options, QUICK, write_requests(tmp_path, 8), tmp_path / "head")
