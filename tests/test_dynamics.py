"""What happens between loops, against the reference values, the oracle and scikit-learn."""

import json
import shutil
import subprocess
from urllib.parse import urlsplit
from urllib.request import Request, urlopen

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
    serving,
)
from oracle import OURO_TINY
from safetensors.numpy import load_file
from scipy.special import entr, expit, log_softmax
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from test_runs import checksums, written_at
from tokenizers import Tokenizer
from xxhash import xxh3_64_hexdigest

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


@pytest.fixture(params=["Ouro", "replayed"])
def model(request, tmp_path):
    return OURO if request.param == "Ouro" else write_llama(tmp_path / "llama")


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


# The reference values. A text's position 0 is never read.


@pytest.fixture(scope="module")
def reference_run(tmp_path_factory):
    folder, whole = tmp_path_factory.mktemp("reference"), {"tokens": 64}
    more = whole | {"loops": EXPECTED["more_loops"]}
    text = {"prompt": EXPECTED["text"]}
    looplens(
        *study(folder, chat=RAW, text=text, exit_gate=whole, attention=whole, convergence=more)
    )
    return folder / "run"


def test_the_exit_gate_is_the_reference_s(reference_run):
    gate = results(reference_run, "exit_gate")
    for key in ("gate_prob", "exit_pdf"):
        close([token[key] for token in gate["texts"][0]], TENSORS[key].T[1:])
    close(values(gate["distribution"]), TENSORS["exit_pdf"][:, 1:].mean(1))

    [half] = [each for each in gate["thresholds"] if each["threshold"] == 0.5]
    exits, best = np.array(EXPECTED["exit_loop_index"]), np.array(EXPECTED["loop_argmax"])
    shares = np.cumsum([token["exit_pdf"] for token in gate["texts"][0]], axis=1)
    assert (shares >= 0.5).argmax(1).tolist() == exits[1:].tolist()
    close(values(half["mean_loops"]), 1 + exits[1:].mean(), 1e-9)
    agrees = TENSORS["logits_threshold"].argmax(1) == best[-1]
    close(values(half["agreement"]), agrees[1:].mean(), 1e-9)
    scores = log_softmax(TENSORS["logits_threshold"], axis=1)
    close(values(half["nll"]), -scores[range(1, 40), EXPECTED["ids"][2:]].mean())


def test_an_exit_threshold_writes_the_reference_s_text():
    greedy = ["generate", "--model", OURO_TINY, "--dtype", "f32", "--raw", "--max-tokens", 32]
    greedy += ["--prompt", EXPECTED["text"], "--exit-threshold"]
    assert lines(*greedy, 0.5)[0]["ids"] == EXPECTED["greedy_threshold"]
    assert lines(*greedy, 1)[0]["ids"] == EXPECTED["greedy"]
    assert "threshold" in refusal(*greedy, 1.5)


def test_attention_patterns_are_the_reference_s(reference_run):
    site = EXPECTED["site"]
    path = reference_run / "dynamics" / "attention" / f"attn_probs.{site['layer_index']}.npy"
    close(np.load(path)[site["loop_index"]], TENSORS["site.attn_probs"][:, 1:])


def test_convergence_goes_on_as_the_reference_does_with_more_loops(reference_run):
    # The reference has loops 1 to 4 and 6. Only the loop between is the oracle's.
    fifth = forward(OURO, EXPECTED["ids"], loops=5)["logits"][-1]
    logits = np.array([*TENSORS["loop_logits"], fifth, TENSORS["logits_more_loops"]])
    steps = results(reference_run, "convergence")["steps"]
    close(values([step["kl"] for step in steps]), divergences(logits[:, 1:]).mean(1))


# The oracle.


def divergences(logits):
    scores = log_softmax(logits, axis=-1)
    return (np.exp(scores[1:]) * (scores[1:] - scores[:-1])).sum(-1)


def test_convergence_matches_the_oracle(tmp_path, model):
    settings = {"loops": 7, "tokens": 4}
    found = measure(
        tmp_path, "convergence", model=model, evals=sums(tmp_path), convergence=settings
    )
    states, others, logits, passes, other_passes = [], [], [], [], []
    for tokens, positions in excerpts(tmp_path / "run", 4):
        run, far = forward(model, tokens, loops=7), np.roll(positions, -(len(positions) // 2))
        after_layers = unit(np.concatenate(run["resid"][:4, 1:]))
        states.append(run["loop_out"][:, positions])
        others.append(run["loop_out"][:, far])
        logits.append(run["logits"][:, positions])
        passes.append(after_layers[:, positions])
        other_passes.append(after_layers[:, far])
    states, others, logits, passes, other_passes = (
        np.concatenate(each, axis=1) for each in (states, others, logits, passes, other_passes)
    )

    assert found["extent"] == {"sequences": 4, "tokens": states.shape[1]}
    norms = np.linalg.norm(states, axis=-1)
    for key, expected in {
        "size": np.linalg.norm(np.diff(states, axis=0), axis=-1) / norms[:-1],
        "cosine": (unit(states[1:]) * unit(states[:-1])).sum(-1),
        "other_cosine": (unit(states[1:]) * unit(others[:-1])).sum(-1),
        "kl": divergences(logits),
    }.items():
        close(values([step[key] for step in found["steps"]]), expected.mean(1))
    assert found["passes"] == [f"resid.{k + 1}@{t}" for t in range(1, 5) for k in core(model)]
    close(found["similarity"], np.einsum("atd,btd->ab", passes, passes) / passes.shape[1])
    close(found["between_tokens"], (passes * other_passes).sum(-1).mean())


def test_a_token_s_path_is_its_principal_components(tmp_path, model):
    text, settings = EXPECTED["text"], {"tokens": 40}
    tables = {"model": model, "chat": RAW, "text": {"prompt": text}, "convergence": settings}
    paths = measure(tmp_path, "convergence", **tables)["paths"]
    assert "".join(path["token"] for path in paths) == text.removeprefix("<|im_start|>")
    states = forward(model, ids(text), loops=16)["loop_out"][:, 1:].swapaxes(0, 1)
    for path, own in zip(paths, states, strict=True):
        left, spreads, _ = np.linalg.svd(own - own.mean(0), full_matrices=False)
        expected, points = (left * spreads)[:, :2], np.array(path["points"])
        close(points * np.sign((points * expected).sum(0)), expected, 0.01 * spreads[0])


def test_every_threshold_and_its_control_match_the_oracle(tmp_path):
    found = measure(tmp_path, "exit_gate", evals=sums(tmp_path), exit_gate={"tokens": 5})
    gates, agrees, losses = [], [], []
    for tokens, positions in excerpts(tmp_path / "run", 5):
        run = forward(OURO, tokens)
        for position in positions:
            logits = run["logits"][:, position]
            gates.append([run["sites"][f"exit_gate@{t}"][position, 0] for t in (1, 2, 3)])
            agrees.append(logits.argmax(1) == logits[-1].argmax())
            losses.append(-log_softmax(logits, axis=1)[:, tokens[position + 1]])
    gone = 1 - np.cumprod(1 - expit(gates), axis=1)

    close([each["threshold"] for each in found["thresholds"]], np.linspace(0, 1, 21))
    for each in found["thresholds"]:
        exits = (gone < each["threshold"]).sum(1)
        close(values(each["mean_loops"]), 1 + exits.mean())
        for key, by_loop in (("agreement", agrees), ("nll", losses)):
            # Every token with every token's exit: its own are on the diagonal.
            dealt = np.array(by_loop, float)[:, exits]
            close(values(each[key]), dealt.diagonal().mean())
            close(each[f"random_{key}"], dealt.mean())


def test_attention_matches_the_oracle(tmp_path, model):
    found = measure(
        tmp_path, "attention", model=model, evals=sums(tmp_path), attention={"tokens": 4}
    )
    rows = []
    for tokens, positions in excerpts(tmp_path / "run", 4):
        sites = forward(model, tokens)["sites"]
        weights = np.array(
            [[sites[f"attn_probs.{k}@{t}"] for k in core(model)] for t in range(1, 5)]
        )
        for index, layer in enumerate(core(model) if not rows else []):
            stored = np.load(tmp_path / "run/dynamics/attention" / f"attn_probs.{layer}.npy")
            close(stored, weights[:, index][:, :, positions, : positions.stop])
        rows.extend(weights[..., position, :] for position in positions)

    change = np.mean([abs(row[1:] - row[:-1]).sum(-1) / 2 for row in rows], axis=0)
    other = np.mean([abs(row[1:] - np.roll(row[:-1], -1, 2)).sum(-1) / 2 for row in rows], axis=0)
    assert found["layers"] == core(model)
    close(found["entropy"], np.mean([entr(row).sum(-1) for row in rows], axis=0))
    close(found["sink"], np.mean([row[..., 0] for row in rows], axis=0))
    close(found["change"], change)
    close(values(found["mean_change"]), change.mean((1, 2)))
    close(values(found["other_head"]), other.mean((1, 2)))


# The answer lens. Random weights never reason, so these replies are written for them: the
# reasoning, what follows it, and the number that the reply commits to.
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
    written = [{"ids": ids(a) + ids(b), "text": a + b, "answer": own} for a, b, own in REPLIES]
    replies = dictate(tmp_path, written, chat=chat, evals=sums(tmp_path, 1))
    push = TENSORS["steer_vector"]
    np.save(tmp_path / "push.npy", push)
    edit = {"vector": "push.npy", "at": "resid.2@3", "alpha": 3, "random": 3}
    settings = {"cuts": [0, 0.5, 1], "edits": [edit, edit | {"name": "none", "alpha": 0}]}
    found = measure(
        tmp_path, "answer_lens", model=model, text={"from": "source"}, answer_lens=settings
    )
    assert found["questions"] == 4 and [cut["share"] for cut in found["cuts"]] == [0, 0.5, 1]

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


# Probes for labels.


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


# A second opinion.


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


def test_a_lost_opinion_is_made_again(tmp_path):
    run = study(tmp_path, text={"prompt": "Hi"}, attention={}, second_opinion={})
    looplens(*run)
    before = checksums(tmp_path / "run" / "opinions" / "unlooped")
    shutil.rmtree(tmp_path / "run" / "opinions")
    looplens(*run)
    assert checksums(tmp_path / "run" / "opinions" / "unlooped") == before


# A whole run.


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
