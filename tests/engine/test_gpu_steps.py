"""A GPU's start-up and steps on meta tensors, at the widths of an 8B model and of a hybrid."""

import gc
import random
from dataclasses import replace

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef

from mmserve.config import MIB, DeltaNetConfig, MoeConfig
from mmserve.spec.draft_policy import AdaptiveDraftPolicy
from support.launches import triton, watch_specialisations
from support.pretend_gpu import MadeUpValues, MetaEngine, tensors_in, wide_config, write_meta_head

COSTLIEST = {"presence_penalty": 1, "logprobs": True, "top_logprobs": 20, "grammar": True}
# A GPU's memory, and the options. Without a fixed tree, the engine chooses among eleven.
DRAFTERS = {
    "none": (23, {"draft": "none"}),
    "ngram": (79, {"draft": "ngram"}),
    "eagle3": (23, {"draft": "eagle3"}),
    "eagle1": (39, {"draft": "eagle1", "draft_steps": 3, "draft_topk": 8, "draft_tokens": 24}),
    "eager": (39, {"draft": "eagle3", "draft_tokens": 8, "enforce_eager": True}),
    "hybrid": (39, {"draft": "auto", "draft_steps": 2, "draft_topk": 2, "draft_tokens": 4}),
    "int4 and adapters": (23, {"draft": "none", "quantization": "int4", "enable_lora": True}),
}


def wide_hybrid(folder):
    """The small Qwen3.5 with experts in `folder`, with the widths of the 35B."""
    config = wide_config(folder)
    decoder = replace(
        config.decoder,
        hidden_size=2048,
        num_heads=16,
        num_kv_heads=2,
        head_dim=256,
        rope=replace(config.decoder.rope, inverse_frequencies=(0.5,) * 32, axes=(0, 1, 2, 0) * 8),
        delta_net=DeltaNetConfig(16, 32, 128, 128, 4),
        moe=MoeConfig(256, 8, 512, shared_intermediate_size=512),
    )
    return replace(config, decoder=decoder)


@pytest.fixture
def start(checkpoint, monkeypatch, tmp_path):
    def start(drafter, capturer, **changes):
        if drafter == "hybrid":
            config = wide_hybrid(checkpoint("qwen3_5_moe"))
        else:
            config = wide_config(checkpoint("qwen3_vl"))
        gib, options = DRAFTERS[drafter]
        if (layout := options["draft"]).startswith("eagle"):
            options = options | {"draft": str(write_meta_head(config, tmp_path / "head", layout))}
        return MetaEngine(config, monkeypatch, tmp_path, gib, lambda: capturer, **options | changes)

    return start


class Allocator(MadeUpValues):
    """Counts as torch's would: what a graph allocates comes from a pool that only graphs share."""

    def __init__(self):
        super().__init__()
        self._storages = {False: {}, True: {}}  # by whether they are in the graphs' pool
        self._live, self.peaks = {False: 0, True: 0}, {False: 0, True: 0}
        self._in_graph, self.num_graphs = False, 0

    def note(self, operation, inputs, result):
        old = {tensor.untyped_storage()._cdata for tensor in tensors_in(inputs)}
        for storage in (
            tensor.untyped_storage() for tensor in tensors_in(result) if tensor.is_meta
        ):
            if storage._cdata not in old:
                pool = self._in_graph
                self._storages[pool][StorageWeakRef(storage)] = storage.nbytes()
                self._live[pool] += storage.nbytes()
                if self._live[pool] > self.peaks[pool] + MIB:
                    self.peaks[pool] = max(self.peaks[pool], self._recount(pool))

    def _recount(self, pool):
        storages = self._storages[pool]
        self._storages[pool] = {ref: size for ref, size in storages.items() if not ref.expired()}
        self._live[pool] = sum(self._storages[pool].values())
        return self._live[pool]

    def forget_the_start_up(self):
        """Its dry run held a second model, which takes no memory on a GPU."""
        gc.collect()
        self.peaks[False] = self._recount(False)

    def capture(self, stage):
        self._in_graph, self.num_graphs = True, self.num_graphs + 1
        result = stage()
        self._in_graph = False
        return lambda: None, result


def run_the_worst_steps(served, monkeypatch):
    """Batches just past each padded size and at the largest trees' limits, and huge images."""
    monkeypatch.setattr(
        AdaptiveDraftPolicy, "select", lambda self, size: self.candidates(size or 1)[-1]
    )
    engine = served.engine
    requests = [served.add(**COSTLIEST) for _ in range(254)]
    for batch_size in (256, 129, 65, 33, 32, 12):
        while len(requests) > batch_size - 2:
            engine.abort(requests.pop())
        served.step_until_all_decode()
        # Two fill the encoder's cache and then add to it. One is tall, and many share a call.
        grids = {256: [(128, 128)], 32: [(1638, 10)], 12: [(16, 16)] * 64}.get(batch_size, [])
        late = [served.add(grids=grids, prompt_logprobs=top, **COSTLIEST) for top in (20, None)]
        served.step_until_all_decode()
        engine.step()
        assert len(engine.scheduler.running) == batch_size
        for request in late:
            engine.abort(request)


def run_a_mixed_soak(served):
    rng, engine, requests = random.Random(0), served.engine, []
    for _ in range(60):
        for _ in range(rng.choice([0, 0, 1, 1, 3, 9])):
            params = rng.choice(
                [
                    {},
                    {"temperature": 0},
                    {"logprobs": True, "top_logprobs": rng.choice([0, 1, 5, 16, 20])},
                    {"repetition_penalty": 1.1, "top_k": 5},
                    {"logit_bias": {7: 1.0}, "min_tokens": 1, "n": 2},
                    {"grammar": True, "top_p": 0.5},
                ]
            )
            grids = [(rng.randint(1, 30), rng.randint(1, 30)) for _ in range(rng.choice([0, 0, 2]))]
            tokens = int(2 ** rng.uniform(0, 12))
            if len(requests) % 5 == 0:
                params |= {"prompt_logprobs": tokens % 21}
            requests.append(served.add(tokens, grids, max_tokens=rng.randint(1, 12), **params))
        if requests and rng.random() < 0.2:
            engine.abort(rng.choice(requests))
        engine.step()
    while not engine.is_idle:
        engine.step()
    assert engine.stats.generation_tokens > 300


@pytest.mark.parametrize("drafter", DRAFTERS)
def test_after_ready_the_plan_holds_and_nothing_new_is_compiled_or_captured(
    start, monkeypatch, drafter
):
    # The allowance for the driver's own memory would hide a fault here, where there is no driver.
    monkeypatch.setattr("mmserve.engine.dry_run._GRAPH_BYTES", MIB // 2)
    binaries = watch_specialisations(monkeypatch)
    with Allocator() as allocator:
        served = start(drafter, allocator)
        allocator.forget_the_start_up()
        binaries_at_ready, graphs_at_ready = set(binaries), allocator.num_graphs
        run_a_mixed_soak(served)
        run_the_worst_steps(served, monkeypatch)
    assert binaries == binaries_at_ready and len(binaries) > 30
    assert any(name == "trace_paths_kernel" for name, *_ in binaries) == (drafter == "hybrid")
    assert allocator.num_graphs == graphs_at_ready and bool(graphs_at_ready) == (drafter != "eager")

    parts = served.engine.memory_plan.parts
    fixed = sum(
        parts.get(name, 0) for name in ("weights", "adapters", "kv_pool", "recurrent_states")
    )
    used = sum(allocator.peaks.values()) - fixed
    planned = sum(parts[name] for name in ("tables", "encoder_cache", "graphs", "largest_step"))
    assert 0.8 * planned < used <= planned


class Traffic(MadeUpValues):
    """Notes the bytes that each operation reads and writes. A replay counts as its stage does."""

    def __init__(self):
        super().__init__()
        self.moved = []

    def note(self, operation, inputs, result):
        name, inputs = operation.overloadpacket.__name__, tensors_in(inputs)
        if name in ("index", "index_select", "gather"):  # these read only what they return
            inputs = inputs[1:]
        elif name in ("index_put_", "index_add_", "index_copy_"):
            inputs, result = inputs[1:], None
        if not operation.is_view:
            self.moved.append((name, sum(tensor.nbytes for tensor in inputs + tensors_in(result))))

    def launch(self, kernel, *arguments, grid, **options):
        """The page table is left out: attention reads a sequence's row only up to its length."""
        named = dict(zip(kernel.arg_names, arguments, strict=False)) | {"page_table": None}
        self.moved.append((kernel.__name__, grid, sum(t.nbytes for t in tensors_in(named))))

    def capture(self, stage):
        return stage, stage()


@pytest.mark.parametrize(
    ("drafter", "tree_options"), [("ngram", {"draft_tokens": 4}), ("eagle3", {"draft_tokens": 8})]
)
def test_a_step_moves_equal_bytes_at_any_context(start, monkeypatch, drafter, tree_options):
    monkeypatch.setattr("mmserve.kernels.triton.tuner.tune", lambda *_, **__: None)

    def traffic(context):
        with Traffic() as watch:
            monkeypatch.setattr(
                triton.runtime.JITFunction, "run", lambda *a, **k: watch.launch(*a, **k)
            )
            sizes = {"max_model_len": context, "max_total_tokens": 2**18, "max_num_seqs": 4}
            served = start(drafter, watch, **tree_options, **sizes)
            assert context < served.engine.runner.tables.max_length < context + 64
            watch.moved.clear()
            for params in ({}, {"grids": [(4, 4)]}, COSTLIEST | {"grammar": False}):
                served.add(40, **params)
                for _ in range(3):
                    served.engine.step()
        return watch.moved

    short, long = traffic(4096), traffic(2**18)
    assert len(short) > 1000 and short == long


def test_traffic_sees_a_copy_of_the_history():
    with Traffic() as watch:
        for width in (4096, 2**18):
            torch.empty(8, width, device="meta").index_select(0, torch.arange(2, device="meta"))
    short, long = (size for name, size in watch.moved if name == "index_select")
    assert long > 60 * short
