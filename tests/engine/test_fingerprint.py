"""The fingerprint changes with all that can change an answer's bits, and with nothing else."""

import json
import shutil
from dataclasses import fields, replace
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
from safetensors.torch import load_file, save_file

from mmserve.config import ConfigError, EngineOptions
from mmserve.engine import fingerprint
from mmserve.engine.admin import Admin
from mmserve.engine.fingerprint import weights_digest
from mmserve.models.model_config import model_config_for
from mmserve.request import EngineInfo
from support.adapters import write_adapter
from support.next_round import next_round

INFO = EngineInfo("cpu", "cpu", "float32", "int16", "ngram", 4096, 8192, "x86_64")

# Every option is in one of these three.
CHANGES_BITS = {
    "attention": "flashinfer",
    "dtype": "float16",
    "quantization": "int4",
    "load_format": "dummy",
    "mm_processor_kwargs": {"max_pixels": 3136},
    "allowed_special_tokens": "<|box_start|>",
    "default_chat_template_kwargs": {"enable_thinking": False},
    "override_generation_config": {"temperature": 0.25},
}
# These count by the files that they lead to, or by the field of EngineInfo that they decide.
RESOLVED = """
    model revision chat_template lora_modules device kernels kv_cache_dtype
"""
KEEPS_BITS = {
    "served_model_name": "other",
    "model_aliases": ("another",),
    "download_dir": "/models",
    "tensor_parallel_size": 2,
    "enforce_eager": True,
    "enable_prefix_caching": False,
    "enable_lora": True,
    "gpu_memory_utilization": 0.5,
    "draft": "ngram",
    "draft_image_embeddings": "target",
    "draft_positions": "index",
} | dict.fromkeys(
    """
    rank_timeout max_model_len max_num_seqs max_num_batched_tokens max_total_tokens
    max_recurrent_states max_cached_tokens draft_steps draft_topk draft_tokens max_images
    max_image_pixels max_videos max_video_bytes max_video_seconds max_video_pixels max_pdf_pages
    decode_timeout max_n max_stop_strings max_top_logprobs max_schema_bytes max_schema_depth
    grammar_timeout max_loras max_lora_rank
    """.split(),  # noqa: SIM905
    16,
)


def fingerprint_of(folder, info=INFO, **settings):
    options = EngineOptions(str(folder), **settings)
    admin = Admin(options, model_config_for(options), engine=None)
    admin.start_fingerprints(info)
    return admin.fingerprint()


@pytest.fixture(scope="module")
def plain(qwen):
    return fingerprint_of(qwen)


@pytest.fixture
def copy(qwen, tmp_path):
    return Path(shutil.copytree(qwen, tmp_path / "copy"))


def test_every_option_is_classed():
    """Class a new option above. If it can change bits, add it to engine/fingerprint.py too."""
    classed = [*CHANGES_BITS, *RESOLVED.split(), *KEEPS_BITS]
    assert sorted(classed) == sorted(item.name for item in fields(EngineOptions))


@pytest.mark.parametrize("name", CHANGES_BITS)
def test_an_option_that_changes_bits_changes_it(qwen, plain, name):
    assert fingerprint_of(qwen, **{name: CHANGES_BITS[name]}) != plain


def test_nothing_else_changes_it(copy, plain):
    info = replace(INFO, draft="eagle3", max_model_len=16, max_total_tokens=16)
    (copy / "README.md").write_text("notes")
    assert fingerprint_of(copy, info, **KEEPS_BITS) == plain
    defaults = {"device": "cpu", "kernels": "cpu", "kv_cache_dtype": "float32"}
    assert fingerprint_of(copy, chat_template="qwen2-vl", **defaults) == plain


@pytest.mark.parametrize("name", ["device", "device_name", "kernels", "dtype", "products"])
def test_how_the_engine_runs_changes_it(qwen, plain, name):
    assert fingerprint_of(qwen, replace(INFO, **{name: "other"})) != plain


def test_on_a_gpu_the_default_dtype_may_be_spelled_out(qwen):
    gpu = EngineInfo("cuda", "triton", "bfloat16", "bfloat16", "ngram", 16, 16, "NVIDIA H100")
    assert fingerprint_of(qwen, gpu, dtype="bfloat16") == fingerprint_of(qwen, gpu)


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("config.json", {"eos_token_id": 7}),
        ("generation_config.json", {"do_sample": True, "top_k": 7}),
        ("tokenizer_config.json", {"add_prefix_space": True}),
        ("tokenizer.json", {"normalizer": {"type": "Lowercase"}}),
        ("preprocessor_config.json", {"resample": 0}),
        ("video_preprocessor_config.json", {"fps": 1}),
    ],
)
def test_the_checkpoints_files_change_it(copy, plain, name, change):
    file = copy / name
    file.write_text(json.dumps((json.loads(file.read_text()) if file.exists() else {}) | change))
    assert fingerprint_of(copy) != plain


def test_a_template_counts_by_its_text(qwen, plain, tmp_path):
    seen, file = {plain}, tmp_path / "template.jinja"
    for text in "one", "two":
        file.write_text(text)
        seen.add(fingerprint_of(qwen, chat_template=str(file)))
    assert len(seen) == 3


@pytest.mark.parametrize("library", ["pillow", "av", "pypdfium2"])
def test_a_librarys_version_changes_it(qwen, plain, monkeypatch, library):
    version = fingerprint._version
    assert version(library)
    monkeypatch.setattr(fingerprint, "_version", lambda n: "0" if n == library else version(n))
    assert fingerprint_of(qwen) != plain


@pytest.mark.parametrize("source", ["sampling/sampler.py", "csrc/matmul.h", "api/schemas.py"])
def test_a_release_with_the_same_version_changes_it(qwen, plain, monkeypatch, source):
    read = Path.read_bytes
    monkeypatch.setattr(Path, "read_bytes", lambda file: read(file) + b" " * file.match(source))
    monkeypatch.setattr(fingerprint, "_source_digest", fingerprint._source_digest.__wrapped__)
    edited = fingerprint_of(qwen)
    monkeypatch.setattr(Path, "read_bytes", read)
    assert edited != fingerprint_of(qwen)


def test_a_bound_one_keeps_its_adapter_and_follows_the_weights(qwen, plain, tmp_path):
    adapter = str(write_adapter(qwen, tmp_path / "adapter"))
    options = EngineOptions(str(qwen), enable_lora=True)
    admin = Admin(options, model_config_for(options), engine=Mock())
    admin.start_fingerprints(INFO)
    admin.load_adapter("a", adapter)
    bound, before = admin.bind_fingerprint("a"), admin.fingerprint("a")
    admin.unload_adapter("a")
    assert bound() == before != plain

    trained = next_round(qwen, tmp_path / "trained")
    admin.reload_weights(str(trained))
    assert admin.fingerprint() == fingerprint_of(trained) != plain
    admin.load_adapter("b", adapter)
    assert bound() == admin.fingerprint("b") != before


def test_a_small_checkpoint_counts_whole_however_it_is_split(copy):
    before, (file,) = weights_digest(copy), copy.glob("*.safetensors")
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    file.unlink()
    largest = max(tensors, key=lambda name: tensors[name].numel())
    alone = {largest: tensors.pop(largest)}
    save_file(tensors, copy / "a.safetensors", {"step": "7"})
    save_file(alone, copy / "b.safetensors")
    assert weights_digest(copy) == before
    alone[largest].view(-1)[12345] += 1
    save_file(alone, copy / "b.safetensors")
    assert weights_digest(copy) != before


def test_any_one_weight_changes_it(tmp_path):
    def digest_with(name, part):
        tensors = {"large": torch.zeros(2**19 + 1), "small": torch.zeros(4), "none": torch.zeros(0)}
        tensors[name][part] = 1
        save_file(tensors, tmp_path / "model.safetensors")
        return weights_digest(tmp_path)

    unchanged = digest_with("none", slice(0))
    changes = ("large", 5000), ("large", 300_000), ("large", -1), ("small", 2)
    assert unchanged not in [digest_with(*change) for change in changes]


def test_a_file_that_is_cut_short_is_named(copy):
    (file,) = copy.glob("*.safetensors")
    file.write_bytes(file.read_bytes()[:-100])
    with pytest.raises(ConfigError, match=f"{file.name} cannot be read"):
        weights_digest(copy)
