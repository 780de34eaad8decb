"""The viewer in Chromium, on the real demo. Screenshots go to target/screenshots."""

import csv
import re

import pytest
from conftest import SCREENSHOTS, looplens, read_json, read_lines, serving
from oracle import OURO_TINY
from playwright.sync_api import expect


def visible(text):
    return text.replace(" ", "·").replace("\n", "↵").replace("\t", "⇥")


def test_the_confusion_matrices_are_the_run_s(page, demo):
    run, url = demo
    page.goto(f"{url}#page=probes")
    results = read_json(run / "probes" / "results.json")
    assert len(results) == 4
    for result in results:
        cells = page.get_by_role("figure", name=result["site"]).locator("g[role=button]")
        counts = [count for row in result["confusion"] for count in row]
        expect(cells.locator("text")).to_have_text([str(count) for count in counts])
        shades = [float(cell.get_attribute("fill-opacity")) for cell in cells.locator("rect").all()]
        assert shades == pytest.approx([count / result["test_tokens"] for count in counts])

    cells.nth(6).click()
    tokens = [visible(example["token"]) for example in result["examples"][1][2]]
    expect(page.locator(".contexts mark")).to_have_text(tokens)
    page.reload()
    expect(page.locator(".contexts mark")).to_have_text(tokens)
    assert tokens and "token=" not in page.url


def test_the_heatmap_is_the_run_s(page, demo):
    run, url = demo
    page.goto(f"{url}#page=lens")
    page.get_by_label("Sequence").select_option("10")
    lens = read_json(run / "lens" / "sequence-10.json")
    text = {int(token): visible(piece) for token, piece in lens["vocabulary"].items()}
    cells = [cell for token in lens["tokens"] for cell in token["loops"]]
    expect(page.locator(".column b")).to_have_text([text[token["id"]] for token in lens["tokens"]])
    expect(page.locator(".column span")).to_have_text([text[cell["top"][0][0]] for cell in cells])
    drawn = page.locator(".column span").evaluate_all(
        "all => all.map(e => getComputedStyle(e).backgroundColor)"
    )
    shades = [float([*re.findall(r"[\d.]+", colour), 1][3]) for colour in drawn]
    assert shades == pytest.approx([cell["p"] for cell in cells], abs=0.01)

    token = lens["tokens"][3]
    page.locator(".column").nth(3).click()
    page.mouse.move(0, 0)
    page.reload()
    expect(page.get_by_label("Layers").locator("td")).to_have_text(
        [text[cell["top"][0][0]] for row in token["layers"] for cell in row]
    )
    expect(page.get_by_label("Candidates").locator("small")).to_have_count(5 * 4)

    page.get_by_label("Only tokens that later loops changed").check()
    changed = [t for t in lens["tokens"] if len({cell["top"][0][0] for cell in t["loops"]}) > 1]
    expect(page.locator(".column")).to_have_count(len(changed))
    page.go_back()
    expect(page.locator(".column")).to_have_count(len(lens["tokens"]))


def test_replies_filter_and_show_their_errors(page, demo):
    run, url = demo
    page.goto(f"{url}#page=evals&bank=1")
    replies = [reply for reply in read_lines(run / "evals" / "replies.jsonl") if reply["bank"] == 1]
    wrong = [reply for reply in replies if reply["stop"] == "stop" and reply["verdict"] != "pass"]
    expect(page.locator(".reply")).to_have_count(16)
    page.get_by_label("Standing").select_option("wrong")
    expect(page.locator(".reply")).to_have_count(len(wrong))
    expect(page.locator(".reply .failed")).to_have_text([r["error"] for r in wrong if r["error"]])
    assert len(wrong) == read_json(run / "evals" / "summary.json")["scores"][1]["wrong"] > 0


def test_the_steering_and_detection_charts_are_the_run_s(page, demo):
    run, url = demo
    page.goto(f"{url}#page=steering&sweep=tense+at+resid.15")
    sweep = read_json(run / "steering" / "results.json")[1]
    expect(page.locator("td").filter(has_text="▸")).to_have_text(
        [f"{s['prompt']} ▸{s['text']}" for s in sweep["samples"]]
    )
    with page.expect_download() as download:
        page.get_by_role("figure", name="Effect", exact=True).get_by_role(
            "button", name="CSV"
        ).click()
    rows = list(csv.reader(download.value.path().read_text().splitlines()))
    drawn = {float(row[1]): float(row[2]) for row in rows if row[0] == "loop 4"}
    points = {
        p["alpha"]: p["p"]["value"] for p in sweep["points"] if p["inject"] == 4 and not p["is_raw"]
    }
    assert drawn == points | {0: sweep["baseline_p"]["value"]}

    # The band is that of one injection: of 20 directions, their whole range.
    [band] = [row[3:] for row in rows if row[:2] == ["random, loop 4", "0.2"]]
    [random] = [p["random"] for p in sweep["points"] if (p["inject"], p["alpha"]) == (4, 0.2)]
    assert list(map(float, band)) == [min(random), max(random)]
    page.get_by_label("Controls of").select_option("all loops")
    expect(page.get_by_role("figure", name="Effect", exact=True)).to_contain_text(
        "random, all loops"
    )

    page.get_by_role("link", name="Detection", exact=True).click()
    page.get_by_label("Site").select_option("loop_out@4")
    tests = [
        t
        for t in read_json(run / "detection" / "results.json")["tests"]
        if t["reader"] == "loop_out@4"
    ]
    cells = page.get_by_role("figure", name="Transfer").locator("g[aria-label] text")
    expect(cells).to_have_text([f"{test['text_auc']['value']:.2f}" for test in tests])


def test_storage_follows_the_typed_token_count(page, demo):
    page.goto(f"{demo[1]}#page=storage")
    page.get_by_label("Tokens").fill("1048576")
    page.keyboard.press("Enter")
    tier = read_json(demo[0] / "evals" / "summary.json")["tiers"][0]
    expect(page.locator("tbody tr").first).to_contain_text(
        f"{tier['bytes_per_token'] / 1024:.1f} GiB"
    )


def test_a_chart_saves_as_svg_png_and_csv(page, demo):
    run, url = demo
    page.goto(f"{url}#page=probes")
    saved = {}
    for kind in ["SVG", "PNG", "CSV"]:
        with page.expect_download() as download:
            page.get_by_role("figure", name="Accuracy and controls").get_by_role(
                "button", name=kind
            ).click()
        saved[kind] = download.value.path().read_bytes()
    assert saved["SVG"].startswith(b"<svg") and saved["PNG"].startswith(b"\x89PNG")
    rows = [row for row in csv.reader(saved["CSV"].decode().splitlines()) if row[0] == "probe"]
    assert [float(row[2]) for row in rows] == [
        r["test_accuracy"] for r in read_json(run / "probes" / "results.json")
    ]


@pytest.mark.parametrize("width, scheme", [(1200, "light"), (380, "dark")])
def test_every_page_fits_the_window(page, demo, width, scheme):
    page.set_viewport_size({"width": width, "height": 900})
    page.emulate_media(color_scheme=scheme)
    page.goto(demo[1])
    expect(page.locator("h1")).to_be_visible()
    for tab in page.locator("nav a").all():
        tab.click()
        expect(tab).to_have_attribute("aria-current", "page")
        if tab.inner_text() == "Probe lab":
            page.get_by_role("button", name="Train", exact=True).click()
        if tab.inner_text() == "Playground":
            expect(page.get_by_text("needs a live model")).to_be_visible()
        else:
            expect(page.locator("main svg").first).to_be_visible(timeout=120_000)
            expect(page.locator(".notice")).to_have_count(0)
        page.screenshot(
            path=SCREENSHOTS / f"{tab.inner_text().lower()}-{scheme}.png", full_page=True
        )
        assert page.evaluate("document.documentElement.scrollWidth") <= width


def test_without_the_token_the_page_says_what_to_do(page, demo):
    page.goto(demo[1].split("?")[0])
    expect(page.get_by_role("alert")).to_contain_text("address that looplens printed")


def test_text_stays_text(page, tmp_path):
    markup = "<img src=x onerror=alert(1)>=1+1"
    (tmp_path / "study.toml").write_text(
        f"name = '{markup}'\nmodel.id = '{OURO_TINY}'\ntext.prompt = '{markup}'\n[lens]"
    )
    looplens("run", tmp_path / "study.toml", "--out", tmp_path / "run")
    with serving("serve", tmp_path / "run") as url:
        page.goto(url)
        expect(page.get_by_text(markup)).to_be_visible()
        page.get_by_role("link", name="Lens", exact=True).click()
        expect(page.locator(".column").first).to_be_visible()
        with page.expect_download() as download:
            page.get_by_role("button", name="CSV").first.click()
        cells = [
            cell
            for row in csv.reader(download.value.path().read_text().split("\n"))
            for cell in row
        ]
        assert "'=" in cells and "=" not in cells and page.locator("img").count() == 0
