"""`presk serve --port 0` on a thread of this process, and ways to reach it."""

import json
import socket
import threading
import time
from contextlib import contextmanager
from http.client import HTTPConnection

import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families

from presk.cli.main import main
from presk.http import listening
from presk.serve.batch import Batch


class Served:
    def __init__(self, service, listener, key):
        self.service, self.name, self.port = service, service.name, listener.getsockname()[1]
        self.server = listening.server_of(service, key)
        self.thread = threading.Thread(target=self.server.run, args=([listener.dup()],))
        self.thread.start()
        self.client = self.client_with(key or "none")

    def client_with(self, key):
        direct = openai.DefaultHttpxClient(trust_env=False)
        url = f"http://127.0.0.1:{self.port}/v1"
        return openai.OpenAI(base_url=url, api_key=key, max_retries=0, http_client=direct)

    def complete(self, prompt, **fields):
        return self.client.completions.create(model=self.name, prompt=prompt, **fields)

    def request(self, path, body=None, method=None):
        """The status and the body."""
        connection = HTTPConnection("127.0.0.1", self.port, timeout=120)
        data = json.dumps(body) if isinstance(body, dict) else body
        connection.request(method or ("GET" if body is None else "POST"), path, data)
        with connection.getresponse() as response:
            outcome = response.status, response.read()
        connection.close()
        return outcome

    def open(self, body, length=None):
        """A socket on which a completion was asked for, and nothing has been read."""
        data = json.dumps(body).encode()
        head = f"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: {length or len(data)}"
        connection = socket.create_connection(("127.0.0.1", self.port), timeout=120)
        connection.sendall(head.encode() + b"\r\n\r\n" + data)
        return connection

    def metrics(self):
        families = text_string_to_metric_families(self.request("/metrics")[1].decode())
        samples = [sample for family in families for sample in family.samples]
        return {" ".join([s.name[len("presk_") :], *s.labels.values()]): s.value for s in samples}

    def wait_for(self, **wanted):
        deadline = time.monotonic() + 60
        while not wanted.items() <= (found := self.metrics()).items():
            assert time.monotonic() < deadline, found
            time.sleep(0.01)


@contextmanager
def served(*arguments):
    made = []
    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(listening, "run", lambda *given: made.append(Served(*given)))
        main(["serve", *map(str, arguments), "--port", "0", "--threads", "1"])
    (server,) = made
    try:
        yield server
    finally:
        server.client.close()
        server.server.should_exit = True
        server.thread.join()
        server.service.close()


@contextmanager
def held_batches():
    """Nothing is computed inside; requests are admitted and leave as usual."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Batch, "advance", lambda _: time.sleep(0.002) or ())
        yield
