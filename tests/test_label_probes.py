"""Probes for the user's own labels."""

import numpy as np
import pytest
from conftest import (
    array,
    looplens,
    read_lines,
    refusal,
)
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from small_studies import RAW, close, measure, study, values, write_lines
from test_answer_lens import dictate


def write_prompts(folder, kinds, with_labels=True):
    """Prompts of digits or of letters, as `kinds` says, with a label that is pure noise."""
    rng, coins = np.random.default_rng(0), np.random.default_rng(2)
    alphabets = {"digits": list("0123456789"), "letters": list("BCDFGJKLMN")}
    records = [
        {"id": f"q{index}", "prompt": "".join(rng.choice(alphabets[kind], 8))}
        | ({"kind": kind, "coin": int(coins.integers(2))} if with_labels else {})
        for index, kind in enumerate(kinds)
    ]
    return {"prompts": write_lines(folder / "prompts.jsonl", records)}


# In fours, so that every fourth prompt is also every fourth of its kind.
KINDS = (["digits"] * 4 + ["letters"] * 8 + ["digits"] * 4) * 10
RECORDED = {"sites": ["resid.1"], "store": "f32"}


def test_label_probes_find_what_was_planted_and_agree_with_scikit_learn(tmp_path, model):
    tables = {"text": write_prompts(tmp_path, KINDS), "chat": RAW, "activations": RECORDED}
    settings = {"labels": ["kind", "Coin"], "l2": 0.01}
    kind, coin = measure(tmp_path, "label_probes", model=model, label_probes=settings, **tables)
    assert (kind["classes"], coin["classes"]) == (["digits", "letters"], ["0", "1"])
    assert kind["loops"][0]["test_interval"][0] > kind["loops"][0]["chance"] + 0.15
    for probe in coin["loops"]:
        assert abs(probe["test_accuracy"] - 0.5) < 0.2
    for probe in kind["loops"]:
        assert values(probe["token_only"]) == 1 and values(probe["position_only"]) < 0.7

    meta, states = (
        np.load(tmp_path / "run/activations/meta.npz"),
        array(tmp_path / "run", "resid.1"),
    )
    labels, held_out = np.array(KINDS)[meta["seq_id"]], meta["seq_id"] % 4 == 0
    texts = [tuple(meta["token_id"][meta["seq_id"] == index]) for index in range(len(KINDS))]
    openings = [texts[i][: pos + 1] for i, pos in zip(meta["seq_id"], meta["pos"], strict=True)]
    kept = np.array([len(each) > 1 and openings.count(each) == 1 for each in openings])
    train, test = kept & ~held_out, kept & held_out
    assert [kind["loops"][0][f"{side}_tokens"] for side in ("train", "test")] == [
        train.sum(),
        test.sum(),
    ]
    for trained_in, row in enumerate(values(kind["transfer"])):
        # With two classes, a row of weights for each halves the penalty of scikit-learn's one row.
        reader = LogisticRegression(C=2 / (0.01 * train.sum()), tol=1e-10, max_iter=10_000)
        reader = make_pipeline(StandardScaler(), reader)
        reader.fit(states[train, trained_in].astype(float), labels[train])
        expected = [reader.score(states[test, t], labels[test]) for t in range(4)]
        close(row, expected, 1.5 / test.sum())
        assert row[trained_in] == kind["loops"][trained_in]["test_accuracy"]


def test_labels_that_alternate_get_a_probe(tmp_path):
    """Contrast pairs come in this order, in which every fourth prompt is of one class."""
    text = write_prompts(tmp_path, ["digits", "letters"] * 12)
    tables = {"text": text, "chat": RAW, "activations": RECORDED}
    probes = measure(tmp_path, "label_probes", label_probes={"labels": ["kind"]}, **tables)
    assert [probe["classes"] for probe in probes] == [["digits", "letters"]]


def test_a_class_that_is_left_out_is_named(tmp_path):
    text = write_prompts(tmp_path, KINDS[:24])
    records = read_lines(tmp_path / "prompts.jsonl")
    records[5]["kind"] = "leters"
    write_lines(tmp_path / "prompts.jsonl", records)
    tables = {"text": text, "chat": RAW, "activations": RECORDED}
    assert (
        "leters" in looplens(*study(tmp_path, label_probes={"labels": ["kind"]}, **tables)).stderr
    )


def test_a_probe_for_correct_leaves_out_replies_that_were_cut_off(tmp_path):
    standings = [("stop", "pass"), ("stop", "fail"), ("length", "pass"), ("length", "fail")]
    changes = [{"stop": stop, "verdict": v} for stop, v in standings for _ in range(4)]
    questions = [{"question": f"{letter} + 1?", "answer": 1} for letter in "BCDFGJKLMNPQRVXZ"]
    bank = {"name": "b", "source": write_lines(tmp_path / "b.jsonl", questions), "max_tokens": 2}
    dictate(tmp_path, changes, chat=RAW, evals={"banks": [bank]})
    tables = {"text": {"from": "source"}, "activations": RECORDED}
    [probe] = measure(tmp_path, "label_probes", label_probes={"labels": ["correct"]}, **tables)
    assert probe["classes"] == ["correct", "wrong"]
    assert [probe["loops"][0][f"{side}_sequences"] for side in ("train", "test")] == [6, 2]


@pytest.mark.parametrize(
    "name, encoding, header, row",
    [
        ("labels.csv", "utf-8", "id,kind\n", "{},{}\n"),
        ("labels.csv", "utf-8-sig", "My labels;\r\n;\r\nID;Kind\r\n", "{}; {} \r\n"),
        ("labels.tsv", "utf-16", "Id\tKIND\r\n", '"{}"\t"{}"\r\n'),
        ("labels.jsonl", "utf-8", "", '{{"id": "{}", "kind": "{}"}}\n'),
    ],
    ids=["plain", "spreadsheet", "unicode text", "json"],
)
def test_a_file_of_labels_gives_what_a_column_does(tmp_path, name, encoding, header, row):
    kinds, tables = KINDS[:24], {"chat": RAW, "activations": RECORDED}
    settings = {"labels": ["kind"], "l2": 0.1}
    text = write_prompts(tmp_path, kinds)
    expected = measure(tmp_path, "label_probes", text=text, label_probes=settings, **tables)

    rows = [row.format(f"q{n}", kind.title() if n % 3 else kind) for n, kind in enumerate(kinds)]
    (tmp_path / name).write_bytes((header + "".join(reversed(rows))).encode(encoding))
    text, settings = write_prompts(tmp_path, kinds, False), settings | {"file": name}
    found = measure(tmp_path, "label_probes", text=text, label_probes=settings, **tables)
    assert found == expected != []


def test_labels_numbered_from_one_are_not_taken_for_the_prompts_before(tmp_path):
    (tmp_path / "p.txt").write_text("".join(f"{n * 7919}\n" for n in range(1, 25)))
    rows = "".join(f"{n},{kind}\n" for n, kind in enumerate(KINDS[:24], 1))
    (tmp_path / "labels.csv").write_text(f"id,kind\n{rows}")
    settings = {"labels": ["kind"], "file": "labels.csv"}
    run = study(tmp_path, text={"prompts": "p.txt"}, activations=RECORDED, label_probes=settings)
    message = refusal(*run)
    assert "labels.csv" in message and "`24`" in message


def test_labels_that_look_alike_are_one_class(tmp_path):
    text, spellings = write_prompts(tmp_path, KINDS[:24]), ["café", "cafe\u0301", "ＣＡＦÉ"]
    records = read_lines(tmp_path / "prompts.jsonl")
    for index, record in enumerate(records):
        record["kind"] = spellings[index % 3] if record["kind"] == "digits" else "tea"
    write_lines(tmp_path / "prompts.jsonl", records)
    tables = {"text": text, "chat": RAW, "activations": RECORDED}
    [probe] = measure(tmp_path, "label_probes", label_probes={"labels": ["kind"]}, **tables)
    assert probe["classes"] == ["café", "tea"]


def test_replayed_sequences_keep_their_banks(tmp_path):
    bank = {"source": write_prompts(tmp_path, KINDS[:8])["prompts"], "max_tokens": 2}
    evals = {"temperature": 1.0, "banks": [bank | {"name": "a"}, bank | {"name": "b"}]}
    looplens(*study(tmp_path, "source", chat=RAW, evals=evals))
    tables = {"text": {"from": "source"}, "activations": RECORDED}
    [probe] = measure(tmp_path, "label_probes", label_probes={"labels": ["bank"]}, **tables)
    assert probe["classes"] == ["bank 0", "bank 1"]
