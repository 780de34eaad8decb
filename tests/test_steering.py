"""Vectors, sweeps, decay, detection and edited evals, against the oracle and scikit-learn."""

import json
import os
import re
import shutil
from pathlib import Path

import numpy as np
import oracle
import pytest
from conftest import lines, looplens, read_json, read_lines, refusal
from oracle import OURO_TINY
from safetensors.numpy import load_file
from scipy.special import log_softmax
from sklearn.metrics import roc_auc_score
from test_evals import SUMS, parquet, replies, study
from tokenizers import Tokenizer

TOKENIZER = Tokenizer.from_file(str(OURO_TINY / "tokenizer.json"))
PREFIXES, PROMPTS = ["We sell ", "A baker has "], ["How many? ", "There are ", "So "]
CONCEPT = f"positive = ['7', '8', 'seventeen']\nnegative = ['1', '2']\nframes = {PREFIXES}\ntest_frames = {PROMPTS}"


def write_study(folder, model, concept=CONCEPT, steering="depths = [2]"):
    (folder / "big.toml").write_text(concept)
    (folder / "study.toml").write_text(
        f"name = 's'\n[model]\ndtype = 'f32'\n{model}\n[steering]\n{steering}\nalphas = [-0.2, 0.0, 0.2]\nraw_alphas = [2]\nconcepts = [{{ source = 'big.toml' }}]"
    )
    return ["run", folder / "study.toml", "--out", folder / "run"]


def ids(text):
    return TOKENIZER.encode(text).ids


@pytest.mark.parametrize("replay", [None, (1, 3)], ids=["Ouro", "replayed"])
def test_vectors_sweep_and_decay_match_the_oracle(tmp_path, replay):
    model = (
        oracle.write_checkpoint(tmp_path / "m", {"model_type": "llama", "num_hidden_layers": 4})
        if replay
        else OURO_TINY
    )
    [sweep] = lines(*write_study(tmp_path, f"id = '{model}'" + "\nreplay = '1..3'" * bool(replay)))[
        0
    ]["steering"]
    depth, high, low = 2 - (replay or [0])[0], ids("78"), ids("12")

    def forward(text, pushes=()):
        return oracle.forward(
            model, ids(text), replay=replay, pushes={(t, 2): push for t, push in pushes}
        )

    def shares(pushes):
        weights = np.exp([forward(prompt, pushes)["logits"][:, -1] for prompt in PROMPTS])
        return (weights[..., high].sum(-1) / weights[..., high + low].sum(-1)).mean(0)

    def last_states(words):
        return np.array(
            [forward(prefix + word)["resid"][:, depth, -1] for prefix in PREFIXES for word in words]
        )

    first, second = last_states("78"), last_states("12")
    vectors, norms = (first - second).mean(0), np.linalg.norm([first, second], axis=-1).mean((0, 1))
    for t, vector in enumerate(vectors):
        np.testing.assert_allclose(
            np.load(tmp_path / "run" / "vectors" / "big" / f"resid.2@{t + 1}.npy"),
            vector,
            atol=1e-3,
        )
    assert read_json(tmp_path / "run" / "vectors" / "results.json")[0]["split_words"] == [
        "seventeen"
    ]

    units = vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
    for point in sweep["points"]:
        loops = range(4) if point["inject"] is None else [point["inject"] - 1]
        pushes = [
            (t, point["alpha"] * (vectors[t] if point["is_raw"] else norms[t] * units[t]))
            for t in loops
        ]
        share = shares(pushes)
        assert point["p"]["value"] == pytest.approx(share[-1], abs=1e-3)
        assert point["inject"] is None or point["p_at_exit"]["value"] == pytest.approx(
            share[loops[0]], abs=1e-3
        )
        assert len(point["random"]) == 20 and None not in (point["shuffled"], point["random_nll"])
        assert len(point["random_at_exit"]) == (0 if point["inject"] is None else 20)
        if point["alpha"] == 0:
            assert {point["p"]["value"], point["shuffled"], *point["random"]} == {
                sweep["baseline_p"]["value"]
            }
            assert point["nll"] == point["random_nll"] == sweep["baseline_nll"]
            assert set(point["random_at_exit"]) <= {sweep["baseline_at_exit"][loops[0]]["value"]}

    assert len(sweep["crossings"]) == 4 * 3 * 2
    for crossing in sweep["crossings"]:
        t, source = crossing["inject"] - 1, crossing["from"] - 1
        expected = shares([(t, crossing["alpha"] * norms[t] * units[source])])[-1]
        assert t != source and crossing["p"]["value"] == pytest.approx(expected, abs=1e-3)

    net = {
        (p["inject"], p["alpha"]): p["p"]["value"] - np.mean(p["random"]) for p in sweep["points"]
    }
    assert [inject for inject, _ in sweep["effects"]] == [1, 2, 3, 4, None]
    for inject, effect in sweep["effects"]:
        assert effect["value"] == pytest.approx(net[inject, 0.2] - net[inject, -0.2])
        assert effect["interval"][0] < effect["value"] < effect["interval"][1]
    assert [each["directions"] for each in sweep["decay"]] == [0, 20] * 4

    [decay] = [each for each in sweep["decay"] if each["inject"] == 2 and not each["is_random"]]
    runs = [
        (forward(prompt, [(1, 0.2 * norms[1] * units[1])]), forward(prompt)) for prompt in PROMPTS
    ]
    head = load_file(model / "model.safetensors")["lm_head.weight"].astype(float)
    readout = head[high].mean(0) - head[low].mean(0)
    assert len(decay["steps"]) == 6
    for step in decay["steps"]:
        t = step["in_loop"] - 1
        place, concept = (
            (("loop_out", t), readout / np.linalg.norm(readout))
            if step["at_end"]
            else (("resid", (t, depth)), units[t])
        )
        d = np.concatenate(
            [(a[place[0]][place[1]] - b[place[0]][place[1]])[1:] for a, b in runs]
        ) / (0.2 * norms[1])
        measured = [step[key]["value"] for key in ("norm", "along_push", "along_concept")]
        assert measured == pytest.approx(
            [np.linalg.norm(d, axis=1).mean(), (d @ units[1]).mean(), (d @ concept).mean()],
            abs=2e-3,
        )

    # Of five injections, those in loops 2, 3 and 4 skip one, two and three of four loops.
    # Each also skips the layers before its push.
    share = (14 - 5 * depth / (2 if replay else 3)) / 20
    assert sweep["core_rows"] / sweep["unshared_rows"] == pytest.approx(share, abs=0.01)


def test_a_control_is_as_long_as_its_push_and_one_sign_has_an_effect(tmp_path):
    run = write_study(tmp_path, f"id = '{OURO_TINY}'")
    looplens(*run)
    [[depth]] = [each["depths"] for each in read_json(tmp_path / "run/vectors/results.json")]
    as_raw = 2 * depth["vector_norms"][0] / depth["state_norms"][0]
    run[1].write_text(run[1].read_text().replace("[-0.2, 0.0, 0.2]", f"[{as_raw}]"))
    assert re.search(r"from alpha 0 to .*\n.*\n *big +resid.2 +\S+ \(", looplens(*run).stdout)
    calibrated, raw = read_json(tmp_path / "run/steering/results.json")[0]["points"][:2]
    assert raw["is_raw"] and raw["random"] == pytest.approx(calibrated["random"], abs=1e-4)


def test_a_vector_from_a_run_brings_its_site_and_norm(tmp_path):
    pairs = "pairs = [['It is 7', 'It is 1'], ['A lot', 'Few']]"
    looplens(*write_study(tmp_path, f"id = '{OURO_TINY}'", pairs))
    vector = tmp_path / "run" / "vectors" / "big" / "resid.2@4.npy"
    generate = ["generate", "--model", OURO_TINY, "--prompt", "Hi", "--max-tokens", 16]
    spelt_out = [
        "--steer",
        shutil.copy(vector, tmp_path / "v.npy"),
        "--at",
        "resid.2@4",
        "--scale",
        read_json(vector.with_suffix(".json"))["norm"],
    ]
    assert lines(*generate, "--steer", vector) == lines(*generate, *spelt_out) != lines(*generate)
    assert lines(*generate, "--steer", vector, "--alpha", 0) == lines(*generate)


@pytest.mark.parametrize(
    "concept, steering, message",
    [
        (CONCEPT.replace("['1', '2']", "[]"), "", "the word list `negative` is empty"),
        (CONCEPT.replace("'1'", "'7'"), "", "`7` is in both"),
        (CONCEPT.replace("test_frames", "test_frame"), "", "Did you mean `test_frames`"),
        (CONCEPT, "depths = [9]", "resid.9"),
    ],
)
def test_a_bad_concept_or_depth_is_refused_before_any_work(tmp_path, concept, steering, message):
    assert message in refusal(*write_study(tmp_path, f"id = '{OURO_TINY}'", concept, steering))
    assert not (tmp_path / "run").exists()


def test_an_edited_eval_reports_paired_changes(tmp_path):
    (tmp_path / "b.jsonl").write_text(
        "".join(json.dumps({"question": f"{n}?", "answer": n}) + "\n" for n in range(6))
    )
    towards_stopping = load_file(OURO_TINY / "model.safetensors")["lm_head.weight"][2].astype("f4")
    np.save(tmp_path / "v.npy", towards_stopping)
    edit = "[[evals.edits]]\nname = 'stop'\nvector = 'v.npy'\nat = 'loop_out@4'\nalpha = 2\nscale = 'token'\nrandom = 3"
    found = replies(tmp_path, f"source = 'b.jsonl'\n{edit}", max_tokens=8)
    assert [(r["edit"], r["control"]) for r in found[::6]] == [
        (None, None),
        ("stop", None),
        ("stop", 0),
        ("stop", 1),
        ("stop", 2),
    ]
    lengths = np.reshape([len(reply["ids"]) for reply in found], (5, 6))
    changes = {
        c["measure"]: c for c in read_json(tmp_path / "run" / "evals" / "summary.json")["changes"]
    }
    assert changes["tokens per reply"]["change"]["value"] == pytest.approx(
        (lengths[1] - lengths[0]).mean()
    )
    assert changes["tokens per reply"]["random"]["value"] == pytest.approx(
        np.median((lengths[2:] - lengths[0]).mean(1))
    )
    assert changes["share cut off"]["change"]["value"] == -1

    np.save(tmp_path / "v.npy", towards_stopping[:-1])
    assert "has 64 values, and the vector has 63" in refusal(
        *study(tmp_path, f"source = 'b.jsonl'\n{edit}")
    )


def smollm2_tokenizer():
    """Ouro's, but for two names."""
    looplens("run", "demo", "--dry-run")
    cache = Path(
        os.environ.get(
            "HF_HUB_CACHE",
            Path(os.environ.get("HF_HOME", Path.home() / ".cache" / "huggingface")) / "hub",
        )
    )
    return next(
        cache.glob("models--HuggingFaceTB--SmolLM2-135M-Instruct/snapshots/*/tokenizer.json")
    )


def test_the_ouro_preset_runs_to_the_end_on_a_small_model(hub, tmp_path):
    model = oracle.write_checkpoint(
        tmp_path / "m",
        {
            "model_type": "ouro",
            "vocab_size": 49152,
            "hidden_size": 16,
            "intermediate_size": 16,
            "num_hidden_layers": 4,
        },
    )
    shutil.copyfile(smollm2_tokenizer(), model / "tokenizer.json")
    tasks = [
        {"task_id": n, "prompt": f"Write f{n}.", "test_imports": [], "test_list": ["assert f()"]}
        for n in range(11, 511)
    ]
    hub.files["/datasets/openai/gsm8k/main/test-00000-of-00001.parquet"] = parquet(
        [SUMS[0] | {"question": f"{n}?"} for n in range(1319)]
    )
    hub.files["/datasets/google-research-datasets/mbpp/sanitized/test-00000-of-00001.parquet"] = (
        parquet(tasks)
    )
    smaller = re.sub(
        r"max_tokens = (1024\n\n\[\[|1536|60)",
        lambda m: "max_tokens = 6" + m[1].lstrip("0123456789"),
        looplens("init", "ouro").stdout,
    )
    (tmp_path / "ouro.toml").write_text(
        smaller.replace("# prompts = 8", "prompts = 2").replace("random = 20", "random = 2")
    )
    done = looplens(
        "run", tmp_path / "ouro.toml", "--model", model, "--out", tmp_path / "run", env=hub.env
    )
    assert (
        re.search(r"resid.0: probe accuracy +0.985 +[01]\.\d+", done.stdout)
        and "mild-rgb" in done.stdout
    )

    vectors, sweeps = (
        read_json(tmp_path / "run" / stage / "results.json") for stage in ("vectors", "steering")
    )
    assert [(v["pairs"], v["split_words"]) for v in vectors] == [
        (count, []) for count in (480, 384, 384, 384, 24, 192)
    ]
    assert [sweep["depth"] for sweep in sweeps] == [2, 1, 3, 2, 2, 2, 2, 2]
    written = read_lines(tmp_path / "run" / "detection" / "texts.jsonl")
    assert len(written) == 48 * 7

    detection = read_json(tmp_path / "run" / "detection" / "results.json")
    tests = [
        t for t in detection["tests"] if t["trained_on"] == "sentiment" and not t["projected_out"]
    ]
    assert len(tests) == 7 * 3
    for test in tests:
        texts = [
            text for text in detection["samples"] if text["steered"] in (None, test["tested_on"])
        ]
        labels, scores = (
            [text["steered"] is not None for text in texts],
            [np.float32(text["scores"][test["reader"]]) for text in texts],
        )
        assert test["text_auc"]["value"] == pytest.approx(
            roc_auc_score(labels, [s.mean(dtype=float) for s in scores]), abs=1e-3
        )
        assert test["token_auc"]["value"] == pytest.approx(
            roc_auc_score(np.repeat(labels, [len(s) for s in scores]), np.concatenate(scores))
        )

    assert len(detection["contrasts"]) == 11 * 4 * 3
    for contrast in detection["contrasts"]:
        if contrast["concept"] == "sentiment" and not contrast["projected_out"]:
            pair = contrast["steered"], contrast["unsteered"]
            texts = [text for text in detection["samples"] if text["condition"] in pair]
            scores = [np.float32(t["scores"][contrast["reader"]]).mean(dtype=float) for t in texts]
            expected = roc_auc_score([text["condition"] == pair[0] for text in texts], scores)
            assert contrast["text_auc"]["value"] == pytest.approx(expected, abs=1e-3)

    assert len(detection["surprise"]) == 7
    for condition, loss in detection["surprise"]:
        losses = [text["surprise"] for text in written if text["condition"] == condition]
        assert loss["value"] == pytest.approx(np.concatenate(losses).mean())

    # The preset's texts continue a plain opening, with no chat template.
    opening = "People often ask what I remember about a train station. I"
    prompt, text = (
        Tokenizer.from_file(str(model / "tokenizer.json")).encode(opening).ids,
        written[0],
    )
    logits = oracle.forward(model, prompt + text["ids"])["logits"][-1, len(prompt) - 1 : -1]
    expected = -log_softmax(logits, axis=-1)[range(len(logits)), text["ids"]]
    np.testing.assert_allclose(text["surprise"], expected, atol=0.05)
