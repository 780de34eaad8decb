"""The notebook's own cells, in stand-ins for Colab's runtime, Drive and proxy."""

import json
import os
import signal
import site
import subprocess
import sys
import threading
import time
import zipfile
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from conftest import BINARY, read_json
from oracle import OURO_TINY
from playwright.sync_api import expect

ROOT = Path(__file__).parent.parent
CELLS = {
    cell["id"]: "".join(cell["source"])
    for cell in read_json(ROOT / "notebooks" / "colab.ipynb")["cells"]
    if cell["cell_type"] == "code"
}

# Takes a cell per line, and answers each with its error or null. What cells print goes to stderr.
KERNEL = """
import json, os, sys, types
answers, cells = os.fdopen(os.dup(1), "w", 1), os.fdopen(os.dup(0))
os.dup2(2, 1)
os.dup2(os.open(os.devnull, os.O_RDONLY), 0)

def iframe(port, path="/", width="100%", height="400", cache_in_notebook=False):
    with open("iframe.json", "w") as file:
        json.dump({"port": port, "path": path, "width": width, "height": height}, file)

sys.modules["google.colab"] = types.SimpleNamespace(
    drive=types.SimpleNamespace(mount=lambda mountpoint: None),
    output=types.SimpleNamespace(serve_kernel_port_as_iframe=iframe),
)
names = {}
for line in cells:
    try:
        exec(json.loads(line), names)
        print("null", file=answers)
    except Exception as error:
        print(json.dumps(repr(error)), file=answers)
"""


class Runtime:
    """A Python with pip and NumPy but no looplens, and an empty disk."""

    def __init__(self, folder, drive, **settings):
        self.folder, self.run = folder, folder / "disk" / "runs" / "demo"
        subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder / "env"], check=True)
        (packages,) = folder.glob("env/lib/*/site-packages")
        (packages / "tests.pth").write_text("\n".join(site.getsitepackages()))
        # With a cargo on the path, the notebook does not download Rust.
        (folder / "env/bin/cargo").symlink_to("/bin/false")
        self.kernel = subprocess.Popen(
            [folder / "env/bin/python", "-c", KERNEL],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            cwd=folder,
            env=os.environ | {"PATH": f"{folder}/env/bin:/usr/bin:/bin", "PIP_NO_INDEX": "1"},
            start_new_session=True,
        )
        settings |= {"STUDY": "demo", "NAME": "demo", "COPY_SECONDS": 0.1}
        settings |= {"DRIVE": str(drive), "DISK": str(folder / "disk")}
        self.start(f"{CELLS['settings']}\nglobals().update({settings!r})")
        assert self.error() is None

    def start(self, code):
        print(json.dumps(code), file=self.kernel.stdin, flush=True)

    def error(self):
        return json.loads(self.kernel.stdout.readline())

    def run_until(self, last):
        """Runs the cells before `last`, and starts that one."""
        for name in list(CELLS)[1:]:
            self.start(CELLS[name])
            if name == last:
                return
            assert self.error() is None, name

    def close(self):
        """As when Colab takes a runtime back: without warning."""
        with self.kernel:
            os.killpg(self.kernel.pid, signal.SIGKILL)


class Proxy(BaseHTTPRequestHandler):
    """Changes Host and Origin, drops cookies and upgrades, and holds an answer until it ends."""

    def do_GET(self):
        frame = self.server.frame
        if self.path == "/notebook":
            address = f"http://127.0.0.1:{self.server.server_port}{frame['path']}"
            page = f"""<link rel="icon" href="data:,">
                <iframe src="{address}" width="{frame["width"]}" height="{frame["height"]}">"""
            return self.answer(200, [("Content-Type", "text/html")], page.encode())
        dropped = ("host", "origin", "referer", "cookie", "connection", "upgrade")
        headers = {name: v for name, v in self.headers.items() if name.lower() not in dropped}
        headers |= {"Host": "runtime.invalid", "Origin": "https://notebook.invalid"}
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        with closing(HTTPConnection("127.0.0.1", frame["port"])) as runtime:
            runtime.request(self.command, self.path, body or None, headers)
            response = runtime.getresponse()
            self.answer(response.status, response.getheaders(), response.read())

    do_POST = do_GET

    def answer(self, status, headers, body):
        self.send_response_only(status)
        for name, value in headers:
            if name.lower() not in ("set-cookie", "transfer-encoding", "content-length"):
                self.send_header(name, value)
        self.send_header("Content-Length", len(body))
        with suppress(ConnectionError):
            self.end_headers()
            self.wfile.write(body)


@contextmanager
def proxy(frame):
    """The address of a page that holds the iframe, on another origin than the iframe's own."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Proxy) as server:
        server.frame = frame
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield f"http://localhost:{server.server_port}/notebook"
        finally:
            server.shutdown()


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Laid out as maturin does it. tests/installed.py has the real one."""
    path = tmp_path_factory.mktemp("wheel") / "looplens-0-py3-none-any.whl"
    with zipfile.ZipFile(path, "w") as archive:
        archive.write(BINARY, "looplens-0.data/scripts/looplens")
        for file in (ROOT / "python" / "looplens").glob("*.py"):
            archive.write(file, f"looplens/{file.name}")
        for name, text in {
            "METADATA": "Metadata-Version: 2.1\nName: looplens\nVersion: 0\n",
            "WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: false\nTag: py3-none-any\n",
            "RECORD": "",
        }.items():
            archive.writestr(f"looplens-0.dist-info/{name}", text)
    return path


def contents(folder):
    paths = (path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in paths}


def finished(run):
    """The records of the stages that have ended."""
    stages = read_json(run / "run.json")["stages"] if (run / "run.json").exists() else []
    return [stage for stage in stages if stage["finished"]]


def units_under_way(run):
    ended = [stage["stage"] for stage in finished(run)]
    parts = [path.relative_to(run) for path in run.glob("parts/*/[0-9]*.part")]
    return [str(part) for part in parts if part.parent.name.rpartition("-")[0] not in ended]


def test_a_lost_runtime_resumes_from_drive_and_shows_the_viewer(tmp_path, wheel, page):
    drive, backup = tmp_path / "drive", tmp_path / "drive" / "runs" / "demo"
    options = ["--model", str(OURO_TINY)]
    with closing(Runtime(tmp_path / "first", drive, OPTIONS=options, WHEEL=str(wheel))) as first:
        first.run_until("run")
        deadline = time.monotonic() + 120
        while True:
            time.sleep(0.02)
            # Held still, so that it is lost in the very state that is looked at.
            os.killpg(first.kernel.pid, signal.SIGSTOP)
            os.waitpid(first.kernel.pid, os.WUNTRACED)
            if finished(backup) and units_under_way(backup):
                break
            assert time.monotonic() < deadline, "no units reached Drive"
            os.killpg(first.kernel.pid, signal.SIGCONT)
    saved, ended, units = contents(backup), finished(backup), units_under_way(backup)
    manifest = json.loads(saved["run.json"])
    assert manifest["state"]["status"] == "unfinished"
    assert {".lock", "study.toml"} <= saved.keys()
    assert all(len(saved[file["path"]]) == file["bytes"] for file in manifest["files"])
    (backup / ".tmp-cut-short").write_text("half")

    (drive / wheel.name).symlink_to(wheel)
    with closing(Runtime(tmp_path / "second", drive, OPTIONS=options)) as second:
        second.run_until("viewer")
        assert second.error() is None
        restored = contents(second.run)
        assert all(restored[unit] == saved[unit] for unit in units)
        assert not any(".tmp" in name for name in restored)

        with proxy(read_json(second.folder / "iframe.json")) as notebook:
            page.goto(notebook)
            viewer = page.frame_locator("iframe")
            expect(viewer.get_by_text("Results appear as stages end")).to_be_visible(timeout=30_000)
            second.start(CELLS["run"])
            assert second.error() is None
            expect(viewer.get_by_text("Results appear as stages end")).to_have_count(
                0, timeout=30_000
            )
            viewer.get_by_role("link", name="Probes", exact=True).click()
            probe = read_json(second.run / "probes" / "results.json")[0]
            cells = viewer.get_by_role("figure", name=probe["site"]).locator("g[role=button] text")
            expect(cells).to_have_text([str(count) for row in probe["confusion"] for count in row])
            page.goto("about:blank")

    # A stage that was made again would have taken another time.
    assert finished(second.run)[: len(ended)] == ended
    assert read_json(backup / "run.json")["state"]["status"] == "finished"
    whole = {name: data for name, data in contents(backup).items() if ".tmp-" not in name}
    assert whole == contents(second.run)


@pytest.mark.parametrize("scheme", ["", "file://"], ids=["checkout", "git-url"])
def test_with_no_wheel_one_is_built_and_kept_on_drive(tmp_path, wheel, scheme):
    source, drive = tmp_path / "source", tmp_path / "drive"
    (source / "scripts").mkdir(parents=True)
    (source / "scripts" / "build-wheel").write_text(
        f'cd "$(dirname "$0")/.." && mkdir -p target/wheels && ln -s "{wheel}" target/wheels'
    )
    git = ["git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for step in (["init", "-q"], ["add", "."], ["commit", "-qm", "Start"]):
        subprocess.run([*git, *step], check=True)

    with closing(Runtime(tmp_path / "runtime", drive)) as runtime:
        runtime.run_until("install")
        assert "Set WHEEL or SOURCE" in runtime.error()
        runtime.start(f"SOURCE = '{scheme}{source}'\n{CELLS['install']}")
        assert runtime.error() is None
    assert contents(drive) == {wheel.name: wheel.read_bytes()}
    assert (runtime.folder / "env" / "bin" / "looplens").is_file()
