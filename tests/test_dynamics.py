"""Convergence, the exit gate and attention, against the reference values and the oracle."""

import numpy as np
import pytest
from conftest import (
    lines,
    looplens,
    refusal,
)
from oracle import OURO_TINY
from scipy.special import entr, expit, log_softmax
from small_studies import (
    EXPECTED,
    OURO,
    RAW,
    TENSORS,
    close,
    core,
    excerpts,
    forward,
    ids,
    measure,
    results,
    study,
    sums,
    unit,
    values,
)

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
