"""The engine's draft trees and head logits, against the plain reference."""

import functools
import json
import random
import shutil
from dataclasses import astuple

import pytest
import torch
from safetensors.torch import load_file, save_file

from mmserve.check.native_trees import check_native_trees
from mmserve.config import EngineOptions
from mmserve.engine.core import Engine
from mmserve.engine.validation import make_request
from mmserve.inputs import PromptBuilder
from mmserve.models.model_config import load_model_config
from mmserve.runner.eagle_drafter import EagleDrafter
from mmserve.runner.loading import load_model
from mmserve.sampling.sampler import Sampler
from mmserve.sampling_params import SamplingParams
from mmserve.spec.head import DraftHead
from mmserve.spec.tree import DraftTreeConfig
from support.checkpoints import MTP_FAMILIES
from support.eagle_reference import ReferenceHead, ReferenceMtpHead, trace_target
from support.graphs import like_a_gpu
from support.heads import AUX_LAYERS_KEY, LAYOUTS, write_random_head
from support.images import photo, user_turn
from support.reference import Reference
from support.trees import node_paths, token_paths

TEXT = [user_turn("tell me a story about the red cat and the blue dog")]
PICTURE = [user_turn("describe", photo("cat", (168, 84)), "this picture")]
TREE = DraftTreeConfig(max_depth=4, topk=3, num_tokens=12)
ANSWER_LENGTH = 14
MROPE = {"type": "mrope", "mrope_section": [4, 2, 2]}  # not the target's sections


class Target:
    def __init__(self, folder):
        self.folder, self.config = folder, load_model_config(str(folder))
        self.prompts, self.reference = PromptBuilder(self.config), Reference(folder)

    def engine(self, head, tree_config, **options):
        options |= zip(
            ("draft_steps", "draft_topk", "draft_tokens"), astuple(tree_config), strict=True
        )
        options = EngineOptions(
            str(self.folder),
            device="cpu",
            dtype="float32",
            draft=str(head),
            max_total_tokens=512,
            max_num_batched_tokens=27,  # chunks end inside the image, and off the page edges
            **options,
        )
        model = load_model(self.config, options)
        # The tensor code is held to the reference, and the CPU's C++ to the tensor code.
        check_native_trees(model)
        with like_a_gpu(model.kernels, overlap=False, graphs=False):
            return Engine(model, options, self.prompts.token_bytes())

    def request(self, engine, messages, **params):
        params = SamplingParams(ignore_eos=True, **params)
        return make_request(self.prompts.chat(messages), params, self.config, engine.info)


@pytest.fixture(scope="module")
def targets(checkpoint, tmp_path_factory):
    @functools.cache
    def build(family):
        if family in MTP_FAMILIES:
            return Target(checkpoint(family, published_layout=True))
        folder = tmp_path_factory.mktemp("deep") / family
        return Target(deepen(shutil.copytree(checkpoint(family), folder), layers=8))

    return build


def deepen(folder, layers):
    """Repeat a model's layers, so that the usual aux layers (2, 4 and 5 of 8) all differ."""
    config = json.loads((folder / "config.json").read_text())
    text = config.get("text_config", config)
    tensors, old = load_file(folder / "model.safetensors"), text["num_hidden_layers"]
    for i in range(old, layers):
        tensors |= {
            name.replace(f".layers.{i % old}.", f".layers.{i}."): tensor.roll(i, 0)
            for name, tensor in tensors.items()
            if f".layers.{i % old}." in name
        }
    text["num_hidden_layers"] = layers
    text.pop("layer_types", None)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config))
    return folder


class DraftSpy:
    """Records each round of drafting, and has the target accept a random branch of each tree.

    A random head is never right by itself, which would leave accepted nodes untested.
    """

    def __init__(self, monkeypatch, target, engine):
        self.rounds, self.num_accepted = [], 0  # ([(sequence, known tokens, paths)], [logits])
        self._scripts, self._random = {}, random.Random(0)
        self._image_token_id = target.config.vision and target.config.vision.image_token_id
        propose, step = EagleDrafter.propose, DraftHead.step

        def spy_on_propose(drafter, seqs, tree_config):
            self.rounds.append(([], []))
            trees = propose(drafter, seqs, tree_config)
            running = {sequence.req_index: sequence for sequence in engine.scheduler.running}
            for index, req_index in enumerate(seqs.req_indexes.tolist()):
                self._record(
                    running[req_index], token_paths(trees, index), node_paths(trees, index)
                )
            return trees

        def spy_on_step(head, *arguments):
            states, logits = step(head, *arguments)
            self.rounds[-1][1].append(logits.double())
            return states, logits

        monkeypatch.setattr(EagleDrafter, "propose", spy_on_propose)
        monkeypatch.setattr(DraftHead, "step", spy_on_step)
        monkeypatch.setattr(Sampler, "sample", self._sample)

    def _record(self, sequence, paths, nodes):
        self.rounds[-1][0].append((sequence, len(sequence.token_ids), paths))
        branches = zip(paths, nodes, strict=True)
        tokens, nodes = self._random.choice(
            [b for b in branches if self._image_token_id not in b[0]]
        )
        self._scripts[sequence.req_index] = dict(zip(nodes, tokens, strict=False))
        self.num_accepted += len(tokens)

    def _sample(self, logits, req_indexes, output_indexes):
        scripts = [self._scripts.pop(i, {}) for i in dict.fromkeys(req_indexes.tolist())]
        nodes = range(len(req_indexes) // len(scripts))
        return torch.tensor([s.get(n, self._random.randrange(256)) for s in scripts for n in nodes])


@pytest.fixture
def check_head(targets, tmp_path, monkeypatch):
    def check(layout, config=None, options=None, family="qwen2_vl", tree_config=TREE):
        target, options = targets(family), options or {}
        if layout == "mtp":
            folder, head = "auto", ReferenceMtpHead(target.reference.model)
        else:
            folder = write_random_head(target.folder, tmp_path, layout, **config or {})
            head = ReferenceHead(folder, target.reference.model, **options)
        engine = target.engine(folder, tree_config, **options)
        spy = DraftSpy(monkeypatch, target, engine)
        messages = {}
        # The second choice starts from the first one's pages.
        for chat, n in ((PICTURE if target.config.vision else TEXT, 2), (TEXT, 1)):
            request = target.request(engine, chat, max_tokens=ANSWER_LENGTH, temperature=0, n=n)
            messages[request.id] = chat
            engine.add(request)
        while not engine.is_idle:
            engine.step()

        @functools.cache
        def trace(sequence):
            answer = list(sequence.token_ids[-ANSWER_LENGTH:])
            found = trace_target(target.reference, messages[sequence.request.id], answer)
            assert found.token_ids == list(sequence.token_ids)
            return found

        for drafts, logits_by_depth in spy.rounds:
            expected_logits = []
            for sequence, known, paths in drafts:
                steps, topk, tokens = astuple(tree_config)
                expected_paths, logits = head.draft(trace(sequence), known, steps, topk, tokens)
                # Near its limit a sequence is searched as deep as any, and its tree is then cut.
                if (left := len(sequence.token_ids) - known - 1) < steps:
                    expected_paths, _ = head.draft(trace(sequence), known, left, topk, tokens)
                assert paths == expected_paths
                expected_logits.append(logits)
            # The engine skips nodes whose children could not be kept, so it has fewer rows.
            for depth, rows in enumerate(logits_by_depth):
                expected = torch.cat(
                    [per_depth[depth] for per_depth in expected_logits if depth < len(per_depth)]
                )
                errors = torch.cdist(rows, expected, p=torch.inf).amin(1)
                assert errors.max() < 1e-4 * expected.abs().max()

        sequences = {sequence for drafts, _ in spy.rounds for sequence, _, _ in drafts}
        assert len(sequences) == 3 and any(sequence.num_cached_tokens for sequence in sequences)
        assert spy.num_accepted >= 10
        assert max(len(logits) for _, logits in spy.rounds) == tree_config.max_depth

    return check


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(check_head, layout):
    check_head(layout)


FIELDS = {
    "eagle1 without biases": ("eagle1", {"bias": False, "qkv_bias": None, "rope_theta": None}),
    "eagle1 with a KV head for each head": ("eagle1", {"num_key_value_heads": 6}),
    "narrower than its target": ("specforge", {"hidden_size": 48, "target_hidden_size": 96}),
    "norm_before_residual": ("eagle3", {"norm_before_residual": True}),
    "norm_before_residual off": ("speculators", {"norm_before_residual": False}),
    "norm_before_fc": ("speculators", {"norm_before_fc": True}),
    "fc_norm": ("specforge", {"fc_norm": True}),
    "norm_output": ("specforge", {"norm_output": True}),
    "aux layers as inputs": ("speculators", {AUX_LAYERS_KEY: [0, 8, 3]}),
    "aux layers as outputs": ("specforge", {"eagle_config": {AUX_LAYERS_KEY: [0, 7, 3]}}),
    "full vocabulary": ("angelslim", {"draft_vocab_size": None}),
    "narrow head_dim": ("specforge", {"head_dim": 16, "num_attention_heads": 4}),
    "mrope_section": ("angelslim", {"rope_scaling": MROPE}),
    "rope_parameters": ("specforge", {"rope_parameters": {"rope_theta": 300.0}}),
}


@pytest.mark.parametrize(("layout", "config"), FIELDS.values(), ids=FIELDS)
def test_optional_fields(check_head, layout, config):
    check_head(layout, config)


@pytest.mark.parametrize(
    ("layout", "config", "options"),
    [
        ("eagle1", {}, {"draft_image_embeddings": "target", "draft_positions": "mrope"}),
        ("eagle3", {"rope_scaling": MROPE}, {"draft_image_embeddings": "target"}),
        ("eagle3", {"rope_scaling": MROPE}, {"draft_positions": "index"}),
    ],
)
def test_image_options(check_head, layout, config, options):
    check_head(layout, config, options)


def test_aux_hidden_states_follow_deepstack_and_mrope_may_be_interleaved(check_head):
    rope = {"mrope_section": [6, 5, 5], "mrope_interleaved": True}
    check_head("specforge", {"rope_scaling": rope, AUX_LAYERS_KEY: [1, 2, 5]}, family="qwen3_vl")


@pytest.mark.parametrize("family", MTP_FAMILIES)
def test_a_checkpoints_own_mtp_head(check_head, family):
    check_head("mtp", family=family)


def test_an_eagle_head_on_a_hybrid(check_head):
    check_head("specforge", {AUX_LAYERS_KEY: [1, 2, 4]}, family="qwen3_5_moe")


def test_chain_on_a_text_model(check_head):
    check_head(
        "eagle1", family="llama", tree_config=DraftTreeConfig(max_depth=3, topk=1, num_tokens=4)
    )


def test_drafts_are_ranked_with_the_noise_that_the_target_samples_with(targets, tmp_path):
    """At this temperature the noise decides, so even a random head guesses what it can name."""
    target = targets("qwen2_vl")
    full = target.config.decoder.vocab_size
    head = write_random_head(target.folder, tmp_path, draft_vocab_size=full - 20)
    engine = target.engine(head, DraftTreeConfig(max_depth=3, topk=1, num_tokens=4))
    engine.add(target.request(engine, TEXT, max_tokens=80, temperature=100, seed=1))
    while not engine.is_idle:
        engine.step()
    assert engine.stats.accepted_draft_tokens > 0.7 * engine.stats.draft_tokens
