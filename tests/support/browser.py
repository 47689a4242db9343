"""Headless Chromium that can reach only loopback, and the chat page as a user works it."""

import shutil
import socketserver
from contextlib import contextmanager
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

import pytest
from playwright.sync_api import expect, sync_playwright

from support.servers import PATIENCE

# Not localhost, so a page there is no secure context, as on a phone that uses a desktop's server.
OTHER_NAME = "chat.test"


@contextmanager
def chromium():
    if not (path := shutil.which("chromium")):
        pytest.skip("chromium is not on PATH")
    rules = f"MAP {OTHER_NAME} 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
    flags = [f"--host-resolver-rules={rules}", "--no-proxy-server", "--disable-gpu"]
    # The address bar's popups would take most of a second to load, in each new profile.
    unwanted = "WebUIOmniboxPopup,WebUIOmniboxAimPopup,HttpsUpgrades,MediaRouter,Translate"
    flags.append(f"--disable-features={unwanted}")
    expect.set_options(timeout=1000 * PATIENCE)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=flags)


class Tab:
    """Controls are found by their roles and names, as a screen reader finds them."""

    def __init__(self, context, address):
        self.page = page = context.new_page()
        self.faults, self.sent = [], []
        page.on("pageerror", self.faults.append)
        page.on("console", self._hear)
        page.on("request", self._see)
        page.on("dialog", lambda dialog: dialog.accept("Renamed"))
        self.draft = page.get_by_role("textbox", name="Message", exact=True)
        self.questions, self.replies = page.locator(".bubble"), page.locator(".reply > .prose")
        self.reply, self.notices = page.locator(".reply").last, page.get_by_role("alert")
        self.titles = page.get_by_role("navigation").get_by_role("link")
        page.goto(address)

    def button(self, name):
        return self.page.get_by_role("button", name=name, exact=True).last

    def pick(self, model):
        self.page.get_by_role("combobox", name="Model").select_option(model)

    def send(self, text):
        self.page.locator("#model option").first.wait_for(state="attached")
        self.draft.fill(text)
        self.draft.press("Enter")
        self.page.locator(".question", has_text=text).last.wait_for()

    def ask(self, text):
        self.send(text)
        return self.finished()

    def finished(self):
        self.reply.locator(".facts").wait_for()
        return self.replies.last.inner_text()

    def set(self, **fields):
        self.button("Settings").click()
        for name, value in fields.items():
            field = self.page.locator(f"#settings [name={name}]")
            is_choice = name in ("theme", "reasoning_effort")
            (field.select_option if is_choice else field.fill)(str(value))
        self.page.locator("#settings").get_by_role("button", name="Save").click()

    def give_file(self, button, name, data, kind="text/plain"):
        with self.page.expect_file_chooser() as chooser:
            self.button(button).click()
        chooser.value.set_files({"name": name, "mimeType": kind, "buffer": data})

    def export(self):
        with self.page.expect_download() as download:
            self.button("Export all").click()
        return download.value.path().read_bytes()

    def _hear(self, message):
        if "Content Security Policy" in message.text or "Trusted" in message.text:
            self.faults.append(message.text)

    def _see(self, request):
        if request.url.endswith("/chat/completions"):
            self.sent.append(request.post_data_json)


@contextmanager
def _running(server):
    server.daemon_threads = True
    with server:
        Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server.server_address[1]
        finally:
            server.shutdown()


@contextmanager
def listener():
    """Its address, and a list of the connections that anything has made to it."""
    connections = []
    server = socketserver.TCPServer(("127.0.0.1", 0), lambda _, peer, __: connections.append(peer))
    with _running(server) as port:
        yield f"http://127.0.0.1:{port}", connections


@contextmanager
def proxy(port, prefix):
    """The port of a reverse proxy that strips the prefix, and passes the Host header on."""

    class Handler(BaseHTTPRequestHandler):
        def forward(self):
            if not self.path.startswith(prefix):
                return self.send_error(404)
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            upstream = HTTPConnection("127.0.0.1", port, PATIENCE)
            upstream.request(self.command, self.path.removeprefix(prefix), body, self.headers)
            response = upstream.getresponse()
            self.send_response(response.status)
            for name, value in response.getheaders():
                if name != "transfer-encoding":
                    self.send_header(name, value)
            self.end_headers()
            self.wfile.write(response.read())
            return upstream.close()

        do_GET = do_POST = forward

    with _running(ThreadingHTTPServer(("127.0.0.1", 0), Handler)) as own:
        yield own
