import pytest

import ggplug


@pytest.fixture
def model(tiny_model, host_device):
    with ggplug.load(tiny_model, device=host_device, context=128, micro_batch=24) as loaded:
        yield loaded
