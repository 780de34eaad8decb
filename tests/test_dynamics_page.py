"""The Dynamics page in Chromium, on a tiny run with every table."""

import csv
import re

import numpy as np
import pytest
from conftest import SCREENSHOTS, looplens, serving
from playwright.sync_api import expect
from small_studies import CASE, close, every_table, results, study, values
from test_viewer import visible

CHARTS = 19


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder = tmp_path_factory.mktemp("page")
    looplens(*study(folder, **every_table(folder)))
    with serving("serve", folder / "run") as url:
        yield folder / "run", f"{url}#page=dynamics"


@pytest.fixture
def run(page, served):
    """The run, with its page open."""
    page.goto(served[1])
    expect(page.get_by_role("figure")).to_have_count(CHARTS)
    return served[0]


def figure(page, title):
    return page.get_by_role("figure", name=title, exact=True)


def choice(page, label):
    return page.get_by_role("combobox", name=re.compile(f"^{label}( |$)"))


def saved(page, title):
    """A chart's CSV, without its header."""
    # Chromium drops downloads beyond ten in a second.
    page.wait_for_timeout(110)
    with page.expect_download() as download:
        figure(page, title).get_by_role("button", name="CSV").click()
    return list(csv.reader(download.value.path().read_text().splitlines()))[1:]


def assert_series(page, title, expected):
    """`expected` has the estimates of some of a plot's series. Gives all its rows."""
    rows = saved(page, title)
    for name, estimates in expected.items():
        drawn = [[float(cell) for cell in row[2:] if cell] for row in rows if row[0] == name]
        assert drawn == [[each["value"], *(each.get("interval") or [])] for each in estimates], name
    return rows


def assert_cells(page, title, expected):
    rows = saved(page, title)
    close([float(row[2]) for row in rows], np.ravel(expected), 1e-12)
    return rows


def column(records, key):
    return [record[key] for record in records]


def test_the_convergence_charts_are_the_run_s(page, run):
    found = results(run, "convergence")
    steps = found["steps"]
    rows = assert_series(page, "Step size", {"from the loop before": column(steps, "size")})
    assert column(rows, 1) == list("23456")
    assert_series(page, "KL between loops", {"from the loop before": column(steps, "kl")})
    cosines = {
        "same token": column(steps, "cosine"),
        "another token": column(steps, "other_cosine"),
    }
    assert_series(page, "Cosine between loops", cosines)
    assert_cells(page, "Similarity of all passes", found["similarity"])

    choice(page, "Path of").select_option(index=3)
    expect(figure(page, "A token's path")).to_contain_text(visible(found["paths"][3]["token"]))
    points = [row[1:3] for row in saved(page, "A token's path") if row[0] == "path"]
    close(np.array(points, float), found["paths"][3]["points"])


def test_the_threshold_moves_the_charts_and_the_tokens_and_lives_in_the_link(page, run):
    found = results(run, "exit_gate")
    thresholds, tokens = found["thresholds"], [token for text in found["texts"] for token in text]
    assert_series(page, "Exit distribution", {"mean over tokens": found["distribution"]})

    def assert_at(index):
        chosen = thresholds[index]
        expect(page.get_by_role("slider")).to_have_value(str(chosen["threshold"]))
        for title, key in (("Agreement against loops", "agreement"), ("Loss against loops", "nll")):
            expect(figure(page, title)).to_contain_text(f"{values(chosen['mean_loops']):.2f} loops")
            series = {
                f"threshold {chosen['threshold']}": [chosen[key]],
                "by the gate": column(thresholds, key),
                "at random": [{"value": each} for each in column(thresholds, f"random_{key}")],
            }
            assert_series(page, title, series)
        gone = np.cumsum(column(tokens, "exit_pdf"), axis=1)[:, :-1]
        tips = page.locator(".gated .token").evaluate_all("all => all.map(e => e.title)")
        loops = [int(re.search(r"\d+", tip).group()) for tip in tips]
        assert loops == (1 + (gone < chosen["threshold"]).sum(1)).tolist()

    assert_at(10)
    page.get_by_role("slider").fill("0.85")
    page.get_by_role("slider").press("ArrowRight")
    expect(page).to_have_url(re.compile("threshold=0.9"))
    page.reload()
    assert_at(18)
    expect(page.get_by_text("Every loop still runs")).to_be_visible()


def test_the_answer_lens_charts_are_the_run_s(page, run):
    cuts = results(run, "answer_lens")["cuts"]
    choice(page, "Reasoning kept").select_option(index=2)
    names = {"gold": "gold", "its own": "own", "another question's": "other"}
    assert_series(page, "Answers by loop", {name: cuts[2][key] for name, key in names.items()})
    margins = {f"loop {t + 1}": column(column(cuts, "margin"), t) for t in range(4)}
    assert_series(page, "Answers along the reasoning", margins)
    rows = page.get_by_role("row").filter(has=page.get_by_role("cell", name="push", exact=True))
    shown = [float(row.locator("td").nth(2).inner_text().split()[0]) for row in rows.all()]
    close(shown, [values(cut["edits"][0]["change"]) for cut in cuts], 0.006)


def test_every_patching_map_is_the_run_s(page, run):
    for index, found in enumerate(results(run, "patching")):
        choice(page, "Map").select_option(index=index)
        expect(page).to_have_url(re.compile(f"map={index}"))
        rows = assert_cells(page, "Patching map", values(found["cells"]))
        if found["control"]:
            assert_cells(page, "Random changes", values(found["control"]))
            assert [row[:2] for row in rows] == [
                [f"{layer}@{loop}", visible(name)]
                for loop in range(1, 5)
                for layer in found["layers"]
                for name in found["columns"]
            ]
        else:
            expect(figure(page, "Random changes")).to_have_count(0)
    page.go_back()
    expect(figure(page, "Random changes")).to_be_visible()


def test_pointing_at_a_cell_of_a_shrunken_map_reads_it_out(page, run):
    page.set_viewport_size({"width": 380, "height": 900})
    found, chart = results(run, "patching")[0], figure(page, "Patching map")
    cells = np.concatenate(values(found["cells"]))
    chart.scroll_into_view_if_needed()
    frame = chart.locator("path[fill=none]").first.bounding_box()
    for row, position in ((0, 0), (4, 3), (11, cells.shape[1] - 1)):
        page.mouse.move(
            frame["x"] + frame["width"] * (position + 0.5) / cells.shape[1],
            frame["y"] + frame["height"] * (row + 0.5) / len(cells),
        )
        token = visible(found["columns"][position])
        expect(chart.locator("text").last).to_contain_text(
            f"{row % 3}@{row // 3 + 1}, token {token}: {cells[row, position]:.3f}"
        )


def test_the_attention_charts_are_the_run_s(page, run):
    found = results(run, "attention")
    series = {"same head": found["mean_change"], "another head": found["other_head"]}
    assert_series(page, "Change of attention", series)
    for index, (key, first) in enumerate([("change", "0@2"), ("entropy", "0@1"), ("sink", "0@1")]):
        choice(page, "Heads by").select_option(index=index)
        assert assert_cells(page, "Every head", found[key])[0][0] == first

    for label, name in (("Pattern of layer", "2"), ("Head", "1"), ("Loop", "4")):
        choice(page, label).select_option(label=name)
    page.reload()
    pattern = np.load(run / "dynamics" / "attention" / "attn_probs.2.npy")[3, 1]
    assert_cells(page, "Attention pattern", pattern.astype(float))


def test_the_label_charts_are_the_run_s(page, run):
    probes = [probe for probe in results(run, "label_probes") if probe["label"] == "third"]
    choice(page, "Label and site").select_option(label="third at loop_out")

    def accuracies(loops):
        return [
            {"value": each["test_accuracy"], "interval": each["test_interval"]} for each in loops
        ]

    by_site = {f"loop {t + 1}": accuracies(column(column(probes, "loops"), t)) for t in range(4)}
    assert_series(page, "Label by site and loop", by_site)
    [chosen] = [probe for probe in probes if probe["site"] == "loop_out"]
    series = {
        "probe": accuracies(chosen["loops"]),
        "token only": column(chosen["loops"], "token_only"),
        "position only": column(chosen["loops"], "position_only"),
    }
    assert_series(page, "Label beside its controls", series)
    assert_cells(page, "Label from loop to loop", values(chosen["transfer"]))


def test_opinions_stand_side_by_side(page, run):
    opinions, name = results(run, "second_opinion"), "digits, loop 1: largest patching effect"
    choice(page, "Figure").select_option(label=name)
    figures = [opinion["figures"][name] for opinion in opinions]
    rows = assert_series(page, "Across models", {name: [{"value": each} for each in figures]})
    assert column(rows, 1) == ["this run", "2-loops", "unlooped"]
    expect(page.get_by_role("row", name=name).locator("td")).to_have_text(
        [name, *(f"{each:.3f}" for each in figures)]
    )


def test_the_unlooped_control_opens_beside_its_run(page, served):
    page.goto(f"{served[1]}&beside=run.unlooped")
    expect(figure(page, "Patching map")).to_have_count(2)
    expect(figure(page, "Every head")).to_have_count(2)
    expect(page.get_by_role("alert")).to_have_count(0)


def test_every_choice_lives_in_the_link_and_one_out_of_range_does_no_harm(page, run):
    selects = page.locator("main .controls select").filter(has_not_text="run.")
    expect(selects).to_have_count(9)
    for select in selects.all():
        select.select_option(index=1)
    page.reload()
    expect(selects).to_have_count(9)
    assert [select.input_value() for select in selects.all()] == ["1"] * 9

    page.goto(re.sub(r"=1\b", "=99", page.url) + "&threshold=high")
    expect(choice(page, "Map")).not_to_have_value("1")
    expect(page.get_by_role("figure")).to_have_count(CHARTS)


def test_text_stays_text(page, tmp_path):
    markup = "<img src=x onerror=alert(1)>"
    tables = every_table(tmp_path, chat={"raw": True, "prefill": markup})
    tables["patching"] = [{"name": f"={markup}", "by": "position", "raw": True, "cases": [CASE]}]
    tables["answer_lens"]["edits"][0]["name"] = markup
    rows = "".join(f"{n},{markup * (n % 3 == 0)}x\n" for n in range(12))
    (tmp_path / "labels.csv").write_text(f"id,third\n{rows}")
    tables["label_probes"]["labels"] = ["third"]
    looplens(*study(tmp_path, **tables))
    with serving("serve", tmp_path / "run") as url:
        page.goto(f"{url}#page=dynamics")
        expect(page.get_by_role("figure")).to_have_count(CHARTS)
        expect(choice(page, "Map")).to_contain_text(markup)
        expect(page.get_by_role("cell", name=markup, exact=True)).to_have_count(3)
        expect(figure(page, "Label beside its controls")).to_contain_text(markup)
        assert saved(page, "Across models")[0][0].startswith(f"'={markup}")
        assert page.locator("img").count() == 0


CLIPPED = """all => all.filter(text => {
    const [own, frame] = [text, text.closest('svg')].map(each => each.getBoundingClientRect());
    return own.width > 0 && (own.left < frame.left - 2 || own.right > frame.right + 2);
}).map(text => text.textContent)"""


def test_the_page_fits_the_window_and_its_labels_fit_their_charts(page, run):
    for width, scheme in ((1200, "light"), (1200, "dark"), (380, "light")):
        page.set_viewport_size({"width": width, "height": 900})
        page.emulate_media(color_scheme=scheme)
        page.screenshot(path=SCREENSHOTS / f"dynamics-{width}-{scheme}.png", full_page=True)
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        assert page.locator("figure svg text").evaluate_all(CLIPPED) == []
