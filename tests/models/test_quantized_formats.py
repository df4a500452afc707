"""Quantised checkpoints: right answers, the promise, and the variants that are refused."""

import functools
import json
import os
import random
import re
from pathlib import Path

import pytest
import torch

from mmserve.config import ConfigError, EngineOptions
from mmserve.engine.plan_command import make_plan
from mmserve.models.model_config import load_model_config
from support.checkpoints import FAMILIES, VISION_FAMILIES, make_checkpoint
from support.crowd import each_alone, in_a_crowd, random_requests
from support.families import ROWS
from support.harness import TREE, Harness, schemes_of
from support.images import photo, user_turn
from support.quantized_checkpoints import (
    FORMATS,
    Fp8,
    dequantized_layers,
    export_with_auto_round,
    quantize_checkpoint,
    read_tensors,
    twin_reference,
    write_copy,
)
from support.reference import assert_matches

PUBLISHED = Path(__file__).parents[3] / "shared" / "model-configs"
TOLERANCE = 0.005
# It has every kind of layer: a tower, recurrent and gated attention, and routed and shared experts.
HYBRID = "qwen3_5_moe"
# Every format on that family, and every family in a format. The exhaustive run has all pairs.
PAIRS = [(family, name) for family in FAMILIES for name in FORMATS]
if not os.environ.get("MMSERVE_TEST_EXHAUSTIVE"):
    in_turn = zip(FAMILIES, [*FORMATS] * 2, strict=False)
    PAIRS = sorted({*in_turn, *((HYBRID, name) for name in FORMATS)})


@pytest.fixture(scope="module")
def source(checkpoint, tmp_path_factory):
    """Experts get a width that every tool can pack."""

    @functools.cache
    def build(family, published_layout=False):
        if "num_experts" not in ROWS[family].text:
            return checkpoint(family, published_layout)
        folder = tmp_path_factory.mktemp(family)
        sizes = {"moe_intermediate_size": 64}
        return make_checkpoint(family, folder, published_layout=published_layout, **sizes)

    return build


@pytest.fixture(scope="module")
def quantized(source, tmp_path_factory):
    @functools.cache
    def build(family, name):
        return quantize_checkpoint(source(family), tmp_path_factory.mktemp(name) / "model", name)

    return build


def conversation(family):
    pictures = [photo("cat", (100, 60))] if family in VISION_FAMILIES else []
    return [user_turn(*pictures, "tell me a story about a red cat and a blue dog")]


def answer_of(folder, family, **options):
    harness = Harness(folder, **options)
    return harness.answer(harness.request(conversation(family), max_tokens=6))


@pytest.mark.parametrize(("family", "name"), PAIRS)
def test_it_matches_transformers_on_the_dequantised_twin(source, quantized, family, name):
    folder = quantized(family, name)
    harness = Harness(folder, dtype="float32")
    twin = twin_reference(source(family), folder, FORMATS[name])
    assert_matches(harness, twin, conversation(family), 8, TOLERANCE)
    layers = " ".join(schemes_of(harness.model))
    assert "self_attn.q_proj" in layers and "down_proj" in layers
    assert ("experts.down_proj" in layers) == ("num_experts" in ROWS[family].text)
    assert bool(re.search("visual|vision", layers)) == (family in VISION_FAMILIES)


@pytest.mark.parametrize(
    ("export", "settings", "tool"),
    [
        ("auto_gptq", {"scheme": "W4A16", "group_size": 32}, FORMATS["gptq"]),
        ("auto_awq", {"scheme": "W4A16", "group_size": 32, "sym": False}, FORMATS["awq"]),
        ("fp8", {"scheme": "FP8_BLOCK"}, Fp8([128, 128])),
    ],
    ids=["gptq", "awq", "fp8"],
)
def test_a_whole_folder_that_auto_round_wrote(source, tmp_path, export, settings, tool):
    base = source("qwen3_moe")
    folder = export_with_auto_round(
        source("qwen3_moe", published_layout=True), tmp_path, export, settings
    )
    harness, twin = Harness(folder, dtype="float32"), twin_reference(base, folder, tool)
    assert_matches(harness, twin, conversation("qwen3_moe"), 8, TOLERANCE)
    assert "layers.0.mlp.experts.down_proj" in schemes_of(harness.model)


@pytest.mark.parametrize("name", [*FORMATS, "int4 at load"])
def test_alone_and_in_a_crowd(source, quantized, name):
    folder = quantized(HYBRID, name) if name in FORMATS else source(HYBRID)
    loading = {} if name in FORMATS else {"quantization": "int4"}
    rng, alone = random.Random(name), Harness(folder, **loading)
    requests = random_requests(alone, rng, 4)
    settings = {"max_num_batched_tokens": rng.randint(20, 70), "draft": "ngram"}
    crowd = Harness(folder, **settings, **loading)
    assert in_a_crowd(crowd, requests, rng) == each_alone(alone, requests)


@pytest.mark.parametrize("name", ["awq", "gptq", "fp8-block", "ct-w8a8", "ct-w4a16", "int4"])
def test_two_ranks_and_a_quantised_mtp_head(source, two_ranks, tmp_path, name):
    folder, loading = source(HYBRID, published_layout=True), {"quantization": "int4"}
    if name in FORMATS:
        folder, loading = quantize_checkpoint(folder, tmp_path / "model", name), {}
    alone = Harness(folder, **loading)
    request = alone.request(conversation(HYBRID), max_tokens=8, temperature=8, seed=3)
    deltas, stats = two_ranks.run(alone, [request], max_total_tokens=1024, **TREE, **loading)
    assert [token for delta in deltas for token in delta.tokens] == alone.answer(request).tokens
    assert stats.accepted_draft_tokens


@pytest.mark.parametrize("transposed", [False, True])
def test_fp8_experts_in_one_tensor(quantized, tmp_path, transposed):
    folder = quantized(HYBRID, "fp8-block")
    tensors = read_tensors(folder)
    for path in {name.split(".experts.")[0] for name in tensors if ".experts." in name}:
        for fused, parts in ("gate_up", ["gate", "up"]), ("down", ["down"]):
            for kind, suffix in ("weight", ""), ("weight_scale_inv", "_scale_inv"):
                names = [[f"{path}.experts.{i}.{x}_proj.{kind}" for x in parts] for i in range(7)]
                stack = torch.stack([torch.cat([*map(tensors.pop, each)]) for each in names])
                tensors[f"{path}.experts.{fused}_proj{suffix}"] = stack.mT if transposed else stack
    fused = write_copy(folder, tmp_path / "model", tensors, FORMATS["fp8-block"].config([]))
    assert answer_of(fused, HYBRID) == answer_of(folder, HYBRID)


def test_each_layer_is_decided_from_its_own_tensors(source, tmp_path):
    """The config names none of the exceptions. Here the LM head is quantised, and k_proj is not."""
    base, tool = source("qwen2"), FORMATS["ct-w4a16"]
    mixed = quantize_checkpoint(base, tmp_path / "a", "ct-w4a16", re.compile("embed|k_proj|1.*up"))
    folder = write_copy(base, tmp_path / "b", read_tensors(mixed), tool.config([]))
    harness = Harness(folder, dtype="float32")
    assert_matches(harness, twin_reference(base, folder, tool), conversation("qwen2"), 8, TOLERANCE)
    schemes = schemes_of(harness.model)
    assert "lm_head" in schemes and "layers.0.self_attn.v_proj" in schemes
    assert "layers.0.self_attn.k_proj" not in schemes


def test_biases_of_zero_that_autogptq_added_are_no_error(quantized, tmp_path):
    folder, config = quantized("qwen2", "gptq"), FORMATS["gptq"].config([])
    tensors, name = read_tensors(folder), "model.layers.0.mlp.down_proj.bias"
    zero = write_copy(folder, tmp_path / "zero", tensors | {name: torch.zeros(96)}, config)
    assert answer_of(zero, "qwen2") == answer_of(folder, "qwen2")
    with pytest.raises(ConfigError, match=name):
        Harness(write_copy(folder, tmp_path / "one", tensors | {name: torch.ones(96)}, config))


def test_gptq_v2_has_its_zero_points_as_they_are(quantized, tmp_path):
    folder = quantized("qwen2", "gptq")
    tensors = {k: v + 0x11111111 if "qzeros" in k else v for k, v in read_tensors(folder).items()}
    config = FORMATS["gptq"].config([]) | {"checkpoint_format": "gptq_v2"}
    second = write_copy(folder, tmp_path / "model", tensors, config)
    assert answer_of(second, "qwen2") == answer_of(folder, "qwen2")


def compressed(weights=None, **settings):
    config = FORMATS["ct-w4a16"].config([])
    config["config_groups"]["group_0"]["weights"] |= weights or {}
    return config | settings


@pytest.mark.parametrize(
    ("config", "named"),
    [
        (lambda: {"quant_method": "bitsandbytes", "load_in_4bit": True}, "bitsandbytes"),
        (lambda: {"quant_method": "modelopt", "quant_algo": "NVFP4"}, "modelopt.*NVFP4"),
        (lambda: {"quant_method": "awq", "version": "gemv"}, "awq with version 'gemv'"),
        (lambda: {"quant_method": "awq", "bits": 3}, "awq with bits 3"),
        (lambda: {"quant_method": "awq", "group_size": 16}, "group size of 16"),
        (lambda: {"quant_method": "gptq", "bits": 3}, "gptq with bits 3"),
        (lambda: {"quant_method": "gptq", "group_size": 128, "desc_act": True}, "desc_act"),
        (lambda: {"quant_method": "gptq", "checkpoint_format": "marlin"}, "marlin"),
        (lambda: {"quant_method": "gptq", "dynamic": {"+:.*mlp": {"bits": 2}}}, "bits 2"),
        (lambda: {"quant_method": "gptq", "dynamic": {"-:(": {}}}, "misstates"),
        (lambda: {"quant_method": "gptq", "rotation": "hadamard"}, "rotated"),
        (lambda: {"bits": 4, "group_size": 64}, "no quant_method"),
        (lambda: {"quant_method": "fp8", "fmt": "e5m2"}, "e5m2"),
        (lambda: compressed(format="nvfp4-pack-quantized"), "nvfp4"),
        (lambda: compressed(format="int-quantized"), "num_bits 4"),
        (lambda: compressed({"actorder": "group"}), "actorder 'group'"),
        (lambda: compressed(sparsity_config={"format": "sparse-24-bitmask"}), "sparse-24"),
        (lambda: compressed(transform_config={"config_groups": {"u": {}}}), "transform_config"),
    ],
)
def test_other_formats_are_refused_by_name(source, tmp_path, config, named):
    settings = json.loads((source("qwen2") / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(settings | {"quantization_config": config()}))
    with pytest.raises(ConfigError, match=named):
        load_model_config(str(tmp_path))


@pytest.mark.parametrize(
    ("name", "kind", "change", "message"),
    [
        ("gptq", "g_idx", lambda t: t.flip(0), "reorders groups"),
        ("gptq", "qweight", lambda t: t[:9], "neither 4 nor 8 bits"),
        ("gptq", "scales", lambda t: t[:, :50], "scales"),
        ("awq", "qzeros", None, "has no qzeros"),
        ("awq", "qweight", lambda t: t.T, "does not fit"),
        ("awq", "scales", lambda t: t[:2], "q_proj"),
        ("fp8-block", "weight_scale_inv", None, "has no weight_scale"),
        ("fp8-block", "weight", lambda t: t.to(torch.float8_e5m2), "e5m2"),
        ("fp8-block", "weight", lambda t: (t.float() * torch.nan).to(t.dtype), "NaN"),
    ],
)
def test_tensors_that_belie_the_config_are_refused(
    quantized, tmp_path, name, kind, change, message
):
    folder = quantized("qwen2", name)
    tensors, key = read_tensors(folder), f"model.layers.1.self_attn.q_proj.{kind}"
    stored = tensors.pop(key)
    tensors |= {key: change(stored)} if change else {}
    with pytest.raises(ConfigError, match=message):
        Harness(write_copy(folder, tmp_path / "model", tensors, FORMATS[name].config([])))


@pytest.mark.parametrize("name", ["awq", "fp8-block"])
def test_quantised_tensors_without_a_config_are_refused(quantized, tmp_path, name):
    folder = quantized("qwen2", name)
    with pytest.raises(ConfigError, match="has no quantization_config"):
        Harness(write_copy(folder, tmp_path / "model", read_tensors(folder)))


@pytest.mark.parametrize("name", ["awq", "gptq", "fp8-block", "ct-w4a16"])
def test_random_weights_are_quantised_where_the_config_says(quantized, name):
    from mmserve.runner.loading import load_model

    folder = quantized(HYBRID, name)
    options = EngineOptions(str(folder), load_format="dummy", draft="none", device="cpu")
    real, dummy = Harness(folder).model, load_model(load_model_config(str(folder)), options)

    def kinds(model):
        # AWQ's and GPTQ's own configs have no way to say that a tower is quantised.
        schemes = schemes_of(model).items()
        return {layer: scheme[:2] for layer, scheme in schemes if layer.startswith("layers.")}

    assert kinds(dummy) == kinds(real) != {}


def test_weights_stay_packed(source, quantized):
    layers = dequantized_layers(quantized("qwen2", "ct-w4a16"), FORMATS["ct-w4a16"])
    saved = sum(weight.numel() for weight in layers.values()) * (2 - 0.7)
    sizes = [
        Harness(f).model.weight_bytes["decoder"]
        for f in (source("qwen2"), quantized("qwen2", "ct-w4a16"))
    ]
    assert sizes[1] < sizes[0] - saved


def test_the_plan_counts_what_the_files_hold(quantized, tmp_path):
    """The tensors' headers and the config give the same plan, unless the config is incomplete."""
    pytest.importorskip("triton")
    folder = quantized("qwen2", "ct-w4a16")
    plain = write_copy(folder, tmp_path / "a", {})
    wrong = FORMATS["ct-w4a16"].config(["re:.*"])
    misleading = write_copy(folder, tmp_path / "b", read_tensors(folder), wrong)

    def weights(model, **options):
        small = {"max_num_seqs": 1, "draft": "none", "enforce_eager": True}
        return make_plan(EngineOptions(str(model), **small, **options), 24)["bytes"]["weights"]

    assert weights(misleading) == weights(folder, load_format="dummy") < 0.7 * weights(plain)


@pytest.mark.skipif(not PUBLISHED.exists(), reason="needs the published configs")
def test_published_configs():
    from mmserve.loading.quantization_config import declared_scheme, quantization_config

    def read(name):
        settings = json.loads((PUBLISHED / name / "config.json").read_text())
        return quantization_config(settings, settings.get("text_config", {}))

    fp8, w4a16 = read("Qwen3-30B-A3B-FP8"), read("Kimi-K2.5-W4A16")
    assert declared_scheme(fp8, "layers.3.mlp.experts.0.gate_proj", 2048)[:2] == ("fp8", 128)
    assert declared_scheme(fp8, "layers.3.mlp.gate", 2048) is None
    assert declared_scheme(w4a16, "layers.3.mlp.experts.0.up_proj", 7168)[:2] == ("int4", 32)
    assert declared_scheme(w4a16, "layers.3.self_attn.o_proj", 7168) is None
    with pytest.raises(ConfigError, match="modelopt"):
        read("Qwen3.6-27B-NVFP4")
