"""LoRA adapters in the engine: PEFT's answers, the promise, and the kinds that are refused."""

import functools
import json
import random
import shutil
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from mmserve.config import ConfigError, EngineOptions
from mmserve.engine.plan_command import make_plan
from mmserve.loading.adapter_files import read_adapter
from support.adapters import merge_into, write_adapter
from support.checkpoints import FAMILIES, VISION_FAMILIES
from support.crowd import crowded_settings, each_alone, in_a_crowd, random_requests
from support.harness import CHAIN, TREE, Harness
from support.images import photo, user_turn
from support.quantized_checkpoints import FORMATS, quantize_checkpoint, twin_reference
from support.reference import TOLERANCES, Reference, assert_matches

LORA = {"enable_lora": True}
KINDS = {
    "whole": {},
    "attention": {"target_modules": ["q_proj", "v_proj"], "r": 16, "use_rslora": True},
    "patterns": {
        "target_modules": [
            "k_proj",
            "o_proj",
            "qkv",
            "proj",
        ],  # proj is also the tower's convolution
        "rank_pattern": {"k_proj": 1, r"layers\.1\.self_attn\.o_proj": 7},
        "alpha_pattern": {"o_proj": 20, "attn.qkv": 3},
    },
    "tower": {"target_modules": r".*visual\.(blocks.*(qkv|fc1|gate_proj)|merger.*(0|fc2))"},
}


@pytest.fixture(scope="module")
def adapter(checkpoint, tmp_path_factory):
    @functools.cache
    def build(family, kind="whole", seed=0):
        return write_adapter(checkpoint(family), tmp_path_factory.mktemp(kind), seed, **KINDS[kind])

    return build


def conversation(family):
    pictures = [photo("cat", (100, 60))] if family in VISION_FAMILIES else []
    return [user_turn(*pictures, "tell me a story about a red cat and a blue dog")]


def assert_matches_the_merge(folder, reference, adapter_folder, family, dtype="float32"):
    harness = Harness(folder, dtype=dtype, max_num_batched_tokens=20, **LORA)
    harness.load_adapters(tuned=adapter_folder)
    reference.model = merge_into(reference.model, adapter_folder)
    messages = conversation(family)
    base = harness.answer(harness.request(messages, max_tokens=1))
    harness.request = functools.partial(harness.request, adapter="tuned")
    answer = assert_matches(harness, reference, messages, 8, TOLERANCES[dtype])
    (token_id, logprob), own = base.tokens[0].top_logprobs[0], dict(answer.tokens[0].top_logprobs)
    assert abs(own.get(token_id, -99) - logprob) > 2 * TOLERANCES["float32"]


@pytest.mark.parametrize(
    ("family", "kind", "dtype"),
    [
        *((family, "whole", "float32") for family in FAMILIES),
        *(("qwen2_5_vl", kind, "float32") for kind in KINDS if kind != "whole"),
        ("qwen3_5", "whole", "auto"),
    ],
)
def test_it_matches_the_merge_of_peft(checkpoint, adapter, family, kind, dtype):
    folder, reference = checkpoint(family, published_layout=True), Reference(checkpoint(family))
    assert_matches_the_merge(folder, reference, adapter(family, kind), family, dtype)


@pytest.mark.parametrize("name", ["ct-w4a16-asym", "fp8-block"])
def test_on_a_quantised_base(checkpoint, adapter, tmp_path, name):
    folder = quantize_checkpoint(checkpoint("qwen3_5"), tmp_path / "model", name)
    twin = twin_reference(checkpoint("qwen3_5"), folder, FORMATS[name])
    assert_matches_the_merge(folder, twin, adapter("qwen3_5"), "qwen3_5")


def with_adapters(folder, adapter, family, **options):
    folders = {kind: adapter(family, kind) for kind in KINDS}
    folders["other"] = adapter(family, seed=1)
    return Harness(folder, **LORA, **options).load_adapters(**folders)


def mixed_requests(harness, rng, count):
    """Each prompt is asked of two models, so that a cache that ignored the adapter would show."""
    names = ["", "other", *KINDS]
    requests = random_requests(harness, rng, count)
    return [replace(r, adapter=name) for r in requests for name in rng.sample(names, 2)]


@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_5_moe"])
def test_each_adapter_alone_and_among_others(checkpoint, adapter, family):
    folder, rng = checkpoint(family, published_layout=True), random.Random(family)
    alone = with_adapters(folder, adapter, family, max_loras=1)
    requests = mixed_requests(alone, rng, 7)
    expected, preemptions = each_alone(alone, requests), 0
    tight, *_ = crowded_settings(rng, requests)
    graphs = {"loop": "graphs", "max_num_seqs": 3, "max_num_batched_tokens": 32}
    drafts = {"draft": "auto", **TREE} if family == "qwen3_5_moe" else {"draft": "ngram", **CHAIN}
    for options in (
        tight | {"max_loras": 2},
        {"max_lora_rank": 64, **drafts},
        graphs | {"max_loras": 2},
    ):
        crowd = with_adapters(folder, adapter, family, **options)
        assert in_a_crowd(crowd, requests, rng) == expected, options
        preemptions += crowd.engine.stats.num_preemptions
    assert preemptions

    base = [index for index, request in enumerate(requests) if not request.adapter]
    without = each_alone(Harness(folder), [requests[index] for index in base])
    assert without == [expected[index] for index in base] != []


@pytest.mark.parametrize("options", [{}, {"quantization": "int8"}, {"quantization": "int4"}])
def test_enabling_adapters_changes_no_bit_of_the_base_model(checkpoint, adapter, options):
    folder, messages = checkpoint("qwen2_5_vl"), conversation("qwen2_5_vl")
    plain, enabled = (
        Harness(folder, **options),
        with_adapters(folder, adapter, "qwen2_5_vl", **options),
    )
    base, tuned = enabled.run(*(enabled.request(messages, adapter=name) for name in ("", "whole")))
    assert base == plain.answer(plain.request(messages)) != tuned


def test_caches_go_by_contents_and_not_by_name(checkpoint, adapter):
    family = "qwen2_5_vl"
    harness = Harness(checkpoint(family), **LORA)

    def ask(name, kind, seed=0):
        harness.load_adapters(**{name: adapter(family, kind, seed)})
        return harness.answer(harness.request(conversation(family), adapter=name))

    first, replaced, renamed = ask("a", "whole"), ask("a", "whole", seed=1), ask("b", "whole")
    assert first == renamed != replaced
    assert replaced.usage.cached_tokens == 0 < renamed.usage.cached_tokens
    # Adapters that leave the tower alone share its results.
    ask("c", "attention")
    ask("d", "attention", seed=1)
    assert len(harness.engine.runner.image_embeddings) == 3


def test_a_large_image_in_slices_keeps_its_adapter(checkpoint, adapter):
    family, messages = "qwen2_5_vl", [user_turn(photo("cat", (600, 500)), "describe it")]
    folder = checkpoint(family)
    alone, crowd = (with_adapters(folder, adapter, family, max_loras=n) for n in (1, 2))
    requests = [
        alone.request(messages, adapter=n, max_tokens=2) for n in ("tower", "whole", "other")
    ]
    assert requests[0].prompt.images[0].num_patches > 1024
    assert [[answer] for answer in crowd.run(*requests)] == each_alone(alone, requests)


def test_an_adapter_without_a_slot_waits_but_does_not_starve(checkpoint, adapter):
    family = "qwen2_5_vl"
    harness = with_adapters(checkpoint(family), adapter, family, max_loras=2)

    def add(name, max_tokens=8):
        request = harness.request([5, 6, 7], adapter=name, max_tokens=max_tokens, ignore_eos=True)
        return harness.add(request)[0]

    long = add("whole", max_tokens=60)
    add("other"), add("other")
    harness.step()
    waiting, base = add("attention"), add("")
    harness.step()
    assert base.tokens and not waiting.tokens
    for _ in range(12):  # The adapter with short answers never stops getting requests.
        add("other")
        harness.step()
    assert waiting.tokens and not long.reason
    harness.finish()


def edited(folder, target, settings=None, change=None):
    shutil.copytree(folder, target)
    config = json.loads((target / "adapter_config.json").read_text()) | (settings or {})
    (target / "adapter_config.json").write_text(json.dumps(config))
    if change:
        tensors = change(load_file(target / "adapter_model.safetensors"))
        save_file(tensors, target / "adapter_model.safetensors")
    return target


def renamed(old, new):
    return lambda tensors: {name.replace(old, new): value for name, value in tensors.items()}


def with_layer(layer, out, width):
    prefix = f"base_model.model.{layer}.lora"
    new = {f"{prefix}_A.weight": torch.ones(4, width), f"{prefix}_B.weight": torch.ones(out, 4)}
    return lambda tensors: tensors | new


@pytest.mark.parametrize(
    ("settings", "change", "message"),
    [
        ({"peft_type": "IA3"}, None, "IA3"),
        ({"use_dora": True}, None, "use_dora"),
        ({"bias": "all"}, None, "bias 'all'"),
        ({"lora_bias": True}, None, "lora_bias"),
        ({"modules_to_save": ["lm_head"]}, None, "modules_to_save"),
        ({"layer_replication": [[0, 1], [0, 2]]}, None, "layer_replication"),
        ({"alora_invocation_tokens": [5]}, None, "activated LoRA"),
        ({"target_parameters": ["mlp.experts.down_proj"]}, None, "target_parameters"),
        ({"init_lora_weights": "pissa_niter_4"}, None, "pissa"),
        ({"arrow_config": {"top_k": 2}}, None, "arrow_config"),
        ({"lora_alpha": 0}, None, "lora_alpha of 0"),
        ({"use_rslora": "false"}, None, "true or false"),
        ({"r": 8}, None, "rank 8"),
        ({"lora_alpha": "much"}, None, "misstates"),
        ({"alpha_pattern": {"(": 2}}, None, "misstates"),
        (None, renamed("q_proj.lora_A.weight", "q_proj.lora_embedding_A"), "lora_embedding_A"),
        (None, lambda tensors: dict(list(tensors.items())[1:]), "only one of"),
        (None, lambda tensors: {}, "no tensors"),
        (None, lambda tensors: {k: v / 0 for k, v in tensors.items()}, "NaN"),
        (None, renamed("layers.1.", "layers.9."), r"layers\.9.*not a linear layer"),
        (None, with_layer("lm_head", 9, 96), "LM head"),
        (None, with_layer("model.layers.0.mlp.experts.0.up_proj", 40, 96), "routed experts"),
        (None, with_layer("model.layers.0.self_attn.o_proj", 50, 128), "for another model"),
    ],
)
def test_what_cannot_be_honoured_is_refused(
    checkpoint, adapter, tmp_path, settings, change, message
):
    folder = edited(adapter("qwen3_moe"), tmp_path / "adapter", settings, change)
    with pytest.raises(ConfigError, match=message):
        Harness(checkpoint("qwen3_moe"), **LORA).load_adapters(bad=folder)


def test_bad_folders_and_high_ranks_are_refused(checkpoint, adapter, tmp_path):
    folder, config = checkpoint("qwen3_moe"), Harness(checkpoint("qwen3_moe")).model.config
    cut = edited(adapter("qwen3_moe"), tmp_path / "cut")
    (cut / "adapter_model.safetensors").write_bytes(b"\x10\0\0")
    for path, max_rank, message in [
        (adapter("qwen3_moe"), 2, "rank 4, and max_lora_rank is 2"),
        (folder, 16, "not a PEFT adapter"),
        (tmp_path / "absent", 16, "is not a folder"),
        (cut, 16, "cannot be read"),
    ]:
        with pytest.raises(ConfigError, match=message):
            read_adapter(str(path), config, max_rank)


@pytest.mark.parametrize("family", ["qwen2_5_vl", "qwen3_5_moe"])
def test_two_ranks_give_the_bits_of_one(checkpoint, adapter, two_ranks, family):
    folder, options = checkpoint(family, published_layout=True), LORA | {"max_loras": 2}
    alone = with_adapters(folder, adapter, family)
    names = "whole", "", "patterns", "tower"
    requests = [alone.request(conversation(family), adapter=name, max_tokens=6) for name in names]
    adapters = {
        n: read_adapter(str(adapter(family, n)), alone.model.config, 16) for n in names if n
    }
    deltas, _ = two_ranks.run(alone, requests, adapters, max_total_tokens=1024, **options)
    for request in requests:
        tokens = [t for delta in deltas if delta.request_id == request.id for t in delta.tokens]
        assert tokens == alone.answer(request).tokens


def test_other_ways_to_save_it_give_the_same_adapter(checkpoint, adapter, tmp_path):
    folder, config = adapter("qwen2_5_vl"), Harness(checkpoint("qwen2_5_vl")).model.config
    older = edited(folder, tmp_path / "older", change=renamed("language_model.", ""))
    raw = edited(folder, tmp_path / "raw", change=renamed(".weight", ".default.weight"))
    pickled = edited(folder, tmp_path / "pickled")
    torch.save(load_file(pickled / "adapter_model.safetensors"), pickled / "adapter_model.bin")
    (pickled / "adapter_model.safetensors").unlink()
    file = pickled / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()), indent=2), "utf-8-sig", newline="\r\n")
    assert (
        len({read_adapter(str(f), config, 16).digest for f in (folder, older, raw, pickled)}) == 1
    )


def test_the_plan_counts_the_slots(checkpoint):
    pytest.importorskip("triton")
    small = {"max_num_seqs": 1, "draft": "none", "enforce_eager": True, "max_loras": 3}
    parts = make_plan(EngineOptions(str(checkpoint("qwen2")), **small, **LORA), 24)["bytes"]
    features = (96 + 96) * 2 + (96 + 32) * 2 + (96 + 160) * 3  # in and out, of a layer's seven
    assert 1 <= parts["adapters"] / (3 * 2 * features * 16 * 2) < 1.5
    assert sum(parts.values()) == 24 * 2**30
