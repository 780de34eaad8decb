"""The loop probe in scikit-learn."""

from time import perf_counter
from typing import Any

import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from sklearn.preprocessing import StandardScaler


def main(array: str, meta: str, l2: float) -> dict[str, Any]:
    """The time covers loading, standardising, fitting and testing."""

    def split(tokens: Any) -> tuple[Any, Any]:
        states = np.load(array, mmap_mode="r")[tokens].astype(np.float32)
        count, loops, width = states.shape
        return states.reshape(-1, width), np.tile(np.arange(loops), count)

    start = perf_counter()
    held_out = np.load(meta)["seq_id"] % 4 == 0
    scaler = StandardScaler(copy=False)
    x, y = split(~held_out)
    x = scaler.fit_transform(x)
    # C weighs the summed cross-entropy against half the squared weights.
    probe = LogisticRegression(C=1 / (l2 * len(y)), max_iter=1000).fit(x, y)
    x_test, y_test = split(held_out)
    accuracy = probe.score(scaler.transform(x_test), y_test)
    seconds = perf_counter() - start
    return {
        "seconds": seconds,
        "test_accuracy": accuracy,
        "objective": float(log_loss(y, probe.predict_proba(x)) + l2 / 2 * np.sum(probe.coef_**2)),
        "iterations": int(probe.n_iter_[0]),
    }
