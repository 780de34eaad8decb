"""Studies and their folders: contents, resuming, shards and refusals."""

import shutil
import subprocess
import time

import numpy as np
import oracle
import pytest
from conftest import (
    array,
    command,
    edit_json,
    lines,
    looplens,
    read_json,
    read_lines,
    refusal,
    write_study,
)
from oracle import OURO_TINY
from safetensors.numpy import load_file, save_file


def checksums(run):
    """Of every result but the one that holds a timing."""
    files = read_json(run / "run.json")["files"]
    return {
        file["path"]: file["checksum"] for file in files if file["path"] != "evals/summary.json"
    }


def written_at(run):
    return {path: (run / path).stat().st_mtime_ns for path in checksums(run)}


def test_the_manifest_lists_every_result(tiny_run):
    manifest = read_json(tiny_run / "run.json")
    on_disk = {str(f.relative_to(tiny_run)): f.stat().st_size for f in tiny_run.glob("*/*")}
    assert {file["path"]: file["bytes"] for file in manifest["files"]} == on_disk
    assert (manifest["format"], manifest["state"]) == (2, {"status": "finished"})


def test_activations_and_lens_replay_the_stored_ids(tiny_run):
    meta, agreements = np.load(tiny_run / "activations" / "meta.npz"), []
    for reply in read_lines(tiny_run / "evals" / "replies.jsonl"):
        ids, rows = reply["prompt_ids"] + reply["ids"], meta["seq_id"] == reply["seq_id"]
        assert meta["token_id"][rows].tolist() == ids and meta["role"][rows].sum() == len(
            reply["ids"]
        )
        expected = oracle.forward(OURO_TINY, ids)
        np.testing.assert_allclose(
            array(tiny_run, "resid.1")[rows], expected["resid"][:, 1].swapaxes(0, 1), atol=0.06
        )

        tokens = read_json(tiny_run / "lens" / f"sequence-{reply['seq_id']}.json")["tokens"]
        assert [token["id"] for token in tokens] == reply["ids"]
        for token in tokens:
            weights = np.exp(expected["logits"][:, token["pos"] - 1])
            assert [cell["p"] for cell in token["loops"]] == pytest.approx(
                weights[:, token["id"]] / weights.sum(1), abs=0.02
            )
            best = [cell["top"][0][0] for cell in token["loops"]]
            agreements.append(np.equal(best, best[-1]))
    summary = read_json(tiny_run / "lens" / "summary.json")["kinds"]
    assert [loop["agreement"]["value"] for loop in summary[0]["loops"]] == pytest.approx(
        np.mean(agreements, 0)
    )
    assert sum(kind["tokens"] for kind in summary[1:]) == summary[0]["tokens"] == len(agreements)


def test_the_saved_study_repeats_the_run(tiny_run, tmp_path):
    looplens("run", "study.toml", "--out", tmp_path / "again", cwd=tiny_run)
    assert checksums(tmp_path / "again") == checksums(tiny_run)


@pytest.mark.parametrize("stage", ["evals", "activations", "lens"])
def test_a_killed_run_resumes_to_the_same_files(tmp_path, stage):
    study = write_study(tmp_path, max_tokens=400)
    looplens("run", study, "--out", tmp_path / "whole")
    with subprocess.Popen(command("run", study, "--out", tmp_path / "run")) as run:
        while run.poll() is None and not any((tmp_path / "run").glob(f"parts/{stage}-*/*.part")):
            time.sleep(0.001)
        run.kill()
    assert read_json(tmp_path / "run" / "run.json")["state"]["status"] == "unfinished"
    looplens("run", study, "--out", tmp_path / "run")
    assert checksums(tmp_path / "run") == checksums(tmp_path / "whole")


def test_resuming_repeats_no_finished_unit(tmp_path):
    run = ["run", write_study(tmp_path), "--out", tmp_path / "run", "--shard"]
    looplens(*run, "0/2")
    finished = {part: part.stat().st_mtime_ns for part in (tmp_path / "run").glob("parts/*/*.part")}
    looplens(*run, "0/1")
    assert len(finished) == 3 * 6 and all(
        part.stat().st_mtime_ns == when for part, when in finished.items()
    )


def test_shards_join_into_the_run_of_one_process(tiny_run, tmp_path):
    run = ["run", write_study(tmp_path), "--out", tmp_path / "run"]
    shards = [subprocess.Popen(command(*run, "--shard", f"{index}/3")) for index in range(3)]
    assert [shard.wait() for shard in shards] == [0, 0, 0]
    parts = list((tmp_path / "run").glob("parts/*/*.part"))
    assert len(parts) == 3 * 12
    parts[0].write_bytes(parts[0].read_bytes()[1:])
    looplens(*run)
    assert checksums(tmp_path / "run") == checksums(tiny_run)


def test_units_made_from_other_replies_are_made_again(tiny_run, tmp_path):
    """Replies written again on another device may differ, though their settings do not."""
    run = ["run", write_study(tmp_path), "--out", tmp_path / "run"]
    looplens(*run, "--until", "evals")
    looplens(*run, "--until", "activations", "--shard", "0/2")
    [parts] = (tmp_path / "run" / "parts").iterdir()
    (parts / "input").write_text("0" * 16)
    shutil.copy(parts / "2.part", parts / "0.part")
    looplens(*run)
    assert checksums(tmp_path / "run") == checksums(tiny_run)


def test_a_change_redoes_only_what_depends_on_it_and_keeps_the_old(tiny_run, tmp_path):
    run = shutil.copytree(tiny_run, tmp_path / "run")
    before, old = written_at(run), (run / "probes" / "results.json").read_bytes()
    looplens("run", write_study(tmp_path, extra="l2 = 0.5"), "--out", run)
    changed = {path.split("/")[0] for path, when in written_at(run).items() if when != before[path]}
    assert changed == {"probes"} and read_json(run / "probes" / "results.json")[0]["l2"] == 0.5
    assert (run / "superseded" / "probes-1" / "results.json").read_bytes() == old


def test_a_damaged_result_is_made_again(tiny_run, tmp_path):
    run = shutil.copytree(tiny_run, tmp_path / "run")
    with (run / "activations" / "resid.0.npy").open("r+b") as file:
        file.seek(999)
        file.write(b"oops")
    assert (
        "resid.0.npy is missing or damaged"
        in looplens("run", write_study(tmp_path), "--out", run).stderr
    )
    assert np.array_equal(array(run, "resid.0"), array(tiny_run, "resid.0"))


def test_a_folder_is_never_taken_over(tiny_run, tmp_path):
    study, before = write_study(tmp_path), written_at(tiny_run)
    other = oracle.write_checkpoint(tmp_path / "other", {"model_type": "ouro"})
    assert "other weights" in refusal("run", study, "--model", other, "--out", tiny_run)
    assert "a run of `tiny`" in refusal("demo", "--model", OURO_TINY, "--out", tiny_run)
    assert "holds other files" in refusal("run", study, "--out", tmp_path)
    assert written_at(tiny_run) == before


def test_a_refused_change_leaves_the_run_as_it_was(tiny_run, tmp_path):
    run = shutil.copytree(tiny_run, tmp_path / "run")
    study = write_study(tmp_path, max_tokens=9000)
    study.write_text(study.read_text().replace("[activations]", "[activations]\ntier = 'D'"))
    (tmp_path / "bank.txt").write_text("Hi\n" * 9000)
    assert "of disk" in refusal("run", study, "--loops", 32, "--out", run)
    assert written_at(run) == written_at(tiny_run)


def test_replies_that_were_edited_are_not_replayed(tiny_run, tmp_path):
    replies = shutil.copytree(tiny_run, tmp_path / "run") / "evals" / "replies.jsonl"
    replies.write_text(replies.read_text().split("\n", 1)[1])
    assert "has changed" in refusal("lens", "--from", tmp_path / "run")


def test_a_newer_format_is_refused(tiny_run, tmp_path):
    edit_json(shutil.copytree(tiny_run, tmp_path / "run") / "run.json", format=99)
    assert "format 99" in refusal("serve", tmp_path / "run")


def test_a_misspelt_setting_gets_a_suggestion(tmp_path):
    message = refusal("run", write_study(tmp_path, extra="keep_prefx = true"))
    assert "line 13" in message and "Did you mean `keep_prefix`?" in message


def test_a_dry_run_of_the_printed_preset_writes_nothing(tmp_path):
    (tmp_path / "mine.toml").write_text(looplens("init").stdout)
    [needs] = lines("run", "mine.toml", "--model", OURO_TINY, "--dry-run", cwd=tmp_path)
    assert needs["sequences"] == 40 and needs["prompt"].endswith("<|im_start|>assistant\n")
    assert [file.name for file in tmp_path.iterdir()] == ["mine.toml"]


@pytest.mark.parametrize(
    "positions, expected",
    [("last-prompt", [6]), ("2..4", [2, 3]), (r"before:\d", [2, 5]), ("prompt", list(range(7)))],
)
def test_positions_limit_a_capture(tmp_path, positions, expected):
    ask = ["capture", "--model", OURO_TINY, "--raw", "--prompt", "Hi 1é2", "--sites", "k.1@3"]
    looplens(*ask, "--out", tmp_path / "all")
    looplens(*ask, "--out", tmp_path / "some", "--positions", positions)
    assert np.load(tmp_path / "some" / "activations" / "meta.npz")["pos"].tolist() == expected
    assert np.array_equal(
        array(tmp_path / "some", "k.1@3"), array(tmp_path / "all", "k.1@3")[expected]
    )


def test_capture_from_a_run_replays_its_ids(tiny_run, tmp_path):
    looplens(
        "capture",
        "--from",
        tiny_run,
        "--sites",
        "resid.1",
        "--positions",
        "reply",
        "--out",
        tmp_path,
    )
    is_reply = np.load(tiny_run / "activations" / "meta.npz")["role"] == 1
    assert np.array_equal(array(tmp_path, "resid.1"), array(tiny_run, "resid.1")[is_reply])


def test_a_value_past_f16_is_never_stored(tiny, tmp_path):
    weights = load_file(tiny / "model.safetensors")
    weights["model.embed_tokens.weight"] *= 2**20
    save_file(weights, tiny / "model.safetensors")
    message = refusal(
        "capture",
        "--model",
        tiny,
        "--prompt",
        "Hi",
        "--sites",
        "resid.0",
        "--out",
        tmp_path / "run",
    )
    assert (
        "resid.0@1 does not fit f16" in message and not (tmp_path / "run" / "activations").exists()
    )
