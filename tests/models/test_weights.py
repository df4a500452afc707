"""Which files and tensors of a checkpoint are loaded."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from mmserve.config import ConfigError
from mmserve.loading.folder import weight_files
from mmserve.loading.stored_weights import StoredWeights
from support.checkpoints import FAMILIES
from support.harness import Harness
from support.heads import write_random_head
from support.images import user_turn
from support.reference import Reference, assert_matches

SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"
FIRST, SECOND = "model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"


def index_of(*files):
    return json.dumps({"weight_map": {f"tensor{i}": file for i, file in enumerate(files)}})


def write(folder, files):
    """A text is written as it is, and a dict of numbers as tensors."""
    for name, content in files.items():
        if isinstance(content, str):
            (folder / name).write_text(content)
        else:
            save_file({k: torch.tensor([float(v)]) for k, v in content.items()}, folder / name)
    return folder


@pytest.mark.parametrize(
    "leftovers",
    [
        {INDEX: index_of(FIRST, SECOND)},
        {INDEX: index_of(FIRST, SECOND), FIRST: {"a": 2}},
        {INDEX: index_of(FIRST, SECOND), FIRST: {"a": 2}, SECOND: {"b": 2}},
        {INDEX: index_of(FIRST)[:20]},
        {INDEX: "{}"},
        {"model_old.safetensors": {"a": 2}},
    ],
)
def test_a_single_file_outranks_leftovers(tmp_path, caplog, leftovers):
    weights = StoredWeights(weight_files(write(tmp_path, {SINGLE: {"a": 1}} | leftovers)))
    assert weights.get("a", 1) == 1 and len(weights) == 1
    assert ("not the shards beside it" in caplog.text) == (FIRST in leftovers)


@pytest.mark.parametrize("index", [{}, {INDEX: index_of(SINGLE, "tower.safetensors")}])
def test_a_single_file_may_be_one_of_several(tmp_path, index):
    files = {SINGLE: {"a": 1}, "tower.safetensors": {"b": 2}}
    weights = StoredWeights(weight_files(write(tmp_path, files | index)))
    assert (weights.get("a", 1), weights.get("b", 1)) == (1, 2)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({}, "no .safetensors file"),
        ({INDEX: index_of(FIRST, SECOND), FIRST: {"a": 1}}, f"lacks {SECOND}, which its {INDEX}"),
        ({INDEX: "{", FIRST: {"a": 1}}, f"cannot read .*{INDEX}"),
        ({INDEX: "{}", FIRST: {"a": 1}}, "no weight_map"),
    ],
)
def test_missing_weights_are_named(tmp_path, files, message):
    with pytest.raises(ConfigError, match=message):
        StoredWeights(weight_files(write(tmp_path, files)))


@pytest.mark.parametrize("keeps_embeddings", [True, False])
def test_a_tied_checkpoint_uses_its_own_lm_head(checkpoint, tmp_path, keeps_embeddings):
    folder = shutil.copytree(checkpoint("qwen3"), tmp_path / "merged")
    assert json.loads((folder / "config.json").read_text())["tie_word_embeddings"]
    tensors = load_file(folder / SINGLE)
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].roll(1, 0)
    if not keeps_embeddings:
        del tensors["model.embed_tokens.weight"]
    save_file(tensors, folder / SINGLE, {"format": "pt"})
    assert_matches(Harness(folder, dtype="float32"), Reference(folder), [user_turn("hello")], 4)


def with_tensors(source, folder, file=SINGLE, **tensors):
    shutil.copytree(source, folder)
    stored = load_file(folder / file) if (folder / file).exists() else {}
    save_file(stored | tensors, folder / file)
    return folder


def test_a_qwen2_labelled_llama_is_refused(checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint("qwen2"), tmp_path / "mislabelled")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"model_type": "llama"}))
    with pytest.raises(ConfigError, match=r"6 tensor.*model\.layers\.0\.self_attn\.k_proj\.bias"):
        Harness(folder)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_tensor_that_nobody_reads_is_refused(checkpoint, tmp_path, family):
    folder = with_tensors(checkpoint(family), tmp_path / "m", **{"model.gate": torch.ones(1)})
    with pytest.raises(ConfigError, match=r"1 tensor.*: model\.gate$"):
        Harness(folder)


def test_so_is_one_in_a_shard_of_its_own(checkpoint, tmp_path):
    source = checkpoint("qwen2", published_layout=True)
    folder = with_tensors(source, tmp_path / "m", "more.safetensors", gate=torch.ones(1))
    index = json.loads((folder / INDEX).read_text())
    index["weight_map"]["gate"] = "more.safetensors"
    (folder / INDEX).write_text(json.dumps(index))
    with pytest.raises(ConfigError, match=r"1 tensor.*: gate$"):
        Harness(folder)


def test_so_is_one_in_a_draft_head(checkpoint, tmp_path):
    head = write_random_head(checkpoint("qwen2"), tmp_path / "head", "specforge")
    head = with_tensors(head, tmp_path / "more", **{"midlayer.gate": torch.ones(1)})
    with pytest.raises(ConfigError, match=r"draft head.*1 tensor.*: midlayer\.gate$"):
        Harness(checkpoint("qwen2"), head)


def test_a_heads_setting_that_is_not_applied_may_bring_tensors(checkpoint, tmp_path, caplog):
    target = checkpoint("qwen2")
    head = write_random_head(target, tmp_path / "head", "specforge", parallel_drafting=True)
    harness = Harness(target, with_tensors(head, tmp_path / "more", mask_hidden=torch.ones(1)))
    assert harness.model.head and "parallel_drafting=True is not applied" in caplog.text


def test_saved_buffers_are_no_error(checkpoint, tmp_path):
    buffer = {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(8)}
    plain, old = (
        Harness(checkpoint("llama")),
        Harness(with_tensors(checkpoint("llama"), tmp_path / "m", **buffer)),
    )
    assert old.answer(old.request([1, 2])) == plain.answer(plain.request([1, 2]))


def test_another_models_file_in_the_folder_is_named(checkpoint, tmp_path, caplog):
    file = "adapter_model.safetensors"
    Harness(with_tensors(checkpoint("llama"), tmp_path / "m", file, lora_A=torch.ones(1)))
    assert f"{file} is not loaded" in caplog.text
