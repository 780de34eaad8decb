"""The demo study from end to end, beside the same study in PyTorch and scikit-learn."""

import re
import subprocess
from typing import Any

import numpy as np
from harness import ratio, table
from runner import Failure, Runner, peer, read_json, stages

from sections.steering import sweep_differences

# Those that the peer implements.
TABLES = {"model", "chat", "evals", "activations", "probes", "lens", "steering", "detection"}
COMPARED = {
    "probes": "accuracy",
    "lens": "accuracy or agreement",
    "steering": "probability or loss",
    "detection": "text AUC",
}


def demo_study(runner: Runner) -> str:
    preset = subprocess.check_output([runner.binary, "init", "demo"], text=True)
    lines, is_kept = [], True
    for line in preset.splitlines(keepends=True):
        if header := re.match(r"\[\[?([\w-]+)", line):
            is_kept = header[1] in TABLES
        if is_kept:
            lines.append(line)
    return "".join(lines)


def differences(ours: dict[str, Any], sweeps: list[Any], theirs: dict[str, Any]) -> dict[str, Any]:
    """By stage, between the figures that both sides report and that no random draw affects."""
    found = {
        stage: [
            own - figures[name] for name, own in ours[stage]["figures"].items() if name in figures
        ]
        for stage, figures in theirs["figures"].items()
    }
    each = [sweep_differences(sweep, theirs["sweeps"][sweep["concept"]]) for sweep in sweeps]
    return found | {"steering": np.concatenate([part for one in each for part in one.values()])}


def measure(runner: Runner) -> str:
    with runner.study(demo_study(runner)) as out:
        ours, sweeps = stages(out), read_json(out / "steering" / "results.json")
        theirs = peer("study", run=str(out))
    if ours.keys() != theirs["stages"].keys():
        raise Failure(f"looplens ran {list(ours)}, and the peer {list(theirs['stages'])}")

    seconds = {name: (stage["seconds"], theirs["stages"][name]) for name, stage in ours.items()}
    own, rival = zip(*seconds.values(), strict=True)
    seconds["**Total**"] = sum(own), sum(rival)
    largest = {
        name: f"{np.abs(values).max():.1e} in {COMPARED[name]}"
        for name, values in differences(ours, sweeps, theirs).items()
    }
    rows = [
        [name, f"{a:.1f}", f"{b:.1f}", ratio([b], [a]), largest.get(name, "")]
        for name, (a, b) in seconds.items()
    ]
    header = ["Stage", "looplens, seconds", "Peer, seconds", "Ratio", "Largest difference"]
    return (
        "The demo study up to detection, in f32, beside PyTorch and scikit-learn, on the same prompts and reply"
        " lengths. One run each.\nThe peer has a KV cache, batches by length and computes only the"
        " logits that it needs; its rows share no prefixes or loops.\nIt grades nothing, computes"
        " no intervals and writes no files. Neither time includes loading the model.\n\n"
        + table(header, rows)
    )
