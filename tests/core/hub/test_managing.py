"""`ggplug models`, `pull` and `rm`."""

import errno
import json
import os
from pathlib import Path

import pytest
import tokenizers
from huggingface_hub import constants, hf_hub_download, scan_cache_dir

import ggplug
from ggplug.cli import main, serve
from ggplug.cli.parser import Parser
from ggplug.cli.served_models import served_models
from ggplug.errors import HubError, InputError, ModelError
from ggplug.hub.cache import cache_folder
from ggplug.hub.library import find_model, list_models
from ggplug.hub.locate import locate_model, read_model, read_projector
from ggplug.hub.names import parse_name
from ggplug.hub.pull import pull
from ggplug.hub.remove import remove
from ggplug.hub.stored import in_models_folder
from support.mock_hub import MockHub
from support.safetensors_folder import save_folder, tiny_tensors
from support.servers import serving_models
from support.speculating import speaking
from support.tiny_model import only, write_tiny_model


@pytest.fixture
def run(capsys):
    def command(*words, status=0):
        capsys.readouterr()
        assert main(words) == status
        return capsys.readouterr()

    return command


@pytest.fixture(params=["symbolic links", "hard links", "copies"])
def links(request, monkeypatch):
    """As on Linux, on Windows, and on a FAT disk."""

    def refuse(*_):
        raise PermissionError

    if request.param != "symbolic links":
        monkeypatch.setattr(Path, "symlink_to", refuse)
        monkeypatch.setattr("huggingface_hub.file_download.are_symlinks_supported", lambda *_: 0)
    if request.param == "copies":
        monkeypatch.setattr(Path, "hardlink_to", refuse)
    return request.param


def put(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data if isinstance(data, bytes) else json.dumps(data).encode())
    return path


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and path.suffix != ".lock")
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in files}


def owners():
    return {model.name: model.owner for model in list_models()}


def with_tokenizer(hub):
    letters = tokenizers.Tokenizer(tokenizers.models.BPE({"a": 0}, []))
    letters.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    texts = {"tokenizer_config.json": b"{}", "tokenizer.json": letters.to_str().encode()}
    hub.repositories["a/plain"] |= texts


def ollama(root, name, **layers):
    for kind, data in layers.items():
        put(root / f"blobs/sha256-{kind}{hash(data) % 10**9}", data)
    listed = [
        {
            "mediaType": f"application/vnd.ollama.image.{kind}",
            "digest": f"sha256:{kind}{hash(data) % 10**9}",
        }
        for kind, data in layers.items()
    ]
    put(root / "manifests" / name, {"layers": listed})


def test_other_programs_models_are_listed_run_by_name_and_never_changed(hub, run, tmp_path):
    a, b, c, d, e = (
        write_tiny_model(tmp_path / "m.gguf", tensors=only(letter)).read_bytes()
        for letter in b"abcde"
    )
    home, old = tmp_path / "home", tmp_path / "cache/llama.cpp"
    hub.repositories["o/m"] = {"m-Q4_0.gguf": a, "m-Q8_0.gguf": b, "mtp-m-Q4_0.gguf": a}
    for file in ("m-Q4_0.gguf", "mtp-m-Q4_0.gguf"):
        hf_hub_download("o/m", file)
    put(old / "manifest=o=old=latest.json", {"ggufFile": {"rfilename": "x/m.gguf"}})
    put(old / "o_old_x_m.gguf", b)
    put(home / ".lmstudio/models/o/m/m-Q4_0.gguf", c)
    put(home / ".lmstudio/models/o/m/._m-Q8_0.gguf", b"macOS's")
    ollama(home / ".ollama/models", "registry.ollama.ai/library/tiny/latest", model=d, system=b"")
    ollama(home / ".ollama/models", "registry.ollama.ai/me/tuned/v1", model=d, adapter=b"")
    put(home / ".ollama/models/manifests/registry.ollama.ai/library/bad/1b", b"{")
    ollama(tmp_path / "service", "hf.co/o/m/Q8_0", model=e)
    theirs = (home, old, tmp_path / "service", tmp_path / "hf")
    pull(parse_name("o/m:Q8_0"))
    before = [*map(contents, theirs)]
    hub.stop()

    expected = {
        "hf.co/o/m:Q8_0": ("Ollama", "e"),
        "lmstudio/o/m:Q4_0": ("LM Studio", "c"),
        "o/m:Q4_0": ("Hugging Face", "a"),
        "o/m:Q8_0": ("ggplug", "b"),
        "o/old": ("llama.cpp", "b"),
        "tiny:latest": ("Ollama", "d"),
    }
    listed = json.loads(run("models", "--json").out)
    assert [model["name"] for model in listed] == list(expected)
    assert run("models").out.splitlines()[-1].split()[:2] == ["tiny:latest", "F32"]
    for model in listed:
        owner, letter = expected[name := model["name"]]
        assert (model["owner"], model["type"]) == (owner, "F32")
        assert model["size"] == len(a) * (2 if name == "o/m:Q4_0" else 1)  # With its head.
        with ggplug.load(name.removesuffix(":latest"), device="cpu", threads=1) as loaded:
            assert loaded.complete("x", max_tokens=2).read() == letter * 2
        if owner != "ggplug":
            assert f"is {owner}'s, so it is left" in run("rm", name, status=1).err
    assert [*map(contents, theirs)] == before
    with pytest.raises(HubError, match="Ollama has a model of that name, which -m takes"):
        locate_model(hf="tiny:latest")
    assert "did you mean o/old" in run("rm", "o/older", status=1).err


def test_the_programs_own_settings_move_their_folders(hub, tmp_path, monkeypatch, tiny_model):
    data, home = tiny_model.read_bytes(), tmp_path / "home"
    hub.repositories["o/m"] = {"m-Q4_0.gguf": data}
    hf_hub_download("o/m", "m-Q4_0.gguf", cache_dir=tmp_path / "llama")
    ollama(tmp_path / "ollama", "registry.ollama.ai/me/m/1b", model=data, projector=b"p")
    put(home / ".lmstudio-home-pointer", f"{tmp_path / 'studio'}\n".encode())
    put(tmp_path / "studio/settings.json", {"downloadsFolder": str(tmp_path / "disk")})
    put(tmp_path / "disk/p/r/m.gguf", data)
    save_folder(tmp_path / "disk/p/weights")
    monkeypatch.setenv("LLAMA_CACHE", str(tmp_path / "llama"))
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "ollama"))
    studio = dict.fromkeys(("p/r:m.gguf", "p/weights"), "LM Studio")
    assert owners() == {"o/m:Q4_0": "llama.cpp", "me/m:1b": "Ollama"} | studio
    assert find_model("me/m:1b").projector.read_bytes() == b"p"

    converted = locate_model("p/weights")
    nbytes, removal = converted.stat().st_size, remove("p/weights")
    assert (removal.freed, [*removal.left]) == (nbytes, [tmp_path / "disk/p/weights"])
    assert not converted.exists()


def test_a_server_with_no_model_offers_the_listed_ones_and_never_asks_the_hub(hub, tmp_path):
    model = speaking(tmp_path, "gemma4").read_bytes()  # `-hf` would ask for its head.
    hub.repositories |= {name: {"m.gguf": model, "mtp-m.gguf": b""} for name in ("o/m", "o/new")}
    locate_model(hf="o/m")
    serve.add_arguments(parser := Parser())
    with serving_models(served_models(parser.parse_args(["-dev", "cpu", "-t", "1"]))) as server:
        assert [card.id for card in server.openai.models.list()] == ["o/m"]
        for name, status in (("o/m", 200), ("o/new", 404)):
            assert server.http.post("/models/load", json={"model": name}).status_code == status
    assert hub.downloads == ["m.gguf"]


def test_a_folders_files_make_up_its_models(tmp_path, tiny_model):
    files = """
        a-Q4_0.gguf mmproj-a-f16.gguf b-Q4_0.gguf c-00001-of-00002.gguf c-00002-of-00002.gguf
        d/x.gguf d/mmproj-F16.gguf e/x-Q4_0.gguf e/Q8_0/x-Q8_0.gguf e/mmproj.gguf .hidden/x.gguf
    """
    for file in files.split():
        put(tmp_path / file, tiny_model.read_bytes())
    assert {
        own.name: own.projector and own.projector.name for own in in_models_folder(tmp_path)
    } == {
        "a-Q4_0": "mmproj-a-f16.gguf",
        "b-Q4_0": None,
        "c": None,
        "d": "mmproj-F16.gguf",
        "e:Q4_0": "mmproj.gguf",
        "e:Q8_0": "mmproj.gguf",
    }


@pytest.mark.parametrize("is_spoiled", [False, True])
def test_a_pull_goes_on_where_it_stopped(hub, run, monkeypatch, tiny_model, tmp_path, is_spoiled):
    monkeypatch.setattr(constants, "DOWNLOAD_CHUNK_SIZE", 1024)
    monkeypatch.setattr("huggingface_hub.file_download.time.sleep", lambda _: None)
    hub.repositories["o/m"], hub.cut_at = {"m.gguf": tiny_model.read_bytes()}, 4096
    assert "403" in run("pull", "o/m", status=1).err
    assert "o/m has 4.0 KiB of a download" in run("models").err
    if is_spoiled:
        next(tmp_path.glob("hf/hub/*/blobs/*")).write_bytes(bytes(4096))
    hub.cut_at, hub.refusals = None, {}
    run("pull", "o/m")
    assert hub.starts == [0, 4096] + [0] * is_spoiled
    assert locate_model("o/m").read_bytes() == tiny_model.read_bytes()
    assert run("models").err == ""

    hub.repositories["o/m"]["m.gguf"] += b"newer"
    hub.cut_at = 2048
    run("pull", "o/m", status=1)
    assert locate_model(hf="o/m").read_bytes() == tiny_model.read_bytes()
    assert remove("o/m").freed == tiny_model.stat().st_size + 2048


def test_a_download_that_does_not_match_its_hash_is_not_kept(hub, run, tmp_path):
    hub.spoiled = {"m-Q4_K_M.gguf"}
    assert "does not have the SHA-256" in run("pull", "a/gguf", status=1).err
    assert not [*tmp_path.glob("hf/hub/*/blobs/*")]
    hub.spoiled = set()
    assert locate_model(hf="a/gguf").read_text() == "m-Q4_K_M.gguf"


def test_a_pull_outlasts_a_full_disk_a_busy_hub_and_storage_that_ignores_ranges(hub, monkeypatch):
    def fill_disk(url, stream, **_):
        stream.write(b"m-Q4")
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as full:
        full.setattr("huggingface_hub.file_download.http_get", fill_disk)
        with pytest.raises(HubError, match=r"No space left on device \(downloads go to"):
            locate_model(hf="a/gguf")
    monkeypatch.setattr("huggingface_hub.utils._http.time.sleep", lambda _: None)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", False)
    monkeypatch.setenv("HF_TOKEN", "hf_mock")
    hub.storage, hub.failures = (storage := MockHub()), 1
    storage.repositories, storage.ignores_ranges = hub.repositories, True
    try:
        assert locate_model(hf="a/gguf").read_text() == "m-Q4_K_M.gguf"
    finally:
        storage.stop()
    assert ("Bearer hf_mock" in hub.tokens, storage.tokens) == (True, {None})


def test_a_cache_that_has_got_a_second_path_loses_nothing(hub, tmp_path, monkeypatch):
    pull(parse_name("a/gguf")), pull(parse_name("a/gguf:F16"))
    (tmp_path / "hf").rename(tmp_path / "disk")
    (tmp_path / "hf").symlink_to(tmp_path / "disk")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "disk/hub"))
    model, outdated = pull(parse_name("a/gguf:F16"))
    assert (model.exists(), outdated.freed) == (True, 0)
    model, _ = pull(parse_name("a/gguf:Q4_K_M"))
    assert (remove("a/gguf").freed, model.exists()) == (0, True)
    assert remove("a/gguf:F16").freed == len("m.f16.gguf")


def test_a_pull_spares_the_version_that_another_program_has_taken_up(hub):
    first, _ = pull(name := parse_name("a/gguf"))
    assert Path(hf_hub_download("a/gguf", first.name)) == first
    hub.repositories["a/gguf"][first.name] = b"new"
    assert pull(name)[0].read_text() == "new"
    assert Path(hf_hub_download("a/gguf", first.name, local_files_only=True)) == first
    assert remove("a/gguf").freed == len("new" + first.name)


@pytest.mark.parametrize("damage", [bytes(64), b"/" + b"x" * 5000], ids=["zeros", "long"])
def test_a_damaged_record_stops_neither_the_list_nor_rm(hub, damage):
    locate_model(hf="a/gguf")
    put(cache_folder() / "hub/a--gguf/default.path", damage)
    assert list(owners()) == ["a/gguf:Q4_K_M"]
    assert remove("a/gguf").freed == len("m-Q4_K_M.gguf")


def test_a_pull_updates_and_frees_only_what_has_changed(hub, links, tmp_path):
    first, _ = pull(name := parse_name("a/gguf:Q8_0"))
    hub.repositories["a/gguf"]["Q8_0/m-00002-of-00002.gguf"] = b"new"
    second, outdated = pull(name)
    changed = 2 if links == "copies" else 1  # Without links, two commits can share nothing.
    assert len(hub.downloads) == 2 + changed
    assert second.with_name("m-00002-of-00002.gguf").read_text() == "new"
    assert (locate_model(hf=str(name)), first.exists()) == (second, False)
    assert outdated.freed == 26 * changed
    hub.downloads.clear()
    assert (pull(name)[1].freed, hub.downloads) == (0, [])
    assert owners() == {"a/gguf:Q8_0": "ggplug"}
    removal = remove("a/gguf:q8_0")
    assert (removal.freed, removal.left) == (26 + 3, {})
    assert not (tmp_path / "hf/hub/models--a--gguf").exists()


def test_a_pull_converts_again_only_if_the_source_has_changed(hub, tmp_path):
    converted, _ = pull(name := parse_name("a/plain"))
    before = contents(converted.parent)[converted]
    hub.repositories["a/plain"]["README.md"] = b"new"
    pull(name)
    assert contents(converted.parent)[converted] == before
    other = save_folder(tmp_path / "other", tensors=tiny_tensors(seed=1), shards=2)
    hub.repositories["a/plain"] |= {file.name: file.read_bytes() for file in other.iterdir()}
    pull(name)
    assert converted.read_bytes() != before[0]
    assert len([*tmp_path.glob("hf/hub/*/snapshots/*")]) == 1


def test_a_pull_brings_the_head_and_a_listed_name_loads_it(hub, tmp_path):
    model, head = (speaking(tmp_path, name).read_bytes() for name in ("gemma4", "gemma4-assistant"))
    hub.repositories["o/m"] = {"m-Q4_K_M.gguf": model, "mtp-m-Q8_0.gguf": head}
    pull(parse_name("o/m:m-Q4_K_M.gguf"))
    hub.stop()
    with ggplug.load("o/m:m-Q4_K_M.gguf", device="cpu") as loaded:
        assert list(loaded._runner.step.others) == ["head"]
    assert remove("o/m:m-Q4_K_M.gguf").freed == len(model) + len(head)


def test_rm_spares_what_another_name_uses_until_that_goes_too(hub, run, links, tiny_model):
    data = tiny_model.read_bytes()
    files = {"m-Q4_K_M.gguf": data + b"4", "m-Q8_0.gguf": data + b"8", "mmproj-F16.gguf": data}
    hub.repositories |= {"o/m": files, "o/m@v1": files | {"README.md": b""}}
    names = ["o/m", "o/m:Q4_K_M", "o/m:Q8_0", "o/m@v1"]
    for name in names:
        locate_model(hf=name), read_projector(None, name)
    assert list(owners()) == names
    shown = run("rm", "o/m").out
    assert shown.startswith("o/m: freed 0 B\n")
    assert "m-Q4_K_M.gguf: o/m:Q4_K_M uses it" in shown
    hub.stop()
    for index in range(1, len(names)):
        for name in names[index:]:
            assert read_model(name).weights.keys() == read_projector(name, None).weights.keys()
        remove(names[index])
    assert (owners(), [*Path(constants.HF_HUB_CACHE).glob("models--*")]) == ({}, [])


def test_rm_frees_conversions_and_their_sources(hub, tmp_path):
    with_tokenizer(hub)
    sizes = [locate_model(hf=name).stat().st_size for name in ("a/plain", "a/plain:F16")]
    sources = sum(len(hub.repositories["a/plain"][file]) for file in hub.downloads)
    assert owners() == {"a/plain": "ggplug", "a/plain:F16": "ggplug"}
    assert remove("a/plain").freed == sizes[0]
    assert remove("a/plain:F16").freed == sizes[1] + sources
    assert not [*tmp_path.glob("cache/**/*.gguf"), *tmp_path.glob("hf/hub/models--*")]


def test_rm_leaves_what_another_program_fetched_before_or_since(hub, links, tmp_path):
    with_tokenizer(hub)
    theirs = Path(hf_hub_download("a/gguf", "m-Q6_K.gguf"))
    config = Path(hf_hub_download("a/plain", "config.json"))
    hub.repositories["a/gguf"]["README.md"] = b"a later commit, with the same model"
    for name in ("a/gguf:Q6_K", "a/gguf:F16", "a/plain"):
        pull(parse_name(name))
    # Someone clears that file, and fetches it with Hugging Face's own tool.
    (again := locate_model(hf="a/gguf:F16")).resolve().unlink()
    for path in (again, *tmp_path.glob("hf/hub/*gguf/blobs/*")):
        if path == again or path.read_bytes() == b"m.f16.gguf":
            path.unlink(missing_ok=True)
    hf_hub_download("a/gguf", "m.f16.gguf")
    assert [*remove("a/gguf:F16").left] == [again]
    assert [*remove("a/plain").left] == [config]
    remove("a/gguf:Q6_K")
    assert [path.read_text() for path in (theirs, again)] == ["m-Q6_K.gguf", "m.f16.gguf"]
    assert [*config.parent.iterdir()] == [config]
    assert not scan_cache_dir(constants.HF_HUB_CACHE).warnings


def test_the_released_cache_is_listed_and_its_downloads_stay(hub, tmp_path, tiny_model):
    """It has records of paths and conversions, and none of what was fetched."""
    with_tokenizer(hub)
    commit = hub.commit("a/gguf")
    theirs = Path(hf_hub_download("a/gguf", "m-Q6_K.gguf", revision=commit))
    for file in hub.repositories["a/plain"]:
        hf_hub_download("a/plain", file, revision=hub.commit("a/plain"))
    put(cache_folder() / "hub/a--gguf/Q6_K.path", os.fsencode(theirs))
    converted = put(cache_folder() / "hub/a--plain/Q8_0.gguf", tiny_model.read_bytes())
    put(converted.with_name("default.path"), os.fsencode(converted))
    before = contents(tmp_path / "hf")
    assert owners() == {"a/gguf:Q6_K": "Hugging Face", "a/plain": "ggplug"}
    downloaded, made = remove("a/gguf:Q6_K"), remove("a/plain")
    assert (downloaded.freed, [*downloaded.left]) == (0, [theirs])
    assert made.freed == tiny_model.stat().st_size
    assert [path.name for path in made.left] == ["models--a--plain"]
    assert contents(tmp_path / "hf") == before
    assert owners() == {"a/gguf:Q6_K": "Hugging Face", "a/plain": "Hugging Face"}


def test_a_ledger_that_is_damaged_or_too_new_gets_nothing_deleted(hub):
    path, ledger = locate_model(hf="a/gguf"), cache_folder() / "fetched/a--gguf.json"
    put(ledger, json.loads(ledger.read_text()) | {"version": 2})
    with pytest.raises(ModelError, match="from a later ggplug"):
        remove("a/gguf")
    put(ledger, b'{"version": 1, "uses": [')
    assert [*remove("a/gguf").left] == [path]


def test_a_file_in_use_stops_rm_which_can_be_repeated(hub, monkeypatch):
    blob, unlink = locate_model(hf="a/gguf").resolve(), Path.unlink

    def in_use(path, **how):
        if path == blob:
            raise PermissionError(13, "it is in use", str(path))
        unlink(path, **how)

    with monkeypatch.context() as windows, pytest.raises(ModelError, match="in use"):  # noqa: PT012
        windows.setattr(Path, "unlink", in_use)
        remove("a/gguf")
    assert remove("a/gguf").freed == len("m-Q4_K_M.gguf")
    with pytest.raises(InputError, match="no model is named"):
        remove("a/gguf")


def test_a_hubs_file_name_cannot_leave_the_cache(hub):
    hub.repositories["o/m"] = {"../../m.gguf": b"", "x\\..\\..\\..\\n.gguf": b""}
    for quant in ("m", "n"):
        with pytest.raises(HubError, match="no name for a file"):
            locate_model(hf=f"o/m:{quant}")
