"""A steering sweep beside PyTorch, which also checks its vectors, probabilities and decay."""

import json
from typing import Any

import numpy as np
from harness import ratio, spread, table
from runner import Failure, Runner, peer, read_json, stages
from workload import INPUTS, LOOPED, LOOPED_TABLE

DEPTH, ALPHAS, RANDOM = 15, [-0.2, 0.2], 20
TOLERANCE = 1e-3
POSITIVE = ["great", "wonderful", "excellent", "amazing"]
NEGATIVE = ["terrible", "awful", "horrible", "boring"]
SENTIMENT: dict[str, list[Any]] = {
    "positive": POSITIVE,
    "negative": NEGATIVE,
    "pairs": [
        [f"{frame} {word}" for word in pair]
        for frame in ("Everyone agreed that the novel was", "I found the journey")
        for pair in zip(POSITIVE, NEGATIVE, strict=True)
    ],
    "test_frames": [f"The {thing} was really" for thing in ("film", "meal", "hotel", "concert")],
}


def write_study(alphas: list[float]) -> str:
    concept = "".join(f"{name} = {json.dumps(value)}\n" for name, value in SENTIMENT.items())
    (INPUTS / "sentiment.toml").write_text(concept)
    return f"""name = "steering"
{LOOPED_TABLE}
[steering]
depths = [{DEPTH}]
alphas = {alphas}
random = {RANDOM}
concepts = [{{ source = "sentiment.toml" }}]
"""


def sweep_differences(sweep: dict[str, Any], points: list[Any]) -> dict[str, Any]:
    """Between a sweep of looplens's and the peer's points, whose last is the baseline."""
    *pushed, baseline = points
    pairs = list(zip(sweep["points"], pushed, strict=True))
    at_exit = [estimate["value"] for estimate in sweep["baseline_at_exit"]]
    return {
        "p": [a["p"]["value"] - b["p"] for a, b in pairs],
        "p_at_exit": [a["p_at_exit"]["value"] - b["exits"][0] for a, b in pairs if "exits" in b],
        "baseline_at_exit": np.subtract(at_exit, [*baseline["exits"], baseline["p"]]),
        "nll": [a["nll"] - b["nll"] for a, b in pairs],
    }


def largest_difference(vectors: list[Any], sweep: dict[str, Any], theirs: dict[str, Any]) -> float:
    differences = sweep_differences(sweep, theirs["points"])
    errors = np.linalg.norm(np.subtract(vectors, theirs["vectors"]), axis=1)
    differences["vectors"] = errors / np.linalg.norm(theirs["vectors"], axis=1)
    steps = next(decay["steps"] for decay in sweep["decay"] if not decay["is_random"])
    for name, curve in theirs["decay"].items():
        differences[f"decay's {name}"] = np.subtract([step[name]["value"] for step in steps], curve)

    largest = {name: float(np.abs(values).max()) for name, values in differences.items()}
    # Written so that a NaN fails too.
    if wrong := {name: value for name, value in largest.items() if not value <= TOLERANCE}:
        raise Failure(f"these differ from PyTorch by more than {TOLERANCE}: {wrong}")
    return max(largest.values())


def measure(runner: Runner) -> str:
    whole, seconds = [], []
    for _ in range(runner.repeats):
        with runner.study(write_study([])) as out:
            rest = stages(out)["steering"]["seconds"]
        with runner.study(write_study(ALPHAS)) as out:
            [sweep] = read_json(out / "steering" / "results.json")
            vectors = [np.load(path) for path in sorted(out.glob("vectors/sentiment/*.npy"))]
            whole.append(stages(out)["steering"]["seconds"])
        seconds.append(whole[-1] - rest)
    work = {"concept": SENTIMENT, "depth": DEPTH, "alphas": ALPHAS, "random": RANDOM}
    theirs = peer("steering", looped=LOOPED, repeats=runner.repeats, **work)
    difference = largest_difference(vectors, sweep, theirs)

    row = [spread(seconds), spread(theirs["times"]), ratio(theirs["times"], seconds)]
    row += [f"{sweep[name]:,}" for name in ("core_rows", "unshared_rows")]
    header = ["looplens, seconds", "PyTorch, seconds", "Ratio", "Core rows run", "Without sharing"]
    return (
        f"A sweep of looped SmolLM2 at `resid.{DEPTH}`, in f32: {len(SENTIMENT['test_frames'])}"
        f" prompts, {len(ALPHAS)} alphas, each loop and all, and {2 + RANDOM} directions."
        " Both sides also try each loop's vector in the others, which the rows leave out.\n"
        "PyTorch is batched and computes only the logits that it needs; every row runs the whole"
        " model. looplens's stage also follows decay and writes sample texts, so its sweep is the"
        f" stage's {spread(whole)} s less the same stage with no alphas."
        f" {runner.runs}\n\n{table(header, [row])}\n\n"
        f"Vectors, probabilities, losses and decay agree with PyTorch's to {difference:.1e}."
    )
