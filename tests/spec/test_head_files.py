"""Which heads are taken, and what a misfit is told."""

import json
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from mmserve.config import ConfigError, EngineOptions
from mmserve.kernels.interface import Matrix
from mmserve.loading.loader import Loader
from mmserve.models.model_config import load_model_config
from mmserve.runner.loading import load_model
from mmserve.spec.head import Eagle1Head, Eagle3Head
from mmserve.spec.head_files import read_head
from support.heads import AUX_LAYERS_KEY, vocabulary_maps, write_head, write_random_head

PUBLISHED_CONFIGS = Path(__file__).parents[3] / "shared" / "model-configs"


@pytest.fixture
def target(checkpoint):
    return checkpoint("qwen2_vl")


def load(target, head, **options):
    options = EngineOptions(str(target), device="cpu", draft=str(head), **options)
    return load_model(load_model_config(str(target)), options).head


def refusal(target, head, **options):
    with pytest.raises(ConfigError, match="cannot use the draft head") as caught:
        load(target, head, **options)
    return str(caught.value).removeprefix(f"cannot use the draft head {head}")


def edit_config(head, **changes):
    config = json.loads((head / "config.json").read_text())
    (head / "config.json").write_text(json.dumps(config | changes))


@pytest.mark.parametrize(
    ("layout", "config", "message"),
    [
        ("eagle1", {"hidden_size": 48}, "hidden_size is 48, but the model's is 96"),
        ("eagle3", {"hidden_size": 48}, "hidden_size is 48, but the model's is 96"),
        ("speculators", {"hidden_size": 48}, "target's hidden_size is 48, but the model's is 96"),
        ("specforge", {"vocab_size": 1000}, "vocab_size is 1000"),
        ("eagle3", {AUX_LAYERS_KEY: [0, 1, 3]}, "layers [0, 1, 3], but the model has 2"),
        ("eagle3", {AUX_LAYERS_KEY: [0, 0.5, 1]}, "layers [0, 0.5, 1]"),
        ("eagle3", {AUX_LAYERS_KEY: None}, "layers [2, 1, -1], but the model has 2"),
        ("eagle3", {"eagle_config": {AUX_LAYERS_KEY: [0, 1, 2]}}, "layers [1, 2, 3]"),
        ("eagle3", {"num_key_value_heads": 4}, "6 heads cannot share 4 KV heads"),
        ("eagle3", {"rope_scaling": {"mrope_section": [16, 24, 24]}}, "mrope_section"),
        ("eagle3", {"rope_scaling": {"type": "dynamic"}}, "rope type 'dynamic'"),
        ("eagle3", {"mmserve": {"format_version": 99}}, "newer mmserve"),
        ("eagle3", {"mmserve": {"target": {"family": "llama"}}}, "family is llama"),
    ],
)
def test_a_head_for_another_model_is_refused(target, tmp_path, layout, config, message):
    assert message in refusal(target, write_random_head(target, tmp_path, layout, **config))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"intermediate_size": 100}, "down_proj.weight has shape [96, 160]"),
        ({"intermediate_size": None}, "intermediate_size"),
        ({"num_attention_heads": "six"}, "misstates"),
        ({"eagle_config": [1, 2, 3]}, "misstates"),
        ({"rms_norm_eps": "small"}, "misstates"),
        ({"fc_norm": True}, "no tensor fc_norm.0.weight"),
    ],
)
def test_a_config_that_misstates_its_head_is_refused(target, tmp_path, changes, message):
    edit_config(write_random_head(target, tmp_path), **changes)
    assert message in refusal(target, tmp_path)


def test_tensors_outrank_the_config_on_kv_heads_and_biases(target, tmp_path):
    edit_config(write_random_head(target, tmp_path, "eagle1"), num_key_value_heads=6, qkv_bias=None)
    layer = load(target, tmp_path).config.layer
    assert (layer.num_kv_heads, layer.qkv_bias) == (2, True)


def read_config(target, head):
    return read_head(head, load_model_config(str(target)), EngineOptions(str(target)))[0]


@pytest.mark.parametrize(
    ("usual", "other"),
    [
        (
            {AUX_LAYERS_KEY: [2, 1, 1]},
            {AUX_LAYERS_KEY: None, "aux_hidden_states_layer_ids": [1, 0, 0]},
        ),
        ({AUX_LAYERS_KEY: [2, 1, 1]}, {"aux_hidden_states_layer_ids": [1, 0, 0]}),
        ({"norm_before_fc": True}, {"norm_before_fc": None}),
        ({"fc_norm": True}, {"fc_norm": None}),
        ({"norm_output": True}, {"norm_output": None, "return_hidden_post_norm": True}),
        *(
            ({name: True}, {name: False, "eagle_config": {name: True}})
            for name in ("norm_before_fc", "fc_norm", "norm_output", "norm_before_residual")
        ),
        ({}, {"sliding_window": 64, "use_sliding_window": False}),
        ({}, {"sliding_window": 64, "layer_types": ["full_attention"]}),
        ({}, {"sliding_window": 10**6}),
        ({}, {"sliding_window": None, "eagle_config": {"parallel_drafting": False}}),
    ],
)
def test_other_spellings_give_the_same_head(target, tmp_path, caplog, usual, other):
    expected = read_config(target, write_random_head(target, tmp_path, "angelslim", **usual))
    edit_config(tmp_path, **other)
    assert read_config(target, tmp_path) == expected
    assert not caplog.messages


@pytest.mark.parametrize(
    ("layout", "config", "warning"),
    [
        ("eagle3", {"sliding_window": 64}, "sliding_window=64 is not applied"),
        ("eagle1", {"sliding_window": 64, "use_sliding_window": True}, "sliding_window=64"),
        ("speculators", {"sliding_window": 64, "layer_types": ["sliding_attention"]}, "window=64"),
        ("specforge", {"hidden_act": "gelu"}, "hidden_act=gelu"),
        ("specforge", {"parallel_drafting": True}, "parallel_drafting"),
        ("angelslim", {"aux_hidden_states_layer_ids": [0, 1, 1]}, "inputs of layers [1, 2, 2]"),
    ],
)
def test_a_setting_that_is_not_applied_is_named(target, tmp_path, caplog, layout, config, warning):
    assert load(target, write_random_head(target, tmp_path, layout, **config))
    assert warning in caplog.text


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda t: {name: t[name] for name in t if name != "d2t"}, "needs a d2t"),
        (lambda t: t | {"d2t": t["d2t"][1:]}, "needs a d2t"),
        (lambda t: t | {"d2t": t["d2t"] + 50}, "d2t points outside"),
        (lambda t: t | {"norm.weight": t["norm.weight"].char()}, "quantised"),
        (lambda t: t | {"layers.1.self_attn.q_proj.weight": t["fc.weight"]}, "one layer"),
        (lambda t: t | {"norm.weight": 1.0}, "plain weights"),
        (lambda t: list(t.values()), "plain weights"),
    ],
)
def test_wrong_tensors_are_refused(target, tmp_path, edit, message):
    file = write_random_head(target, tmp_path) / "pytorch_model.bin"
    torch.save(edit(torch.load(file)), file)
    assert message in refusal(target, tmp_path)


@pytest.mark.parametrize("layout", ["eagle3", "specforge"])
def test_damaged_and_missing_files_are_refused(target, tmp_path, layout):
    file = next(write_random_head(target, tmp_path, layout).glob("*model.*"))
    for content in (file.read_bytes()[:5000], b"", b"version 1\noid sha256:0\n", b"hello"):
        file.write_bytes(content)
        assert f"{file.name} cannot be read" in refusal(target, tmp_path)
    file.unlink()
    assert "no model.safetensors or pytorch_model.bin" in refusal(target, tmp_path)
    (tmp_path / "config.json").unlink()
    assert "no config.json" in refusal(target, tmp_path)
    assert "a folder" in refusal(target, tmp_path / "absent")


def test_a_whole_model_is_no_head(target):
    assert "not an EAGLE head" in refusal(target, target)


def test_image_options_need_a_head_of_the_targets_widths(target, tmp_path):
    head = write_random_head(target, tmp_path, "specforge", hidden_size=48, target_hidden_size=96)
    assert "hidden_size is 48" in refusal(target, head, draft_image_embeddings="target")
    assert "head_dim is 32" in refusal(target, head, draft_positions="mrope")


def test_a_pickled_object_is_refused_without_running(target, tmp_path):
    marker = tmp_path / "ran"

    class TouchesOnLoad:
        def __reduce__(self):
            return Path.touch, (marker,)

    file = write_random_head(target, tmp_path) / "pytorch_model.bin"
    torch.save(torch.load(file) | {"extra": TouchesOnLoad()}, file)
    assert "plain weights" in refusal(target, tmp_path)
    assert not marker.exists()


def load_published(head_class, target_name, folder, config, shapes):
    """Build a full-size head from tensors that have shapes and no data."""
    if not (PUBLISHED_CONFIGS / target_name).is_dir():
        pytest.skip("the published configs are not beside this checkout")
    target = load_model_config(str(PUBLISHED_CONFIGS / target_name), with_weights=False)
    tensors = {name: torch.empty(shape, device="meta").half() for name, shape in shapes.items()}
    write_head(folder, "eagle3", config, tensors | vocabulary_maps(config))
    kernels = SimpleNamespace(name="meta", device="meta", dtype=torch.float16)
    kernels.pack = lambda weight, bias, _: Matrix(weight, bias, *weight.shape)
    decoder = SimpleNamespace(config=target.decoder, embed=None, lm_head=None)
    config, weights = read_head(folder, target, EngineOptions(target_name))
    return head_class(config, weights, decoder, Loader(weights, kernels))


@pytest.mark.parametrize("kv_heads", [4, 28])  # reports differ
def test_shapes_of_eagle_qwen2_7b(tmp_path, kv_heads):
    config = {"model_type": "qwen2", "vocab_size": 152064, "hidden_size": 3584, "qkv_bias": True}
    config |= {"intermediate_size": 18944, "num_attention_heads": 28, "num_key_value_heads": 28}
    shapes = {
        "embed_tokens.weight": (152064, 3584),
        "fc.weight": (3584, 7168),
        "fc.bias": (3584,),
        "layers.0.self_attn.o_proj.weight": (3584, 3584),
        "layers.0.mlp.gate_proj.weight": (18944, 3584),
        "layers.0.mlp.up_proj.weight": (18944, 3584),
        "layers.0.mlp.down_proj.weight": (3584, 18944),
        "layers.0.post_attention_layernorm.weight": (3584,),
    }
    for name, out in {"q": 3584, "k": kv_heads * 128, "v": kv_heads * 128}.items():
        shapes[f"layers.0.self_attn.{name}_proj.weight"] = (out, 3584)
        shapes[f"layers.0.self_attn.{name}_proj.bias"] = (out,)
    head = load_published(Eagle1Head, "Qwen2-7B-Instruct", tmp_path, config, shapes)
    layer = head.config.layer
    assert not head.config.is_eagle3
    assert (layer.num_kv_heads, layer.head_dim, layer.qkv_bias) == (kv_heads, 128, True)
    assert head.token_ids.shape == (152064,)


def test_shapes_of_eagle3_llama_8b(tmp_path):
    config = {"vocab_size": 128256, "draft_vocab_size": 32000, "hidden_size": 4096}
    config |= {"intermediate_size": 14336, "num_attention_heads": 32, "num_key_value_heads": 8}
    shapes = {
        "fc.weight": (4096, 12288),
        "midlayer.input_layernorm.weight": (4096,),
        "midlayer.hidden_norm.weight": (4096,),
        "midlayer.post_attention_layernorm.weight": (4096,),
        "midlayer.self_attn.q_proj.weight": (4096, 8192),
        "midlayer.self_attn.k_proj.weight": (1024, 8192),
        "midlayer.self_attn.v_proj.weight": (1024, 8192),
        "midlayer.self_attn.o_proj.weight": (4096, 4096),
        "midlayer.mlp.gate_proj.weight": (14336, 4096),
        "midlayer.mlp.up_proj.weight": (14336, 4096),
        "midlayer.mlp.down_proj.weight": (4096, 14336),
        "norm.weight": (4096,),
        "lm_head.weight": (32000, 4096),
    }
    head = load_published(Eagle3Head, "Llama-3.1-8B-Instruct", tmp_path, config, shapes)
    assert head.config.is_eagle3 and head.config.aux_hidden_layers == (2, 16, 29)
    assert head.token_ids.shape == (32000,)
    # Its own unscaled theta of 10000, not the target's.
    frequencies = [10000 ** (-pair / 64) for pair in range(64)]
    assert head.config.layer.rope.inverse_frequencies == pytest.approx(frequencies, rel=1e-5)
