"""A result never outlives what made it, and a run says truly what made it."""

import sys

from conftest import edit_json, lines, looplens, read_json, refusal
from small_studies import OURO, study, sums, write_lines


def stage(run, name):
    return next(each for each in read_json(run / "run.json")["stages"] if each["stage"] == name)


def test_another_interpreter_grades_again(tmp_path):
    source = write_lines(tmp_path / "b.jsonl", [{"question": "f?", "tests": ["assert f()"]}])
    evals = {"banks": [{"name": "code", "source": source, "max_tokens": 2}]}
    looplens(*study(tmp_path, evals=evals))
    other = study(tmp_path, evals=evals | {"python": {"program": sys.executable}})
    assert "evals: its settings changed" in looplens(*other).stderr
    assert "settings changed" not in looplens(*other).stderr


def test_other_stop_tokens_are_another_model(tiny, tmp_path):
    run = study(tmp_path, model=OURO | {"id": str(tiny)}, text={"prompt": "Hi"}, lens={})
    looplens(*run)
    (tiny / "generation_config.json").write_text('{"eos_token_id": 77}')
    assert "other stop tokens" in refusal(*run)


def test_a_run_names_the_devices_that_worked_on_it(tmp_path):
    manifest, tables = tmp_path / "run" / "run.json", {"text": {"prompt": "Hi"}, "lens": {}}
    looplens(*study(tmp_path, **tables))
    here = read_json(manifest)["device"]
    edit_json(manifest, device="a card", versions={"looplens": "0.0.1"})
    [idle] = lines(*study(tmp_path, **tables))
    assert (idle["manifest"]["device"], idle["manifest"]["versions"]) == (
        "a card",
        {"looplens": "0.0.1"},
    )
    looplens(*study(tmp_path, **tables, attention={}), "--set-up")
    assert read_json(manifest)["device"] == "a card"
    for more in {"attention": {}}, {"attention": {}, "exit_gate": {}}:
        looplens(*study(tmp_path, **tables, **more))
        assert read_json(manifest)["device"] == f"a card; then {here}"


def test_a_stage_s_time_includes_its_shards(tmp_path):
    run = study(tmp_path, evals=sums(tmp_path))
    for shard in "0/2", "1/2":
        looplens(*run, "--shard", shard)
    [log] = tmp_path.glob("run/parts/evals-*/seconds")
    log.write_text(log.read_text() + "1000\n")
    spent = sum(map(float, log.read_text().split()))
    looplens(*run)
    assert 1000 < spent <= read_json(tmp_path / "run/evals/summary.json")["seconds"]
    assert spent <= stage(tmp_path / "run", "evals")["seconds"] < 2000


def test_a_study_needs_a_name(tmp_path):
    run = study(tmp_path, name="", text={"prompt": "Hi"}, lens={})
    assert "`name` is empty" in refusal(*run[:2], cwd=tmp_path)
