"""The suite as tests. A test that takes the `conformance` fixture runs once for each case:

    def test_conformance(conformance):
        conformance("mydevice", threads=2)

pytest loads this module in every project, so the suite is imported only where it is used.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from ggplug_conformance.session import Request
    from ggplug_conformance.worker import Worker


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup("ggplug conformance").addoption
    add("--conformance-tier", choices=("quick", "full"), default="quick", help="the cases (quick)")
    add("--conformance-seed", type=int, default=0, metavar="N", help="for all random values (0)")
    add("--conformance-timeout", type=float, metavar="S", help="for one case, in seconds")
    add("--conformance-require-all", action="store_true", help="fail unsupported cases")


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if "_conformance_case" in metafunc.fixturenames:
        from ggplug_conformance.cases import select

        metafunc.parametrize("_conformance_case", select(metafunc.config.option.conformance_tier))


@pytest.fixture(scope="session")
def _conformance_worker(pytestconfig: pytest.Config) -> Iterator[Callable[[Request], Worker]]:
    """One worker for each device and set of options."""
    from ggplug.errors import Error
    from ggplug_conformance.worker import DEFAULT_TIMEOUT, Worker

    workers: dict[str, Worker | Error] = {}
    timeout = pytestconfig.option.conformance_timeout or DEFAULT_TIMEOUT

    def worker(request: Request) -> Worker:
        if (key := repr(request)) not in workers:
            try:
                workers[key] = owned.enter_context(closing(Worker(request, timeout)))
            except Error as error:
                workers[key] = error
        if isinstance(found := workers[key], Error):
            pytest.fail(str(found), pytrace=False)
        return found

    with ExitStack() as owned:
        yield worker


@pytest.fixture
def conformance(
    _conformance_case: str,
    _conformance_worker: Callable[[Request], Worker],
    pytestconfig: pytest.Config,
) -> Callable[..., None]:
    """Call it with a device's name and its plugin's options. An unsupported case is skipped."""
    from ggplug_conformance.reports.results import Outcome
    from ggplug_conformance.reports.terminal import failure_text
    from ggplug_conformance.session import Request, repeat_command

    def check(device: str, /, **options: Any) -> None:
        __tracebackhide__ = True
        request = Request(device, options, pytestconfig.option.conformance_seed)
        worker = _conformance_worker(request)
        result = worker.run(_conformance_case)
        if result.outcome is Outcome.PASSED:
            return
        if not (result.outcome.failed or pytestconfig.option.conformance_require_all):
            pytest.skip(result.detail)
        command = repeat_command(worker.subject, request, result.id)
        pytest.fail(failure_text(replace(result, command=command)), pytrace=False)

    return check
