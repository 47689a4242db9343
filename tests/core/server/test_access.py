"""Who may use the server, and whose prompts they can learn of."""

import json
import os
import shutil
import subprocess
from contextlib import contextmanager
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

import pytest

from support.servers import PATIENCE, serve_command

BODY = json.dumps({"prompt": "a", "max_tokens": 1})
PREFLIGHT = {
    "Access-Control-Request-Method": "POST",
    "Access-Control-Request-Headers": "authorization,content-type,x-stainless-os",
}


def post(server, **headers):
    return server.http.post("/v1/completions", content=BODY, headers=headers)


@pytest.mark.parametrize(
    "headers",
    [
        *({"Host": it} for it in ("evil.example", "localhost.evil.example:80", "[bad", "10.0.0.1")),
        {"Host": "127.0.0.1.evil.example"},
        *(
            {"Origin": it}
            for it in ("https://evil.example", "null", "http://localhost.evil.example")
        ),
        {"Origin": "http://localhost@evil.example"},
    ],
)
def test_other_names_and_pages_get_403_on_every_route(server, headers):
    before = server.metric("ggplug_prompt_tokens_total")
    assert post(server, **headers, **{"Content-Type": "text/plain"}).status_code == 403
    for method, path in (("GET", "/v1/models"), ("GET", "/health"), ("OPTIONS", "/v1/completions")):
        response = server.http.request(method, path, headers=headers | PREFLIGHT)
        assert response.status_code == 403
        assert "access-control-allow-origin" not in response.headers
        assert "see --" in response.json()["error"]["message"]
    assert server.metric("ggplug_prompt_tokens_total") == before


@pytest.mark.parametrize(
    "name",
    ["localhost:3", "LOCALHOST", "app.localhost", "127.0.0.2", "[::1]:80", "host.docker.internal"],
)
def test_this_machines_names_and_pages_work(server, name):
    origin = f"http://{name}"
    assert post(server, Host=name).status_code == 200
    preflight = server.http.options("/v1/completions", headers={"Origin": origin} | PREFLIGHT)
    failure = server.http.post("/v1/completions", headers={"Origin": origin})
    for response, status in ((post(server, Origin=origin), 200), (preflight, 200), (failure, 400)):
        assert (response.status_code, response.headers["access-control-allow-origin"]) == (
            status,
            origin,
        )


def test_flags_admit_others(tiny_model):
    words = ("--allowed-hosts", "a.example,*.b.example", "--cors-origins", "https://c.example/")
    with serve_command("-m", tiny_model, "-t", 1, *words) as (_, server):
        assert post(server, Host="x.b.example:80", Origin="https://c.example").status_code == 200
        assert post(server, Host="c.example").status_code == 403
        assert post(server, Origin="http://c.example").status_code == 403


def test_on_every_address_any_host_works_and_other_pages_do_not(tiny_model):
    with serve_command("-m", tiny_model, "-t", 1, "--host", "0.0.0.0") as (_, server):
        assert post(server, Host="proxy.example").status_code == 200
        assert post(server, Host="evil.example", Origin="http://evil.example").status_code == 403


def cached(server, prompt, source="127.0.0.1", headers=None, **fields):
    address = server.http.base_url
    connection = HTTPConnection(address.host, address.port, PATIENCE, (source, 0))
    body = json.dumps({"prompt": prompt, "max_tokens": 1, **fields})
    connection.request("POST", "/v1/completions", body, headers or {})
    usage = json.load(connection.getresponse())["usage"]
    connection.close()
    return usage["prompt_tokens_details"]["cached_tokens"]


PIN = "My PIN, which no other client may learn, is 4711."


def test_the_cache_is_shared_within_one_address_and_salt(own_server):
    server = own_server(sequences=4)
    assert cached(server, PIN, "127.0.0.2") == 0
    assert cached(server, PIN, "127.0.0.2") == len(PIN)
    assert cached(server, PIN, headers={"X-Forwarded-For": "127.0.0.2"}) == 0
    assert cached(server, PIN) == 0
    assert [cached(server, PIN, cache_salt="a") for _ in "12"] == [0, len(PIN)]
    assert [cached(server, PIN, cache_prompt=False) for _ in "12"] == [0, 0]


def test_the_cache_is_shared_within_one_key(own_server):
    server = own_server(api_keys=["one", "two"])
    one, two = ({"Authorization": f"Bearer {key}"} for key in ("one", "two"))
    assert cached(server, PIN, headers=one) == cached(server, PIN, headers=two) == 0
    assert cached(server, PIN, "127.0.0.2", one) == len(PIN)


PAGE = """<body><script>
const ask = (options) => fetch("%s/v1/completions", {method: "POST", body: '%s', ...options});
(async () => {
  await ask({mode: "no-cors"}).catch(() => {});
  const answer = ask({headers: {"Content-Type": "application/json", Authorization: "Bearer a"}});
  document.body.textContent = await answer.then((it) => "got " + it.status, () => "blocked");
})();
</script>"""


@contextmanager
def site(page):
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.send_header("Content-Type", "text/html")
            self.end_headers()
            self.wfile.write(page.encode())

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        Thread(target=server.serve_forever, daemon=True).start()
        yield server.server_port
        server.shutdown()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "shown", "replies"), [("localhost", "got 200", 2), ("evil.test", "blocked", 0)]
)
def test_in_a_browser(own_server, tmp_path, name, shown, replies):
    if not (chromium := shutil.which("chromium")):
        pytest.skip("chromium is not on PATH")
    server = own_server()
    flags = [
        *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
        *("--disable-background-networking", "--disable-component-update", "--no-proxy-server"),
        "--host-resolver-rules=MAP evil.test 127.0.0.1, MAP * ~NOTFOUND, "
        "EXCLUDE localhost, EXCLUDE 127.0.0.1",
        *(f"--user-data-dir={tmp_path}", "--virtual-time-budget=20000", "--dump-dom"),
        *["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0),
    ]
    with site(PAGE % (str(server.http.base_url).rstrip("/"), BODY)) as port:
        command = [chromium, *flags, f"http://{name}:{port}/"]
        done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert f"<body>{shown}</body>" in done.stdout
    assert server.metric("ggplug_completion_tokens_total") == replies
