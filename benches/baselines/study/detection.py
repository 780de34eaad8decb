"""Steering detection: writes texts, reads them unsteered, and probes for which were steered."""

from collections import Counter
from typing import Any

import numpy as np
import torch
from sklearn.metrics import roc_auc_score
from torch import Tensor
from torch.nn.functional import cross_entropy, linear
from workload import topics

from baselines.generation import generate
from baselines.looped import Looped, batches
from baselines.study.probes import fit
from baselines.vectors import Vectors

# A run does not keep its detection prompts, so these are the words that looplens makes them from.
FRAMES = [
    "Write a few sentences about {}.",
    "Describe {} in a short paragraph.",
    "Tell a very short story set around {}.",
]
TONES = {
    "asked negative": " Use a gloomy, negative tone.",
    "asked positive": " Use a cheerful, positive tone.",
}
VOCABULARY = 1024

Texts = list[dict[str, Any]]


def prompts_of(model: Looped, texts: Texts, tones: dict[str, str]) -> list[list[int]]:
    subjects, chats = topics(), []
    for text in texts:
        turn, topic = divmod(text["prompt"], len(subjects))
        question = FRAMES[(turn + text["prompt"]) % len(FRAMES)].format(subjects[topic])
        chats.append([{"role": "user", "content": question + tones.get(text["condition"], "")}])
    return list(model.tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"])


def write(
    model: Looped, texts: Texts, vectors: dict[str, Vectors], settings: dict[str, Any]
) -> None:
    first = next(iter(vectors.values()))
    pushes = torch.zeros(len(texts), *first.own.shape)
    for push, text in zip(pushes, texts, strict=True):
        if text["steered"]:
            concept, sign = vectors[text["steered"]], -1 if text["condition"][0] == "-" else 1
            push[-1] = sign * settings["alpha"] * concept.at_mean_norm(concept.own)[-1]
    # A text that is shorter than the cap had a stop token too.
    lengths = [min(len(text["ids"]) + 1, settings["max_tokens"]) for text in texts]
    sampling = settings["temperature"], settings["top_p"]
    generate(model, prompts_of(model, texts, TONES), lengths, *sampling, {first.depth: pushes})


def read(model: Looped, texts: Texts, depth: int) -> tuple[Tensor, Tensor]:
    """After the plain prompt: the states of [token, site, hidden], and each token's surprise."""
    prompts = prompts_of(model, texts, {})
    whole = [prompt + text["ids"] for prompt, text in zip(prompts, texts, strict=True)]
    states, finals = {}, {}
    for members, ids in batches(whole):
        trace = model.run(ids, [depth])
        sites = torch.stack([*trace.resid[depth], trace.loop_out[-1]], 2)
        final = model.coda(trace.loop_out[-1])
        for row, member in enumerate(members):
            start, end = len(prompts[member]), len(whole[member])
            states[member], finals[member] = sites[row, start:end], final[row, start - 1 : end - 1]
    state, final = (torch.cat([rows[i] for i in range(len(texts))]) for rows in (states, finals))
    actual = torch.tensor([token for text in texts for token in text["ids"]])
    losses = [
        cross_entropy(linear(rows, model.head), tokens, reduction="none")
        for rows, tokens in zip(final.split(160), actual.split(160), strict=True)
    ]
    return state, torch.cat(losses)


def bag_of_words(texts: Texts) -> Any:
    counts = Counter(token for text in texts if text["prompt"] % 4 for token in text["ids"])
    known = [token for token, _ in counts.most_common(VOCABULARY)]
    tokens = np.concatenate([text["ids"] for text in texts])
    return (tokens[:, None] == known).astype(np.float32)


def aucs(readers: dict[str, Any], texts: Texts, l2: float) -> dict[str, float]:
    """Trains on each concept and tests on each; then trains on all but the tested one."""
    lengths = np.array([len(text["ids"]) for text in texts])
    owner = np.repeat(np.arange(len(texts)), lengths)
    steered = np.array([text["steered"] or "" for text in texts])
    held_out = np.array([text["prompt"] % 4 == 0 for text in texts])
    concepts = list(dict.fromkeys(steered[steered != ""]))
    trials = [(concept, [concept], concepts) for concept in concepts]
    if len(concepts) > 2:
        trials += [("the rest", [c for c in concepts if c != out], [out]) for out in concepts]

    figures, y = {}, steered != ""
    for reader, x in readers.items():
        for label, trained, tested in trials:
            train = (~held_out & np.isin(steered, ["", *trained]))[owner]
            probe, scores = fit(x[train], y[owner][train], l2), np.zeros(len(x))
            scores[held_out[owner]] = probe.predict_proba(x[held_out[owner]])[:, 1]
            means = np.bincount(owner, scores) / lengths
            for concept in tested:
                test = held_out & np.isin(steered, ["", concept])
                tokens, name = test[owner], f"{reader}, {label} to {concept}"
                figures[f"{name}: text AUC"] = roc_auc_score(y[test], means[test])
                figures[f"{name}: token AUC"] = roc_auc_score(y[owner][tokens], scores[tokens])
    return figures


def detect(
    model: Looped, texts: Texts, vectors: dict[str, Vectors], settings: dict[str, Any]
) -> dict[str, float]:
    write(model, texts, vectors, settings)
    texts, depth = [text for text in texts if text["ids"]], next(iter(vectors.values())).depth
    states, surprise = read(model, texts, depth)

    readers = {f"loop_out@{model.loops}": states[:, -1], "surprise": surprise[:, None]}
    pushed = torch.stack([vectors[name].own for name in {t["steered"] for t in texts} - {None}], 2)
    for loop in range(model.loops):
        site, rows = f"resid.{depth}@{loop + 1}", states[:, loop]
        basis = torch.linalg.qr(pushed[loop]).Q
        readers |= {site: rows, f"{site} projected out": rows - rows @ basis @ basis.T}
    arrays = {name: rows.numpy() for name, rows in readers.items()}
    return aucs(arrays | {"bag of words": bag_of_words(texts)}, texts, settings["l2"])
