"""Two ranks in processes of their own, which serve one model after another.

Starting the processes takes far longer than a small model's answers, so tests share them.
"""

import multiprocessing
import traceback

from mmserve.config import EngineOptions
from mmserve.distributed.ranks import Ranks
from mmserve.engine.budgets import budget_for
from mmserve.engine.core import Engine
from mmserve.engine.sizing import start_runner
from mmserve.engine.worker_group import WorkerGroup
from mmserve.runner.loading import load_model

_TIMEOUT = 120


class TwoRanks:
    def __init__(self, folder):
        context = multiprocessing.get_context("spawn")
        self._connection, theirs = context.Pipe()
        self._processes = [
            context.Process(target=_run_rank, args=(rank, folder / "rendezvous", theirs))
            for rank in range(2)
        ]
        for process in self._processes:
            process.start()

    def run(self, harness, requests, adapters=None, **options):
        """Run requests together on the harness's model. Returns their deltas, and the stats."""
        config, prompts = harness.model.config, harness.prompts
        options = EngineOptions(str(config.path), tensor_parallel_size=2, device="cpu", **options)
        vocabulary = prompts.token_bytes(), prompts.special_token_bytes()
        self._connection.send((options, config, vocabulary, requests, adapters or {}))
        assert self._connection.poll(_TIMEOUT), "the ranks hang"
        result = self._connection.recv()
        assert not isinstance(result, str), result
        return result

    def close(self):
        for process in self._processes:
            process.kill()
            process.join()


def _run_rank(rank, rendezvous, connection):
    try:
        group = WorkerGroup(Ranks(rank, 2), rendezvous)
        ranks = group.start(EngineOptions("", device="cpu"))
        _work(group, ranks) if rank else _lead(group, ranks, connection)
    except Exception:
        connection.send(traceback.format_exc())


def _lead(group, ranks, connection):
    while True:
        options, config, vocabulary, requests, adapters = connection.recv()
        group.broadcast(options)
        group.broadcast(config)
        model = load_model(config, options, ranks)
        engine, deltas = Engine(model, options, *vocabulary, broadcast=group.broadcast), []
        for name, adapter in adapters.items():
            engine.load_adapter(name, adapter)
        for request in requests:
            engine.add(request)
        while not engine.is_idle:
            deltas += engine.step()
        connection.send((deltas, engine.stats))


def _work(group, ranks):
    options = group.receive()
    while True:
        model = load_model(group.receive(), options, ranks)
        runner = start_runner(model, options, budget_for(model, options)).runner
        while not isinstance(message := group.receive(), EngineOptions):
            runner.execute(message)
        options = message
