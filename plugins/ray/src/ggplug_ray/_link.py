"""The driver's end of one actor: calls, their errors, and the watch for a worker that is gone."""

import copy
import time
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any

import ray
from ray.exceptions import GetTimeoutError, RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from ggplug.backend import DeviceError, DeviceLost, Unavailable
from ggplug_ray._worker import Worker, versions

POLL_SECONDS = 1
# A machine that loses its power or its cable closes no connection, and Ray takes a minute to tell.
SILENT_POLLS = 8
START_SECONDS = 120

# A ping has a thread of its own, so a worker answers it in the middle of the longest step.
_PULSE = "pulse"
_OPTIONS: Any = {"num_cpus": 0, "concurrency_groups": {_PULSE: 1}, "enable_task_events": False}
_ACTOR: Any = ray.remote(**_OPTIONS)(Worker)


class Link:
    """A connection to one actor. The constructor does not wait, so workers can start together.

    Once its worker has started it joins `peers`. A wait for any peer checks that all are alive.
    """

    def __init__(self, node: Mapping[str, Any], peers: set["Link"]) -> None:
        self._peers = peers
        self.node = f"{node['NodeManagerHostname']} ({node['NodeManagerAddress']})"
        self.loss: str | None = None
        where = NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
        self.actor = _ACTOR.options(scheduling_strategy=where).remote()
        self._ping = self._send_ping()
        self._polled, self._silent_polls = 0.0, 0

    def is_alive(self) -> bool:
        """Waits for a worker that is still starting, and raises if it never does."""
        if self.loss:
            return False
        if self not in self._peers:
            self._await_start()
        try:
            self.get(self._send_ping())
        except DeviceLost:
            return False
        return True

    def send(self, method: str, *arguments: Any, results: int = 1) -> Any:
        """Queues a call, and gives a reference to its result, or a list of several."""
        self._require_alive()
        remote = getattr(self.actor, method)
        try:
            return (remote.options(num_returns=results) if results > 1 else remote).remote(
                *arguments
            )
        except RayError as error:  # The handle is from before a shutdown.
            self._died(error)
            raise self._lost() from error

    def call(self, method: str, *arguments: Any) -> Any:
        return self.get(self.send(method, *arguments))

    def get(self, reference: Any, feeders: Collection["Link"] = ()) -> Any:
        """Waits for this worker's result, and watches the `feeders` that produce its inputs."""
        while True:
            self._require_alive()
            try:
                return ray.get(reference, timeout=POLL_SECONDS)
            except GetTimeoutError:
                for peer in list(self._peers):
                    peer._poll()
                for feeder in feeders:
                    feeder._require_alive()
            except RayTaskError as error:
                # A worker may die after its run, and take with it the outputs that this one needs.
                for feeder in feeders:
                    if isinstance(error.cause, RayError) and not feeder.is_alive():
                        raise feeder._lost() from error
                raise self._named(error.cause) from error
            except RayError as error:
                self._died(error)

    def _require_alive(self) -> None:
        # Any call would otherwise start a new Ray, with all its defaults.
        if not ray.is_initialized():
            self.loss = self.loss or "Ray was shut down"
        if self.loss:
            raise self._lost()

    def _lost(self) -> DeviceLost:
        return DeviceLost(
            f"lost the Ray worker on {self.node}: {self.loss}; see that node's memory and Ray's "
            "logs there, then load the model again"
        )

    def _named(self, error: Any) -> Exception:
        """The worker's own error, of the same type if that is one of ggplug's."""
        if isinstance(error, Unavailable):
            return Unavailable(f"on {self.node}, {error.reason}", error.remedy)
        if type(error).__module__ != DeviceError.__module__:
            return DeviceError(f"on {self.node}: {type(error).__name__}: {error}")
        named: Exception = copy.copy(error)
        named.args = (f"on {self.node}: {error}",)
        return named

    def _await_start(self) -> None:
        remedy = f"Install {versions()} on every node, and see Ray's logs there."
        try:
            theirs = ray.get(self._ping, timeout=START_SECONDS)
        except RayError as error:
            self._lose("it did not start")
            cause = str(error).strip().splitlines()[-1]
            raise Unavailable(f"no Ray worker started on {self.node} ({cause})", remedy) from error
        if theirs != versions():
            self._lose("it has another version")
            raise Unavailable(f"{self.node} has {theirs}", remedy)
        self._peers.add(self)

    def _send_ping(self) -> Any:
        return self.actor.ping.options(concurrency_group=_PULSE).remote()

    def _poll(self) -> None:
        """Counts polls and not seconds, so a driver that was suspended blames no worker."""
        if self.loss or time.monotonic() - self._polled < POLL_SECONDS:
            return
        self._polled = time.monotonic()
        try:
            ray.get(self._ping, timeout=0)
        except GetTimeoutError:
            self._silent_polls += 1
            if self._silent_polls >= SILENT_POLLS:
                self._lose(f"it has not answered for {SILENT_POLLS * POLL_SECONDS:g} seconds")
        except RayError as error:
            self._died(error)
        else:
            self._ping, self._silent_polls = self._send_ping(), 0

    def _died(self, error: RayError) -> None:
        self._lose(f"it died, or its node did ({type(error).__name__})")

    def _lose(self, cause: str) -> None:
        self.loss = self.loss or cause
        self._peers.discard(self)
        with suppress(RayError):
            ray.kill(self.actor)
