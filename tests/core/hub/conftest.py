import pytest
from huggingface_hub import constants

from ggplug.hub import other_programs
from ggplug.hub.cache import cache_folder
from support.mock_hub import GGUF_FILES, MockHub
from support.safetensors_folder import save_folder


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    assert cache_folder().is_relative_to(tmp_path)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    server = MockHub()
    folder = save_folder(tmp_path / "published", shards=2)
    extras = {"consolidated.safetensors": b"unused", "pytorch_model.bin": b"unused"}
    server.repositories["a/plain"] = {f.name: f.read_bytes() for f in folder.iterdir()} | extras
    server.repositories["a/gguf"] = {name: name.encode() for name in GGUF_FILES}
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(tmp_path / "home"))
    for name in ("LLAMA_CACHE", "LMSTUDIO_HOME", "OLLAMA_MODELS"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(other_programs, "OLLAMA_SERVICE_MODELS", tmp_path / "service")
    monkeypatch.setenv("HF_ENDPOINT", server.url)
    monkeypatch.setenv("HF_HOME", str(tmp_path / "hf"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    # The library read its environment when it was imported.
    template = server.url + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(constants, "ENDPOINT", server.url)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hf/hub"))
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    yield server
    server.stop()
