"""A Hugging Face hub on loopback that serves repositories from memory."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

GGUF_FILES = [
    "m-Q4_K_M.gguf",
    "m-Q6_K.gguf",
    "m-Q6_K_L.gguf",
    "m-BF16.gguf",
    "m.f16.gguf",
    "m-IQ4_XS.gguf",
    "m-UD-IQ4_XS.gguf",
    "Q8_0/m-00001-of-00002.gguf",
    "Q8_0/m-00002-of-00002.gguf",
    "mmproj-F16.gguf",
    "mmproj-F32.gguf",
    "m-imatrix.gguf",
    "README.md",
]


class MockHub(ThreadingHTTPServer):
    """`repositories` is name -> file -> bytes. `refusals` is URL part -> (status, headers).

    A name may end in @REVISION, for a branch other than main.
    """

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repositories = {}
        self.refusals = {}
        self.downloads = []
        self.starts = []  # Of each download, the first byte that was asked for.
        self.cut_at = None  # The next download stops at that byte, and later ones are refused.
        self.ignores_ranges = False
        self.spoiled = set()  # Files that arrive as zeros.
        self.failures = 0  # So many requests for files get a 503.
        self.storage = None  # Another hub, to which downloads are redirected.
        self.tokens = set()  # The Authorization headers that it has seen.
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def stop(self):
        self.shutdown()
        self.server_close()

    def commit(self, name):
        return hashlib.sha1(repr(self.repositories[name]).encode()).hexdigest()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        hub.tokens.add(self.headers.get("Authorization"))
        for part, (status, headers) in hub.refusals.items():
            if part in path:
                return self._answer(status, headers)
        name, _, file = path.removeprefix("/api/models")[1:].partition("/resolve/")
        name, _, revision = name.partition("/revision/")
        if file:
            revision, _, file = file.partition("/")
        if name not in hub.repositories:
            return self._answer(404, {"X-Error-Code": "RepoNotFound"})
        for branch in (own for own in hub.repositories if own.partition("@")[0] == name):
            files, commit = hub.repositories[branch], hub.commit(branch)
            if (revision or "main") in (commit, branch.partition("@")[2] or "main"):
                break
        else:
            return self._answer(404, {"X-Error-Code": "RevisionNotFound"})
        if not file:
            info = {"id": name, "sha": commit, "siblings": [{"rfilename": f} for f in files]}
            return self._answer(200, {}, json.dumps(info).encode())
        if file not in files:
            return self._answer(404, {"X-Error-Code": "EntryNotFound"})
        if hub.failures:
            hub.failures -= 1
            return self._answer(503, {})
        data = files[file]
        headers = {"X-Repo-Commit": commit, "ETag": hashlib.sha256(data).hexdigest()}
        if hub.storage:
            linked = {"Location": hub.storage.url + self.path, "X-Linked-Size": len(data)}
            return self._answer(302, headers | linked)
        data = bytes(len(data)) if file in hub.spoiled else data
        asked = int(self.headers.get("Range", "bytes=0-").removeprefix("bytes=")[:-1])
        if start := 0 if hub.ignores_ranges else asked:
            headers["Content-Range"] = f"bytes {start}-{len(data) - 1}/{len(data)}"
        if self.command == "GET":
            hub.downloads.append(file)
            hub.starts.append(start)
            if hub.cut_at:
                hub.refusals[file] = 403, {}
        return self._answer(206 if start else 200, headers, data[start:])

    do_HEAD = do_GET

    def _answer(self, status, headers, body=b""):
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[: self.server.cut_at if "ETag" in headers else None])

    def log_message(self, *arguments):
        pass
