import json
import shutil
from dataclasses import replace
from pathlib import Path

import huggingface_hub
import pytest
import transformers
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from mmserve.config import ConfigError, DeltaNetConfig, MoeConfig
from mmserve.loading.folder import fetch_weights
from mmserve.loading.transformers_config import decoder_config, parse_config
from mmserve.models.model_config import load_model_config
from support.checkpoints import FAMILIES
from support.families import ROWS

PUBLISHED = Path(__file__).parents[3] / "shared" / "model-configs"
needs_published = pytest.mark.skipif(not PUBLISHED.exists(), reason="needs the published configs")


@pytest.fixture
def load(tmp_path):
    """Loads a folder of the given JSON files."""

    def write_and_load(config, **files):
        for name, value in {"config": config, **files}.items():
            (tmp_path / f"{name}.json").write_text(json.dumps(value))
        return load_model_config(str(tmp_path))

    return write_and_load


@pytest.mark.parametrize("family", FAMILIES)
def test_both_layouts_agree(checkpoint, family):
    saved = load_model_config(str(checkpoint(family)))
    published = load_model_config(str(checkpoint(family, published_layout=True)))
    assert saved.family == family
    assert replace(published, path=saved.path) == saved


@pytest.mark.parametrize("family", FAMILIES)
def test_omitted_settings_take_transformers_defaults(load, family):
    expected = load(transformers.AutoConfig.for_model(family).to_dict())
    bare = {"model_type": family}
    if text := ROWS[family].text.get("model_type"):  # the epsilon is not the text model's default
        bare["text_config"] = {"model_type": text, "rms_norm_eps": 1e-5}
    assert load(bare) == replace(expected, eos_token_ids=frozenset())  # an EOS is never guessed


@pytest.mark.parametrize(
    "scaling",
    [
        None,
        {"type": "linear", "factor": 3.0},
        {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0},
        {"rope_type": "llama3", "factor": 32.0, "low_freq_factor": 2.0, "high_freq_factor": 5.0},
        {"type": "yarn", "factor": 4.0},
        {"type": "yarn", "factor": 3.0, "beta_fast": 16, "beta_slow": 2, "truncate": False},
        {"type": "yarn", "factor": 4.0, "attention_factor": 1.25},
        {"type": "yarn", "factor": 4.0, "mscale": 1.0, "mscale_all_dim": 0.5},
    ],
)
def test_rope_equals_transformers_to_the_bit(load, scaling):
    if scaling and scaling.get("type") != "linear":
        scaling = scaling | {"original_max_position_embeddings": 8192}
    settings = {"rope_theta": 500000, "rope_scaling": scaling, "max_position_embeddings": 32768}
    config = load({"model_type": "llama", **settings})
    expected = LlamaRotaryEmbedding(transformers.AutoConfig.from_pretrained(config.path))
    assert list(config.decoder.rope.inverse_frequencies) == expected.inv_freq.tolist()
    assert config.decoder.rope.amplitude == pytest.approx(expected.attention_scaling, rel=1e-12)


@pytest.mark.parametrize("family", ["qwen2_vl", "qwen3_vl", "idefics3"])
def test_a_flat_config_holds_the_decoders_settings(load, family):
    assert load({"model_type": family, "num_hidden_layers": 3}).decoder.num_layers == 3


def test_a_null_keeps_its_meaning_where_it_has_one():
    nulls = {"sliding_window": None, "hidden_act": None}
    config = parse_config({"model_type": "mistral", "initializer_range": 1} | nulls)
    assert (config.sliding_window, config.hidden_act) == (None, "silu")
    settings = {"model_type": "qwen2", "num_attention_heads": 4, "num_key_value_heads": None}
    assert parse_config(settings).num_key_value_heads == 4


def test_a_sliding_window_is_refused_if_the_model_has_one():
    with pytest.raises(ConfigError, match="sliding-window"):
        decoder_config(parse_config({"model_type": "mistral", "sliding_window": 32}))
    for model_type, window in ("mistral", None), ("mistral", 10**6), ("llama", 32):
        assert decoder_config(parse_config({"model_type": model_type, "sliding_window": window}))


def test_yarn_stretches_the_context(load):
    saved = {"rope_type": "default", "rope_theta": 1e6}
    yarn = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}
    config = load({"model_type": "qwen2", "rope_parameters": saved, "rope_scaling": yarn})
    assert config.decoder.max_positions == 131072
    assert config.decoder.rope.inverse_frequencies[1] == pytest.approx(1e6 ** (-1 / 64))


def test_every_eos_is_found(load):
    added = ["<|endoftext|>", "</s>", "<end_of_utterance>", "<|eot_id|>"]
    config = load(
        {"model_type": "idefics3", "eos_token_id": 1, "text_config": {"eos_token_id": [2, 3]}},
        generation_config={"eos_token_id": [3, 4, 10**6]},
        tokenizer_config={"eos_token": {"content": "</s>"}},
        tokenizer={"added_tokens": [{"id": i, "content": x} for i, x in enumerate(added, 10)]},
        chat_template={"chat_template": "{{ messages }}<end_of_utterance>"},
    )
    assert config.eos_token_ids == {1, 2, 3, 4, 11, 12}


def test_default_sampling(load):
    assert load({"model_type": "llama", "top_k": 50}).default_sampling == {}
    generation = {"temperature": 0.1, "top_k": 1, "top_p": None, "repetition_penalty": 1.05}
    config = load({"model_type": "llama"}, generation_config=generation)
    assert config.default_sampling == {"temperature": 0.1, "top_k": 1, "repetition_penalty": 1.05}


def test_whole_numbers_may_be_written_as_floats(load):
    def read(kind):
        sizes = {"hidden_size": kind(64), "max_position_embeddings": kind(512)}
        generation = {"top_k": kind(20), "eos_token_id": [kind(2)]}
        return load({"model_type": "llama"} | sizes, generation_config=generation)

    assert repr(read(float)) == repr(read(int))  # == would take 20.0 for 20
    assert read(float).default_sampling == {"top_k": 20}


@pytest.mark.parametrize(
    "setting",
    [
        {"top_k": 2.5},
        {"top_p": "high"},
        {"repetition_penalty": 0},
        {"repetition_penalty": float("nan")},
        {"do_sample": False},
        {"no_repeat_ngram_size": 3},
        {"suppress_tokens": [5]},
    ],
)
def test_a_default_that_is_not_applied_is_named(load, caplog, setting):
    usual = {"temperature": 0.5, "do_sample": True, "num_beams": 1, "pad_token_id": 0}
    load({"model_type": "llama"}, generation_config=usual)
    assert not caplog.messages
    config = load({"model_type": "llama"}, generation_config=usual | setting)
    assert config.default_sampling == {"temperature": 0.5}
    (warning,) = caplog.messages
    assert next(iter(setting)) in warning and "not applied" in warning


def _qwen3_5(**text):
    return {"model_type": "qwen3_5", "text_config": text}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model_type": "bert"}, "'bert' is not supported.*SmolVLM.*qwen2_5_vl"),
        ({"model_type": "qwen2_moe"}, "'qwen2_moe' is not supported.*qwen3_moe"),
        ({"model_type": "qwen3_vl", "text_config": {"num_experts": 8}}, "names experts"),
        ({"model_type": "qwen3_moe", "num_experts": 4}, "8 of 4 experts"),
        (_qwen3_5(attn_output_gate=False), "attn_output_gate"),
        (_qwen3_5(output_gate_type="sigmoid"), "output_gate_type 'sigmoid'"),
        (_qwen3_5(linear_num_key_heads=5), "32 value heads cannot share 5"),
        (_qwen3_5(layer_types=["linear_attention"] * 32), "no full_attention"),
        (_qwen3_5(layer_types=["full_attention", "sliding_attention"] * 16), "sliding-window"),
        ({"model_type": "idefics3", "text_config": {"model_type": "bert"}}, "not bert"),
        ({"model_type": "qwen2_vl", "vision_config": {"hidden_act": "relu"}}, "'relu'"),
        ({"model_type": "qwen2_vl", "text_config": {"head_dim": 64}}, "mrope_section"),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, "bitsandbytes"),
        ({"use_sliding_window": True, "max_window_layers": 28}, "sliding-window"),
        ({"layer_types": ["full_attention", "sliding_attention"] * 16}, "sliding-window"),
        ({"hidden_act": "gelu"}, "'gelu'.*silu"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "'dynamic'.*yarn"),
        ({"rope_scaling": {"type": "linear"}}, "factor"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"num_key_value_heads": 5}, "5 KV heads"),
        ({"hidden_size": "wide"}, "misstates.*hidden_size"),
    ],
)
def test_refusals(load, settings, message):
    with pytest.raises(ConfigError, match=message):
        load({"model_type": "qwen2"} | settings)


def test_missing_and_broken_models(tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(ConfigError, match="cannot be fetched"):
        load_model_config("nobody/nothing")
    with pytest.raises(ConfigError, match="is not a folder"):
        load_model_config(str(tmp_path / "absent"))
    with pytest.raises(ConfigError, match=r"has no config\.json"):
        load_model_config(str(tmp_path))
    (tmp_path / "config.json").write_text("{")
    with pytest.raises(ConfigError, match="cannot read"):
        load_model_config(str(tmp_path))


@pytest.mark.parametrize("stale_index", [False, True])
def test_downloads_only_what_is_needed(checkpoint, tmp_path, monkeypatch, stale_index):
    repository, folder = tmp_path / "repository", tmp_path / "commit"
    shutil.copytree(checkpoint("qwen2_vl", published_layout=True), repository)
    if stale_index:
        for shard in list(repository.glob("model-*.safetensors")):
            shard.replace(repository / "model.safetensors")
    needed = {file.name for file in repository.iterdir()}
    for name in ("model.onnx", "pytorch_model.bin", "consolidated.safetensors"):
        (repository / name).touch()
    folder.mkdir()

    def snapshot_download(model, allow_patterns, revision, cache_dir):
        for pattern in allow_patterns:
            for file in repository.glob(pattern):
                shutil.copy(file, folder)
        return str(folder)

    def downloaded():
        return {file.name for file in folder.iterdir()}

    monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot_download)
    load_model_config("some/model", with_weights=False)
    assert downloaded() == {name for name in needed if not name.endswith(".safetensors")}
    load_model_config("some/model")
    assert downloaded() == needed
    monkeypatch.setattr(huggingface_hub, "snapshot_download", None)  # nothing is left to fetch
    fetch_weights("some/model", folder)


@pytest.mark.real_weights
def test_a_cached_model_loads_offline(monkeypatch):
    online = load_model_config("HuggingFaceTB/SmolVLM-256M-Instruct")
    assert online.eos_token_ids == {2, 49279}
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert load_model_config("HuggingFaceTB/SmolVLM-256M-Instruct") == online


@needs_published
@pytest.mark.parametrize(
    ("model", "sizes", "theta", "tied"),
    [
        ("Qwen2-VL-2B", (28, 1536, 12, 2, 8960, 151936), 1e6, True),
        ("Qwen2-VL-7B", (28, 3584, 28, 4, 18944, 152064), 1e6, False),
        ("Qwen2.5-VL-7B", (28, 3584, 28, 4, 18944, 152064), 1e6, False),
        ("Qwen3-VL-2B", (28, 2048, 16, 8, 6144, 151936), 5e6, True),
        ("Qwen3-VL-8B", (36, 4096, 32, 8, 12288, 151936), 5e6, False),
        ("Qwen2-7B", (28, 3584, 28, 4, 18944, 152064), 1e6, False),
        ("Llama-3.1-8B", (32, 4096, 32, 8, 14336, 128256), 5e5, False),
    ],
)
def test_published_decoders(model, sizes, theta, tied):
    decoder = load_model_config(str(PUBLISHED / f"{model}-Instruct")).decoder
    names = "num_layers hidden_size num_heads num_kv_heads intermediate_size vocab_size"
    assert tuple(getattr(decoder, name) for name in names.split()) == sizes
    assert (decoder.head_dim, decoder.tie_word_embeddings) == (128, tied)
    assert decoder.rope.inverse_frequencies[1] == pytest.approx(theta ** (-1 / 64))
    assert decoder.qkv_bias == model.startswith("Qwen2")
    assert decoder.qk_norm == model.startswith("Qwen3")
    assert decoder.rms_norm_eps == (1e-5 if model.startswith("Llama") else 1e-6)
    if model.startswith("Qwen3-VL"):
        assert decoder.rope.axes == (0, 1, 2) * 20 + (0,) * 4
    elif "VL" in model:
        assert decoder.rope.axes == (0,) * 16 + (1,) * 24 + (2,) * 24
    else:
        assert decoder.rope.axes == (0,) * 64


@needs_published
@pytest.mark.parametrize(
    ("model", "sizes", "activation", "deepstack"),
    [
        ("Qwen2-VL-2B", (32, 1280, 5120, 14, 0, 0), "quick_gelu", ()),
        ("Qwen2.5-VL-7B", (32, 1280, 3420, 14, 4, 0), "silu", ()),
        ("Qwen3-VL-2B", (24, 1024, 4096, 16, 0, 48), "gelu_pytorch_tanh", (5, 11, 17)),
        ("Qwen3-VL-8B", (27, 1152, 4304, 16, 0, 48), "gelu_pytorch_tanh", (8, 16, 24)),
    ],
)
def test_published_towers(model, sizes, activation, deepstack):
    config = load_model_config(str(PUBLISHED / f"{model}-Instruct"))
    vision = config.vision
    names = "num_layers hidden_size intermediate_size patch_size window_size position_table_side"
    assert tuple(getattr(vision, name) for name in names.split()) == sizes
    assert (vision.activation, vision.deepstack_layers) == (activation, deepstack)
    assert (vision.num_heads, vision.merge_size, vision.image_token_id) == (16, 2, 151655)
    assert vision.pixel_mean[0] == pytest.approx(255 * (0.5 if deepstack else 0.48145466))
    assert config.eos_token_ids == {151643, 151645}


@needs_published
@pytest.mark.parametrize(
    ("model", "layers", "value_heads", "moe"),
    [
        ("Qwen3.5-0.8B", (18, 6), 16, None),
        ("Qwen3.5-35B-A3B", (30, 10), 32, MoeConfig(256, 8, 512, shared_intermediate_size=512)),
        ("Qwen3-VL-30B-A3B-Instruct", (0, 48), None, MoeConfig(128, 8, 768)),
    ],
)
def test_published_hybrids_and_experts(model, layers, value_heads, moe):
    config = load_model_config(str(PUBLISHED / model))
    decoder = config.decoder
    assert (len(decoder.recurrent_layers), decoder.num_attention_layers) == layers
    assert (decoder.moe, decoder.tie_word_embeddings) == (moe, moe is None)
    assert decoder.has_mtp_head == (not config.vision.deepstack_layers) == bool(value_heads)
    if value_heads:
        assert decoder.delta_net == DeltaNetConfig(16, value_heads, 128, 128, 4)
        assert (decoder.head_dim, decoder.rope.axes) == (256, (0, 1, 2) * 10 + (0, 1))
        assert decoder.rope.inverse_frequencies[1] == pytest.approx(1e7 ** (-1 / 32))
