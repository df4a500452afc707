import itertools
import json
import math
import subprocess
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from mmserve.inputs import PromptBuilder
from mmserve.kernels import load_kernels
from mmserve.layers.decoder import Decoder
from mmserve.loading.dummy_weights import DummyWeights, MetaWeights
from mmserve.loading.loader import Loader
from mmserve.loading.weights import short_name
from mmserve.models.checkpoint import open_weights
from mmserve.models.model_config import load_model_config
from mmserve.models.registry import vision_family
from support import checkpoints
from support.checkpoints import MROPE_FAMILIES, VISION_FAMILIES
from support.families import ROWS
from support.images import photo, user_turn
from support.reference import Reference

QWEN_7B = Path(__file__).parents[3] / "shared" / "model-configs" / "Qwen2.5-VL-7B-Instruct"


def load_tower(config, weights, kernels, quantize=False):
    loader = Loader(weights, kernels, rounding="int8" if quantize else "none")
    return vision_family(config).load_tower(loader, config.vision, config.decoder.hidden_size)


def encode(config, messages, **options):
    tower = load_tower(config, open_weights(config)[1], load_kernels("cpu", dtype="float32"))
    prompt = PromptBuilder(config).chat(messages, mm_processor_kwargs=options)
    return torch.cat([tower.encode(span) for span in prompt.images])


@torch.no_grad()
def reference_features(model, messages, **options):
    reference = Reference(model)
    inputs = reference.inputs(messages, **options)
    output = reference.model.get_image_features(
        inputs["pixel_values"], inputs.get("image_grid_thw")
    )
    levels = [output.pooler_output, *(getattr(output, "deepstack_features", None) or [])]
    return torch.cat([torch.cat([x.view(-1, x.shape[-1]) for x in xs]) for xs in levels], dim=1)


@pytest.mark.parametrize("published_layout", [False, True])
@pytest.mark.parametrize("family", VISION_FAMILIES)
def test_features_match_transformers(checkpoint, family, published_layout):
    folder = checkpoint(family, published_layout)
    # Windows cut on both edges, whole windows only, less than a window, and one row of tokens.
    sizes = {"cat": (310, 170), "coffee": (112, 224), "rocket": (60, 90), "camera": (400, 20)}
    messages = [user_turn(*(photo(name, size) for name, size in sizes.items()))]
    features = encode(load_model_config(str(folder)), messages)
    torch.testing.assert_close(features, reference_features(folder, messages), atol=1e-4, rtol=0)


def test_positions_for_a_tile_whose_side_is_no_power_of_two(tmp_path, monkeypatch):
    """The larger Idefics3 models have such tiles, some with a border narrower than a patch."""
    row, tile = ROWS["idefics3"], 26 * 8 + 6
    vision, processor = row.vision | {"image_size": tile}, partial(row.processor, tile)
    monkeypatch.setitem(ROWS, "idefics3", replace(row, vision=vision, processor=processor))
    folder = checkpoints.make_checkpoint("idefics3", tmp_path)
    messages = [user_turn(photo("cat"))]
    features = encode(load_model_config(str(folder)), messages, do_image_splitting=False)
    expected = reference_features(folder, messages, do_image_splitting=False)
    torch.testing.assert_close(features, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("family", VISION_FAMILIES)
def test_bits_do_not_follow_the_thread_count(checkpoint, family):
    config = load_model_config(str(checkpoint(family)))
    # Wide enough, with the image below, that torch shares each operation among its threads.
    vision = replace(config.vision, hidden_size=160, num_heads=2)
    if vision.tiled:
        vision = replace(vision, patch_size=2, position_table_side=32)
    config = replace(config, vision=vision)
    tower = load_tower(config, DummyWeights(torch.device("cpu")), load_kernels("cpu"))
    span = PromptBuilder(config).chat([user_turn(photo("cat", (530, 410)))]).images[-1]
    assert span.num_patches > 800

    threads_before, results = torch.get_num_threads(), []
    try:
        for threads in (1, 2, 3):
            torch.set_num_threads(threads)
            results.append(tower.encode(span))
    finally:
        torch.set_num_threads(threads_before)
    assert all(torch.equal(result, results[0]) for result in results[1:])


@pytest.mark.parametrize("family", VISION_FAMILIES)
def test_an_image_keeps_its_bits_beside_others(checkpoint, family):
    config = load_model_config(str(checkpoint(family)))
    tower = load_tower(config, open_weights(config)[1], load_kernels("cpu"))
    pictures = photo("cat", (310, 170)), photo("rocket", (60, 190)), photo("coffee", (400, 20))
    spans = PromptBuilder(config).chat([user_turn(*pictures)]).images
    for order in (spans, spans[::-1]):
        assert torch.equal(tower.encode(*order), torch.cat([tower.encode(span) for span in order]))


@pytest.mark.parametrize("options", [{}, {"dtype": "float32"}, {"quantize": True}])
@pytest.mark.parametrize("family", VISION_FAMILIES)
def test_slicing_changes_no_bit(checkpoint, family, options):
    config = load_model_config(str(checkpoint(family)))
    kernels = load_kernels("cpu", dtype=options.get("dtype", "auto"))
    tower = load_tower(config, open_weights(config)[1], kernels, "quantize" in options)
    span = PromptBuilder(config).chat([user_turn(photo("cat", (310, 170)))]).images[0]
    for count in (2, 7, 200):
        job = tower.encode_in_slices(span, count)
        for done in range(1, count):
            job.run_until(done / count)
        assert torch.equal(job.finish(), tower.encode(span))


@pytest.mark.parametrize("family", MROPE_FAMILIES)
def test_no_slice_is_much_more_than_its_share(checkpoint, family):
    config = load_model_config(str(checkpoint(family)))
    tower = load_tower(config, open_weights(config)[1], load_kernels("cpu"))
    (span,) = PromptBuilder(config).chat([user_turn(photo("cat", (900, 900)))]).images
    job, done = tower.encode_in_slices(span, 40), [0]
    for count in range(1, 41):
        job.run_until(count / 40 if count < 40 else math.inf)
        done.append(job._flops_done / tower.flops(span.num_patches))
    assert 0.95 < done[-1] <= 1.001
    assert max(after - before for before, after in itertools.pairwise(done)) < 1.6 / 40


class MetaKernels(SimpleNamespace):
    """Shapes alone, on a device that refuses to mix with the host's tensors."""

    name, device, dtype = "meta", torch.device("meta"), torch.bfloat16
    attended = 0

    def pack(self, weight, bias, quantize):
        return SimpleNamespace(
            data=weight, out_features=weight.shape[0], in_features=weight.shape[1]
        )

    def linear(self, x, matrix):
        assert x.is_meta and x.is_contiguous() and x.dtype == self.dtype
        assert x.shape[1:] == (matrix.in_features,)
        return x.new_empty(len(x), matrix.out_features)

    def rms_norm(self, x, weight, eps):
        assert weight.is_meta and weight.dtype == torch.float32
        return x.clone()

    def activate(self, x, activation):
        return x

    def layer_norm(self, x, weight, bias, eps):
        assert bias.is_meta and bias.dtype == torch.float32
        return self.rms_norm(x, weight, eps)

    def linear_silu_mul(self, x, matrix):
        return self.linear(x, matrix).chunk(2, dim=1)[0].contiguous()

    def linear_activate(self, x, matrix, activation):
        return self.linear(x, matrix)

    def add_linear(self, residual, x, matrix):
        return residual.add_(self.linear(x, matrix))

    def varlen_attention(self, qkv, rotation, starts, longest):
        assert starts.is_meta and starts.dtype == torch.int32
        assert longest <= len(qkv) <= longest * (len(starts) - 1)
        if rotation is not None:
            assert rotation.is_meta and rotation.is_contiguous()
            assert rotation.shape == (2, len(qkv), qkv.shape[3] // 2)
        self.attended += 1
        return qkv[:, 0].flatten(1).contiguous()


@pytest.mark.parametrize("family", VISION_FAMILIES)
def test_fused_attention_takes_all_windows_at_once(checkpoint, family):
    config, kernels = load_model_config(str(checkpoint(family))), MetaKernels()
    span = PromptBuilder(config).chat([user_turn(photo("cat", (310, 170)))]).images[0]
    load_tower(config, open_weights(config)[1], kernels).encode(span)
    assert kernels.attended == config.vision.num_layers


@pytest.mark.parametrize("family", VISION_FAMILIES)
def test_runs_on_another_device_in_bfloat16(checkpoint, family):
    config = load_model_config(str(checkpoint(family)))
    span = PromptBuilder(config).chat([user_turn(photo("cat", (310, 170)))]).images[0]
    features = load_tower(config, open_weights(config)[1], MetaKernels()).encode(span)
    width = config.decoder.hidden_size * (
        1 + len(ROWS[family].vision.get("deepstack_visual_indexes", ()))
    )
    assert (features.shape, features.dtype) == ((span.num_tokens, width), torch.bfloat16)


@pytest.mark.skipif(not QWEN_7B.exists(), reason="needs the published configs")
def test_asks_for_exactly_the_published_tensors():
    asked = []

    def get(name, *shape):
        asked.append((name, torch.empty(shape, dtype=torch.bfloat16, device="meta")))
        return asked[-1][1]

    config, weights = load_model_config(str(QWEN_7B)), MetaWeights()
    weights.get = get
    load_tower(config, weights, MetaKernels())
    Decoder(Loader(weights, MetaKernels()), config.decoder)
    index = json.loads((QWEN_7B / "model.safetensors.index.json").read_text())
    assert sorted(name for name, _ in asked) == sorted(map(short_name, index["weight_map"]))
    assert sum(tensor.nbytes for _, tensor in asked) == index["metadata"]["total_size"]


def test_engine_side_imports_stay_light(tmp_path):
    code = (
        "import sys, mmserve.engine.process;"
        "from mmserve.models.registry import all_families; all_families();"
        "print([name for name in ('transformers', 'torchvision') if name in sys.modules])"
    )
    assert subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path).strip() == b"[]"
