"""Real servers on loopback: in a thread, where tests can reach the model, or in a process."""

import json
import socket
import subprocess
import sys
import time
import warnings
from contextlib import contextmanager, nullcontext
from threading import Semaphore, Thread

import openai

from ggplug.server.access import Access
from ggplug.server.app import make_app
from ggplug.server.listener import listen, make_server, url
from ggplug.server.models import Models, Offer
from ggplug.server.served import Served

PATIENCE = 30
HELLO = [{"role": "user", "content": "Hello"}]


class Client:
    """The official client, and plain HTTP for what that would never send."""

    def __init__(self, address):
        self.http = openai.DefaultHttpxClient(base_url=address, trust_env=False, timeout=PATIENCE)
        self.openai = openai.OpenAI(
            base_url=f"{address}/v1", api_key="key", max_retries=0, http_client=self.http
        )

    def chat(self, messages=HELLO, extra=None, **options):
        create = self.openai.chat.completions.create
        return create(model="any", messages=messages, extra_body=extra, **options)

    def complete(self, prompt, extra=None, **options):
        # Some releases of the client call this endpoint deprecated.
        warnings.filterwarnings("ignore", "deprecated$", DeprecationWarning, __name__)
        create = self.openai.completions.create
        return create(model="any", prompt=prompt, extra_body=extra, **options)

    def streamed_chat(self, messages=HELLO, **options):
        """The choice that the official client puts together from the events."""
        from openai.lib.streaming.chat import ChatCompletionStreamState

        state = ChatCompletionStreamState()
        for chunk in self.chat(messages, stream=True, **options):
            state.handle_chunk(chunk)
        return state.current_completion_snapshot.choices[0]

    def send(self, body, missing=0):
        """A socket that has asked for a completion, but for the last `missing` bytes."""
        data, address = json.dumps(body).encode(), self.http.base_url
        head = f"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(data)}"
        connection = socket.create_connection((address.host, address.port), PATIENCE)
        connection.sendall(f"{head}\r\n\r\n".encode() + data[: len(data) - missing])
        return connection

    def send_and_never_read(self, body):
        """Small buffers on this side make the server's fill sooner."""
        connection = self.send(body | {"stream": True})
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        return connection

    def metric(self, name):
        lines = self.http.get("/metrics").text.splitlines()
        return sum(float(it.rpartition(" ")[2]) for it in lines if it.startswith(f"{name} "))


@contextmanager
def serving(model, max_replies=16, template=None, timeout=PATIENCE, served=None, **access):
    served = served or Served("tiny", model, {"chat_template": template})
    models = Models(Offer(served.name, lambda: nullcontext(served)))
    with model, serving_models(models, max_replies, timeout, **access) as client:
        client.model = model
        yield client


@contextmanager
def serving_models(models, max_replies=16, timeout=PATIENCE, **access):
    with models, listen("127.0.0.1", 0) as listener:
        server = make_server(make_app(models, Access(**access), max_replies), timeout)
        client, thread = Client(url(listener)), Thread(target=server.run, args=([listener],))
        client.models, thread.daemon = models, True
        thread.start()
        try:
            yield client
        finally:
            client.http.close()
            server.should_exit = True
            thread.join(PATIENCE)
            assert not thread.is_alive()


@contextmanager
def serve_command(*words):
    """The process of `ggplug serve`, and a client of it."""
    command = [sys.executable, "-m", "ggplug", "serve", "--port", "0", *map(str, words)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            line = next(it for it in process.stderr if it.startswith("listening on "))
            assert "--host" in words or line.startswith("listening on http://127.0.0.1:")
            yield process, Client(f"http://127.0.0.1:{line.strip().rpartition(':')[2]}")
        finally:
            process.kill()


class Gate:
    """Holds each step of a model until it is let through. `steps` counts those that have come."""

    def __init__(self, model):
        self.steps, self._passes, program = 0, Semaphore(0), model._loaded.program
        run = program.run

        def held(*arguments):
            self.steps += 1
            assert self._passes.acquire(timeout=PATIENCE)
            return run(*arguments)

        program.run = held

    def let(self, steps=10_000):
        self._passes.release(steps)


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)
