"""The routes that the chat page stands on."""

import json
import mimetypes
import re
from pathlib import Path

import pytest

from ggplug.cli import main
from ggplug.server import webui
from support.servers import serve_command

FOLDER = Path(webui.__file__).with_name("page")


def test_the_files_need_no_key_and_have_their_own_types(own_server, monkeypatch):
    mimetypes.init()
    for suffix in (".js", ".mjs", ".css"):  # As some Windows machines have them.
        monkeypatch.setitem(mimetypes.types_map, suffix, "text/plain")
    http = own_server(api_keys=["secret"]).http
    for path, kind in {
        "/": "text/html",
        "/page/main.js": "text/javascript",
        "/page/vendor/dompurify/purify.es.mjs": "text/javascript",
        "/page/base.css": "text/css",
    }.items():
        response = http.get(path)
        assert response.headers["content-type"] == f"{kind}; charset=utf-8"
        assert response.headers["content-security-policy"].startswith("default-src 'none'")
    assert http.get("/", headers={"Host": "evil.example"}).status_code == 403
    assert http.get("/page/%2e%2e/webui.py").status_code == 404
    assert http.get("/plan").status_code == 401


def test_each_library_has_its_version_and_its_licence():
    versions = json.loads((FOLDER / "vendor/package.json").read_text())["dependencies"]
    folders = [path for path in (FOLDER / "vendor").iterdir() if path.is_dir()]
    assert len(folders) == len(versions)
    assert all(re.fullmatch(r"[\d.]+", version) for version in versions.values())
    assert all((folder / "LICENSE").is_file() for folder in folders)


@pytest.mark.parametrize(
    ("hosts", "host", "origin", "status"),
    [
        (["*"], "192.0.2.7:8080", "http://192.0.2.7:8080", 200),
        (["*"], "[2001:db8::7]", "http://[2001:db8::7]", 200),
        (["X.a.example"], "x.a.example", "https://x.a.example", 200),
        (["*.a.example"], "x.a.example", "https://x.a.example", 403),
        (["*"], "192.0.2.7:8080", "http://192.0.2.7:81", 403),
        (["*"], "rebound.example", "http://rebound.example", 403),
        (["*.a.example"], "x.a.example", "https://y.a.example", 403),
    ],
)
def test_the_servers_own_page_is_admitted(own_server, hosts, host, origin, status):
    headers = {"Host": host, "Origin": origin}
    assert own_server(hosts=hosts).http.get("/props", headers=headers).status_code == status


def test_other_sites_get_nothing_by_the_pages_ways_in(own_server):
    http = own_server(hosts=["a.example"]).http

    def status(path, mode, dest, **headers):
        marks = {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Mode": mode, "Sec-Fetch-Dest": dest}
        return http.get(path, headers=marks | headers).status_code

    assert status("/props", "cors", "empty", Host="a.example", Origin="http://a.example") == 403
    assert status("/props", "no-cors", "image") == status("/props", "navigate", "iframe") == 403
    assert status("/", "navigate", "document") == status("/health", "no-cors", "empty") == 200
    assert status("/props", "cors", "empty", Origin="http://localhost:3000") == 200
    script = http.get("/page/main.js", headers={"Origin": "https://evil.example"})
    assert (script.status_code, script.headers.get("access-control-allow-origin")) == (200, None)


def test_the_plan_is_the_commands_and_stays_without_the_page(tiny_model, capsys):
    words = ("-m", str(tiny_model), "-t", "1", "-np", "2")
    main(["plan", *words, "--json"])
    (planned,) = json.loads(capsys.readouterr().out)["devices"]
    with serve_command(*words, "--no-webui") as (_, server):
        assert [server.http.get(path).status_code for path in ("/", "/page/main.js")] == [404, 404]
        response = server.http.get("/plan")
    (device,), (memory,) = response.json()["devices"], response.json()["memory"]
    assert device | {"free_bytes": 0} == planned | {"free_bytes": 0}
    assert memory["free_bytes"] == device["free_bytes"] - device["total_bytes"]
    assert memory["total_bytes"] >= device["free_bytes"]
    assert tiny_model.parent.name not in response.text
