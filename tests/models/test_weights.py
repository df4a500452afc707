"""Which files and tensors of a checkpoint are loaded."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from mmserve.config import ConfigError
from mmserve.loading.weights import StoredWeights
from support.harness import Harness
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
    weights = StoredWeights(write(tmp_path, {SINGLE: {"a": 1}} | leftovers))
    assert weights.get("a", 1) == 1 and len(weights) == 1
    assert ("not the shards beside it" in caplog.text) == (FIRST in leftovers)


@pytest.mark.parametrize("index", [{}, {INDEX: index_of(SINGLE, "tower.safetensors")}])
def test_a_single_file_may_be_one_of_several(tmp_path, index):
    files = {SINGLE: {"a": 1}, "tower.safetensors": {"b": 2}}
    weights = StoredWeights(write(tmp_path, files | index))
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
        StoredWeights(write(tmp_path, files))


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
