"""One rank's part in a reload. Nothing changes until every rank has its new weights at hand."""

import traceback

from mmserve.config import ConfigError, EngineOptions
from mmserve.engine.commands import CommitWeights, StageWeights, WeightsCommand
from mmserve.engine.heap import trim_heap
from mmserve.engine.watchdog import log_line
from mmserve.runner.loading import Model
from mmserve.runner.reloading import StagedWeights, stage_weights


class WeightReloader:
    def __init__(self, model: Model, options: EngineOptions) -> None:
        self._model, self._options = model, options
        self._staged: StagedWeights | None = None

    def run(self, command: WeightsCommand) -> ConfigError | None:
        """Returns why staging failed. A failed commit raises, since it leaves mixed weights."""
        if isinstance(command, CommitWeights):
            assert self._staged is not None, "no weights are staged"
            self._staged.commit()
        self._staged = None
        error = self._stage(command) if isinstance(command, StageWeights) else None
        trim_heap()
        return error

    def _stage(self, command: StageWeights) -> ConfigError | None:
        ranks, problem = self._model.ranks, ""
        try:
            self._staged = stage_weights(self._model, self._options, command.local_folder())
        except ConfigError as error:
            problem = str(error)
        except Exception as error:  # Whatever it is, the other ranks are waiting for a verdict.
            traceback.print_exc()
            problem = f"cannot read the weights in {command.folder}: {error!r}"
        if problem and ranks.rank:
            log_line(f"rank {ranks.rank} cannot load the new weights: {problem!a}")
        device = self._model.kernels.device
        first_failed = ranks.min_over_ranks(ranks.rank if problem else ranks.size, device)
        if first_failed == ranks.size:
            return None
        self._staged = None
        return ConfigError(problem or f"rank {first_failed} cannot load the weights: see its log")
