"""Kills, Ctrl-C, full disks, lost manifests and broken downloads lose no finished work."""

import hashlib
import json
import os
import random
import resource
import shutil
import signal
import subprocess
import threading
import time
from collections import Counter
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
from conftest import Hub, command, lines, looplens, read_json, read_lines, refusal
from oracle import OURO_TINY

STAGES = ["evals", "activations", "probes", "lens", "vectors", "steering", "detection"]
STUDY = f"""name = "fragile"
model = {{ id = "{OURO_TINY}", device = "cpu", dtype = "f16", cache_tokens = 256 }}
chat.raw = true
evals = {{ temperature = 1.0, banks = [{{ name = "sums", source = "sums.txt", max_tokens = 12 }}] }}
activations.sites = ["resid.1", "resid.2", "loop_out"]
probes.controls = false
lens.layers_for = 1
detection = {{ prompts = 4, max_tokens = 4, pushes = ["+big"] }}
[steering]
concepts = [{{ source = "big.toml" }}, {{ source = "odd.toml" }}]
alphas = [0.2]
random = 1
"""
FRAMES = "frames = ['We sell ', 'A baker has ']\ntest_frames = ['So ']"
ASK = ["generate", "--prompt", "Hi", "--max-tokens", 4, "--model"]


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fragile")
    (folder / "sums.txt").write_text("\n".join(f"{n} + {'1' * n}?" for n in range(1, 13)))
    (folder / "big.toml").write_text(f"positive = ['7', '8']\nnegative = ['1', '2']\n{FRAMES}")
    (folder / "odd.toml").write_text(f"positive = ['3', '5']\nnegative = ['4', '6']\n{FRAMES}")
    (folder / "study.toml").write_text(STUDY)
    return folder / "study.toml"


@pytest.fixture(scope="module")
def unbroken(study):
    looplens("run", study, "--out", study.parent / "unbroken")
    return study.parent / "unbroken"


def results(run):
    """All that a finished run says, apart from its timings."""
    manifest = read_json(run / "run.json")
    paths = [path for stage in STAGES for path in (run / stage).rglob("*") if path.is_file()]
    files = {str(path.relative_to(run)): path.read_bytes() for path in paths}
    assert {file["path"]: file["bytes"] for file in manifest.pop("files")} == {
        path: len(content) for path, content in files.items()
    }
    return {path: hashlib.sha256(content).hexdigest() for path, content in files.items()} | {
        "run.json": manifest | {"stages": [stage | {"seconds": 0} for stage in manifest["stages"]]},
        "study.toml": (run / "study.toml").read_text(),
        "evals/summary.json": json.loads(files["evals/summary.json"]) | {"seconds": 0},
    }


def stamp(path):
    """Differs once a file has been written again."""
    with suppress(FileNotFoundError):
        status = path.stat()
        return status.st_ino, status.st_mtime_ns, status.st_size


def manifest_of(run):
    is_begun = (run / "run.json").exists()
    return read_json(run / "run.json") if is_begun else {"stages": [], "files": []}


def finished_stages(run):
    return [stage["stage"] for stage in manifest_of(run)["stages"] if stage["finished"]]


def finished_work(run):
    """The stamps of the finished stages' files, and of the others' finished units."""
    listed = [run / file["path"] for file in manifest_of(run)["files"]]
    return {path: stamp(path) for path in [*listed, *run.glob("parts/*/*.part")]}


def assert_kept(run, work):
    """A unit's part may go only once its stage has finished."""
    for path, then in work.items():
        if (now := stamp(path)) is None and path.suffix == ".part":
            assert path.parent.name.split("-")[0] in finished_stages(run), f"{path} was lost"
        else:
            assert now == then, f"{path} was lost or written again"


@contextmanager
def started(*arguments, env=None):
    """A command in a process group of its own, as a shell starts one, that yields to the test."""
    environment = os.environ | {name: str(value) for name, value in (env or {}).items()}
    with subprocess.Popen(
        ["env", "--default-signal=INT", "nice", "-n", "5", *command(*arguments)],
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        env=environment,
        process_group=0,
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.0005)
    return found


def wait_for_units(process, run, stage, count, work=None):
    """Until a stage is under way with this many units done, or is past that."""

    def has_arrived():
        assert_kept(run, work or {})
        if process.poll() is not None or stage in finished_stages(run):
            return True
        with suppress(FileNotFoundError):
            folders = list(run.glob(f"parts/{stage}-*"))
            return folders and len(list(folders[0].glob("*.part"))) >= count

    wait_until(has_arrived)


def test_fifty_kills_lose_nothing(study, unbroken, tmp_path):
    """Each folder is killed in every stage and at three more moments, and is then completed."""
    rng, hits, expected = random.Random(0), Counter(), results(unbroken)
    units = [stage["units"] for stage in read_json(unbroken / "run.json")["stages"]]
    # On a busy machine a kill can come too late for its stage, and then more folders are needed.
    for folder in range(30):
        run, work = tmp_path / str(folder), {}
        stages = [*range(len(STAGES)), *rng.choices(range(len(STAGES)), k=3)]
        for stage, count in sorted((stage, rng.randint(0, units[stage])) for stage in stages):
            delay = rng.uniform(0, 0.002)
            with started("run", study, "--out", run) as process:
                wait_for_units(process, run, STAGES[stage], count, work)
                time.sleep(delay)
            assert process.returncode in (0, -signal.SIGKILL)
            assert_kept(run, work)
            work = finished_work(run)
            hits.update(STAGES[len(finished_stages(run)) :][:1])
        looplens("run", study, "--out", run)
        assert_kept(run, work)
        assert results(run) == expected and not (run / "superseded").exists()
        if hits.total() >= 50 and set(hits) == set(STAGES):
            return
    pytest.fail(f"too few kills met a stage at work: {hits}")


def test_resuming_clears_what_a_kill_left_behind(study, unbroken, tmp_path):
    """A kill can come just after a stage is listed as finished, or while run.json is drafted."""
    run = tmp_path / "run"
    looplens("run", study, "--out", run, "--shard", "0/1")
    shutil.copytree(unbroken, run, dirs_exist_ok=True)
    (run / ".tmpAb12Cd").write_text('{"format": 1, "stu')
    looplens("run", study, "--out", run)
    assert sorted(os.listdir(run)) == sorted(os.listdir(unbroken))


def test_ctrl_c_stops_every_stage_at_once(study, unbroken, tmp_path):
    run, work, stopped = tmp_path / "run", {}, 0
    for stage in STAGES:
        with started("run", study, "--out", run) as process:
            wait_for_units(process, run, stage, 0, work)
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGINT)
            assert process.wait(timeout=2) in (0, -signal.SIGINT, 128 + signal.SIGINT)
        stopped += process.returncode != 0
        assert_kept(run, work)
        work = finished_work(run)
    looplens("run", study, "--out", run)
    assert stopped and results(run) == results(unbroken)


def is_alive(pid):
    with suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rsplit(")", 1)[1].split()[0] != "Z"
    return False


def test_ctrl_c_ends_the_code_being_graded_and_does_not_fail_it(tmp_path):
    (tmp_path / "bank.jsonl").write_text('{"question": "Wait.", "tests": ["assert rested"]}')
    solution = "```python\nimport time\ntime.sleep(3)\nrested = True\n```\n"
    (tmp_path / "study.toml").write_text(
        f"""name = "slow"
        model.id = "{OURO_TINY}"
        chat.prefill = {json.dumps(solution)}
        evals.banks = [{{ name = "code", source = "bank.jsonl", max_tokens = 1 }}]"""
    )
    run = tmp_path / "run"
    with started("run", tmp_path / "study.toml", "--out", run) as process:
        wait_for_units(process, run, "evals", 0)
        ask = ["pgrep", "-P", str(process.pid)]
        wait_until(lambda: subprocess.run(ask, capture_output=True, check=False).stdout)
        time.sleep(0.3)
        children = subprocess.check_output(ask, text=True).split()
        os.killpg(process.pid, signal.SIGINT)
        wait_until(lambda: not any(map(is_alive, [process.pid, *children])), seconds=2)
    looplens("run", tmp_path / "study.toml", "--out", run)
    assert [reply["verdict"] for reply in read_lines(run / "evals" / "replies.jsonl")] == ["pass"]


def files_of_at_most(size):
    """Makes a larger write fail, as it does on a full disk."""

    def limit():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))

    return limit


def test_a_full_disk_is_named_and_the_run_resumes(study, unbroken, tmp_path):
    run, work = tmp_path / "run", {}
    for size, file in [(0, "run.json"), (20_000, ".part"), (80_000, ".npy")]:
        message = refusal("run", study, "--out", run, before=files_of_at_most(size))
        assert str(run) in message and file in message and "File too large" in message
        assert_kept(run, work)
        work = finished_work(run)
    assert read_json(run / "run.json")["state"]["status"] == "failed"
    assert finished_stages(run) == ["evals"] and len(list(run.glob("parts/*/*.part"))) == 12
    looplens("run", study, "--out", run)
    assert results(run) == results(unbroken)
    assert sorted(os.listdir(run)) == sorted(os.listdir(unbroken))


def test_a_full_disk_leaves_no_half_of_an_export(unbroken, tmp_path):
    export = ["export", unbroken, "--out", tmp_path / "site"]
    assert "File too large" in refusal(*export, before=files_of_at_most(80_000))
    assert os.listdir(tmp_path) == []


DAMAGE = {
    "lost": lambda path: path.unlink(),
    "empty": lambda path: path.write_bytes(b""),
    "cut": lambda path: os.truncate(path, path.stat().st_size // 2),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_without_its_manifest_a_run_starts_again_and_keeps_the_old(
    study, unbroken, tmp_path, damage
):
    run = shutil.copytree(unbroken, tmp_path / "run")
    DAMAGE[damage](run / "run.json")
    assert "superseded" in looplens("run", study, "--out", run).stderr
    assert results(run) == results(unbroken)
    for file in read_json(unbroken / "run.json")["files"]:
        stage, name = file["path"].split("/", 1)
        kept = run / "superseded" / f"{stage}-1" / name
        assert kept.read_bytes() == (unbroken / file["path"]).read_bytes()


@pytest.mark.parametrize("damage", DAMAGE)
def test_without_its_manifest_a_run_keeps_its_finished_units(study, unbroken, tmp_path, damage):
    """The small disk stops the activations just before their parts are joined."""
    run = tmp_path / "run"
    refusal("run", study, "--out", run, before=files_of_at_most(80_000))
    parts = {part: stamp(part) for part in run.glob("parts/*/*.part")}
    DAMAGE[damage](run / "run.json")
    assert "File too large" in refusal("run", study, "--out", run, before=files_of_at_most(80_000))
    assert len(parts) == 12 and {part: stamp(part) for part in parts} == parts
    looplens("run", study, "--out", run)
    assert results(run) == results(unbroken)


@pytest.mark.parametrize("damage", DAMAGE)
def test_without_its_manifest_a_run_is_not_taken_over(study, unbroken, tmp_path, damage):
    run = shutil.copytree(unbroken, tmp_path / "run")
    DAMAGE[damage](run / "run.json")
    other = study.with_name("other.toml")
    other.write_text(STUDY.replace("fragile", "other"))
    before = {path: stamp(path) for path in run.rglob("*")}
    assert str(run) in refusal("run", other, "--out", run)
    assert {path: stamp(path) for path in run.rglob("*")} == before


class FaultyHub(Hub):
    """`server.fault` takes the download of `server.faulty`, and returns whether it answered."""

    def send_header(self, name, value):
        # The hub names only large files by their SHA-256, and the others as Git does.
        if name == "ETag" and not self.path.endswith(".safetensors"):
            body = self.server.files[f"/lab/tiny/{self.path.rpartition('/')[2]}"]
            value = '"' + hashlib.sha1(b"blob %d\0" % len(body) + body).hexdigest() + '"'
        super().send_header(name, value)

    def do_GET(self):
        if not (self.path.endswith(f"/{self.server.faulty}") and self.server.fault(self)):
            super().do_GET()

    def send_half(self):
        body = self.do_HEAD()
        self.wfile.write(body[: len(body) // 2])
        return True

    def send_half_of_no_stated_length(self):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(self.server.files[f"/lab/tiny/{self.server.faulty}"][:500])
        return True

    def refuse(self, status=403, headers=()):
        body = b'{"error": "Not now"}'
        self.send_response(status)
        for header in [("Content-Length", len(body)), *headers]:
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")
        return True


def spoil(hub, file, fault):
    hub.RequestHandlerClass, hub.faulty, hub.fault = FaultyHub, file, fault


def assert_the_cache_is_sound(hub):
    for path in hub.env["HF_HUB_CACHE"].glob("models--lab--tiny/snapshots/*/*"):
        assert path.read_bytes() == hub.files[f"/lab/tiny/{path.name}"], f"{path.name} is damaged"


def assert_the_next_try_works(hub):
    assert_the_cache_is_sound(hub)
    hub.faulty = None
    assert lines(*ASK, "lab/tiny", env=hub.env) == lines(*ASK, OURO_TINY)
    assert_the_cache_is_sound(hub)


@pytest.mark.parametrize("file", ["model.safetensors", "tokenizer_config.json"])
@pytest.mark.parametrize("fault", ["send_half", "send_half_of_no_stated_length", "refuse"])
def test_a_failed_download_is_an_error_and_is_not_kept(hub, file, fault):
    spoil(hub, file, getattr(FaultyHub, fault))
    message = refusal(*ASK, "lab/tiny", env=hub.env)
    assert_the_next_try_works(hub)
    assert "cannot get the model lab/tiny" in message


def test_a_download_that_fills_the_disk_is_not_kept(hub):
    message = refusal(*ASK, "lab/tiny", env=hub.env, before=files_of_at_most(100_000))
    assert "lab/tiny" in message and "File too large" in message
    assert_the_next_try_works(hub)


@pytest.fixture
def stalled(hub):
    """The weights stop coming halfway, and the connection stays open. Gives the event of that."""
    reached, released = threading.Event(), threading.Event()

    def stall(request):
        request.send_half()
        reached.set()
        released.wait()
        return True

    spoil(hub, "model.safetensors", stall)
    yield reached
    released.set()


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL], ids=["Ctrl-C", "kill"])
def test_a_download_that_is_stopped_is_not_kept(hub, stalled, how):
    with started(*ASK, "lab/tiny", env=hub.env) as process:
        assert stalled.wait(60)
        os.killpg(process.pid, how)
        assert process.wait(timeout=2) != 0
    assert_the_next_try_works(hub)


def test_a_download_that_stalls_times_out(hub, stalled):
    with started(*ASK, "lab/tiny", env=hub.env | {"HF_HUB_DOWNLOAD_TIMEOUT": 1}) as process:
        assert stalled.wait(60)
        assert process.wait(timeout=10) == 1
    assert_the_next_try_works(hub)


@pytest.mark.parametrize("status", [429, 503])
def test_a_busy_hub_is_asked_again(hub, status):
    refusals = [status, status]
    spoil(hub, "model.safetensors", lambda request: refusals and request.refuse(refusals.pop()))
    assert lines(*ASK, "lab/tiny", env=hub.env) == lines(*ASK, OURO_TINY) and refusals == []


def test_a_file_that_could_not_be_fetched_is_not_taken_for_absent(hub):
    """Another program may have cached the weights and not the settings that go with them."""
    hub.files["/lab/tiny/generation_config.json"] = b'{"eos_token_id": 143}'
    spoil(hub, None, None)
    expected = lines(*ASK, "lab/tiny", env=hub.env)
    [cached] = hub.env["HF_HUB_CACHE"].glob("*/snapshots/*/generation_config.json")
    cached.resolve().unlink()
    cached.unlink()
    spoil(hub, "generation_config.json", FaultyHub.send_half)
    assert "cannot get the model lab/tiny" in refusal(*ASK, "lab/tiny", env=hub.env)
    hub.faulty = None
    assert lines(*ASK, "lab/tiny", env=hub.env) == expected != lines(*ASK, OURO_TINY)
