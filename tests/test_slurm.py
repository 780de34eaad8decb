"""`looplens submit` on real Slurm."""

import json
import os
import signal
from contextlib import suppress
from pathlib import Path

import pytest
from conftest import looplens, read_json, refusal
from oracle import OURO_TINY
from slurm import cluster, wait_until
from test_runs import checksums

QUESTIONS = 150
# The small cache makes replies end one after another, so that a shard can be caught midway.
STUDY = """name = "spread"
model = { id = "lab/tiny", device = "cpu", cache_tokens = 256 }
chat.raw = true
evals = { temperature = 1.0, banks = [{ name = "sums", source = "sums.txt", max_tokens = 100 }] }
activations = { sites = ["resid.1", "loop_out"], max_tokens = 16 }
probes.controls = false
"""
SHORT = f"""name = "short"
model = {{ id = "{OURO_TINY}", device = "cpu" }}
evals.banks = [{{ name = "sums", source = "sums.txt", size = 4, max_tokens = 4 }}]
"""


@pytest.fixture(scope="module")
def running():
    with cluster() as slurm:
        yield slurm


@pytest.fixture
def slurm(running, monkeypatch):
    for name in list(os.environ):
        if name.startswith(("SLURM_", "SBATCH_")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("SLURM_CONF", running.environment["SLURM_CONF"])
    yield running
    running.clear()
    running.set_partitions("UP")


def study_in(folder, text):
    (folder / "sums.txt").write_text("\n".join(f"{n} + {n * n}?" for n in range(QUESTIONS)))
    (folder / "study.toml").write_text(text)
    return folder / "study.toml"


def submit(*arguments, **options):
    return json.loads(looplens("submit", "--json", *arguments, **options).stdout)


def units_of(run, shard):
    parts = run.glob("parts/evals-*/*.part")
    return {part: part.stat().st_mtime_ns for part in parts if int(part.stem) % 3 == shard}


def freeze_midway(run, shards):
    """Stops each shard's process once it has finished a unit. Slurm wakes a job to end it."""
    left = set(shards)

    def all_are_frozen():
        for shard in [shard for shard in left if units_of(run, shard)]:
            for file in Path("/proc").glob("[0-9]*/cmdline"):
                with suppress(OSError):
                    words = file.read_bytes().split(b"\0")
                    if bytes(run) in words and b"%d/3" % shard in words:
                        os.kill(int(file.parent.name), signal.SIGSTOP)
            left.remove(shard)
        return not left

    wait_until(all_are_frozen, pause=0.002)


def logs_of(submission):
    return {log.name: log.read_text() for log in Path(submission["logs"]).glob("*.log")}


def assert_finished(run, submission):
    assert (run / "run.json").exists(), logs_of(submission)
    assert read_json(run / "run.json")["state"] == {"status": "finished"}, logs_of(submission)


def test_a_cancelled_and_a_requeued_shard_give_the_files_of_one_process(slurm, hub, tmp_path):
    study, run = study_in(tmp_path, STUDY), tmp_path / """it's a "100%a" $run"""
    environment = hub.env | {"HF_HUB_CACHE": tmp_path / "hub"}
    slurm.set_partitions("DOWN")
    submission = submit(
        *[study, "--shards", 3, "--out", run.name, "--loops", 3, "--seed", 5],
        *["--", "--partition", "other", "--comment=two words"],
        env=environment,
        cwd=tmp_path,
    )
    hub.shutdown()
    hub.server_close()
    jobs = {job["name"]: job for job in submission["jobs"]}
    assert [jobs[stage]["tasks"] for stage in ("evals", "activations", "probes")] == [3, 3, 2]
    queued = slurm.queued()
    assert len(queued) == sum(job["tasks"] for job in jobs.values())
    assert set(queued.values()) == {("PENDING", "other", "two words")}

    slurm.set_partitions("UP")
    freeze_midway(run, [1, 2])
    cancelled, requeued = (f"{jobs['evals']['id']}_{shard}" for shard in (1, 2))
    kept = units_of(run, 2)
    slurm("scancel", cancelled)
    slurm("scontrol", "requeue", requeued)
    wait_until(lambda: slurm.jobs()[requeued][0] == "PENDING")
    assert all(0 < len(units_of(run, shard)) < QUESTIONS // 3 for shard in (1, 2))

    # The join would hide what the requeued shard does by itself.
    slurm("scontrol", "hold", jobs["join-evals"]["id"])
    wait_until(lambda: requeued not in slurm.queued(), pause=0.2)
    assert len(units_of(run, 2)) == QUESTIONS // 3 and kept.items() <= units_of(run, 2).items()
    slurm("scontrol", "release", jobs["join-evals"]["id"])
    slurm.drain()

    assert_finished(run, submission)
    states = {job: state for job, (state, *_) in slurm.jobs().items() if job in queued}
    assert states == dict.fromkeys(queued, "COMPLETED") | {cancelled: "CANCELLED"}
    assert len(logs_of(submission)) == len(queued)
    looplens("run", study, "--out", tmp_path / "one", "--loops", 3, "--seed", 5, env=environment)
    assert checksums(run) == checksums(tmp_path / "one")


@pytest.mark.parametrize(
    "options, reason",
    [
        ([3, "--", "--partition=none"], "partition"),
        ([3, "--", "--array=0-9"], "--array"),
        # Only the second job is past this cluster's largest array.
        ([5], "array"),
    ],
)
def test_a_refused_submission_leaves_no_jobs(slurm, tmp_path, options, reason):
    slurm.set_partitions("DOWN")
    study = study_in(tmp_path, SHORT.replace("size = 4", "size = 8"))
    assert reason in refusal("submit", study, "--out", tmp_path / "run", "--shards", *options)
    assert slurm.queued() == {}


def test_a_failed_job_cancels_those_that_wait_for_it(slurm, tmp_path):
    slurm.set_partitions("DOWN")
    run = tmp_path / "run"
    submission = submit(study_in(tmp_path, SHORT), "--shards", 2, "--out", run)
    (tmp_path / "sums.txt").unlink()
    slurm.set_partitions("UP")
    slurm.drain()
    assert "sums.txt" in logs_of(submission)["set-up.log"] and len(logs_of(submission)) == 1


@pytest.mark.parametrize(
    "name, environment",
    [
        ("run", {"SLURM_ARRAY_TASK_ID": 1, "SLURM_ARRAY_TASK_COUNT": 2}),
        (r"back\slash", {}),
    ],
    ids=["from a task of an array", "into a path with a backslash"],
)
def test_a_study_is_submitted(slurm, tmp_path, name, environment):
    study, run = study_in(tmp_path, SHORT), tmp_path / name
    submission = submit(study, "--shards", 2, "--out", run, env=environment)
    slurm.drain()
    assert_finished(run, submission)
