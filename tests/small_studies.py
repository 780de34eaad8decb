"""Small studies on tiny models, and the oracle's view of them."""

import json

import numpy as np
import oracle
from conftest import (
    looplens,
    read_json,
    read_lines,
)
from oracle import OURO_TINY
from safetensors.numpy import load_file
from scipy.special import log_softmax
from tokenizers import Tokenizer

EXPECTED = read_json(OURO_TINY / "expected.json")
TENSORS = load_file(OURO_TINY / "expected.safetensors")
TOKENIZER = Tokenizer.from_file(str(OURO_TINY / "tokenizer.json"))
OURO = {"id": str(OURO_TINY), "dtype": "f32"}
RAW = {"raw": True}
GOLDS = ["7", "120", "-3.5", "41"]
CASE = {"clean": "So 1 2 is", "corrupted": "So 7 2 is", "answer": "3", "foil": "9"}


def toml(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key} = {toml(each)}" for key, each in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(toml, value)) + "]"
    return json.dumps(value)


def study(folder, out="run", **tables):
    """Writes a study, on the tiny Ouro by default, and gives the command that runs it."""
    tables = {"name": "loops", "model": OURO} | tables
    (folder / "study.toml").write_text(
        "".join(f"{name} = {toml(table)}\n" for name, table in tables.items() if table is not None)
    )
    return ["run", folder / "study.toml", "--out", folder / out]


def results(run, stage):
    return read_json(run / "dynamics" / stage / "results.json")


def measure(folder, stage, **tables):
    looplens(*study(folder, **tables))
    return results(folder / "run", stage)


def write_lines(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path.name


def ids(text):
    return TOKENIZER.encode(text).ids


def values(estimates):
    """The values of nested lists of estimates."""
    return (
        estimates["value"] if isinstance(estimates, dict) else np.array([*map(values, estimates)])
    )


def close(actual, expected, tolerance=1e-3):
    assert np.shape(actual) == np.shape(expected)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance)


def unit(vectors):
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)


def write_llama(folder):
    config = {"model_type": "llama", "num_hidden_layers": 4, "num_key_value_heads": 2}
    return OURO | {"id": str(oracle.write_checkpoint(folder, config)), "replay": "1..3"}


def core(model):
    return [1, 2] if "replay" in model else [0, 1, 2]


def forward(model, tokens, **options):
    """The oracle's run of a study's model."""
    if "replay" in model:
        options |= {"replay": (1, 3), "step": model.get("replay_step", 1 / 4)}
    return oracle.forward(model["id"], tokens, **options)


def log_probability(logits, answer):
    """Per loop, of the answer that ends a text."""
    rows = log_softmax(logits[:, -len(answer) - 1 : -1], axis=-1)
    return rows[:, range(len(answer)), answer].sum(-1)


def sums(folder, max_tokens=6):
    questions = [{"question": f"What is {gold}?", "answer": gold} for gold in GOLDS]
    source = write_lines(folder / "sums.jsonl", questions)
    return {
        "temperature": 1.0,
        "banks": [{"name": "sums", "source": source, "max_tokens": max_tokens}],
    }


def excerpts(run, count):
    """Each reply's tokens, and the positions that predict its first few."""
    for reply in read_lines(run / "evals" / "replies.jsonl"):
        last = len(reply["prompt_ids"]) - 1
        yield reply["prompt_ids"] + reply["ids"], range(last, last + min(count, len(reply["ids"])))


def every_table(folder, **changes):
    """The tables of a small study that asks every question."""
    questions = [
        {"question": f"{n} and {n * n}?", "answer": n + n * n, "size": ["small", "big"][n > 5]}
        for n in range(12)
    ]
    bank = {"name": "sums", "source": write_lines(folder / "b.jsonl", questions), "max_tokens": 8}
    (folder / "labels.csv").write_text(
        "id,third\n" + "".join(f"{n},{'abc'[n % 3]}\n" for n in range(12))
    )
    np.save(folder / "push.npy", TENSORS["steer_vector"])
    edit = {"name": "push", "vector": "push.npy", "at": "resid.1", "alpha": 2, "random": 3}
    ablated = {key: text for key, text in CASE.items() if key != "corrupted"}
    cases = [CASE, CASE | {"corrupted": "So 5 2 is"}]
    return {
        "evals": {"temperature": 1.0, "banks": [bank]},
        "activations": {"sites": ["resid.1", "loop_out"]},
        "convergence": {"loops": 6, "sequences": 3, "tokens": 6},
        "exit_gate": {"sequences": 3},
        "attention": {"sequences": 3, "tokens": 6},
        "answer_lens": {"sequences": 3, "cuts": [0, 0.5, 1], "edits": [edit]},
        "patching": [
            {"name": "digits", "raw": True, "by": "position", "cases": cases},
            {"raw": True, "site": "attn_heads", "by": "head", "with": "mean", "cases": [ablated]},
            {"raw": True, "site": "mlp_out", "control": False, "cases": cases},
        ],
        "label_probes": {"labels": ["size", "third"], "file": "labels.csv", "l2": 0.1},
        "second_opinion": {"loops": [2]},
    } | changes
