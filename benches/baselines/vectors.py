"""Concepts in a model's tokens, and their steering vectors."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import normalize

from baselines.looped import Looped, batches

PAIRS_PER_PREFIX = 8


@dataclass
class Concept:
    """Of each two, the positive side is first. `words` are the head's rows for the two lists."""

    pairs: list[list[list[int]]]
    prompts: list[list[int]]
    words: list[Tensor]


@dataclass
class Vectors:
    """For each loop: the vector, its control with half the labels swapped, and the mean norm."""

    depth: int
    own: Tensor
    shuffled: Tensor
    norms: Tensor

    def at_mean_norm(self, directions: Tensor) -> Tensor:
        return self.norms * normalize(directions, dim=-1)

    def random(self, count: int) -> Tensor:
        return torch.randn(count, *self.own.shape)


def read_concept(
    model: Looped, file: dict[str, Any], pairs: int | None = None, prompts: int | None = None
) -> Concept:
    """Makes the texts that looplens makes of a concept's file, in the same order."""
    subjects = file.get("subjects", [])

    def fill(frames: list[str]) -> list[str]:
        unfilled = [frame for frame in frames if "{}" in frame]
        return [frame for frame in frames if frame not in unfilled] + [
            frame.replace("{}", subjects[(turn + index) % len(subjects)])
            for turn in range(len(subjects))
            for index, frame in enumerate(unfilled)
        ]

    lists = [
        {word: ids[0] for word in file[side] if len(ids := model.encode(f" {word}")) == 1}
        for side in ("positive", "negative")
    ]
    count = min(PAIRS_PER_PREFIX, *map(len, lists))
    texts = file.get("pairs", []) + [
        [f"{prefix} {list(words)[(index * count + pair) % len(words)]}" for words in lists]
        for index, prefix in enumerate(fill(file.get("frames", [])))
        for pair in range(count)
    ]
    return Concept(
        [[model.encode(text) for text in pair] for pair in texts[:pairs]],
        [model.encode(text) for text in fill(file["test_frames"])[:prompts]],
        [model.head[list(words.values())] for words in lists],
    )


def extract(model: Looped, concept: Concept, depth: int) -> Vectors:
    texts = [text for pair in concept.pairs for text in pair]
    states = torch.empty(len(texts), model.loops, model.head.shape[1])
    for members, ids in batches(texts):
        last = torch.arange(len(ids)), [len(texts[member]) - 1 for member in members]
        states[members] = torch.stack([h[last] for h in model.run(ids, [depth]).resid[depth]], 1)
    differences = states[0::2] - states[1::2]
    signs = 1 - 2 * (torch.randperm(len(differences)) % 2)
    shuffled = signs[:, None, None] * differences
    norms = states.norm(dim=-1).mean(0)[:, None]
    return Vectors(depth, differences.mean(0), shuffled.mean(0), norms)
