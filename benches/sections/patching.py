"""A full patching map beside PyTorch with hooks, which also checks its values."""

import json

import numpy as np
from harness import ratio, spread, table
from runner import Failure, Runner, peer, read_json, stages
from workload import LOOPED, LOOPED_TABLE

TOLERANCE = 2e-3
# They differ early, so that little of the map can be skipped as unchanged.
CASE = {
    "clean": "In France, the largest city and the capital is",
    "corrupted": "In Italy, the largest city and the capital is",
    "answer": " Paris",
    "foil": " Rome",
}
STUDY = f"""name = "patching"
{LOOPED_TABLE}
[chat]
raw = true
[[patching]]
name = "map"
site = "resid"
by = "position"
control = false
cases = [{{ {", ".join(f"{key} = {json.dumps(text)}" for key, text in CASE.items())} }}]
"""


def measure(runner: Runner) -> str:
    seconds = []
    for _ in range(runner.repeats):
        with runner.study(STUDY) as out:
            seconds.append(stages(out)["patching"]["seconds"])
            [result] = read_json(out / "dynamics" / "patching" / "results.json")
    ours = np.array([[[cell["value"] for cell in row] for row in rows] for rows in result["cells"]])
    theirs = peer("patching", looped=LOOPED, case=CASE, repeats=runner.repeats)

    if ours.shape != np.shape(theirs["values"]):
        raise Failure(f"the map is {ours.shape}, and PyTorch's is {np.shape(theirs['values'])}")
    difference = np.abs(ours - theirs["values"]).max()
    if not difference <= TOLERANCE:  # Written so that a NaN fails too.
        raise Failure(f"the map differs from PyTorch's by {difference:.1e}, over {TOLERANCE}")

    loops, layers, positions = ours.shape
    row = [spread(seconds), spread(theirs["times"]), ratio(theirs["times"], seconds)]
    header = ["looplens, seconds", "PyTorch, seconds", "Ratio", "Largest difference"]
    return (
        f"A map of {loops} loops x {layers} layers x {positions} positions on looped SmolLM2, in"
        " f32.\nPyTorch batches the cells, patches with forward hooks and computes only the logits"
        f" that it needs; every row runs the whole model.\n{runner.runs}\n\n"
        + table(header, [[*row, f"{difference:.1e}"]])
    )
