"""The same study on other models and loop counts."""

import shutil

import numpy as np
import oracle
import pytest
from conftest import (
    looplens,
    read_json,
)
from small_studies import (
    CASE,
    OURO,
    TENSORS,
    close,
    ids,
    measure,
    results,
    study,
    sums,
    values,
    write_llama,
)
from test_runs import checksums, written_at
from test_steering import CONCEPT


def figures(run):
    stages = read_json(run / "run.json")["stages"]
    return {name: value for stage in stages for name, value in stage["figures"].items()}


def test_a_second_opinion_is_the_same_study_run_alone(tmp_path):
    llama = write_llama(tmp_path / "models" / "llama")
    tables = {
        "evals": sums(tmp_path),
        "convergence": {"loops": 5},
        "exit_gate": {},
        "patching": [{"raw": True, "cases": [CASE]}],
    }
    asked = {"loops": [2], "models": [llama]}
    own, *others = measure(tmp_path, "second_opinion", second_opinion=asked, **tables)
    assert own["figures"] == figures(tmp_path / "run")
    alone = {
        "2-loops": {"model": OURO | {"loops": 2}},
        "llama": {"model": llama, "exit_gate": None},
        "unlooped": {"model": OURO | {"loops": 1}, "convergence": None},
    }
    assert [opinion["name"] for opinion in others] == list(alone)
    for opinion, (name, changes) in zip(others, alone.items(), strict=True):
        looplens(*study(tmp_path, name, **tables | changes))
        assert checksums(tmp_path / "run" / "opinions" / name) == checksums(tmp_path / name)
        assert opinion["figures"] == figures(tmp_path / name)


def test_the_control_of_a_replayed_model_is_the_checkpoint_as_it_is(tmp_path):
    llama = write_llama(tmp_path / "llama")
    patching = [{"raw": True, "cases": [CASE]}]
    looplens(
        *study(tmp_path, model=llama | {"replay_step": 0.3}, patching=patching, second_opinion={})
    )
    [found] = results(tmp_path / "run" / "opinions" / "unlooped", "patching")
    logits = oracle.forward(llama["id"], ids(CASE["clean"]))["logits"][-1, -1]
    close(values(found["clean"]), logits[ids("3")[0]] - logits[ids("9")[0]])


@pytest.mark.parametrize("table", ["answer_lens", "evals", "activations", "patching"])
def test_the_control_leaves_out_what_needs_a_later_loop(tmp_path, table):
    np.save(tmp_path / "push.npy", TENSORS["steer_vector"])
    edits = {"edits": [{"vector": "push.npy", "at": "resid.2@4", "random": 1}]}
    evals, case = sums(tmp_path, 2), {"clean": "So 1", "answer": "2"}
    tables = {
        "answer_lens": {"evals": evals, "answer_lens": edits | {"cuts": [1]}},
        "evals": {"evals": evals | edits},
        "activations": {"evals": evals, "activations": {"sites": ["resid.1", "loop_out@4"]}},
        "patching": {"patching": [{"raw": True, "from_loop": 2, "cases": [case]}]},
    }[table]
    looplens(*study(tmp_path, second_opinion={"loops": [5]}, **tables))
    assert "5-loops" in [each["name"] for each in results(tmp_path / "run", "second_opinion")]


def test_opinions_resume_and_follow_their_settings(tmp_path):
    def run(tokens, loops):
        tables = {"text": {"prompt": "How many are left?"}, "attention": {"tokens": tokens}}
        found = measure(tmp_path, "second_opinion", second_opinion={"loops": loops}, **tables)
        return {opinion["name"]: opinion["figures"] for opinion in found}

    first, two = run(4, [2]), tmp_path / "run" / "opinions" / "2-loops"
    before = written_at(two), written_at(tmp_path / "run")
    assert run(4, [2]) == first and (written_at(two), written_at(tmp_path / "run")) == before

    more = run(4, [2, 3])
    assert list(more) == ["this run", "2-loops", "3-loops", "unlooped"]
    assert written_at(two) == before[0] and more["2-loops"] == first["2-loops"]

    changed = run(6, [2, 3])
    assert results(two, "attention")["extent"]["tokens"] == 6
    assert changed["2-loops"] == figures(two) != first["2-loops"]

    (two.parent / "notes").touch()
    run(4, [2])
    assert sorted(path.name for path in two.parent.iterdir()) == ["2-loops", "notes", "unlooped"]
    assert (
        results(tmp_path / "run/superseded/opinion-3-loops-1", "attention")["extent"]["tokens"] == 6
    )


def test_the_last_loop_s_figures_line_up_and_a_missing_depth_is_left_out(tmp_path):
    (tmp_path / "big.toml").write_text(CONCEPT)
    shallow = oracle.write_checkpoint(
        tmp_path / "one", {"model_type": "ouro", "num_hidden_layers": 1}
    )
    own, shallow, unlooped = measure(
        tmp_path,
        "second_opinion",
        text={"prompt": "How many are left?"},
        lens={},
        steering={
            "depths": [2],
            "alphas": [-0.2, 0.2],
            "random": 1,
            "concepts": [{"source": "big.toml"}],
        },
        detection={"prompts": 4, "max_tokens": 4, "pushes": ["+big"]},
        second_opinion={"models": [{"id": str(shallow)}]},
    )
    for opinion, last in (own["figures"], 4), (unlooped["figures"], 1):
        assert opinion["last loop: lens accuracy"] == opinion[f"loop {last}: lens accuracy"]
        effect, auc = "big at resid.2, {}: steering effect", "{}, big to big: text AUC"
        assert opinion[effect.format("last loop")] == opinion[effect.format(f"loop {last}")]
        assert opinion[auc.format("last loop")] == opinion[auc.format(f"resid.2@{last}")]
    assert shallow["figures"] and not any("big" in name for name in shallow["figures"])


def test_a_lost_opinion_is_made_again(tmp_path):
    run = study(tmp_path, text={"prompt": "Hi"}, attention={}, second_opinion={})
    looplens(*run)
    before = checksums(tmp_path / "run" / "opinions" / "unlooped")
    shutil.rmtree(tmp_path / "run" / "opinions")
    looplens(*run)
    assert checksums(tmp_path / "run" / "opinions" / "unlooped") == before
