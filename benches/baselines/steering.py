"""Sweeps, decay and sample texts under a steering vector. Every row runs the whole model."""

from collections.abc import Sequence
from itertools import permutations
from time import perf_counter
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, linear, normalize
from workload import DATA

from baselines.generation import generate
from baselines.looped import Looped, copies
from baselines.vectors import Concept, Vectors, extract, read_concept

DECAY_ALPHA = 0.2
SAMPLE_TOKENS = 25


def shares(
    model: Looped, concept: Concept, depth: int, pushes: Tensor, exits: list[tuple[int, int]]
) -> list[float]:
    """The positive list's share under each push, and then for each (push, loop) of `exits`."""
    words, of_prompts = torch.cat(concept.words), []
    for prompt in concept.prompts:
        traces = [model.run(ids, pushes={depth: rows}) for ids, rows in copies(prompt, pushes)]
        ends = [torch.cat(ends) for ends in zip(*(t.loop_out for t in traces), strict=True)]
        states = torch.cat([ends[-1], *(ends[loop][row, None] for row, loop in exits)])
        last = torch.cat([model.coda(rows)[:, -1] for _, rows in copies(prompt, states)])
        of_prompts.append(linear(last, words).softmax(-1)[:, : len(concept.words[0])].sum(-1))
    return list(torch.stack(of_prompts).mean(0).tolist())


def damage(model: Looped, depth: int, pushes: Tensor) -> list[float]:
    """Nats per token of the neutral text, under each push."""
    text = model.encode((DATA / "neutral.txt").read_text().strip())
    targets, nlls = torch.tensor(text[1:]), []
    for ids, rows in copies(text[:-1], pushes):
        final = model.coda(model.run(ids, pushes={depth: rows}).loop_out[-1])
        logits = linear(final, model.head)
        nlls += [cross_entropy(row, targets).item() for row in logits]
    return nlls


def sweep(
    model: Looped,
    concept: Concept,
    vectors: Vectors,
    alphas: Sequence[float],
    raw_alphas: Sequence[float],
    random: int,
) -> list[dict[str, Any]]:
    """Each strength in each loop and in all, and lastly the baseline with no push."""
    masks = torch.cat([torch.eye(model.loops), torch.ones(1, model.loops)])[..., None]
    lengths = [alpha * vectors.norms for alpha in alphas]
    lengths += [alpha * vectors.own.norm(dim=-1, keepdim=True) for alpha in raw_alphas]
    directions = torch.cat([vectors.own[None], vectors.shuffled[None], vectors.random(random)])
    units = normalize(directions, dim=-1)
    # [point, direction, loop, hidden]
    pushes = torch.stack([mask * length * units for mask in masks for length in lengths])
    none = 0 * vectors.own[None]
    rows = torch.cat([pushes.flatten(0, 1), crossings(model, vectors, alphas), none])

    # Leaving after the last loop is the ordinary output, and a push in all loops has no exit.
    early, read = range(model.loops - 1), [0, *range(2, len(units))]
    leaving = range(len(early) * len(lengths))
    exits = [(point * len(units) + d, point // len(lengths)) for point in leaving for d in read]
    exits += [(len(rows) - 1, loop) for loop in early]
    p = shares(model, concept, vectors.depth, rows, exits)
    at_exit = p[len(rows) :]
    damaged = pushes[:, read[:2]]
    nlls = damage(model, vectors.depth, torch.cat([damaged.flatten(0, 1), none]))

    points: list[dict[str, Any]] = [
        {"p": p[point * len(units)], "nll": nlls[point * damaged.shape[1]]}
        for point in range(len(pushes))
    ]
    for point in leaving:
        points[point]["exits"] = [at_exit[point * len(read)]]
    return [*points, {"p": p[len(rows) - 1], "exits": at_exit[len(leaving) * len(read) :]}]


def crossings(model: Looped, vectors: Vectors, alphas: Sequence[float]) -> Tensor:
    """Each loop's vector in each other loop, at the strengths nearest to -0.2 and 0.2."""
    span = {min(alphas, key=lambda alpha: abs(alpha - usual)) for usual in (-0.2, 0.2)}
    masks, units = torch.eye(model.loops)[..., None], normalize(vectors.own, dim=-1)
    pairs = permutations(range(model.loops), 2)
    return torch.stack(
        [a * masks[to] * vectors.norms * units[of] for of, to in pairs for a in span]
    )


def decay(model: Looped, concept: Concept, vectors: Vectors, random: int) -> dict[str, Tensor]:
    """Curves of [pushed loop, direction, loop, depth or end]. Direction 0 is the concept's."""
    units = normalize(torch.cat([vectors.own[None], vectors.random(random)]), dim=-1)
    sizes = DECAY_ALPHA * vectors.norms
    pushes = torch.eye(model.loops)[:, None, :, None] * sizes * units
    rows = torch.cat([0 * vectors.own[None], pushes.flatten(0, 1)])

    of_prompts = []
    for prompt in concept.prompts:
        ids = torch.tensor(prompt).expand(len(rows), -1)
        trace = model.run(ids, [vectors.depth], {vectors.depth: rows})
        sites = [torch.stack(loops, 2) for loops in (trace.resid[vectors.depth], trace.loop_out)]
        of_prompts.append(torch.stack(sites, 3)[:, 1:])  # Position 0 is an attention sink.
    states = torch.cat(of_prompts, 1)
    # [pushed loop, direction, token, loop, depth or end, hidden]
    change = (states[1:] - states[0]).unflatten(0, pushes.shape[:2])
    relative = change / sizes.view(-1, 1, 1, 1, 1, 1)

    readout = normalize(concept.words[0].mean(0) - concept.words[1].mean(0), dim=0)
    concepts = torch.stack([units[0], readout.expand_as(units[0])], 1)
    curves = {
        "norm": relative.norm(dim=-1),
        "of_state": change.norm(dim=-1) / states[0].norm(dim=-1),
        "along_push": torch.einsum("pdtlsh,dph->pdtls", relative, units),
        "along_concept": (relative * concepts).sum(-1),
    }
    return {name: curve.mean(2) for name, curve in curves.items()}


def samples(model: Looped, concept: Concept, vectors: Vectors, alphas: list[float]) -> list[str]:
    pushes = torch.stack([alpha * vectors.at_mean_norm(vectors.own) for alpha in {*alphas, 0}])
    prompts, lengths = concept.prompts[:1] * len(pushes), [SAMPLE_TOKENS] * len(pushes)
    replies = generate(model, prompts, lengths, pushes={vectors.depth: pushes})
    return [model.tokenizer.decode(reply) for reply in replies]


def main(
    looped: dict[str, Any],
    concept: dict[str, Any],
    depth: int,
    alphas: list[float],
    random: int,
    repeats: int,
) -> dict[str, Any]:
    """Only the sweep is timed."""
    torch.manual_seed(0)
    model, times = Looped(**looped), []
    with torch.inference_mode():
        tokens = read_concept(model, concept)
        vectors = extract(model, tokens, depth)
        curves = decay(model, tokens, vectors, random)
        for _ in range(repeats):
            start = perf_counter()
            points = sweep(model, tokens, vectors, alphas, [], random)
            times.append(perf_counter() - start)
    first = {name: curve[0, 0].flatten().tolist() for name, curve in curves.items()}
    return {"vectors": vectors.own.tolist(), "points": points, "decay": first, "times": times}
