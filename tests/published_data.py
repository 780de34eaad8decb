"""Checks on public data that is not part of this repository. `scripts/check-data` runs them."""

import json
import os
from pathlib import Path

from conftest import SCREENSHOTS, lines, read_json, read_lines, serving
from playwright.sync_api import expect
from test_evals import replies

DATA = Path(os.environ["PUBLISHED_DATA"]).resolve()


def grade(kind, rows, folder):
    (folder / "replies.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return lines("grade", kind, folder / "replies.jsonl")


def test_every_published_gsm8k_label(tmp_path):
    questions = zip(
        read_lines(DATA / "gsm8k-test.jsonl"),
        read_lines(DATA / "gsm8k-example-model-solutions.jsonl"),
        strict=True,
    )
    labelled = [
        (q["answer"], s) for q, row in questions for s in row.values() if isinstance(s, dict)
    ]
    grades = grade(
        "math", [{"response": s["solution"], "gold": gold} for gold, s in labelled], tmp_path
    )
    assert len(grades) == 5276
    assert [
        s for (_, s), g in zip(labelled, grades, strict=True) if s["is_correct"] != g["correct"]
    ] == []


def test_every_mbpp_reference_solution_passes_in_the_sandbox(tmp_path):
    tasks = [
        task for task in read_json(DATA / "sanitized-mbpp.json") if 11 <= task["task_id"] <= 510
    ]
    grades = grade(
        "code", [task | {"response": f"```python\n{task['code']}\n```"} for task in tasks], tmp_path
    )
    assert len(grades) == 257 and [g for g in grades if g["verdict"] != "pass"] == []


def test_the_original_study_s_ids_select_its_questions(tmp_path):
    original = read_json(DATA / "seed-results" / "reference_numbers.json")
    rows, gsm8k = original["gsm8k_rows_0_based"], read_lines(DATA / "gsm8k-test.jsonl")
    chosen = replies(tmp_path, f"source = 'gsm8k'\npath = '{DATA}/gsm8k-test.jsonl'\nids = {rows}")
    assert [reply["question"] for reply in chosen] == [gsm8k[row]["question"] for row in rows]
    chosen = replies(
        tmp_path,
        f"source = 'mbpp'\npath = '{DATA}/sanitized-mbpp.json'\nids = {original['mbpp_task_ids']}",
    )
    assert [int(reply["id"]) for reply in chosen] == original["mbpp_task_ids"]


def test_the_original_s_results_show_in_the_viewer(page, tmp_path):
    lines("import", DATA / "seed-results", "--out", tmp_path / "run")
    with serving("serve", tmp_path / "run") as url:
        page.goto(url)
        expect(page.get_by_text("98.5 / 97.3 / 86.8 / 95.5%")).to_be_visible()
        page.screenshot(path=SCREENSHOTS / "imported.png", full_page=True)
        page.get_by_role("link", name="Probes", exact=True).click()
        for depth, result in read_json(DATA / "seed-results" / "probe_results.json").items():
            cells = page.get_by_role("figure", name=f"resid.{depth}").locator("g[role=button] text")
            expect(cells).to_have_text([str(count) for row in result["confusion"] for count in row])
        page.get_by_role("link", name="Detection", exact=True).click()
        expect(page.get_by_role("row", name="sentiment sentiment 0.79")).to_be_visible()
        expect(page.get_by_text("a mean text AUC of 0.57 on another")).to_be_visible()
        expect(page.get_by_role("row", name="-sentiment asked negative 0.89")).to_be_visible()
