"""The CPU's fused layers give the bits of the decoder's own loop."""

import pytest
import torch

from mmserve.kernels.cpu import CpuKernels
from mmserve.kernels.interface import LayerWeights
from support.harness import TREE, Harness
from support.heads import write_random_head
from support.images import photo, user_turn


@pytest.mark.parametrize(
    "options",
    [{}, {"dtype": "float32"}, {"dtype": "bfloat16"}, {"quantization": "int8"}],
    ids=["default", "float32", "bfloat16", "int8"],
)
@pytest.mark.parametrize("family", ["qwen2_vl", "qwen3_vl"])  # biases; QK-norm and deepstack
def test_fused_and_separate_layers_agree(checkpoint, tmp_path, monkeypatch, family, options):
    folder = checkpoint(family)
    head = write_random_head(folder, tmp_path, head_dim=16)

    def run():
        harness = Harness(folder, head, **TREE, **options)
        turn = user_turn(photo("cat", (200, 90)), "tell me a story about a red cat " * 20)
        answer = harness.answer(harness.request(turn))
        # The head's keys come from the taps.
        return harness, answer, harness.engine.runner.drafter._last_states

    harness, *fused = run()
    assert harness.model.decoder._fused
    monkeypatch.setattr(harness.model.decoder, "_fused", None)
    again, *separate = run()
    assert again.model is harness.model
    assert fused[0] == separate[0]
    assert fused[1].any() and torch.equal(fused[1], separate[1])


@pytest.mark.parametrize(("inner", "fuses"), [(48, True), (40, False), (41, False)])
def test_widths_that_need_padding_are_not_fused(inner, fuses):
    kernels, norm = CpuKernels(torch.float32), torch.ones(32)
    shapes = (96, 32), (32, 32), (2 * inner, 32), (32, inner)
    layer = LayerWeights(norm, None, norm, *(kernels.pack(torch.zeros(s)) for s in shapes))
    assert bool(kernels.fuse_layers([layer])) == fuses
