"""A bf16 checkpoint of Ouro-1.4B's shape with random weights."""

import json
import math
import shutil
from pathlib import Path
from typing import Any

import numpy as np
from harness import OURO, TINY, ouro_shapes
from workload import INPUTS

CHECKPOINT = INPUTS / "ouro-shape" / "model.safetensors"
# A prime, so that no two rows of a matrix that repeats the block are equal.
BLOCK = 1_000_003


def random_weights() -> Path:
    if not CHECKPOINT.exists():
        write()
    return CHECKPOINT.parent


def bf16(values: Any) -> Any:
    """The top half of each f32."""
    return (np.asarray(values, "<f4").view("<u4") >> 16).astype("<u2")


def write() -> None:
    folder = CHECKPOINT.parent
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(OURO, indent=2))
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(TINY / name, folder / name)

    shapes = dict(sorted(ouro_shapes(OURO).items()))
    entries, end = {}, 0
    for name, shape in shapes.items():
        start, end = end, end + 2 * math.prod(shape)
        entries[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [start, end]}
    header = json.dumps(entries, separators=(",", ":")).encode()
    header += b" " * (-len(header) % 8)

    rng = np.random.default_rng(0)
    partial = CHECKPOINT.with_suffix(".partial")
    with partial.open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        for name, shape in shapes.items():
            # A block for each tensor: a head equal to the embeddings would repeat one token.
            scale = 1 if "embed_tokens" in name else 0.02
            block = np.ones(shape) if "norm" in name else rng.normal(0, scale, BLOCK)
            np.resize(bf16(block), shape).tofile(file)
    partial.rename(CHECKPOINT)
