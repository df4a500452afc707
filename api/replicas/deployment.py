"""The replicas as a Ray Serve deployment, and the calls to it."""

import contextlib
import logging
import pickle
import uuid
from collections.abc import AsyncGenerator, Awaitable
from functools import partial
from typing import Any

import ray
from ray import serve
from ray.exceptions import RayActorError, RayError, RayTaskError, TaskCancelledError
from ray.experimental import internal_kv
from ray.serve.config import RequestRouterConfig
from ray.serve.exceptions import RayServeException

from mmserve.adapter import Adapter
from mmserve.config import ConfigError, EngineOptions
from mmserve.request import Delta, Request
from mmserve.request_errors import EngineError, RequestError

from ..options import ServerOptions
from .affinity import affinity_key
from .config import ReplicaConfig
from .replica import Replica
from .resume import ReplicaLost
from .router import AffinityRouter
from .served import ServedWeights, SharedAdapter

# Otherwise Ray logs a line for each request.
_LOGGING = {"log_level": "WARNING", "enable_access_log": False}


class Deployment:
    def __init__(
        self, engine_options: EngineOptions, options: ServerOptions, config: ReplicaConfig
    ) -> None:
        assert options.replicas
        self._is_private = config.address is None
        self._name = f"mmserve-{uuid.uuid4().hex[:8]}"
        self._can_reload = options.enable_admin_routes
        resources = _default_resources(engine_options, options.replicas, self._is_private)
        resources |= config.deployment.get("ray_actor_options", {})
        settings: dict[str, Any] = config.deployment | {
            "num_replicas": options.replicas,
            "ray_actor_options": resources,
            # Never reached: the engine has its own queue, and a full replica could not report.
            "max_ongoing_requests": 2 * options.max_open_requests * options.max_prompts,
            "request_router_config": RequestRouterConfig(request_router_class=AffinityRouter),
            "logging_config": _LOGGING,
            "max_constructor_retry_count": 2,
        }
        try:
            self._deployment = serve.deployment(**settings)(Replica)
        except (TypeError, ValueError) as error:
            raise ConfigError(f"{options.replica_config}: {error}") from None
        if self._is_private:
            _check_resources(resources, options.replicas)

    def start(self, setup: list[object]) -> None:
        """Returns once every replica is ready."""
        logging.getLogger("ray.serve").setLevel(logging.WARNING)
        serve.start(proxy_location="Disabled", logging_config=_LOGGING)
        read_announced = partial(_read_announced, self._name) if self._can_reload else None
        try:
            self._handle = serve.run(
                self._deployment.bind(setup, read_announced), name=self._name, route_prefix=None
            )
        except RuntimeError as error:
            raise EngineError(f"the replicas did not start: {error}") from None

    async def generate(
        self, request: Request, weights: ServedWeights, adapter: SharedAdapter | None
    ) -> AsyncGenerator[list[Delta], None]:
        """Makes one attempt, on the replica that Ray picks. It waits while none is up."""
        handle = self._handle.options(
            method_name="generate", stream=True, session_id=affinity_key(request)
        )
        response: Any = handle.remote(request, weights, adapter)
        try:
            async for deltas in response:
                yield deltas
        except RequestError as error:
            raise (error.cause if isinstance(error, RayTaskError) else error) from None
        except (RayActorError, TaskCancelledError):
            raise ReplicaLost from None
        finally:
            response.cancel()

    async def broadcast(
        self, method: str, *arguments: object, timeout: float | None = None
    ) -> list[Any]:
        """Calls `method` on every replica, and returns the results of those that are up."""
        try:
            response = self._handle.broadcast(method, *arguments)
            results = await response.results_async(timeout_s=timeout, return_exceptions=True)
        except RayServeException:
            return []
        return [result for result in results if not isinstance(result, BaseException)]

    def share(self, adapter: Adapter) -> Awaitable[Adapter]:
        """Ray keeps the adapter for as long as the result is referenced."""
        reference: Awaitable[Adapter] = ray.put(adapter)
        return reference

    def announce(self, weights: ServedWeights) -> None:
        """Tells the replicas that Ray starts later, which no call reaches until they are ready."""
        internal_kv._internal_kv_put(self._name, pickle.dumps(weights))

    def close(self) -> None:
        if not self._is_private:  # A private cluster's replicas end with it.
            with contextlib.suppress(RayError, RayServeException):
                serve.delete(self._name)
                internal_kv._internal_kv_del(self._name)


def _read_announced(name: str) -> ServedWeights | None:
    data = internal_kv._internal_kv_get(name)
    return pickle.loads(data) if data else None


def _default_resources(options: EngineOptions, count: int, is_private: bool) -> dict[str, Any]:
    """Ray sets OMP_NUM_THREADS and CUDA_VISIBLE_DEVICES from these."""
    cluster = ray.cluster_resources()
    on_gpus = options.device == "cuda" or (options.device == "auto" and "GPU" in cluster)
    return {
        "num_cpus": int(cluster["CPU"]) // count if is_private else 1,
        "num_gpus": options.tensor_parallel_size if on_gpus else 0,
    }


def _check_resources(resources: dict[str, Any], count: int) -> None:
    """Fails early, because Ray would wait for ever for another machine to join."""
    needs = {"CPU": resources["num_cpus"], "GPU": resources["num_gpus"]}
    for kind, each in (needs | resources.get("resources", {})).items():
        if each * count > (there := ray.cluster_resources().get(kind, 0)):
            raise ConfigError(
                f"{count} replicas need {each * count:g} of {kind}, and this machine has {there:g}"
            )
