"""Recorded residuals, and a loop probe with its two controls at each depth."""

from collections import Counter
from typing import Any

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from baselines.looped import Looped, batches


def fit(x: Any, y: Any, l2: float) -> Any:
    # C weighs the summed cross-entropy against half the squared weights.
    probe = LogisticRegression(C=1 / (l2 * len(y)), max_iter=3000)
    return make_pipeline(StandardScaler(), probe).fit(x, y)


def record(model: Looped, texts: list[list[int]], depths: list[int]) -> dict[int, Any]:
    """For each depth, [token, loop, hidden] in f16."""
    states: dict[int, dict[int, Any]] = {depth: {} for depth in depths}
    for members, ids in batches(texts):
        for depth, loops in model.run(ids, depths).resid.items():
            for member, row in zip(members, torch.stack(loops, 2).half(), strict=True):
                states[depth][member] = row[: len(texts[member])]
    return {
        depth: torch.cat([rows[index] for index in range(len(texts))]).numpy()
        for depth, rows in states.items()
    }


def train(recorded: dict[int, Any], texts: list[list[int]], l2: float) -> dict[str, float]:
    """Test accuracies, without position 0 and the openings that sequences share."""
    openings = [tuple(text[: end + 1]) for text in texts for end in range(len(text))]
    counts = Counter(openings)
    kept = np.array([len(opening) > 1 and counts[opening] == 1 for opening in openings])
    held_out = np.repeat(np.arange(len(texts)) % 4 == 0, list(map(len, texts)))

    figures: dict[str, float] = {}
    for depth, states in recorded.items():
        _, loops, width = states.shape
        sides = [states[kept & side] for side in (~held_out, held_out)]
        x, x_test = (side.reshape(-1, width).astype(np.float32) for side in sides)
        y, y_test = (np.tile(np.arange(loops), len(side)) for side in sides)
        norms = [np.log(np.linalg.norm(rows, axis=1, keepdims=True)) for rows in (x, x_test)]
        shuffled = np.random.default_rng(0).permuted(y.reshape(-1, loops), axis=1).ravel()
        figures |= {
            f"resid.{depth}: probe accuracy": fit(x, y, l2).score(x_test, y_test),
            f"resid.{depth}: norm-only accuracy": fit(norms[0], y, l2).score(norms[1], y_test),
            f"resid.{depth}: shuffled accuracy": fit(x, shuffled, l2).score(x_test, y_test),
        }
    return figures
