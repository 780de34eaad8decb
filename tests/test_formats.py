"""A run of format 1, as looplens 0.1.0 wrote it. Every later version must open it.

Never make `runs/format-1/run` again: a new format gets a folder of its own beside it.
"""

import shutil
from pathlib import Path
from urllib.parse import quote, urlsplit
from urllib.request import ProxyHandler, Request, build_opener

import numpy as np
import pytest
from conftest import array, edit_json, lines, looplens, read_json, read_lines, refusal, serving
from oracle import OURO_TINY
from playwright.sync_api import expect

KEPT = Path(__file__).parent / "runs" / "format-1"
MANIFEST = read_json(KEPT / "run" / "run.json")
LISTED = [file["path"] for file in MANIFEST["files"]]
STAGES = ["evals", "activations", "probes", "lens", "vectors", "steering", "detection"]
PAGES = {"Overview", "Evals", "Probes", "Lens", "Steering", "Detection", "Storage", "Probe lab"}


@pytest.fixture
def run(tmp_path):
    """A copy, from which the study's relative paths still lead to its inputs and the model."""
    (tmp_path / "reference").symlink_to(OURO_TINY.parent)
    return shutil.copytree(KEPT, tmp_path / "runs" / KEPT.name) / "run"


def stamps(run, pattern):
    return {path: path.stat().st_mtime_ns for path in run.glob(pattern) if path.is_file()}


def test_the_kept_run_has_every_stage_and_no_absolute_path():
    assert (MANIFEST["format"], MANIFEST["state"]) == (1, {"status": "finished"})
    assert [stage["stage"] for stage in MANIFEST["stages"]] == STAGES
    assert {path.split("/")[0] for path in LISTED} == set(STAGES)
    assert not any('"/' in (KEPT / "run" / name).read_text() for name in ("run.json", "study.toml"))


def test_every_listed_file_is_served(run):
    with serving("serve", run, env={"LOOPLENS_TOKEN": "sesame"}) as url:
        for path in ["run.json", *LISTED]:
            address = f"http://{urlsplit(url).netloc}/api/runs/run/{quote(path)}"
            request = Request(address, headers={"Authorization": "Bearer sesame"})
            with build_opener(ProxyHandler({})).open(request) as response:
                assert response.read() == (run / path).read_bytes(), path


def test_every_page_shows_it(page, run):
    with serving("serve", run) as url:
        page.goto(url)
        expect(page.locator("h1")).to_be_visible()
        for name in sorted(PAGES):
            tab = page.locator("nav").get_by_role("link", name=name, exact=True)
            tab.click()
            expect(tab).to_have_attribute("aria-current", "page")
            if name == "Probe lab":
                page.get_by_role("button", name="Train", exact=True).click()
            expect(page.locator("main svg").first).to_be_visible(timeout=60_000)
            expect(page.locator(".notice")).to_have_count(0)
            expect(page.get_by_role("alert")).to_have_count(0)

        for result in read_json(run / "probes" / "results.json"):
            cells = page.get_by_role("figure", name=result["site"]).locator("g[role=button] text")
            page.get_by_role("link", name="Probes", exact=True).click()
            expect(cells).to_have_text([str(n) for row in result["confusion"] for n in row])


def test_it_exports_whole(run, tmp_path):
    looplens("export", run, "--out", tmp_path / "site", "--labels", "topic")
    exported = tmp_path / "site" / "run"
    assert {file["path"] for file in read_json(exported / "run.json")["files"]} == set(LISTED)
    for path in LISTED:
        if not path.endswith(".npz"):
            assert (exported / path).read_bytes() == (run / path).read_bytes(), path
    theirs, ours = (np.load(each / "activations" / "meta.npz") for each in (exported, run))
    assert all(np.array_equal(theirs[column], ours[column]) for column in ours)


def test_its_sequences_replay_to_its_activations(run, tmp_path):
    looplens("capture", "--from", run, "--sites", "resid.1", "--out", tmp_path / "again", cwd=run)
    np.testing.assert_allclose(
        array(tmp_path / "again", "resid.1"), array(run, "resid.1"), atol=0.06
    )
    read = [[token["id"] for token in s["tokens"]] for s in lines("lens", "--from", run, cwd=run)]
    assert read == [reply["ids"] for reply in read_lines(run / "evals" / "replies.jsonl")]
    assert lines("check", "--against", run, cwd=run)[0]["agrees"]


def test_its_vector_still_brings_its_site_and_norm(run):
    vector = run / "vectors" / "size" / "resid.2@1.npy"
    ask = ["generate", "--model", OURO_TINY, "--prompt", "Hi", "--max-tokens", 8]
    spelt_out = ["--at", "resid.2@1", "--scale", read_json(vector.with_suffix(".json"))["norm"]]
    bare = shutil.copy(vector, run / "bare.npy")
    assert lines(*ask, "--steer", vector) == lines(*ask, "--steer", bare, *spelt_out) != lines(*ask)


@pytest.mark.parametrize("study", ["run/study.toml", "inputs/study.toml"])
def test_its_study_finds_nothing_left_to_do(run, study):
    before = stamps(run, "*/**/*")
    [report] = lines("run", run.parent / study, "--out", run)
    assert stamps(run, "*/**/*") == before and len(before) == len(LISTED)
    assert report["manifest"]["files"] == MANIFEST["files"]
    for now, then in zip(report["manifest"]["stages"], MANIFEST["stages"], strict=True):
        assert now["key"] == then["key"] and now["figures"] == pytest.approx(then["figures"])
    assert all(report[stage] for stage in ("evals", "probes", "lens", "steering", "detection"))


@pytest.mark.parametrize(
    "words",
    [
        "run run/study.toml --out run",
        "run run/study.toml --out run --shard 0/2",
        "run run/study.toml --out run --dry-run",
        "demo --no-serve --model MODEL --out run",
        "capture --model MODEL --sites resid.1 --prompt Hi --out run",
        "capture --model MODEL --sites resid.1 --from run --out new",
        "generate --model MODEL --from run",
        "lens --from run",
        "check --against run",
        "export run --out new",
        "serve run --port 0",
        "run from.toml --out new",
    ],
)
@pytest.mark.parametrize("is_recognisable", [True, False], ids=["same fields", "other fields"])
def test_a_newer_format_is_refused_by_name_and_left_alone(run, words, is_recognisable):
    if not is_recognisable:
        (run / "run.json").write_text('{"stages": "elsewhere"}')
    edit_json(run / "run.json", format=99)
    (run.parent / "from.toml").write_text(
        f"name = 'from'\nmodel.id = '{OURO_TINY}'\ntext.from = 'run'\n[lens]"
    )
    before = stamps(run.parent, "**/*")
    arguments = [OURO_TINY if word == "MODEL" else word for word in words.split()]
    message = refusal(*arguments, cwd=run.parent)
    assert "run.json" in message and "format 99" in message and "upgrade" in message
    assert stamps(run.parent, "**/*") == before
