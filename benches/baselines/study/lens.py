"""The logit lens after each loop and, for a few sequences, after each layer of the core."""

import torch
from torch import Tensor
from torch.nn.functional import linear

from baselines.looped import Looped, batches

# Rows of logits at a time. More would be too large for the allocator to reuse.
LOGIT_ROWS = 160


def read_out(model: Looped, states: Tensor, actual: Tensor, top: int) -> dict[str, Tensor]:
    """Measures of [token, loop], from the head's inputs of [token, loop, hidden]."""
    parts, size = [], LOGIT_ROWS // model.loops
    for rows, tokens in zip(states.split(size), actual.split(size), strict=True):
        log_p = linear(rows, model.head).log_softmax(-1)
        own = log_p.gather(2, tokens[:, None, None].expand(-1, model.loops, 1))
        last = log_p[:, -1:]
        # A product with the last loop's probabilities spares a table of differences.
        cross = (last.exp() @ log_p.mT)[:, 0]
        parts.append(
            {
                "top": log_p.topk(top).indices,
                "probability": own[..., 0].exp(),
                "rank": 1 + (log_p > own).sum(-1, dtype=torch.int32),
                "kl": cross[:, -1:] - cross,
            }
        )
    return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}


def read(
    model: Looped, texts: list[list[int]], prompts: list[int], top: int, layers_for: int
) -> dict[str, float]:
    """Covers the positions that predict a reply. `prompts` are lengths."""
    chosen = min(layers_for, len(texts))
    by_layer = {index for index in range(len(texts)) if index * chosen % len(texts) < chosen}
    guesses, actuals = [], []
    for members, ids in batches([text[:-1] for text in texts]):
        taps = range(model.start, model.end + 1) if by_layer.intersection(members) else ()
        trace = model.run(ids, taps)
        exits = torch.stack([model.coda(h) for h in trace.loop_out], 2)
        for row, member in enumerate(members):
            span = slice(prompts[member] - 1, len(texts[member]) - 1)
            actuals.append(torch.tensor(texts[member][prompts[member] :]))
            guesses.append(read_out(model, exits[row, span], actuals[-1], top)["top"][..., 0])
            for loops in trace.resid.values() if member in by_layer else ():
                states = model.model.norm(torch.stack([h[row, span] for h in loops], 1))
                read_out(model, states, actuals[-1], top)

    guess = torch.cat(guesses)
    targets = {"lens accuracy": torch.cat(actuals), "agreement with the last": guess[:, -1]}
    return {
        f"loop {loop + 1}: {name}": (guess[:, loop] == target).float().mean().item()
        for name, target in targets.items()
        for loop in range(model.loops)
    }
