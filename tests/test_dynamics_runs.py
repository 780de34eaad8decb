"""Runs with every table of dynamics: shards, exports and bad settings."""

import json
import subprocess
from urllib.parse import urlsplit
from urllib.request import Request, urlopen

import numpy as np
import pytest
from conftest import (
    command,
    looplens,
    refusal,
    serving,
)
from oracle import OURO_TINY
from small_studies import (
    TENSORS,
    every_table,
    results,
    study,
    sums,
    write_llama,
)
from test_runs import checksums


@pytest.fixture(scope="module")
def whole_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dynamics")
    asked = {"loops": [2], "models": [write_llama(folder / "llama")]}
    looplens(*study(folder, **every_table(folder, second_opinion=asked)))
    return folder / "run"


def test_opinions_are_served_beside_their_run(whole_run):
    with serving("serve", whole_run) as url:
        address = urlsplit(url)
        headers = {"Authorization": f"Bearer {address.query.removeprefix('token=')}"}

        def get(path):
            with urlopen(Request(f"http://{address.netloc}/api/{path}", headers=headers)) as answer:
                return json.load(answer)

        assert get("runs") == ["run", "run.2-loops", "run.llama", "run.unlooped"]
        assert get("runs/run.llama/dynamics/patching/results.json") == results(
            whole_run / "opinions" / "llama", "patching"
        )


def test_shards_join_into_the_results_of_one_process(whole_run, tmp_path):
    run = ["run", whole_run / "study.toml", "--out", tmp_path / "run"]
    for until in (["--until", "activations"], []):
        shards = [subprocess.Popen(command(*run, *until, "--shard", f"{i}/2")) for i in range(2)]
        assert [shard.wait() for shard in shards] == [0, 0]
        shared = {part.parent.name.split("-")[0] for part in tmp_path.glob("run/parts/*/*.part")}
        looplens(*run, *until)
    assert shared == {path.name for path in whole_run.glob("dynamics/*")} - {"second_opinion"}
    assert checksums(tmp_path / "run") == checksums(whole_run)


def test_an_export_keeps_the_results_and_no_local_path(whole_run, tmp_path):
    looplens("export", whole_run, "--out", tmp_path / "site")
    [copy] = [path.parent for path in (tmp_path / "site").rglob("dynamics")]
    files = list(whole_run.glob("dynamics/*/*"))
    assert len(files) == 7 + 3
    for file in files:
        assert (copy / file.relative_to(whole_run)).read_bytes() == file.read_bytes()
    for file in filter(lambda path: path.is_file(), (tmp_path / "site").rglob("*")):
        for local in (whole_run.parent, OURO_TINY.parent):
            assert str(local).encode() not in file.read_bytes(), file


TEXT = {"evals": None, "text": {"prompts": "sums.jsonl"}}
LLAMA = {"id": "llama", "replay": "1..3"}
EDIT = {"vector": "push.npy", "at": "resid.1", "random": 0}


def probes(*labels, **settings):
    return {"activations": {}, "label_probes": {"labels": list(labels), **settings}}


@pytest.mark.parametrize(
    "tables, words",
    [
        ({"convergence": {"tokens": 0}}, ["[convergence]", "token"]),
        ({"convergence": {"loops": 65}}, ["[convergence]", "64"]),
        ({"convergence": {"loop": 8}}, ["Did you mean `loops`"]),
        ({"convergence": {}, "model": {"id": "llama"}}, ["[convergence]", "replay"]),
        ({"convergence": {}, "evals": None}, ["[evals]", "[text]"]),
        ({"exit_gate": {"sequences": 0}}, ["[exit_gate]", "sequence"]),
        ({"exit_gate": {}, "model": LLAMA}, ["exit_gate", "Ouro"]),
        ({"attention": {"tokens": 0}}, ["[attention]", "token"]),
        ({"answer_lens": {"cuts": [50]}}, ["[answer_lens]", "cuts"]),
        ({"answer_lens": {"cuts": []}}, ["[answer_lens]", "cuts"]),
        ({"answer_lens": {"cue": " "}}, ["[answer_lens]", "cue"]),
        ({"answer_lens": {"cue": "7 " * 3000}, "model": LLAMA}, ["[answer_lens]", "cue"]),
        ({"answer_lens": {"edits": [{"vector": "lost.npy"}]}}, ["lost.npy"]),
        ({"answer_lens": {"edits": [EDIT | {"positions": "900..901"}]}}, ["900..901"]),
        ({"answer_lens": {}} | TEXT, ["[answer_lens]", "answers"]),
        ({"label_probes": {"labels": ["bank"]}}, ["[label_probes]", "[activations]"]),
        (probes(), ["[label_probes]", "label"]),
        (probes("colour"), ["`colour`", "bank, correct"]),
        (probes("bank"), ["`bank`", "from 2 to 32"]),
        (probes("correct") | TEXT, ["`correct`"]),
        (probes("correct", l2=0), ["l2"]),
        (probes("kind", file="lost.csv"), ["lost.csv"]),
        (probes("kind", file="strangers.csv"), ["strangers.csv", "none of the study's ids"]),
        (probes("kind", file="twice.csv"), ["twice.csv", "`0` was used before"]),
        ({"second_opinion": {"loops": [0]}}, ["`0-loops`"]),
        ({"second_opinion": {"models": [LLAMA | {"replay": "1..9"}]}}, ["`llama`", "1..9"]),
        ({"second_opinion": {"control": False}}, ["[second_opinion]"]),
    ],
    ids=lambda each: " ".join(each),
)
def test_a_bad_setting_is_refused_by_name_before_any_work(tmp_path, tables, words):
    write_llama(tmp_path / "llama")
    np.save(tmp_path / "push.npy", TENSORS["steer_vector"])
    (tmp_path / "strangers.csv").write_text("id,kind\nx,a\ny,b\n")
    (tmp_path / "twice.csv").write_text("id,kind\n0,a\n0,b\n")
    message = refusal(*study(tmp_path, **{"evals": sums(tmp_path)} | tables))
    assert all(word in message for word in words), message
    assert not (tmp_path / "run").exists()
