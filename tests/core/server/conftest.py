from contextlib import ExitStack

import pytest

import ggplug
from support.servers import serving


def load(path, **settings):
    return ggplug.load(path, device="cpu", threads=1, **{"micro_batch": 32} | settings)


@pytest.fixture(scope="module")
def server(tiny_model):
    with serving(load(tiny_model, sequences=9)) as client:
        yield client


@pytest.fixture(scope="module")
def model(tiny_model):
    """The same model, without the server."""
    with load(tiny_model) as loaded:
        yield loaded


@pytest.fixture
def own_server(tiny_model):
    """Starts a server that nothing has used. Unless it is given a model, a step is a token."""
    with ExitStack() as stack:

        def start(model=None, sequences=1, **options):
            model = model or load(tiny_model, sequences=sequences, speculation="none")
            return stack.enter_context(serving(model, **options))

        yield start
