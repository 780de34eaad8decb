"""`looplens serve` as a child of this process, and requests to it."""

import json
import os
import shutil
import socket
import subprocess
import sysconfig
import tempfile
import threading
import weakref
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import closing, suppress
from http import HTTPStatus
from http.client import HTTPConnection, HTTPException
from pathlib import Path
from typing import Any, Self
from urllib.parse import parse_qs, urlsplit

IN_FLIGHT = 64

# Becomes the command, and leaves a shell that ends the process group when standard input closes.
# The system closes that pipe however Python ends.
TETHER = 'exec 3<&0; { read -r _ <&3; kill 0; } >/dev/null 2>&1 & exec "$@"'


class LooplensError(RuntimeError):
    """looplens did not start, or did not answer."""


class Refusal(LooplensError):
    """The server's reason for refusing a request, and the HTTP `status`."""

    def __init__(self, message: str, status: int = HTTPStatus.BAD_REQUEST) -> None:
        super().__init__(message)
        self.status = status


class Server:
    """Serves the viewer for some runs at `url`, until it is closed or dropped, or Python ends.

    `options` are those of `looplens serve`, as in `cache_tokens=4096`.
    """

    def __init__(self, *runs: str | os.PathLike[str], **options: object) -> None:
        options = {"port": 0} | {name: v for name, v in options.items() if v is not None}
        flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
        command = [_binary(), "serve", *map(os.path.abspath, runs), "--json", "--no-browser"]
        caches = {
            name: os.path.abspath(os.path.expanduser(os.environ[name]))
            for name in ("HF_HOME", "HF_HUB_CACHE")
            if os.environ.get(name)
        }
        with tempfile.TemporaryFile() as log:
            self._child = subprocess.Popen(
                ["/bin/sh", "-c", TETHER, "looplens", *command, *flags],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                # Away from any ./runs, which a server that is given nothing would show.
                cwd=Path(__file__).parent,
                env=os.environ | caches,
                # Ctrl-C reaches a whole process group, and is meant only for the cell.
                start_new_session=True,
            )
            self._stop = weakref.finalize(self, _stop, self._child)
            try:
                assert self._child.stdout
                if not (announcement := self._child.stdout.readline()):
                    status = self._child.wait()
                    log.seek(0)
                    message = log.read().decode(errors="replace").strip()
                    raise LooplensError(f"looplens ended with status {status}\n{message}".strip())
                self.url: str = json.loads(announcement)["url"]
            except BaseException:
                self.close()
                raise

    def close(self) -> None:
        self._stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _binary() -> str:
    """The binary that was installed with this module, even if its environment is not active."""
    found = shutil.which("looplens", path=sysconfig.get_path("scripts")) or shutil.which("looplens")
    if not found:
        raise LooplensError("there is no looplens program in this environment or on PATH")
    return os.path.abspath(found)


def _stop(child: subprocess.Popen[bytes]) -> None:
    with child:
        child.kill()


class Client:
    """Calls the API of the server that printed `url`. No proxy is used: it would see the token."""

    def __init__(self, url: str) -> None:
        address = urlsplit(url)
        token = parse_qs(address.query).get("token", [os.environ.get("LOOPLENS_TOKEN")])[0]
        if address.scheme != "http" or not address.netloc or not token:
            raise ValueError("expected the address that looplens printed: http://HOST/?token=TOKEN")
        self._host, self._root = address.netloc, address.path.rstrip("/")
        self._headers = {"Authorization": f"Bearer {token}", "Content-Type": "application/json"}

    def call(self, path: str, bodies: Sequence[Any]) -> list[bytes]:
        """The answers to requests that are sent together. A body of None makes a GET.

        A failure or Ctrl-C hangs up on the rest, which cancels them on the server.
        """
        encoded = [None if body is None else _encode(body) for body in bodies]
        connections, over = [HTTPConnection(self._host) for _ in bodies], threading.Event()

        def answer(connection: HTTPConnection, body: bytes | None) -> bytes:
            while True:
                try:
                    return self._ask(connection, path, body, over)
                except Refusal as refusal:
                    if refusal.status != HTTPStatus.TOO_MANY_REQUESTS or over.wait(0.2):
                        raise

        pool = ThreadPoolExecutor(IN_FLIGHT)
        try:
            asked = [pool.submit(answer, *pair) for pair in zip(connections, encoded, strict=True)]
            for done in as_completed(asked):
                done.result()
            return [done.result() for done in asked]
        finally:
            over.set()
            pool.shutdown(wait=False, cancel_futures=True)
            for line in filter(None, [connection.sock for connection in connections]):
                with suppress(OSError):
                    line.shutdown(socket.SHUT_RDWR)

    def _ask(
        self, connection: HTTPConnection, path: str, body: bytes | None, over: threading.Event
    ) -> bytes:
        method = "GET" if body is None else "POST"
        try:
            with closing(connection):
                connection.connect()
                if over.is_set():
                    raise ConnectionAbortedError
                # The server refuses a body that is too large without reading it, and says so.
                with suppress(ConnectionError):
                    connection.request(method, f"{self._root}/api/{path}", body, self._headers)
                response = connection.getresponse()
                answer = response.read()
        except (OSError, HTTPException) as error:
            raise LooplensError(f"looplens at {self._host} did not answer: {error}") from error
        if response.status != HTTPStatus.OK:
            raise Refusal(answer.decode(errors="replace") or response.reason, response.status)
        return answer


def _encode(body: Any) -> bytes:
    def plain(value: Any) -> Any:
        if not hasattr(value, "tolist"):
            raise TypeError(f"a request cannot hold a {type(value).__name__}")
        return value.tolist()

    return json.dumps(body, default=plain, allow_nan=False).encode()
