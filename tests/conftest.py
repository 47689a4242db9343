"""The models and devices that tests of several packages share."""

import os

# On small matrices NumPy's and PyTorch's threads gain nothing, and their spinning starves others.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
os.environ.setdefault("OMP_NUM_THREADS", "1")

import pytest

import ggplug
from ggplug.hub.locate import fetch_safetensors
from support.tiny_model import write_tiny_encoder, write_tiny_model


@pytest.fixture(params=["cpu", "reference"])
def host_device(request):
    return request.param


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("tiny") / "tiny.gguf")


@pytest.fixture(scope="session")
def tiny_encoder(tmp_path_factory):
    return write_tiny_encoder(tmp_path_factory.mktemp("tiny") / "encoder.gguf")


@pytest.fixture(scope="session")
def tiny_reranker(tmp_path_factory):
    return write_tiny_encoder(tmp_path_factory.mktemp("tiny") / "reranker.gguf", ranks=True)


@pytest.fixture(scope="session")
def tiny_vision(tmp_path_factory):
    """A Qwen3-VL and its projector."""
    from support.seeded_towers import chat_files

    return chat_files("qwen3_vl", tmp_path_factory.mktemp("tiny"))[1:]


@pytest.fixture(scope="session")
def smollm2_folder():
    try:
        return fetch_safetensors("HuggingFaceTB/SmolLM2-135M-Instruct")
    except ggplug.HubError as error:
        pytest.skip(str(error))
