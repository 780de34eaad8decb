"""Activations whose loops a probe can nearly tell apart."""

from pathlib import Path

import numpy as np

SEQUENCES = 40


def write_activations(array: Path, meta: Path, shape: tuple[int, int, int]) -> None:
    """Features share factors of falling strength, and each loop's mean moves a little."""
    array.parent.mkdir(parents=True, exist_ok=True)
    tokens, loops, width = shape
    factors = 32
    rng = np.random.default_rng(0)
    mixing = rng.normal(size=(factors, width)) / np.arange(2, factors + 2)[:, None]
    means = rng.normal(0, 0.1, (loops, factors)) @ mixing + rng.normal(0, 0.03, (loops, width))
    offset, scale = rng.normal(size=width), rng.lognormal(0, 0.5, width)

    seq_id = np.arange(tokens) * SEQUENCES // tokens
    states = np.lib.format.open_memmap(array, "w+", np.float16, shape)
    for sequence, length in enumerate(np.bincount(seq_id)):
        shared = rng.normal(size=(length * loops, factors)) @ mixing
        noise = (shared + rng.normal(size=shared.shape)).reshape(length, loops, width)
        states[seq_id == sequence] = (means + noise + offset) * scale
    states.flush()
    np.savez(meta, seq_id=seq_id)  # Last, since it marks the array as complete.
