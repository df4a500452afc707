"""The real step on meta tensors. They hold no values, so any read by the host raises."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from mmserve.config import EngineOptions
from mmserve.engine.runner_inputs import make_scheduler_output
from mmserve.models.model_config import load_model_config
from mmserve.runner import loading, runner
from mmserve.runner.scheduler_output import SamplingBatch, SchedulerOutput
from mmserve.runner.tables import RequestTables
from mmserve.scheduler.batch import SchedulerLimits, SpecBudget
from mmserve.scheduler.encoder_cache import EncoderLimits
from mmserve.scheduler.scheduler import Scheduler
from mmserve.spec.tree import DraftTreeConfig
from support.choices import group_of
from support.harness import Harness
from support.heads import write_random_head
from support.images import photo, user_turn

triton = pytest.importorskip("triton")
META, TREE = torch.device("meta"), DraftTreeConfig(max_depth=3, topk=2, num_tokens=6)
EVERYTHING = {"presence_penalty": 1, "logit_bias": {3: 1}, "min_tokens": 2, "temperature": 1}


class Watch(TorchDispatchMode):
    """Refuses work that mixes devices. In place of graphs, it notes what each stage reads."""

    def __init__(self):
        super().__init__()
        self.num_launches, self.staged, self._in_stage = 0, [], False
        self._results = {}

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        result = operation(*arguments, **keywords or {})
        inputs, outputs = _tensors((arguments, keywords)), _tensors(result)
        if not all(tensor.is_meta for tensor in inputs + outputs):
            assert not self._in_stage, f"{operation} uses the host inside a graph"
            is_upload = (
                operation.__name__.startswith(("to.", "_to_copy", "copy_")) and result.is_meta
            )
            assert is_upload or not any(t.is_meta for t in inputs + outputs), operation
        elif self._in_stage:
            self.staged.append((inputs, outputs))
        return result

    def launch(self, *arguments, **keywords):
        tensors = _tensors((arguments, keywords))
        assert all(tensor.is_meta for tensor in tensors)
        self.num_launches += 1
        if self._in_stage:
            self.staged.append((tensors, []))

    def to_buffer(self, name, values):
        return values

    def run(self, key, stage):
        self._in_stage = True
        try:
            return self._results.setdefault(key, stage())  # a graph's results stay in place
        finally:
            self._in_stage = False


def _tensors(values):
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)]


def buffers_read(calls):
    """The storages that the calls read and did not make."""
    made, read = set(), set()
    for inputs, outputs in calls:
        read |= {tensor.untyped_storage()._cdata for tensor in inputs} - made
        made |= {tensor.untyped_storage()._cdata for tensor in outputs} - read
    return read


@pytest.fixture
def watch(monkeypatch):
    from mmserve.kernels.triton.backend import TritonKernels

    watch = Watch()
    monkeypatch.setattr(triton.runtime.JITFunction, "run", watch.launch)
    monkeypatch.setattr(loading, "load_kernels", lambda *_: TritonKernels(META, torch.bfloat16))
    monkeypatch.setattr(runner, "AsyncHostCopy", lambda *tensors: tensors)
    return watch


def on_meta(folder, **options):
    options = EngineOptions(str(folder), **options)
    return loading.load_model(load_model_config(str(folder)), options), options


@pytest.mark.parametrize(("family", "draft"), [("qwen3_vl", "head"), ("qwen2_5_vl", "ngram")])
def test_steps_need_no_value_from_the_device(checkpoint, tmp_path, request, family, draft):
    folder = checkpoint(family)
    asked = Harness(folder).request(user_turn(photo("cat", (84, 56)), "hi"), **EVERYTHING)
    watch = request.getfixturevalue("watch")
    draft = write_random_head(folder, tmp_path) if draft == "head" else draft
    model, _ = on_meta(folder, draft=str(draft))
    steps = runner.Runner(model, RequestTables(8, 256, 64, META), 1024, watch)
    for size in (1, 2, 6):
        steps.capture_decode(size, TREE)
    steps.capture_prefills([128], TREE.depth + 1)
    scheduler = Scheduler(SchedulerLimits(64, 8, 512, EncoderLimits(1024, 1024)))
    with watch:
        # A prefill, a prefill beside a decode, then two decodes.
        for index in range(3):
            if index < 2:
                scheduler.add(group_of(asked))
            batch = scheduler.schedule(
                SpecBudget(TREE.num_tokens, TREE.num_lookahead_slots, TREE.depth + 1)
            )
            assert (len(batch.chunks), len(batch.decode_seqs)) == (index < 2, index)
            steps.execute(make_scheduler_output(batch, TREE))
        assert watch.num_launches > 50

        def graph_calls(req_indexes, max_seq_len):
            watch.staged = []
            steps.execute(
                SchedulerOutput(decodes=SamplingBatch(req_indexes, max_seq_len), tree_config=TREE)
            )
            return watch.staged

        graph_calls([0] * 6, 32)
        first, second = graph_calls([0, 1, 2, 3, 4], 32), graph_calls([7, 5, 3, 1, 0, 2], 32)
    shapes = [[[t.shape for t in inputs] for inputs, _ in calls] for calls in (first, second)]
    assert len(first) > 100 and shapes[0] == shapes[1]
    assert buffers_read(first) == buffers_read(second)


def test_the_watch_sees_a_host_tensor_and_a_host_read(watch):
    values = torch.zeros(4, device=META)
    with watch, pytest.raises(AssertionError):
        values[torch.tensor([0, 1])]
    with watch, pytest.raises((RuntimeError, NotImplementedError)):
        values.tolist()
