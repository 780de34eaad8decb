"""End-to-end tests drive the built binary, as users do."""

import hashlib
import json
import os
import re
import shutil
import subprocess
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pytest
from oracle import OURO_TINY
from playwright.sync_api import expect, sync_playwright

BINARY = Path(__file__).parent.parent / "target" / "release" / "looplens"
SCREENSHOTS = Path(__file__).parent.parent / "target" / "screenshots"
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
# Chromium logs these answers itself, and tests provoke them.
REFUSED = re.compile("status of (400|401|404|429)")
QUESTIONS = [f"{n} and {n * n % 17}: how many are {'left ' * (n % 5)}?" for n in range(12)]


def command(*arguments):
    return [str(word) for word in (BINARY, *arguments)]


def looplens(*arguments, env=None, cwd=None, status=0, before=None):
    environment = os.environ | {name: str(value) for name, value in (env or {}).items()}
    done = subprocess.run(
        command(*arguments),
        capture_output=True,
        text=True,
        env=environment,
        cwd=cwd,
        timeout=600,
        check=False,
        preexec_fn=before,
    )
    assert done.returncode == status, done.stderr
    return done


def lines(*arguments, **options):
    """What a command prints with --json, a value per line."""
    return [
        json.loads(line)
        for line in looplens(*arguments, "--json", **options).stdout.split("\n")[:-1]
    ]


def refusal(*arguments, **options):
    """The one message of a command that fails."""
    done = looplens(*arguments, status=1, **options)
    assert done.stdout == "" and len(re.findall("^error: ", done.stderr, re.MULTILINE)) == 1, done
    return done.stderr[done.stderr.index("error: ") :]


def read_json(path):
    return json.loads(Path(path).read_text())


def read_lines(path):
    return [json.loads(line) for line in Path(path).read_text().split("\n")[:-1]]


def edit_json(path, **changes):
    Path(path).write_text(json.dumps(read_json(path) | changes))


def array(run, site):
    return np.load(run / "activations" / f"{site}.npy")


def write_study(folder, *, max_tokens=24, extra=""):
    (folder / "bank.txt").write_text("\n".join(QUESTIONS))
    (folder / "study.toml").write_text(
        f"""name = "tiny"
        [model]
        id = "{OURO_TINY}"
        [evals]
        temperature = 1.0
        [[evals.banks]]
        name = "sums"
        source = "bank.txt"
        max_tokens = {max_tokens}
        [activations]
        [lens]
        [probes]
        {extra}
        """
    )
    return folder / "study.toml"


@contextmanager
def serving(*arguments, env=None):
    """Starts a command that serves, and gives the address that it prints."""
    started = command(*arguments, "--port", 0)
    with subprocess.Popen(
        started, stdout=subprocess.PIPE, text=True, env=os.environ | (env or {})
    ) as server:
        try:
            yield re.search(r"http://\S+", server.stdout.readline()).group()
        finally:
            server.kill()


@pytest.fixture
def tiny(tmp_path):
    """A copy of the tiny Ouro that a test may change."""
    return Path(shutil.copytree(OURO_TINY, tmp_path / "model"))


@pytest.fixture(scope="session")
def tiny_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("study")
    looplens("run", write_study(folder), "--out", folder / "tiny")
    return folder / "tiny"


class Hub(BaseHTTPRequestHandler):
    """Serves `server.files`, whose paths leave out /resolve/REVISION."""

    def do_HEAD(self):
        self.server.asked.append(self.path)
        repository, _, rest = self.path.partition("/resolve/")
        body = self.server.files.get(f"{repository}/{rest.partition('/')[2]}")
        if body is None:
            return self.send_error(
                404 if any(repository in path for path in self.server.files) else 401
            )
        self.send_response(200)
        self.send_header("ETag", f'"{hashlib.sha256(body).hexdigest()}"')
        self.send_header("X-Repo-Commit", self.server.commit)
        self.send_header("Content-Length", len(body))
        self.end_headers()
        return body[:-2] + b"??" if rest.endswith(f"/{self.server.corrupts}") else body

    def do_GET(self):
        self.wfile.write(self.do_HEAD() or b"")

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path):
    """A stand-in for the hub on loopback, with the tiny Ouro as lab/tiny."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.files = {f"/lab/tiny/{file.name}": file.read_bytes() for file in OURO_TINY.iterdir()}
        server.asked, server.corrupts, server.commit = [], None, "c0ffee" * 6 + "0123"
        server.env = {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HUB_CACHE": tmp_path,
        }
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


@pytest.fixture(scope="session")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=os.environ["CHROMIUM"], args=QUIET)


@pytest.fixture
def page(browser):
    page, errors = browser.new_page(viewport={"width": 1200, "height": 900}), []
    page.on("pageerror", lambda error: errors.append(error))
    page.on(
        "console",
        lambda m: (
            errors.append(m.text) if m.type == "error" and not REFUSED.search(m.text) else None
        ),
    )
    yield page
    page.close()
    assert errors == []


@pytest.fixture(scope="session")
def demo(browser, tmp_path_factory):
    """Runs the demo with a page open, which must fill in without a reload."""
    run = tmp_path_factory.mktemp("runs") / "demo"
    with serving("demo", "--out", run) as url:
        page = browser.new_page()
        page.goto(f"{url}#page=lens")
        expect(page.get_by_text("fills in when it ends")).to_be_visible(timeout=60_000)
        expect(page.locator(".column").first).to_be_visible(timeout=1_200_000)
        page.get_by_role("link", name="Overview").click()
        expect(page.get_by_text("Results appear as stages end")).to_have_count(0, timeout=1_200_000)
        page.close()
        yield run, url


@pytest.fixture(scope="session")
def site(demo, tmp_path_factory):
    """The demo, exported."""
    folder = tmp_path_factory.mktemp("exported") / "site"
    looplens("export", demo[0], "--out", folder)
    return folder


@pytest.fixture(params=["Ouro", "replayed"])
def model(request, tmp_path):
    from small_studies import OURO, write_llama  # It imports this file.

    return OURO if request.param == "Ouro" else write_llama(tmp_path / "llama")
