"""What a later release wrote is refused with its reason, and never misread."""

import json
import shutil

import pytest
import torch

from mmserve.config import ConfigError, EngineOptions
from mmserve.training.pipeline import train_head
from support.harness import Harness
from support.training import TRAINING


@pytest.mark.parametrize("name", ["config.json", "work/origin.json", "work/checkpoint.pt"])
def test_a_newer_format_is_refused(checkpoint, trained_head, tmp_path, name):
    out, qwen = shutil.copytree(trained_head, tmp_path / "head"), checkpoint("qwen2_vl")
    file = out / name
    stored = torch.load(file) if file.suffix == ".pt" else json.loads(file.read_text())
    versioned = stored.get("mmserve", stored)
    assert versioned["format_version"] == 1
    versioned["format_version"] = 2
    torch.save(stored, file) if file.suffix == ".pt" else file.write_text(json.dumps(stored))
    with pytest.raises(ConfigError, match="newer mmserve"):
        if name == "config.json":
            Harness(qwen, out)
        else:
            data = trained_head.parent / "requests.jsonl"
            train_head(EngineOptions(str(qwen)), TRAINING, data, out)
