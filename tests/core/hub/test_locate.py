import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import tokenizers
from huggingface_hub import constants, hf_hub_download

import ggplug
from ggplug.convert import convert
from ggplug.errors import HubError, InputError, ModelError
from ggplug.formats.gguf_reader import read_gguf
from ggplug.graph import DType
from ggplug.hub.cache import cache_folder
from ggplug.hub.locate import (
    fetch_safetensors,
    locate_model,
    read_model,
    read_projector,
)
from support.llama_programs import run_llama
from support.mock_hub import GGUF_FILES
from support.safetensors_folder import save_folder, tiny_tensors
from support.speculating import speaking


def output_type(path):
    return read_gguf(path).weights["output.weight"].dtype


def test_a_file_is_itself(tmp_path):
    (tmp_path / "m.gguf").touch()
    assert locate_model(str(tmp_path / "m.gguf")) == tmp_path / "m.gguf"


def test_what_is_not_a_model_is_refused(tmp_path):
    with pytest.raises(ModelError, match=r"no such file or folder.*-hf"):
        locate_model(tmp_path / "absent")
    (tmp_path / "m.gguf").touch()
    with pytest.raises(ModelError, match=r"give one of its GGUF files:\n.*m\.gguf"):
        locate_model(tmp_path)
    for arguments in [(None, None), (tmp_path, "a/b")]:
        with pytest.raises(InputError, match="give one model"):
            locate_model(*arguments)


def test_a_folder_converts_once_and_again_when_it_changes(tmp_path):
    folder = save_folder(tmp_path / "model")
    first = locate_model(folder)
    identity, content = first.stat().st_ino, first.read_bytes()
    assert output_type(first) is DType.Q8_0
    (folder / "train.log").touch()
    assert locate_model(folder).stat().st_ino == identity

    # New weights of the same size and date, as `cp -p` can leave them.
    weights, earlier = folder / "model.safetensors", (folder / "model.safetensors").stat()
    other = save_folder(tmp_path / "other", tensors=tiny_tensors(seed=1))
    weights.write_bytes((other / weights.name).read_bytes())
    os.utime(weights, ns=(earlier.st_atime_ns, earlier.st_mtime_ns))
    (first.parent / "left-by-a-kill.partial").touch()
    second = locate_model(folder)
    assert second.read_bytes() != content
    assert {path.name for path in second.parent.iterdir()} - {"lock"} == {second.name}


@pytest.mark.parametrize("source", ["folder", "hub"])
def test_callers_at_once_share_one_conversion(hub, tmp_path, monkeypatch, source):
    conversions, write = [], convert.write_gguf
    monkeypatch.setattr(convert, "write_gguf", lambda *a, **k: conversions.append(write(*a, **k)))
    arguments = {"path": tmp_path / "published"} if source == "folder" else {"hf": "a/plain"}
    with ThreadPoolExecutor(3) as pool:
        (path,) = set(pool.map(lambda _: locate_model(**arguments), range(3)))
    assert (len(conversions), output_type(path)) == (1, DType.Q8_0)


def test_a_cache_that_cannot_be_made_is_named(tmp_path):
    (tmp_path / "cache").touch()
    with pytest.raises(ModelError, match=r"cannot use .*cache.*: Not a directory"):
        locate_model(save_folder(tmp_path / "model"))


@pytest.mark.parametrize(
    ("quant", "files"),
    [
        ("", ["m-Q4_K_M.gguf"]),
        (":q6_k", ["m-Q6_K.gguf"]),
        (":F16", ["m.f16.gguf"]),
        (":UD-IQ4_XS", ["m-UD-IQ4_XS.gguf"]),
        (":m-IQ4_XS.gguf", ["m-IQ4_XS.gguf"]),
        (":Q8_0", ["Q8_0/m-00001-of-00002.gguf", "Q8_0/m-00002-of-00002.gguf"]),
    ],
)
def test_a_quant_fetches_its_files_and_no_others(hub, quant, files):
    assert locate_model(hf=f"a/gguf{quant}").read_text() == files[0]
    assert hub.downloads == files


def test_a_repositorys_only_model_is_its_default(hub):
    hub.repositories["a/one"] = {"m-Q8_0.gguf": b"model", "mmproj-Q4_K_M.gguf": b"projector"}
    assert locate_model(hf="a/one").read_text() == "model"


def test_q8_0_is_the_second_default_and_drafts_are_not_models(hub):
    drafts = ("mtp-m-Q4_K_M.gguf", "MTP/mtp-m-Q8_0.gguf", "eagle3-m-Q8_0.gguf")
    models = {"m-F16.gguf": b"large", "m-MTP-Q8_0.gguf": b"model"}
    hub.repositories["a/drafts"] = dict.fromkeys(drafts, b"draft") | models
    assert locate_model(hf="a/drafts").read_text() == "model"


def test_an_ambiguous_or_absent_quant_lists_the_candidates(hub):
    hub.repositories["a/two"] = dict.fromkeys(two := ["m-Q4_0.gguf", "m-chat-Q4_0.gguf"], b"")
    with pytest.raises(HubError, match="has 2 models that match Q4_0") as ambiguous:
        locate_model(hf="a/two:Q4_0")
    assert str(ambiguous.value).split("\n  ")[1:] == two
    with pytest.raises(HubError, match="has no models that match F32") as absent:
        locate_model(hf="a/gguf:F32")
    assert str(absent.value).split("\n  ")[1:] == sorted(GGUF_FILES[:8])
    assert hub.downloads == []


def test_a_shard_that_the_repository_lacks_is_named(hub):
    del hub.repositories["a/gguf"]["Q8_0/m-00002-of-00002.gguf"]
    with pytest.raises(HubError, match="lacks the file Q8_0/m-00002-of-00002"):
        locate_model(hf="a/gguf:Q8_0")


def test_a_shard_removed_from_the_cache_is_fetched_again(hub):
    second = locate_model(hf="a/gguf:Q8_0").with_name("m-00002-of-00002.gguf")
    second.resolve().unlink()
    locate_model(hf="a/gguf:Q8_0")
    assert second.read_text() == "Q8_0/m-00002-of-00002.gguf"


def test_a_safetensors_repository_is_converted_once_for_each_type(hub):
    default = locate_model(hf="a/plain")
    identity = default.stat().st_ino
    assert output_type(default) is DType.Q8_0
    assert read_gguf(default).metadata["general.name"] == "a/plain"
    assert locate_model(hf="a/plain:q8_0").stat().st_ino == identity
    assert output_type(locate_model(hf="a/plain:f16")) is DType.F16
    assert sorted(hub.downloads) == sorted(
        path.name for path in fetch_safetensors("a/plain").iterdir()
    )
    assert "consolidated.safetensors" not in hub.downloads


def test_a_repository_with_both_converts_what_it_has_no_file_for(hub):
    hub.repositories["a/plain"]["m-Q4_K_M.gguf"] = b"ready"
    assert locate_model(hf="a/plain").read_text() == "ready"
    assert output_type(locate_model(hf="a/plain:F16")) is DType.F16
    mixed = locate_model(hf="a/plain:q5_k")
    assert read_gguf(mixed).metadata["general.file_type"] == 17
    assert locate_model(hf="a/plain:Q5_K_M") == mixed


def test_what_cannot_be_converted_is_refused_before_its_weights_are_fetched(hub):
    with pytest.raises(InputError, match="cannot convert to 'IQ2_XS'"):
        locate_model(hf="a/plain:IQ2_XS")
    hub.repositories["a/plain"]["config.json"] = b'{"architectures": ["T5Model"]}'
    with pytest.raises(ModelError, match="T5Model"):
        locate_model(hf="a/plain")
    hub.repositories["a/old"] = {"config.json": b"{}", "pytorch_model.bin": b"pickle"}
    with pytest.raises(HubError, match="neither a GGUF model nor a safetensors one"):
        locate_model(hf="a/old")
    assert hub.downloads == ["config.json"]


def test_removing_a_cache_entry_fetches_the_new_version(hub):
    old = locate_model(hf="a/gguf")
    hub.repositories["a/gguf"]["m-Q4_K_M.gguf"] = b"new"
    assert locate_model(hf="a/gguf") == old
    shutil.rmtree(cache_folder() / "hub/a--gguf")
    assert locate_model(hf="a/gguf").read_text() == "new"


def test_a_cached_model_needs_no_network_and_no_heavy_import(hub, tmp_path):
    folder = tmp_path / "published"
    paths = [locate_model(hf="a/gguf"), locate_model(hf="a/plain"), locate_model(folder)]
    hub.stop()
    script = """
import sys
from ggplug.hub.locate import locate_model as find
print(find(hf="a/gguf"), find(hf="a/plain"), find(sys.argv[1]), sep="\\n")
print({"filelock", "gguf", "huggingface_hub", "rich", "safetensors"} & sys.modules.keys())
"""
    output = subprocess.check_output([sys.executable, "-c", script, folder], text=True)
    assert output.splitlines() == [*map(str, paths), "set()"]


@pytest.mark.parametrize("refused", ["/api/", "/resolve/"])
@pytest.mark.parametrize(
    ("status", "headers", "message"),
    [
        (401, {"X-Error-Message": "Invalid credentials in Authorization header"}, "credentials"),
        (401, {"X-Error-Code": "GatedRepo"}, "accept its terms"),
        (403, {"X-Error-Message": "Not for this token"}, "Not for this token.*HF_TOKEN"),
        (404, {"X-Error-Code": "RepoNotFound"}, "Check the name"),
        (404, {}, "Check the name"),
    ],
)
def test_the_hubs_refusal_is_the_cause_given(hub, refused, status, headers, message):
    hub.refusals[refused] = status, headers
    with pytest.raises(HubError, match=f"a/gguf: the hub answered {status} .*{message}") as error:
        locate_model(hf="a/gguf")
    assert "connection" not in str(error.value)


def test_offline_mode_and_an_unreachable_hub_are_told_apart(hub, monkeypatch):
    hub.stop()
    with pytest.raises(HubError, match=f"the request to {hub.url} failed.*refused"):
        locate_model(hf="a/gguf")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(HubError, match="HF_HUB_OFFLINE is set"):
        locate_model(hf="a/gguf")


@pytest.mark.parametrize(
    "name",
    [
        "",
        "..",
        "../x",
        "/x",
        "a/b/c",
        "a--b",
        "a/b c",
        "a/b@",
        "a/b@../c",
        "https://example.org/a/b",
        "hf.co/a/b/c",
    ],
)
def test_a_malformed_name_is_refused(hub, name):
    with pytest.raises(InputError, match="OWNER/MODEL"):
        locate_model(hf=name)


def test_progress_goes_to_stderr_only_when_asked_for(hub, capsys):
    locate_model(hf="a/gguf")
    assert capsys.readouterr() == ("", "")
    locate_model(hf="a/plain", progress=True)
    stdout, stderr = capsys.readouterr()
    assert stdout == ""
    assert "model-00002-of-00002.safetensors: 100%" in stderr
    assert "Writing Q8_0.gguf" in stderr


def test_llama_cpp_answers_from_the_converted_smollm2():
    path = locate_model(hf="HuggingFaceTB/SmolLM2-135M-Instruct")
    assert "<|im_start|>" in read_gguf(path).metadata.text("tokenizer.chat_template")
    options = ["-n", 2, "--temp", 0, "-no-cnv", "-t", 1, "-c", 64, "--no-warmup"]
    assert "Paris" in run_llama(
        "llama-completion", "-m", path, "-p", "The capital of France is", *options
    )


@pytest.mark.parametrize(
    ("files", "chosen"),
    [
        (["m-UD-Q4_K_XL.gguf", "m-UD-Q2_K_XL.gguf", "MTP/m-Q8_0-MTP.gguf"], 0),
        (["m-Q8_0.gguf", "m-Q4_K_M-mtp.gguf", "m-draft-Q4_K_M.gguf", "m.mmproj-Q4_K_M.gguf"], 0),
        (["m-MTP-Q4_K_M.gguf", "mtp-m-Q4_K_M.gguf"], 0),
        (["m-IQ2_M.gguf", "m-Q5_K_S.gguf", "m-Q8_0.gguf", "m-F16.gguf"], 1),
        (["m-Q4_1.gguf", "m-UD-Q4_K_XL.gguf", "m-Q8_0.gguf"], 1),
        (["Legal-Draft-7B-Q4_K_M.gguf", "Legal-Draft-7B-Q8_0.gguf"], 0),
        (["m-BF16.gguf", "m-f16.gguf", "m-F32.gguf"], 1),
    ],
)
def test_the_default_is_the_nearest_to_q4_k_m_and_never_a_companion(hub, files, chosen):
    hub.repositories["a/m"] = {name: name.encode() for name in files}
    assert locate_model(hf="a/m").read_text() == files[chosen]


def test_a_cached_file_that_is_cut_short_is_made_or_fetched_again(hub, tmp_path, tiny_model):
    hub.repositories["a/m"] = {"m.gguf": tiny_model.read_bytes()}
    for source in ({"path": tmp_path / "published"}, {"hf": "a/plain"}, {"hf": "a/m"}):
        path = locate_model(**source)
        whole = path.read_bytes()
        for length in (len(whole) // 2, 0):
            path.chmod(0o644)
            os.truncate(path, length)
            assert read_model(**source).paths[0].read_bytes() == whole


def test_a_file_that_the_user_names_is_never_deleted(hub):
    os.truncate(path := locate_model(hf="a/plain"), 100)
    with pytest.raises(ModelError, match="cut short"):
        read_model(path)
    assert path.exists()


def test_a_cached_draft_gives_way_to_the_model_and_a_cached_namesake_works_offline(hub):
    hub.repositories["a/m"] = {"MTP/m-Q8_0.gguf": b"draft"}
    hub.repositories["a/legal"] = {"Legal-Draft-Q4_K_M.gguf": b"legal"}
    assert [locate_model(hf=name).read_text() for name in ("a/m", "a/legal")] == ["draft", "legal"]
    hub.repositories["a/m"] |= {"m-Q5_K_M.gguf": b"model"}
    assert locate_model(hf="a/m").read_text() == "model"
    hub.stop()
    assert [locate_model(hf=name).read_text() for name in ("a/m", "a/legal")] == ["model", "legal"]


def test_a_repositorys_head_is_fetched_once_with_the_model(hub, tmp_path, monkeypatch):
    model, head = (speaking(tmp_path, name).read_bytes() for name in ("gemma4", "gemma4-assistant"))
    files = {"m-Q4_K_M.gguf": model, "mtp-m-Q8_0.gguf": head, "mtp-m-BF16.gguf": b"too large"}
    hub.repositories |= {"a/headed": files, "a/bare": {"m-Q4_K_M.gguf": model}}

    def branches(name, **settings):
        with ggplug.load(hf=name, device="cpu", **settings) as loaded:
            return list(loaded._runner.step.others)

    assert branches("a/headed", speculation="ngram") == []
    assert len(hub.downloads) == 1
    with monkeypatch.context() as read_only:
        read_only.setattr(os, "access", lambda *_: False)
        assert branches("a/headed") == []
    hub.refusals["/"] = (500, {})
    assert branches("a/headed") == []
    hub.refusals.clear()
    assert branches("a/headed") == []
    (failure,) = cache_folder().rglob("*.head-failed")
    os.utime(failure, (0, 0))
    for _ in range(2):
        assert (branches("a/headed"), branches("a/bare")) == (["head"], [])
        hub.refusals["/"] = (500, {})
    with pytest.raises(HubError, match="500"):
        branches("a/bare", speculation="mtp")
    hub.refusals.clear()
    assert branches("a/bare", draft_hf="a/headed:mtp-m-Q8_0.gguf") == ["head"]


SPLIT = ["m-Q4_K_M-00001-of-00002.gguf", "m-Q4_K_M-00002-of-00002.gguf"]


@pytest.mark.parametrize(
    "files",
    [
        ["m-Q4_K_M.gguf", *SPLIT],
        ["m-Q4_K_M.gguf", *(f"Q4_K_M/{shard}" for shard in SPLIT)],
        ["m-Q4_K_M.gguf", "m-UD-Q4_K_M.gguf", "m.i1-Q4_K_M.gguf"],
        [*SPLIT, "m-UD-Q4_K_M.gguf"],
    ],
)
def test_a_type_means_the_exact_name_and_the_merged_file(hub, files):
    hub.repositories["a/m"] = {name: name.encode() for name in files}
    assert [locate_model(hf=name).read_text() for name in ("a/m:Q4_K_M", "a/m")] == [files[0]] * 2


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("https://huggingface.co/a/gguf", "m-Q4_K_M.gguf"),
        ("https://huggingface.co/a/gguf/tree/main/", "m-Q4_K_M.gguf"),
        ("hf.co/a/gguf:Q6_K", "m-Q6_K.gguf"),
        ("https://huggingface.co/a/gguf/resolve/main/m-Q6_K_L.gguf?download=true", "m-Q6_K_L.gguf"),
        ("a/gguf@main", "m-Q4_K_M.gguf"),
        ("a/gguf@v1", "first"),
        ("a/gguf@v1:Q4_K_M", "first"),
        ("huggingface.co/a/gguf/blob/v1/m-Q4_K_M.gguf", "first"),
        ("a/gguf@refs/pr/3", "proposed"),
        ("https://huggingface.co/a/gguf/tree/refs%2Fpr%2F3", "proposed"),
    ],
)
def test_addresses_and_revisions_name_a_model(hub, name, content):
    hub.repositories["a/gguf@v1"] = {"m-Q4_K_M.gguf": b"first"}
    hub.repositories["a/gguf@refs/pr/3"] = {"m-Q4_K_M.gguf": b"proposed"}
    main = locate_model(hf="a/gguf")
    assert locate_model(hf=name).read_text() == content
    hub.stop()
    assert (locate_model(hf=name).read_text(), locate_model(hf="a/gguf")) == (content, main)


def test_a_revision_may_be_a_commit_and_a_wrong_one_is_named(hub):
    assert locate_model(hf=f"a/gguf@{hub.commit('a/gguf')}").read_text() == "m-Q4_K_M.gguf"
    with pytest.raises(HubError, match=r"a/gguf@v9: .* no such branch, tag or commit"):
        locate_model(hf="a/gguf@v9")


def test_a_record_of_the_released_cache_is_used(hub, tmp_path):
    (model := tmp_path / "m-Q6_K.gguf").touch()
    (entry := tmp_path / "cache/ggplug/v1/hub/a--gguf").mkdir(parents=True)
    (entry / "Q6_K.path").write_text(str(model))
    assert locate_model(hf="a/gguf:q6_k") == locate_model(hf="hf.co/a/gguf:Q6_K") == model


def test_offline_another_programs_download_is_found_and_not_kept_as_the_default(hub, monkeypatch):
    hub.repositories["a/gguf@v1"] = {"m-Q4_K_M.gguf": b"first"}
    for file in ("m-Q6_K.gguf", "Q8_0/m-00001-of-00002.gguf"):
        hf_hub_download("a/gguf", file)
    hub.repositories["a/gguf"]["mtp-m-Q4_K_M.gguf"] = b"a draft in a later commit"
    hf_hub_download("a/gguf", "mtp-m-Q4_K_M.gguf")
    hf_hub_download("a/gguf", "m-Q4_K_M.gguf", revision="v1")
    hub.repositories["a/gguf@v3"] = {"m-Q4_K_M.gguf": b"third"}
    locate_model(hf="a/gguf@v3")
    with monkeypatch.context() as offline:
        offline.setattr(constants, "HF_HUB_OFFLINE", True)
        found = [locate_model(hf=f"a/gguf{end}").read_text() for end in ("", ":Q6_K", "@v1")]
        assert found == ["m-Q6_K.gguf", "m-Q6_K.gguf", "first"]
        with pytest.raises(HubError, match=r"OFFLINE is set.* cached files:\n  m-Q6_K.gguf$"):
            locate_model(hf="a/gguf:Q8_0")
        with pytest.raises(HubError, match=r"OFFLINE is set$"):
            locate_model(hf="a/gguf@v2")
    assert locate_model(hf="a/gguf").read_text() == "m-Q4_K_M.gguf"


def test_with_no_hub_another_programs_checkpoint_and_projector_are_found(hub, tiny_model):
    letters = tokenizers.Tokenizer(tokenizers.models.BPE({"a": 0, "b": 1, "ab": 2}, [("a", "b")]))
    letters.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    hub.repositories["a/bare"] = hub.repositories["a/plain"].copy()
    texts = {"tokenizer_config.json": b"{}", "tokenizer.json": letters.to_str().encode()}
    hub.repositories["a/plain"] |= texts
    hub.repositories["a/m"] = dict.fromkeys(("m.gguf", "mmproj-F16.gguf"), tiny_model.read_bytes())
    for name in ("a/plain", "a/bare", "a/m"):
        for file in hub.repositories[name]:
            hf_hub_download(name, file)
    hub.stop()
    assert read_model(hf="a/plain").metadata["tokenizer.ggml.merges"] == ["a b"]
    assert locate_model(hf="a/m").name == "m.gguf"
    assert read_projector(None, "a/m").paths[0].name == "mmproj-F16.gguf"
    with pytest.raises(HubError, match="refused"):  # Its tokenizer may only not be fetched yet.
        locate_model(hf="a/bare")


def test_neither_a_revision_nor_an_old_snapshot_passes_for_the_main_branch(hub, monkeypatch):
    def offline():
        with monkeypatch.context() as patch:
            patch.setattr(constants, "HF_HUB_OFFLINE", True)
            return read_model(hf="a/plain").metadata["llama.context_length"]

    def with_context(context):
        config = json.loads(files["config.json"]) | {"max_position_embeddings": context}
        return files | {"config.json": json.dumps(config).encode()}

    letters = tokenizers.Tokenizer(tokenizers.models.BPE({"a": 0}, []))
    letters.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    texts = {"tokenizer_config.json": b"{}", "tokenizer.json": letters.to_str().encode()}
    files = hub.repositories["a/plain"] | texts
    hub.repositories |= {"a/plain@dev": with_context(64), "a/plain": with_context(96)}
    locate_model(hf="a/plain@dev")
    with pytest.raises(HubError, match="OFFLINE"):
        offline()
    for file in files:
        hf_hub_download("a/plain", file)
    assert offline() == 96
    hub.repositories["a/plain"] = with_context(128)
    page = "hf.co/a/plain/blob/main/model.safetensors"
    assert read_model(hf=page).metadata["llama.context_length"] == 128
