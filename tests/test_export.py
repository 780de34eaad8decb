"""An exported site: what it carries, and that it works from a plain file host."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from conftest import array, edit_json, lines, looplens, read_json, refusal
from file_host import hosting
from playwright.sync_api import expect
from small_studies import study

VIEWS = [
    "page=overview",
    "page=evals&bank=1&standing=wrong",
    "page=probes",
    "page=lab&label=kind+of+token&loop=2&tokens=300&fold=1&l2=0.1&train=1",
    "page=lens&sequence=3",
    "page=steering&sweep=tense+at+resid.15",
    "page=detection",
    "page=storage&tokens=1000",
    "page=playground",
]


def files(folder):
    return [path for path in folder.rglob("*") if path.is_file()]


def test_a_site_holds_the_listed_files_and_nothing_of_this_machine(tiny_run, tmp_path):
    run, site = shutil.copytree(tiny_run, tmp_path / "run"), tmp_path / "site"
    (run / "notes.txt").write_text("private")
    assert "public" in looplens("export", run, "--out", site).stderr
    listed = {file["path"] for file in read_json(run / "run.json")["files"]} | {
        "run.json",
        "study.toml",
    }
    assert {str(path.relative_to(site / "run")) for path in files(site / "run")} == listed
    assert np.array_equal(array(site / "run", "resid.0"), array(run, "resid.0"))
    for local in (tiny_run.parent, Path(__file__).parent.parent, Path.home() / ".cargo"):
        assert [path for path in files(site) if bytes(local) in path.read_bytes()] == []
    assert "not empty" in refusal("export", run, "--out", site)
    assert "is an export" in refusal("run", run / "study.toml", "--out", site / "run")


def test_a_bank_s_other_columns_stay_private_unless_named(tmp_path):
    (tmp_path / "p.csv").write_text("prompt,topic,owner\nHi,greeting,a private remark\n")
    looplens(*study(tmp_path, text={"prompts": "p.csv"}, lens={}))
    for site, options, kept in ("a", [], {}), ("b", ["--labels", "Topic"], {"topic": "greeting"}):
        looplens("export", tmp_path / "run", "--out", tmp_path / site, *options)
        assert read_json(tmp_path / site / "run/text/sequences.jsonl")["labels"] == kept
        assert not any(b"private remark" in path.read_bytes() for path in files(tmp_path / site))
    assert "no label `top`" in refusal(
        "export", tmp_path / "run", "--out", tmp_path / "c", "--labels", "top"
    )


def test_what_a_killed_export_left_is_cleared_by_the_next(tiny_run, tmp_path):
    (tmp_path / ".tmp-site" / "draft").mkdir(parents=True)
    (tmp_path / ".tmp-site" / "draft" / "stale").touch()
    looplens("export", tiny_run, "--out", tmp_path / "site")
    assert [path.name for path in tmp_path.iterdir()] == ["site"]
    assert not (tmp_path / "site" / "stale").exists()


def test_a_size_limit_keeps_the_same_tokens_of_every_sequence(demo, tmp_path):
    run, copy = demo[0], tmp_path / "site" / "run"
    [printed] = lines("export", run, "--out", copy.parent, "--max-size", "25MB")
    assert 23e6 < sum(path.stat().st_size for path in files(copy.parent)) <= 25e6
    whole, part = (np.load(each / "activations" / "meta.npz") for each in (run, copy))
    assert set(part["seq_id"]) == set(whole["seq_id"])
    assert printed["sample"] == {"tokens": len(part["pos"]), "of": len(whole["pos"])}
    row_of = {
        place: row for row, place in enumerate(zip(whole["seq_id"], whole["pos"], strict=True))
    }
    rows = [row_of[place] for place in zip(part["seq_id"], part["pos"], strict=True)]
    for site in ("resid.12", "resid.18"):
        assert np.array_equal(array(copy, site), array(run, site)[rows])
    assert "--max-size" in refusal("export", run, "--out", tmp_path / "no", "--max-size", "1MB")
    assert not (tmp_path / "no").exists()


def test_a_damaged_run_is_not_exported(tiny_run, tmp_path):
    run = shutil.copytree(tiny_run, tmp_path / "run")
    (run / "lens" / "summary.json").write_text("{}")
    assert "lens/summary.json" in refusal("export", run, "--out", tmp_path / "site")


@pytest.mark.parametrize("view", VIEWS)
def test_a_link_gives_the_same_view_in_a_fresh_browser(browser, page, site, view):
    def settled(page):
        expect(page.locator("h1")).to_be_visible()
        if "train" in view:
            expect(page.get_by_label("Coloured text")).to_be_visible(timeout=120_000)
        page.wait_for_load_state("networkidle")
        values = page.locator("main :is(select, input)").evaluate_all(
            "all => all.map(e => e.value)"
        )
        text = page.locator("main").inner_text().split("\n")
        return values, [line for line in text if not line.startswith("Trained on")]

    with hosting(site) as host, browser.new_context() as fresh:
        asked = []
        page.on("request", lambda request: asked.append(request.url))
        page.context.grant_permissions(["clipboard-read", "clipboard-write"])
        page.goto(f"{host.url}#{view}")
        settled(page)
        if "train" not in view:
            for choice in page.locator("main select").all()[:1]:
                choice.select_option(index=choice.locator("option").count() - 1)
                page.wait_for_timeout(500)
        page.get_by_role("button", name="Copy link").click()
        other = fresh.new_page()
        other.goto(page.evaluate("navigator.clipboard.readText()"))
        assert settled(other) == settled(page)
        assert all(url.startswith(host.url) for url in asked)


def test_runs_on_another_host_show_side_by_side(page, site, tiny_run):
    with hosting(site) as host, hosting(tiny_run.parent) as other:
        page.goto(f"{host.url}?run={other.url}tiny#page=probes&beside={host.url}run")
        for index, run in enumerate((tiny_run, site / "run")):
            side = page.locator("main > section").nth(index)
            first = read_json(run / "probes" / "results.json")[0]
            cells = side.get_by_role("figure", name=first["site"]).locator("g[role=button] text")
            expect(cells).to_have_text([str(n) for row in first["confusion"] for n in row])
        expect(page.locator("main > section")).to_have_count(2)


def test_a_picked_folder_opens(page, site, tiny_run):
    with hosting(site) as host:
        page.goto(host.url)
        page.get_by_label("Open a run folder").set_input_files(tiny_run)
        expect(page.locator("h1")).to_contain_text("tiny")


@pytest.mark.parametrize(
    "damage, message",
    [
        (lambda run: (run / "run.json").unlink(), "404"),
        (lambda run: (run / "run.json").write_text("<html>"), "not from looplens"),
        (lambda run: (run / "run.json").write_text('{"name": "other"}'), "not from looplens"),
        (lambda run: edit_json(run / "run.json", format=99), "upgrade looplens"),
        (lambda run: (run / "probes" / "results.json").write_text("[{"), "is damaged"),
    ],
)
def test_a_damaged_or_foreign_run_gives_a_message(page, site, tiny_run, tmp_path, damage, message):
    damage(shutil.copytree(tiny_run, tmp_path / "run"))
    with hosting(site) as host, hosting(tmp_path) as other:
        page.goto(f"{host.url}?run={other.url}run#page=probes")
        expect(page.get_by_role("alert")).to_contain_text(message)
