"""The answer lens, against the oracle."""

import numpy as np
import pytest
from conftest import (
    edit_json,
    looplens,
    read_json,
    read_lines,
)
from small_studies import (
    GOLDS,
    RAW,
    TENSORS,
    close,
    forward,
    ids,
    log_probability,
    measure,
    study,
    sums,
    values,
    write_lines,
)
from xxhash import xxh3_64_hexdigest

# Random weights never reason, so these replies are written for them: the
# reasoning, what follows it, and the number that the reply commits to. With none, it is cut off.
REPLIES = [
    ("Add 3 and 4 to get it.\n", "</think>It is 7", 7),
    ("Ten dozen are that many. ", "FINAL ANSWER: 12.25", 12.25),
    ("It goes on and on and", "", None),
    ("", "</think>Final answer: 1000", 1000),
]


def dictate(folder, changes, **tables):
    """Makes the run `source`, and gives each of its replies some other fields."""
    looplens(*study(folder, "source", **tables))
    path, manifest = folder / "source/evals/replies.jsonl", folder / "source/run.json"
    replies = [reply | own for reply, own in zip(read_lines(path), changes, strict=True)]
    write_lines(path, replies)
    files = read_json(manifest)["files"]
    [record] = [file for file in files if file["path"] == "evals/replies.jsonl"]
    record |= {"bytes": path.stat().st_size, "checksum": xxh3_64_hexdigest(path.read_bytes())}
    edit_json(manifest, files=files)
    return replies


def answer_scores(model, reply, thought, share, cue, answer, **options):
    kept = ids(thought)[: int(share * len(ids(thought)) + 0.5)]
    ending, start = ids(f"{cue} {answer}"), len(ids(cue))
    logits = forward(model, reply["prompt_ids"] + kept + ending, **options)["logits"]
    return log_probability(logits, ending[start:])


@pytest.mark.parametrize(
    "model, chat, closing",
    [
        ("Ouro", {"thinking": "on", "system": "Go"}, "\n</think>"),
        ("replayed", RAW, ""),
        ("Ouro", {"raw": True, "prefill": "<think>\n</think>\n"}, ""),
    ],
    ids=["open thought", "no thought", "closed thought"],
    indirect=["model"],
)
def test_the_answer_lens_matches_the_oracle(tmp_path, model, chat, closing):
    written = [
        {
            "ids": ids(a) + ids(b),
            "text": a + b,
            "answer": own or 5,
            "stop": "stop" if own else "length",
        }
        for a, b, own in REPLIES
    ]
    replies = dictate(tmp_path, written, chat=chat, evals=sums(tmp_path, 1))
    push = TENSORS["steer_vector"]
    np.save(tmp_path / "push.npy", push)
    edit = {"vector": "push.npy", "at": "resid.2@3", "alpha": 3, "random": 3}
    settings = {"cuts": [0, 0.5, 1], "edits": [edit, edit | {"name": "none", "alpha": 0}]}
    found = measure(
        tmp_path, "answer_lens", model=model, text={"from": "source"}, answer_lens=settings
    )
    assert (found["questions"], found["answered"]) == (4, 3)
    assert [cut["share"] for cut in found["cuts"]] == [0, 0.5, 1]

    def mean(share, answers, **options):
        scores = [
            answer_scores(model, reply, thought, share, f"{closing}\nFinal answer:", a, **options)
            for reply, (thought, *_), a in zip(replies, REPLIES, answers, strict=True)
            if a is not None
        ]
        return np.mean(scores, axis=0)

    for cut in found["cuts"]:
        gold, other = mean(cut["share"], GOLDS), mean(cut["share"], GOLDS[1:] + GOLDS[:1])
        close(values(cut["gold"]), gold, 3e-3)
        close(values(cut["other"]), other, 3e-3)
        close(values(cut["margin"]), gold - other, 3e-3)
        close(values(cut["own"]), mean(cut["share"], [own for *_, own in REPLIES]), 3e-3)
        pushed, idle = cut["edits"]
        edited = mean(cut["share"], GOLDS, pushes={(2, 2): 3 * push})
        close(values(pushed["change"]), edited[-1] - gold[-1], 3e-3)
        assert (pushed["edit"], idle["edit"]) == ("edit 1", "none")
        assert values(pushed["random"]) not in (0, values(pushed["change"]))
        close(values([idle["change"], idle["random"]]), [0, 0], 1e-4)
