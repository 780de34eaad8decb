"""A Llama in f32 whose core is replayed, made of transformers' layers."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from torch.nn.utils.rnn import pad_sequence
from transformers import AttentionInterface, AutoTokenizer

from baselines.llama import load

# Enough rows for full-speed matrix products, and few enough to stay in the processor's caches.
BATCH_TOKENS = 1024


class Past(Protocol):
    """A KV cache, with the place in it of the tokens that are being read."""

    positions: Tensor
    mask: Tensor | None


@dataclass
class Trace:
    """Lists have an entry for each loop, of [row, position, hidden]."""

    resid: dict[int, list[Tensor]]
    loop_out: list[Tensor]


def attend(_: object, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, **__: object) -> Any:
    """Given a mask, transformers' own attention copies keys and values for every query head."""
    out = scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None, enable_gqa=True)
    return out.transpose(1, 2), None


class Looped:
    def __init__(self, source: str, core: Sequence[int], loops: int) -> None:
        AttentionInterface.register("grouped", attend)
        llama = load(source, "float32")
        llama.set_attn_implementation("grouped")
        self.model, self.head = llama.model, llama.lm_head.weight
        self.tokenizer: Any = AutoTokenizer.from_pretrained(source)
        self.start, self.end = core
        self.loops = loops

    def encode(self, text: str) -> list[int]:
        return list(self.tokenizer.encode(text))

    def place(self, h: Tensor, past: Past | None) -> dict[str, Any]:
        """What each layer takes beside the residual."""
        positions = past.positions if past else torch.arange(h.shape[1])[None]
        return {
            "position_embeddings": self.model.rotary_emb(h, positions),
            "attention_mask": past.mask if past else None,
            "cache": past,
        }

    def run(
        self,
        ids: Tensor,
        taps: Collection[int] = (),
        pushes: dict[int, Tensor] | None = None,
        past: Past | None = None,
    ) -> Trace:
        """Up to the end of the last loop. `pushes` has [row, loop, hidden] for each depth."""
        h = self.model.embed_tokens(ids)
        place, trace = self.place(h, past), Trace({depth: [] for depth in taps}, [])
        for layer in self.model.layers[: self.start]:
            h = layer(h, **place)
        for loop in range(self.loops):
            inside = h
            for depth in range(self.start, self.end + 1):
                if pushes and depth in pushes:
                    inside = inside + pushes[depth][:, loop, None]
                if depth in taps:
                    trace.resid[depth].append(inside)
                if depth < self.end:
                    inside = self.model.layers[depth](inside, **place)
            h = h + (inside - h) / self.loops
            trace.loop_out.append(h)
        return trace

    def coda(self, h: Tensor, past: Past | None = None) -> Tensor:
        """From a loop's output to the head's input."""
        place = self.place(h, past)
        for layer in self.model.layers[self.end :]:
            h = layer(h, **place)
        normed: Tensor = self.model.norm(h)
        return normed


def batches(texts: Sequence[list[int]]) -> Iterator[tuple[list[int], Tensor]]:
    """Indices and ids, shortest first. Padding is on the right, where causal attention hides it."""
    groups: list[list[int]] = [[]]
    for index in sorted(range(len(texts)), key=lambda index: len(texts[index])):
        if groups[-1] and (len(groups[-1]) + 1) * len(texts[index]) > BATCH_TOKENS:
            groups.append([])
        groups[-1].append(index)
    for group in groups:
        yield group, pad_sequence([torch.tensor(texts[i]) for i in group], batch_first=True)


def copies(text: list[int], rows: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """One text for each of `rows`, in even batches: the ids, and their share of `rows`."""
    for share in rows.chunk(-(-len(rows) * len(text) // BATCH_TOKENS)):
        yield torch.tensor(text).expand(len(share), -1), share
