"""Connects this process to Ray, and starts a Ray that stays on loopback if there is to be one.

Ray has no settings for some of this, so a few of its private names are replaced while it starts.
`patch` raises if a release drops one, so that Ray never starts with its defaults unnoticed.
"""

import logging
import os
import socket
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from unittest.mock import patch

import ray

from ggplug.backend import Unavailable
from ggplug_ray._settings import AUTO, LOCAL

CONNECT_SECONDS = 5
_LOCAL_CONFIG = {
    # The workers do the main work, so they run at normal priority.
    "worker_niceness": 0,
    "enable_worker_prestart": False,
    "prestart_worker_first_driver": False,
    # Only the dashboard reads these.
    "enable_metrics_collection": False,
    "task_events_report_interval_ms": 0,
}


def connect(address: str) -> None:
    """Connects on a thread that never exits, since Ray's processes die with their parent thread."""
    connected: Future[None] = Future()

    def keep() -> None:
        try:
            _connect(address)
        except BaseException as error:
            connected.set_exception(error)
        else:
            connected.set_result(None)
            threading.Event().wait()

    threading.Thread(target=keep, name="ggplug ray", daemon=True).start()
    try:
        connected.result()
    except Exception as error:
        cause = " ".join(str(error).split()).rstrip(".")
        if address == LOCAL:
            raise Unavailable(
                f"Ray did not start ({cause})", "Its logs are in `ray` in the temporary folder."
            ) from error
        raise Unavailable(
            f"cannot join the Ray cluster at {address} ({cause})",
            "Start it with `ray start --head`, and run ggplug on one of its nodes.",
        ) from error


@contextmanager
def without_reporting() -> Iterator[None]:
    """A node started in this block sends no usage reports and queries no cloud metadata."""
    with (
        patch.dict(os.environ, RAY_USAGE_STATS_ENABLED="0"),
        # With the dashboard and the reports off, this process still probes metadata addresses.
        patch("ray._private.node.Node.start_api_server"),
        # The autoscaler, and what relays the workers' output.
        patch("ray._private.node.Node.start_monitor"),
        patch("ray._private.node.Node.start_log_monitor"),
    ):
        yield


def _connect(address: str) -> None:
    with (
        # It prints to stdout, where the reply goes. The device raises the same errors anyway.
        patch("ray._private.worker.listen_error_messages"),
        # Under `uv run`, Ray would upload the current folder, models and all.
        patch("ray._private.ray_constants.RAY_ENABLE_UV_RUN_RUNTIME_ENV", False),
    ):
        if address == LOCAL:
            _start_local()
            return
        if address != AUTO:
            # Ray itself would retry for minutes.
            host, _, port = address.rpartition(":")
            socket.create_connection((host.strip("[]"), int(port)), CONNECT_SECONDS).close()
        ray.init(address, logging_level=logging.CRITICAL, log_to_driver=False)


def _start_local() -> None:
    with (
        without_reporting(),
        # Despite its name, this is what keeps Ray from swapping in the routable address.
        patch.dict(os.environ, RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0"),
        patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),
    ):
        ray.init(
            LOCAL,
            include_dashboard=False,
            # Where it finds a TPU, Ray asks a metadata address for its kind.
            resources={"TPU": 0},
            logging_level=logging.CRITICAL,
            log_to_driver=False,
            _system_config=_LOCAL_CONFIG,
        )
