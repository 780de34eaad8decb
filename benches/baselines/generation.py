"""Batched generation from a looped Llama, with a KV cache that finished sequences leave."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import linear

from baselines.looped import Looped, batches


class Pass:
    """The cache as one forward pass sees it. Every call of a layer takes the next slot."""

    def __init__(self, cache: Tensor, positions: Tensor, is_prompt: bool) -> None:
        self.slots, self.positions = iter(cache), positions
        self.length = int(positions.max()) + 1
        seen = torch.arange(self.length) <= positions[:, None, :, None]
        self.mask = None if is_prompt else seen

    def update(self, keys: Tensor, values: Tensor, *_: object, **__: object) -> Sequence[Tensor]:
        slot, rows = next(self.slots), torch.arange(len(keys))[:, None]
        for held, new in zip(slot, (keys, values), strict=True):
            held[rows, :, self.positions] = new.transpose(1, 2)
        return list(slot[..., : self.length, :])


def sample(logits: Tensor, temperature: float, top_p: float) -> Tensor:
    if not temperature:
        return logits.argmax(-1)
    probabilities = (logits / temperature).softmax(-1)
    # Sorting the whole vocabulary would take as long as the model does.
    for count in (256, 4096, logits.shape[1]):
        top, ids = probabilities.topk(count)
        if top.sum(-1).min() >= top_p:
            break
    nucleus = top * (top.cumsum(-1) - top < top_p)
    return ids.gather(1, nucleus.multinomial(1))[:, 0]


def generate(
    model: Looped,
    prompts: list[list[int]],
    lengths: list[int],
    temperature: float = 0,
    top_p: float = 1,
    pushes: dict[int, Tensor] | None = None,
) -> list[list[int]]:
    """Each reply has exactly its length, so that the work is the same whatever is sampled."""
    config = model.model.config
    slots = config.num_hidden_layers + (model.loops - 1) * (model.end - model.start)
    room = max(len(prompt) + length for prompt, length in zip(prompts, lengths, strict=True))
    cache = torch.zeros(slots, 2, len(prompts), config.num_key_value_heads, room, config.head_dim)
    replies: list[list[int]] = [[] for _ in prompts]

    def advance(members: list[int], ids: Tensor, past: Pass, last: list[int]) -> None:
        own = {depth: rows[members] for depth, rows in (pushes or {}).items()}
        h = model.coda(model.run(ids, pushes=own, past=past).loop_out[-1], past)
        logits = linear(h[torch.arange(len(h)), last], model.head)
        for member, token in zip(members, sample(logits, temperature, top_p).tolist(), strict=True):
            replies[member].append(token)

    active: list[int] = []  # The sequence in each row of the cache.
    for members, ids in batches(prompts):
        rows = cache[:, :, len(active) : len(active) + len(members)]
        past = Pass(rows, torch.arange(ids.shape[1])[None], is_prompt=True)
        advance(members, ids, past, [len(prompts[member]) - 1 for member in members])
        active += members

    while True:
        for row in reversed(range(len(active))):
            if len(replies[active[row]]) >= lengths[active[row]]:
                cache[:, :, row], active[row] = cache[:, :, len(active) - 1], active[-1]
                active.pop()
        if not active:
            return replies
        ids = torch.tensor([replies[member][-1:] for member in active])
        positions = torch.tensor([[len(prompts[m]) + len(replies[m]) - 1] for m in active])
        past = Pass(cache[:, :, : len(active)], positions, is_prompt=False)
        advance(active, ids, past, [0] * len(active))
