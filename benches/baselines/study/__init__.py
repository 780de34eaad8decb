"""The demo study in PyTorch and scikit-learn, stage by stage.

For equal work, it takes its settings, prompts and reply lengths from a finished run of looplens.
It samples replies of those lengths, and later stages read the run's own tokens. It grades nothing,
computes no intervals and writes no files.
"""

import json
import tomllib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from time import perf_counter
from typing import Any

import torch
from workload import DATA

from baselines.generation import generate
from baselines.looped import Looped
from baselines.steering import decay, samples, sweep
from baselines.study import detection, lens, probes
from baselines.vectors import extract, read_concept


def read_lines(path: Path) -> list[dict[str, Any]]:
    with path.open() as lines:
        return [json.loads(line) for line in lines]


def run_stages(model: Looped, study: dict[str, Any], run: Path) -> dict[str, Any]:
    seconds, figures = {}, {}

    @contextmanager
    def stage(name: str) -> Iterator[None]:
        start = perf_counter()
        yield
        seconds[name] = perf_counter() - start

    def quarter(count: int) -> int:
        return model.start - (model.start - model.end) * count // 4

    replies = read_lines(run / "evals" / "replies.jsonl")
    prompts = [reply["prompt_ids"] for reply in replies]
    texts = [reply["prompt_ids"] + reply["ids"] for reply in replies]
    with stage("evals"):
        lengths = [len(reply["ids"]) for reply in replies]
        generate(model, prompts, lengths, study["evals"]["temperature"], study["evals"]["top_p"])
    with stage("activations"):
        recorded = probes.record(model, texts, [quarter(count) for count in (0, 1, 3, 4)])
    with stage("probes"):
        figures["probes"] = probes.train(recorded, texts, study["probes"]["l2"])
    with stage("lens"):
        figures["lens"] = lens.read(model, texts, list(map(len, prompts)), **study["lens"])

    steering, concepts = study["steering"], {}
    for name in (concept["source"] for concept in steering["concepts"]):
        file = tomllib.loads((DATA / "concepts" / f"{name}.toml").read_text())
        concepts[name] = read_concept(model, file, steering.get("pairs"), steering.get("prompts"))
    with stage("vectors"):
        vectors = {name: extract(model, concept, quarter(2)) for name, concept in concepts.items()}
    with stage("steering"):
        strengths = [steering[key] for key in ("alphas", "raw_alphas", "random")]
        sweeps = {}
        for name, concept in concepts.items():
            sweeps[name] = sweep(model, concept, vectors[name], *strengths)
            decay(model, concept, vectors[name], steering["random"])
            samples(model, concept, vectors[name], steering["alphas"])
    written = read_lines(run / "detection" / "texts.jsonl")
    with stage("detection"):
        figures["detection"] = detection.detect(model, written, vectors, study["detection"])
    return {"stages": seconds, "figures": figures, "sweeps": sweeps}


def main(run: str) -> dict[str, Any]:
    torch.manual_seed(0)
    study = tomllib.loads((Path(run) / "study.toml").read_text())
    settings = study["model"]
    core = [int(layer) for layer in settings["replay"].split("..")]
    model = Looped(settings["id"], core, settings["loops"])
    with torch.inference_mode():
        return run_stages(model, study, Path(run))
