"""Runs cases in a child process, so that a crash or a hang costs one case.

The child reads a request and then case ids, one on a line, and answers each with a line of JSON.
"""

import faulthandler
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from dataclasses import asdict
from typing import Any

from ggplug.errors import DeviceError, Error
from ggplug.terminal import note
from ggplug_conformance.reports.results import Outcome, Result, Subject
from ggplug_conformance.session import Request, Session, with_rule

DEFAULT_TIMEOUT = 120
# Starting Python and a driver can take far longer than a case.
MIN_START_SECONDS = 60
MAX_DETAIL_CHARACTERS = 6000
# The lines of Python's crash dump that say nothing about the device.
_OWN_FRAMES = re.compile(r'\n(  File "(.*ggplug_conformance|<frozen)|Extension modules).*')


class _Died(DeviceError):
    def __init__(self, outcome: Outcome, detail: str) -> None:
        super().__init__(detail)
        self.outcome = outcome


class Worker:
    """A `Session` in a child process, which is replaced when it dies."""

    def __init__(self, request: Request, timeout: float) -> None:
        self._request, self._timeout = request, timeout
        self._child: _Child | None = None
        self.subject = self._start()

    def run(self, id: str) -> Result:
        try:
            if self._child is None:
                self._start()
            assert self._child
            return Result.from_json(self._child.ask(id, self._timeout))
        except DeviceError as error:
            self._child = None
            outcome = error.outcome if isinstance(error, _Died) else Outcome.CRASHED
            return with_rule(Result(id, outcome, str(error)))

    def close(self) -> None:
        """Waits for the child to exit, and raises if it hangs or its status is not zero."""
        child, self._child = self._child, None
        if child:
            child.finish(max(self._timeout, MIN_START_SECONDS))

    def _start(self) -> Subject:
        child = _Child()
        answer = child.ask(json.dumps(asdict(self._request)), max(self._timeout, MIN_START_SECONDS))
        if "error" in answer:
            child.kill()
            raise DeviceError(answer["error"])
        self._child = child
        return Subject(**answer)


class _Child:
    def __init__(self) -> None:
        with ExitStack() as owned:
            self._log = owned.enter_context(tempfile.TemporaryFile("a+b"))
            self._reader = owned.enter_context(ThreadPoolExecutor(1))
            self._process = subprocess.Popen(
                # With -P, as for the `ggplug` program, files in the current folder shadow nothing.
                [sys.executable, "-P", "-m", __spec__.name],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._log,
                bufsize=0,
                # The oracle's products are small: BLAS threads would only slow the device's
                # threads.
                env={"OPENBLAS_NUM_THREADS": "1", **os.environ},
            )
            self._owned = owned.pop_all()
        self._read = 0

    def ask(self, line: str, timeout: float) -> Any:
        process = self._process
        assert process.stdin and process.stdout  # noqa: PT018
        try:
            with suppress(OSError):  # It has died. On Windows that is no BrokenPipeError.
                process.stdin.write(f"{line}\n".encode())
            if not (answer := self._reader.submit(process.stdout.readline).result(timeout)):
                raise self._death(Outcome.CRASHED, _ending(process.wait(timeout)))
        except (TimeoutError, subprocess.TimeoutExpired):
            raise self._death(Outcome.TIMED_OUT, f"no answer in {timeout:g} seconds") from None
        except KeyboardInterrupt:
            self.kill()
            raise
        if output := self._output():
            note(output)
        return json.loads(answer)

    def finish(self, timeout: float) -> None:
        if self._process.returncode is not None:
            return
        try:
            self._process.communicate(timeout=timeout)
        except subprocess.TimeoutExpired:
            raise self._death(Outcome.TIMED_OUT, "after its cases, the worker hung") from None
        if status := self._process.returncode:
            raise self._death(Outcome.CRASHED, f"after its cases, {_ending(status)}")
        if output := self._output():
            note(output)
        self.kill()

    def kill(self) -> None:
        with self._owned, self._process:
            self._process.kill()
            self._process.wait()

    def _death(self, outcome: Outcome, cause: str) -> _Died:
        output = _OWN_FRAMES.sub("", self._output())
        if len(output) > MAX_DETAIL_CHARACTERS:
            output = output[:MAX_DETAIL_CHARACTERS].rsplit(maxsplit=1)[0] + " …"
        self.kill()
        return _Died(outcome, f"{cause}\n{output}".strip())

    def _output(self) -> str:
        """The child's output since the last call, such as a driver's or a sanitizer's messages."""
        self._log.seek(self._read)
        output = self._log.read()
        self._read += len(output)
        return output.decode(errors="replace").strip()


def _ending(status: int) -> str:
    if status < 0:
        return f"the worker died of signal {-status} ({signal.strsignal(-status)})"
    # Windows gives a crash as a status, which is known by its hexadecimal form.
    return f"the worker exited with status {status if status < 256 else hex(status)}"


def _serve() -> None:
    # Whatever a plugin prints, from Python or from C, must not be taken for an answer.
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    sys.stdout = sys.stderr
    faulthandler.enable()
    try:
        session = Session(Request(**json.loads(sys.stdin.readline())))
    except Error as error:
        print(json.dumps({"error": str(error)}), file=answers)
        return
    with closing(session):
        print(json.dumps(asdict(session.subject)), file=answers)
        for line in sys.stdin:
            print(session.run(line.strip()).to_json(), file=answers)


if __name__ == "__main__":
    _serve()
