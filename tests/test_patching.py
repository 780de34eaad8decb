"""Patching maps of every kind against the oracle, what they must restore, and the docs' example."""

import re
import shlex
from pathlib import Path

import numpy as np
import pytest
from conftest import looplens, refusal, serving
from oracle import OURO_TINY
from playwright.sync_api import expect
from safetensors.numpy import load_file
from small_studies import (
    CASE,
    OURO,
    TOKENIZER,
    close,
    core,
    forward,
    ids,
    log_probability,
    measure,
    results,
    study,
    values,
    write_llama,
)

DOCS = Path(__file__).parent.parent / "docs" / "dynamics.md"
HEAD = 16
PAIRS = [
    {"clean": "1+2=", "corrupted": "1+7=", "answer": "3", "foil": "8"},
    {"clean": "5-1=", "corrupted": "9*1=", "answer": "4", "foil": "9"},
]
# Of unequal lengths, which only a map by position minds.
SINGLES = [
    {"clean": "1+2=", "answer": "3", "foil": "8"},
    {"clean": "15-1=", "answer": "4", "foil": "9"},
]
LONG = {"answer": "314", "foil": "27"}


@pytest.fixture(scope="module", params=["Ouro", "replayed"])
def model(request, tmp_path_factory):
    return OURO if request.param == "Ouro" else write_llama(tmp_path_factory.mktemp("llama"))


def patch(folder, model, *maps):
    return measure(folder, "patching", model=model, patching=[{"raw": True} | m for m in maps])


def without(key, case):
    return {name: text for name, text in case.items() if name != key}


def oracle_map(model, settings):
    """The measure with no patch, and by loop, layer and column with each."""
    part, by, cases = settings["site"], settings.get("by", "layer"), settings["cases"]
    points = [part] if part == "loop_out" else [f"{part}.{layer}" for layer in core(model)]
    prompts = [forward(model, ids(case["clean"]))["sites"] for case in cases]
    length, width = prompts[0][f"{points[0]}@1"].shape
    columns = {
        "layer": [np.s_[:]],
        "position": range(length),
        "head": [np.s_[:, start : start + HEAD] for start in range(0, width, HEAD)],
    }[by]

    def donor(clean, point, loop):
        own = clean[f"{point}@{settings.get('from_loop', loop)}"]
        if settings.get("with") == "mean":
            mean = np.concatenate([each[f"{point}@{loop}"][1:] for each in prompts]).mean(0)
            return np.array([own[0], *[mean] * (len(own) - 1)])
        return 0 * own if settings.get("with") == "zero" else own

    def scores(case, key):
        # The difference of two log-probabilities at one position is that of their logits.
        answer = ids(case[key])
        tokens = ids(case.get("corrupted", case["clean"])) + answer
        clean = forward(model, ids(case["clean"]) + answer)["sites"]

        def score(**patches):
            return log_probability(forward(model, tokens, patches=patches)["logits"], answer)[-1]

        def cell(loop, point, column):
            def put(value):
                value = value.copy()
                value[column] = donor(clean, point, loop)[column]
                return value

            return score(**{f"{point}@{loop}": put})

        cells = [[[cell(t, p, column) for column in columns] for p in points] for t in range(1, 5)]
        return np.array([np.full(np.shape(cells), score()), cells])

    unpatched, cells = np.mean(
        [scores(c, "answer") - (scores(c, "foil") if "foil" in c else 0) for c in cases], axis=0
    )
    return unpatched.flat[0], cells


MAPS = {
    "resid by position": {"site": "resid", "by": "position", "cases": PAIRS[:1]},
    "loop_out by position": {"site": "loop_out", "by": "position", "cases": PAIRS},
    "attn_out": {"site": "attn_out", "cases": PAIRS},
    "k by head": {"site": "k", "by": "head", "cases": PAIRS[:1]},
    "zero heads": {"site": "attn_heads", "by": "head", "with": "zero", "cases": SINGLES[:1]},
    "zero act": {"site": "act", "with": "zero", "cases": [without("foil", SINGLES[0])]},
    "mean mlp_out": {"site": "mlp_out", "with": "mean", "cases": SINGLES},
    "resid_mid from loop 2": {"site": "resid_mid", "from_loop": 2, "cases": SINGLES},
    "loop_out from loop 4": {"site": "loop_out", "from_loop": 4, "cases": SINGLES[:1]},
    "long answers by position": {"site": "loop_out", "by": "position", "cases": [PAIRS[0] | LONG]},
    "long answers": {"site": "v", "cases": [PAIRS[0] | LONG]},
    "long answer, mean": {
        "site": "attn_out",
        "with": "mean",
        "cases": [without("foil", SINGLES[0] | LONG)],
    },
}


@pytest.fixture(scope="module")
def maps(model, tmp_path_factory):
    found = patch(tmp_path_factory.mktemp("maps"), model, *MAPS.values())
    return dict(zip(MAPS, found, strict=True))


@pytest.mark.parametrize("name", MAPS)
def test_a_map_matches_the_oracle(model, maps, name):
    found, (unpatched, cells) = maps[name], oracle_map(model, MAPS[name])
    close(values(found["unpatched"]), unpatched)
    close(values(found["cells"]), cells)
    assert np.ptp(cells) > 0.01 and values(found["control"]).shape == cells.shape
    case = MAPS[name]["cases"][0]
    assert (found["measure"] == "logit difference") == (len(case.get("foil", "")) == 1)
    assert (found["clean"] is not None) == ("corrupted" in case)


def test_patching_from_the_same_prompt_changes_nothing(tmp_path, model):
    same = PAIRS[0] | {"corrupted": PAIRS[0]["clean"]}
    maps = [{"by": "position", "cases": [same]}, {"site": "mlp_out", "cases": [same | LONG]}]
    for found in patch(tmp_path, model, *maps):
        every = {*values(found["cells"]).flat, *values(found["control"]).flat}
        assert every == {values(found["unpatched"])} == {values(found["clean"])}


@pytest.mark.parametrize("answers", [{}, LONG], ids=["logits", "long answers"])
def test_patching_the_whole_state_restores_the_clean_measure(tmp_path, model, answers):
    cases = [case | answers for case in PAIRS]
    handed_on, resid = patch(
        tmp_path, model, {"site": "loop_out", "cases": cases}, {"cases": cases}
    )
    clean = values(resid["clean"])
    assert abs(clean - values(resid["unpatched"])) > 0.01
    close(values(handed_on["cells"]), np.full((4, 1, 1), clean))
    if "replay" in model:
        # With a step below 1, the rest of the corrupted input goes round the core.
        assert abs(values(resid["cells"]) - clean).min() > 0.001
        [resid] = patch(tmp_path, model | {"replay_step": 1.0}, {"cases": cases})
    close(values(resid["cells"]), np.full((4, len(core(model)), 1), values(resid["clean"])))


def test_the_control_is_a_random_change_of_the_patch_s_size(tmp_path):
    # Ouro's logits are linear in its last loop_out, so a random change moves them by a known RMS.
    maps = patch(tmp_path, OURO, *[{"site": "loop_out", "cases": PAIRS[:1]}] * 100)
    moves = [values(each["control"])[-1].item() - values(each["unpatched"]) for each in maps]
    clean, corrupted = (
        forward(OURO, ids(PAIRS[0][key]))["loop_out"][-1, -1] for key in ("clean", "corrupted")
    )
    answer, foil = load_file(OURO_TINY / "model.safetensors")["lm_head.weight"][ids("38")]
    rms = np.linalg.norm(clean - corrupted) * np.linalg.norm(answer.astype(float) - foil) / 64**0.5
    assert np.std(moves) == pytest.approx(rms, rel=0.2) and abs(np.mean(moves)) < 0.3 * rms


def test_prompts_go_through_the_chat_template_unless_raw(tmp_path):
    maps = [{"site": "loop_out", "by": "position", "control": False, "cases": [CASE]}]
    [found] = measure(tmp_path, "patching", chat={"system": "Go"}, patching=maps)
    turns = f"system\nGo<|im_end|>\n<|im_start|>user\n{CASE['clean']}<|im_end|>\n"
    assert "".join(found["columns"]) == f"<|im_start|>{turns}<|im_start|>assistant\n"
    assert found["control"] is None


@pytest.mark.parametrize(
    "settings",
    [
        {"cases": [CASE | {"corrupted": "So 125 2 is"}]},
        {
            "by": "position",
            "cases": [CASE, CASE | dict.fromkeys(["clean", "corrupted"], "So 125 2 is")],
        },
    ],
    ids=["within a case", "between cases"],
)
def test_unequal_prompts_are_shown_with_their_tokens(tmp_path, settings):
    message = refusal(*study(tmp_path, patching=[{"raw": True} | settings]))
    for prompt in (CASE["clean"], "So 125 2 is"):
        pieces = [TOKENIZER.decode([token]).replace(" ", "·") for token in ids(prompt)]
        assert f"{len(pieces)} tokens: {'|'.join(pieces)}" in message


@pytest.mark.parametrize(
    "settings, words",
    [
        ({"site": "resid.2"}, ["`mine`", "bare name"]),
        ({"site": "residual"}, ["`residual", "not a site"]),
        ({"site": "attn_probs"}, ["`mine`", "attn_probs", "not changed"]),
        ({"site": "logits"}, ["`mine`", "logits", "not changed"]),
        ({"by": "head"}, ["`mine`", "attn_heads"]),
        ({"by": "token"}, ["`token`", "`position`"]),
        ({"with": "zero"}, ["`mine`", "`corrupted`"]),
        ({"cases": SINGLES}, ["`mine`", "`corrupted`"]),
        ({"cases": SINGLES, "from_loop": 2, "with": "mean"}, ["`mine`", "not both"]),
        ({"cases": SINGLES, "from_loop": 5}, ["@5", "4"]),
        ({"cases": []}, ["`mine`", "cases"]),
        ({"cases": [CASE, without("foil", CASE)]}, ["`mine`", "foil"]),
        ({"cases": [CASE | {"answer": ""}]}, ["`mine`", "empty"]),
        ({"cases": [CASE | {"foil": CASE["answer"]}]}, ["`mine`", "foil"]),
        ({"name": "map 1"}, ["two patching maps", "`map 1`"]),
    ],
    ids=lambda each: " ".join(each),
)
def test_a_bad_map_is_refused_by_name_before_any_work(tmp_path, settings, words):
    good = {"raw": True, "cases": [CASE]}
    message = refusal(*study(tmp_path, patching=[good, good | {"name": "mine"} | settings]))
    assert all(word in message for word in words), message
    assert not (tmp_path / "run").exists()


def test_the_worked_example_runs_as_written(page, tmp_path):
    blocks = re.findall(r"```(\w+)\n(.*?)```", DOCS.read_text(), re.DOTALL)
    [(_, settings), (_, commands)] = blocks[:2]
    run, serve = (shlex.split(line, comments=True)[1:] for line in commands.splitlines())
    (tmp_path / run[1]).write_text(settings)
    printed = looplens(*run, cwd=tmp_path).stdout

    [found] = results(tmp_path / serve[1], "patching")
    cells, unpatched = values(found["cells"]), values(found["unpatched"])
    assert cells.shape == (4, 6, len(found["columns"]))
    # Nothing differs before the first token that does.
    same = found["columns"].index(" France")
    assert same > 0 and (cells[..., :same] == unpatched).all()
    with serving(serve[0], tmp_path / serve[1]) as url:
        page.goto(url)
        page.get_by_role("link", name="Dynamics", exact=True).click()
        reading = page.get_by_role("figure", name="Patching map").locator("figcaption p")
        expect(reading).to_contain_text(f"from {unpatched:.2f} to")
        assert reading.inner_text() in printed
    quoted = re.search(r"about (-?\d+) .*?about (-?\d+)", DOCS.read_text(), re.DOTALL).groups()
    close([unpatched, values(found["clean"])], np.array(quoted, float), 0.6)


def test_patches_that_do_the_same_are_reported_as_a_tie(tmp_path):
    done = looplens(*study(tmp_path, patching=[{"raw": True, "cases": [CASE]}]))
    assert "12 patches tie for the largest change" in done.stdout
