"""Starts a private Ray cluster that stays on loopback, or joins an existing one.

Ray has no setting for some of these steps, so they use private names. That is why the extra
allows one minor release, and why each fails if its name is gone.
"""

import os
import secrets
import sys
from functools import partial
from typing import Any
from unittest import mock

from mmserve.config import ConfigError
from mmserve.request_errors import EngineError


def start_private_cluster() -> None:
    if "ray" in sys.modules:
        raise ConfigError("Ray was imported too early to be kept on loopback")
    os.environ.update(
        # This applies on Linux too. Without it Ray finds its address by connecting a socket to
        # 8.8.8.8, and listens on every interface.
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
        RAY_USAGE_STATS_ENABLED="0",
        # Ray's ports execute the code they are sent, and other local users can reach them.
        RAY_AUTH_MODE="token",
        RAY_AUTH_TOKEN=secrets.token_hex(32),
        RAY_worker_niceness="0",  # At Ray's default of 15, any busy process starves the engines.
        # Otherwise Ray starts an idle worker for each core.
        RAY_enable_worker_prestart="0",
        RAY_prestart_worker_first_driver="0",
    )
    with (
        # Even with the dashboard and usage statistics off, Ray starts the dashboard's process,
        # which asks three clouds' metadata services where it is.
        mock.patch("ray._private.node.Node.start_api_server"),
        # Its agent then runs as in a minimal install: it starts sooner, and takes no jobs by HTTP.
        mock.patch("ray._private.utils.get_dashboard_dependency_error", return_value=ImportError()),
    ):
        try:
            # Ray would ask Google's metadata service about any TPU that it counted.
            _init("local", include_dashboard=False, resources={"TPU": 0})
        except Exception as error:  # Ray raises the bare class
            raise EngineError(f"Ray did not start: {error}") from None


def join_cluster(address: str) -> None:
    from ray.exceptions import RayError

    try:
        _init(address)
    except (ConnectionError, ValueError, RayError) as error:
        raise ConfigError(f"cannot join the Ray cluster at {address}: {error}") from None


def keep_replica_on_loopback() -> None:
    """Each Serve replica opens a gRPC port on every interface. Our calls do not use it."""
    from ray.serve._private import replica

    serve_replica: Any = replica
    serve_replica.add_port_to_grpc_server = partial(
        _add_loopback_port, serve_replica.add_port_to_grpc_server
    )


def _init(address: str, **options: Any) -> None:
    import ray

    # For any other kind of job, replicas would import from the working directory first.
    job = ray.job_config.JobConfig(_client_job=True)
    ray.init(address, job_config=job, logging_level="warning", **options)


def _add_loopback_port(add_port: Any, server: object, address: str) -> Any:
    return add_port(server, "127.0.0.1:0")
