"""A server with a model, and a plain HTTP client for it."""

import io
import json
import os
import resource
import subprocess
from contextlib import closing, contextmanager
from dataclasses import dataclass
from http.client import HTTPConnection
from urllib.parse import urlsplit

import numpy as np
from conftest import command
from oracle import OURO_TINY
from tokenizers import Tokenizer

TOKEN = "sesame"
HEADERS = {"Authorization": f"Bearer {TOKEN}", "Content-Type": "application/json"}
TINY = ["--model", OURO_TINY, "--dtype", "f32", "--device", "cpu"]
TOKENIZER = Tokenizer.from_file(str(OURO_TINY / "tokenizer.json"))
END_OF_TURN = 2
SECONDS = 60


def encode(text):
    return TOKENIZER.encode(text).ids


def decode(ids):
    return TOKENIZER.decode(list(ids), skip_special_tokens=False)


def log_softmax(logits):
    return logits - np.logaddexp.reduce(logits, axis=-1, keepdims=True)


@dataclass
class Server:
    address: str
    pid: int

    def send(self, path, body=None, *, method=None, headers=HEADERS):
        """Returns the connection, with the answer unread."""
        connection = HTTPConnection(self.address, timeout=SECONDS)
        data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        connection.request(method or ("GET" if body is None else "POST"), path, data, headers)
        return connection

    def ask(self, path, body=None, **options):
        """The response, with its whole body as `content`."""
        with closing(self.send(path, body, **options)) as connection:
            response = connection.getresponse()
            response.content = response.read()
            return response

    def get(self, path, body=None):
        response = self.ask(path, body)
        assert response.status == 200, response.content
        return response.content

    def arrays(self, body):
        return np.load(io.BytesIO(self.get("/api/arrays", body)))


@contextmanager
def live(*arguments, memory=None):
    """Runs `looplens serve`. `memory` caps the bytes that it may allocate."""
    environment = os.environ | {"LOOPLENS_TOKEN": TOKEN}
    started = command("serve", *arguments, "--port", 0, "--json")
    with subprocess.Popen(started, stdout=subprocess.PIPE, env=environment) as process:
        try:
            url = json.loads(process.stdout.readline())["url"]
            if memory:
                resource.prlimit(process.pid, resource.RLIMIT_DATA, (memory, memory))
            yield Server(urlsplit(url).netloc, process.pid)
        finally:
            process.kill()
