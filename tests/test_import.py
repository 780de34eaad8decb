"""Importing files in the original study's forms, made here from the tiny Ouro, and replaying them."""

import io
import json
import pickle
import sys
import types
import zipfile
from collections import OrderedDict
from unittest import mock

import numpy as np
import oracle
import pytest
from conftest import array, lines, looplens, read_json, read_lines, refusal
from oracle import OURO_TINY
from safetensors.numpy import load_file

PROBES = {
    "2": {
        "test_acc": 0.75,
        "train_acc": 0.9,
        "norm_only_test_acc": 0.5,
        "per_loop_recall": [1, 0.5],
        "confusion": [[4, 0], [2, 2]],
    }
}


def torch_file(tree):
    """What torch.save writes for nested dicts of f32 arrays, with their strides."""
    torch, utils, storages = types.ModuleType("torch"), types.ModuleType("torch._utils"), []
    torch.FloatStorage = type("FloatStorage", (), {"__module__": "torch"})
    utils._rebuild_tensor_v2 = type("_rebuild_tensor_v2", (), {"__module__": "torch._utils"})

    class Pickler(pickle.Pickler):
        def persistent_id(self, value):
            if isinstance(value, bytearray):
                storages.append(value)
                return (
                    "storage",
                    torch.FloatStorage,
                    str(len(storages) - 1),
                    "cpu",
                    len(value) // 4,
                )

        def reducer_override(self, value):
            if not isinstance(value, np.ndarray):
                return NotImplemented
            strides = tuple(stride // 4 for stride in value.strides)
            return utils._rebuild_tensor_v2, (
                bytearray(value.tobytes("A")),
                0,
                value.shape,
                strides,
                False,
                OrderedDict(),
            )

    with mock.patch.dict(sys.modules, {"torch": torch, "torch._utils": utils}):
        Pickler(pickled := io.BytesIO(), protocol=2).dump(tree)
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        for name, content in [
            ("data.pkl", pickled.getvalue()),
            ("version", "3\n"),
            *((f"data/{n}", bytes(s)) for n, s in enumerate(storages)),
        ]:
            archive.writestr(f"archive/{name}", content)
    return file.getvalue()


@pytest.fixture
def published(tmp_path, tiny_run):
    folder = tmp_path / "published"
    (folder / "probe").mkdir(parents=True)
    (folder / "caa").mkdir()
    meta, probe = (
        np.load(tiny_run / "activations" / "meta.npz"),
        load_file(tiny_run / "probes" / "resid.2.safetensors"),
    )
    np.savez(
        folder / "probe" / "meta.npz",
        **{name: meta[name] for name in ("seq_id", "pos", "token_id", "bank")},
    )
    states = [
        oracle.forward(OURO_TINY, meta["token_id"][meta["seq_id"] == n])["resid"][:, 2].swapaxes(
            0, 1
        )
        for n in range(12)
    ]
    np.save(folder / "probe" / "after2.npy", np.ascontiguousarray(np.concatenate(states), "f2"))
    (folder / "probe" / "loop_probes.pt").write_bytes(
        torch_file({2: probe | {"weight": np.asfortranarray(probe["weight"])}})
    )
    (folder / "caa" / "caa_sentiment_vectors.pt").write_bytes(
        torch_file({f"after2_L{t}": np.eye(64, dtype="f4")[t] for t in (1, 2)})
    )
    rows = [
        {"point": 2, "inject": "L1", "vector": kind, "alpha": 0.2, "p": p, "nll": 1.5}
        for kind, p in [("caa", 0.9), ("random", 0.6)]
    ]
    cell = {"top": 5, "top_str": "a", "p_actual": 0.25, "rank": 2, "gate": 0.5}
    for name, content in {
        "probe/probe_results.json": PROBES,
        "caa/caa_sentiment_v2.json": {
            "baseline_p": 0.5,
            "baseline_nll": 1.4,
            "resid_norms": {"after2_L2": 8.0},
            "results": rows,
        },
        "logit_lens_example.json": {
            "question": "Q",
            "tokens": [{"pos": 0, "actual": 7, "actual_str": "b", "loops": [cell] * 4}],
        },
        "gsm8k_results.jsonl": {
            "question": "Q",
            "pred": 3.0,
            "gold": 3.0,
            "correct": True,
            "truncated": False,
            "response": "3",
        },
    }.items():
        (folder / name).write_text(json.dumps(content))
    return folder


def test_every_part_is_converted(published, tiny_run, tmp_path):
    run = tmp_path / "run"
    [report] = lines("import", published, "--out", run)
    assert (
        report["probes"][0]["confusion"] == PROBES["2"]["confusion"]
        and report["evals"]["scores"][0]["correct"] == 1
    )
    assert [
        (p["inject"], p["p"]["value"], p["random"]) for p in report["steering"][0]["points"]
    ] == [(1, 0.9, [0.6])]
    assert report["lens"]["kinds"][0]["loops"][0]["probability"]["value"] == 0.25
    assert read_lines(run / "evals" / "replies.jsonl")[0]["text"] == "3"
    assert np.array_equal(array(run, "resid.2"), np.load(published / "probe" / "after2.npy"))
    ours, theirs = (
        load_file(folder / "probes" / "resid.2.safetensors") for folder in (run, tiny_run)
    )
    assert all(np.array_equal(ours[name], theirs[name]) for name in theirs)
    assert np.load(run / "vectors" / "sentiment" / "resid.2@2.npy")[2] == 1
    assert read_json(run / "vectors" / "sentiment" / "resid.2@2.json")["norm"] == 8


def test_the_steering_files_keep_their_meanings(tmp_path):
    def row(vector, p):
        return {"point": 12, "inject": "L1", "vector": vector, "mult": -2, "p": p}

    auc = {"token_auc": 0.6, "text_auc": 0.7}
    tests = ["held-out", "transfer -> animal-steered", "same sentiment: steer_neg vs prompt_neg"]
    sweep = [
        {"inject": "all", "alpha": 0.2, "kind": kind, "p": 0.5, "nll": nll}
        for kind, nll in [("caa", 2), ("random", 3)]
    ]
    decay = {"norm_mid": [1, 0.9], "along_caa_mid": [1, 0.4], "along_readout_end": [1.3, 1.4]}
    step = {"inject_loop": 1, "kind": "caa", "sign": 1, "loop": 2, "where": "end", "tokens": "all"}
    for name, content in {
        "caa_sentiment.json": {"results": [row("same-loop", 0.4), row("from L4", 0.3)]},
        "caa_concepts.json": [
            {"concept": "tense", "sweep": sweep, "decay": decay, "gen": {"0": "a"}}
        ],
        "caa_perturbation_decay.json": [
            step | {"rel_norm": 0.8, "rel_proj": 0.2},
            step | {"tokens": "last", "rel_norm": 0.7, "rel_proj": 0.1},
        ],
        "steer_detect_results.json": {
            "E1": {"mid4": dict.fromkeys(tests, auc)},
            "per_condition_means": {"nll": {"steer_pos": 1.5}},
        },
        "steer_detect_texts.json": {"natural|0": "a", "steer_animal|3": "b"},
        "mbpp_results.jsonl": {
            "task_id": 11,
            "prompt": "P",
            "passed": False,
            "had_code_block": False,
            "response": "R",
        },
    }.items():
        (tmp_path / name).write_text(json.dumps(content))
    [report] = lines("import", tmp_path, "--out", tmp_path / "run")

    def values(steps, key):
        return [step[key] and step[key]["value"] for step in steps]

    sentiment, tense = report["steering"]
    assert values(sentiment["points"], "p") == [0.4]
    assert [(c["from"], c["inject"], c["p"]["value"]) for c in sentiment["crossings"]] == [
        (4, 1, 0.3)
    ]
    assert values(sentiment["decay"][0]["steps"], "norm") == [0.8]
    assert [(point["nll"], point["random_nll"]) for point in tense["points"]] == [(2, 3)]
    assert values(tense["decay"][0]["steps"], "norm") == [1, None, 0.9, None]
    assert values(tense["decay"][0]["steps"], "along_concept") == [1, 1.3, 0.4, 1.4]

    detection = report["detection"]
    assert [test["tested_on"] for test in detection["tests"]] == ["sentiment", "category"]
    assert [(c["reader"], c["steered"], c["unsteered"]) for c in detection["contrasts"]] == [
        ("resid.12@4", "-sentiment", "asked negative")
    ]
    assert detection["surprise"] == [["+sentiment", {"value": 1.5, "interval": None}]]
    assert [text["steered"] for text in detection["samples"]] == [None, "category"]
    assert read_lines(tmp_path / "run/evals/replies.jsonl")[0]["verdict"] == "no_code"
    assert "unknown" in looplens("import", tmp_path, "--out", tmp_path / "again").stdout


@pytest.mark.parametrize("where", [np.s_[:, 3], np.s_[::20]], ids=["one loop", "a few tokens"])
def test_a_replay_finds_a_fault_in_part_of_an_array(published, tmp_path, where):
    states = np.load(published / "probe" / "after2.npy")
    states[where] *= -1
    np.save(published / "probe" / "after2.npy", states)
    looplens("import", published, "--out", tmp_path / "run")
    check = ["check", "--against", tmp_path / "run", "--model", OURO_TINY]
    assert "resid.2 differs" in looplens(*check, status=1).stderr


def test_a_replay_proves_the_right_model_and_refuses_another(published, tmp_path):
    looplens("import", published, "--out", tmp_path / "run")
    check = ["check", "--against", tmp_path / "run", "--model"]
    [site] = lines(*check, OURO_TINY)[0]["sites"]
    assert site["median"] < 2e-3 and site["probe_accuracy"][0] == pytest.approx(
        site["probe_accuracy"][1], abs=0.01
    )
    other = oracle.write_checkpoint(tmp_path / "other", {"model_type": "ouro"})
    assert "resid.2 differs" in looplens(*check, other, status=1).stderr


def test_a_part_comes_from_the_hub(hub, tmp_path):
    hub.files |= {
        "/datasets/lab/study/summary.json": b"{}",
        "/datasets/lab/study/probe/probe_results.json": json.dumps(PROBES).encode(),
    }
    [report] = lines("import", "lab/study", "--out", tmp_path / "run", env=hub.env)
    assert [stage["stage"] for stage in report["manifest"]["stages"]] == ["probes"]


def test_a_pickle_is_never_executed(published, tmp_path):
    class Touch:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    (published / "probe" / "loop_probes.pt").write_bytes(torch_file(Touch()))
    assert "loop_probes.pt" in refusal("import", published, "--out", tmp_path / "run")
    assert sorted(file.name for file in tmp_path.iterdir()) == ["published"]


def test_a_folder_with_nothing_to_import_or_a_used_out_is_refused(published, tmp_path):
    assert "holds none of" in refusal("import", OURO_TINY, "--out", tmp_path / "run")
    assert "is not empty" in refusal("import", published, "--out", published)
