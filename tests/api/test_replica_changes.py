"""Adapters, pauses and reloads across replicas, with stand-ins for Ray and for the engines."""

import asyncio
import functools
from concurrent.futures import Future
from dataclasses import replace
from types import SimpleNamespace

import pytest

from mmserve.adapter import Adapter
from mmserve.api.replicas import replica
from mmserve.api.replicas.affinity import affinity_key
from mmserve.api.replicas.coordinator import Coordinator
from mmserve.api.replicas.replica_weights import load_and_digest
from mmserve.config import ConfigError, EngineOptions
from mmserve.engine import commands
from mmserve.engine.commands import CommitWeights, LoadAdapter, Pause, Resume, StageWeights
from mmserve.request import PAUSED, Delta, Failure, Prompt, Request, Token
from mmserve.request_errors import EngineError
from mmserve.sampling_params import SamplingParams

REQUEST = Request("", Prompt([1]), SamplingParams(max_tokens=3, seed=0), max_tokens=3)


class FakeEngine:
    """Each step gives each request a token, whose text names the weights and the adapter."""

    pid, stats, alive, refuses = 0, None, True, False

    def __init__(self):
        self.adapters, self.running, self.staged = {}, {}, None

    def send(self, message):
        self.weights = (message[1].path / "model.safetensors").read_text()

    def wait_until_ready(self):
        return SimpleNamespace(max_model_len=64, max_total_tokens=64)

    def on_death(self, callback):
        pass

    def submit(self, requests, on_event):
        (request,) = requests
        adapter = self.adapters[request.adapter].digest.decode() if request.adapter else ""
        self.running[request.id] = on_event, adapter, [None, None, "length"]

    def abort(self, request_id):
        self.running.pop(request_id, None)

    def step(self):
        for request_id, (on_event, adapter, reasons) in list(self.running.items()):
            on_event(Delta(request_id, 0, self.weights + adapter, [Token(0)], reasons.pop(0)))

    def die(self):
        for request_id, (on_event, *_) in self.running.items():
            on_event(Failure(request_id, "the engine died"))

    def call(self, command):
        done = Future()
        if self.refuses and isinstance(command, StageWeights | LoadAdapter):
            done.set_exception(ConfigError("this engine refuses"))
            return done
        match command:
            case StageWeights(_, folder):
                self.staged = (folder / "model.safetensors").read_text()
            case CommitWeights():
                self.weights, self.staged = self.staged, None
            case commands.DiscardWeights():
                self.staged = None
            case LoadAdapter(name, adapter):
                self.adapters[name] = adapter
            case commands.UnloadAdapter(name):
                del self.adapters[name]
        done.set_result(None)
        return done


class FakeCluster:
    """Requests go to the first replica."""

    def __init__(self, folder):
        self._folder, self._announced, self.replicas, self._count = folder, None, [], 0
        for _ in range(2):
            self.add_replica()
        self.coordinator = Coordinator(self, self.replicas[0]._weights.current)

    @property
    def engines(self):
        return [one._engine for one in self.replicas]

    def add_replica(self):
        setup = [(EngineOptions(str(self._folder)), SimpleNamespace(path=self._folder))]
        self.replicas.append(replica.Replica(setup, lambda: self._announced))

    def generate(self, *arguments):
        return self.replicas[0].generate(*arguments)

    async def broadcast(self, method, *arguments):
        return [await getattr(one, method)(*arguments) for one in self.replicas]

    def share(self, adapter):
        class Reference:
            def __await__(self):
                return asyncio.sleep(0, adapter).__await__()

        return Reference()

    def announce(self, weights):
        self._announced = weights

    def submit(self, adapter=""):
        """Returns the events, which fill as the engines step."""
        events, self._count = [], self._count + 1
        request = replace(REQUEST, id=str(self._count), adapter=adapter)
        self.coordinator.submit([request], events.append)
        return events

    async def run(self, *commands):
        for command in commands:
            await self.coordinator.run(command)

    async def reload(self, folder):
        await self.run(StageWeights(str(folder), folder), CommitWeights())

    async def start(self, adapter=""):
        events = self.submit(adapter)
        await until(lambda: self.engines[0].running)
        self.engines[0].step()
        await until(lambda: events)
        return events

    async def finish(self, events):
        while not (events and events[-1].finish_reason):
            await until(lambda: self.engines[0].running)
            _, _, reasons = next(iter(self.engines[0].running.values()))
            while reasons:
                self.engines[0].step()
            await until(lambda: not self.engines[0].running)
        return "".join(delta.text for delta in events)


async def until(condition):
    while not condition():
        await asyncio.sleep(0.001)


def in_a_loop(test):
    @functools.wraps(test)
    def run(**fixtures):
        asyncio.run(asyncio.wait_for(test(**fixtures), 60))

    return run


@pytest.fixture
def folders(tmp_path):
    for name in "ab":
        (tmp_path / name).mkdir()
        (tmp_path / name / "model.safetensors").write_text(name)
    return SimpleNamespace(a=tmp_path / "a", b=tmp_path / "b")


@pytest.fixture
def cluster(folders, monkeypatch):
    monkeypatch.setattr(replica, "ProcessClient", FakeEngine)
    monkeypatch.setattr(replica, "keep_replica_on_loopback", lambda: None)
    return FakeCluster(folders.a)


@in_a_loop
async def test_a_pause_waits_for_an_answer_that_loses_its_replica(cluster, folders):
    started, queued = await cluster.start(), cluster.submit()
    await until(lambda: len(cluster.engines[0].running) == 2)
    pause = asyncio.create_task(cluster.run(Pause(abort=False)))
    await until(lambda: len(cluster.engines[0].running) == 1)
    late, gone = cluster.submit(), cluster.submit()
    cluster.coordinator.gate.abort("4")
    assert [delta.finish_reason for delta in gone] == ["abort"]
    cluster.replicas.pop(0)._engine.die()
    await until(lambda: cluster.engines[0].running)
    assert not pause.done()
    assert await cluster.finish(started) == "aaa"
    await pause
    await cluster.reload(folders.b)
    assert queued == late == [] and cluster.coordinator.gate.num_held_choices == 2
    await cluster.run(Resume())
    await until(lambda: len(cluster.engines[0].running) == 2)
    assert [await cluster.finish(events) for events in (queued, late)] == ["bbb"] * 2


@in_a_loop
async def test_a_pause_aborts(cluster):
    started = await cluster.start()
    await cluster.run(Pause(abort=True))
    assert [delta.problem for delta in started] == ["", PAUSED]
    await until(lambda: not cluster.engines[0].running)


@in_a_loop
async def test_a_retry_keeps_its_version_of_the_adapter(cluster):
    await cluster.run(LoadAdapter("mine", Adapter(b"1", {})))
    started = await cluster.start("mine")
    await cluster.run(LoadAdapter("mine", Adapter(b"2", {})))
    assert [list(engine.adapters) for engine in cluster.engines] == [[b"2".hex()]] * 2
    dying, cluster.replicas = cluster.engines[0], []
    cluster.add_replica()
    dying.die()
    assert await cluster.finish(started) == "a1a1a1"
    assert await cluster.finish(cluster.submit("mine")) == "a2a2a2"
    await cluster.run(commands.UnloadAdapter("mine"))
    assert not cluster.engines[0].adapters and "unloaded" in cluster.submit("mine")[0].problem


@in_a_loop
async def test_a_refusal_on_one_replica_changes_none(cluster, folders):
    cluster.engines[1].refuses = True
    for command in StageWeights(str(folders.b), folders.b), LoadAdapter("x", Adapter(b"1", {})):
        with pytest.raises(ConfigError, match="refuses"):
            await cluster.run(command)
    assert [(e.weights, e.staged, e.adapters) for e in cluster.engines] == [("a", None, {})] * 2
    cluster.replicas = []
    with pytest.raises(EngineError, match="no replica"):
        await cluster.reload(folders.b)


@in_a_loop
async def test_replicas_that_missed_a_reload_catch_up(cluster, folders):
    unreachable = cluster.replicas.pop()
    await cluster.reload(folders.b)
    cluster.add_replica()
    assert [engine.weights for engine in cluster.engines] == ["b", "b"]
    cluster.replicas.insert(0, unreachable)
    assert await cluster.finish(cluster.submit()) == "bbb"


@in_a_loop
async def test_a_new_replica_refuses_a_folder_that_was_overwritten(cluster, folders):
    await cluster.reload(folders.b)
    (folders.b / "model.safetensors").write_text("c")
    with pytest.raises(ConfigError, match="has changed since"):
        cluster.add_replica()
    await cluster.reload(folders.b)
    cluster.add_replica()
    assert [engine.weights for engine in cluster.engines] == ["c"] * 3


def test_weights_that_change_while_they_load_have_no_digest(folders):
    assert load_and_digest(folders.a, list) != load_and_digest(folders.b, list)
    with pytest.raises(ConfigError, match="changed while"):
        load_and_digest(folders.a, lambda: (folders.a / "model.safetensors").write_text("longer"))


def test_affinity_follows_the_adapter():
    assert len({affinity_key(replace(REQUEST, adapter=name)) for name in ("", "a", "b", "a")}) == 3
