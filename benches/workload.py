"""The models and texts that several sections work on."""

import json
from pathlib import Path

from harness import ROOT

INPUTS = ROOT / "target" / "bench"
DATA = ROOT / "backend" / "studies" / "data"

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
CORE, LOOPS = (12, 18), 4
REPLAY = f"{CORE[0]}..{CORE[1]}"
# Looped SmolLM2: as the arguments of `baselines.looped.Looped`, and as a study file's table.
LOOPED = {"source": SMOLLM2, "core": CORE, "loops": LOOPS}
LOOPED_TABLE = f'[model]\nid = "{SMOLLM2}"\nreplay = "{REPLAY}"\nloops = {LOOPS}'


def demo_questions() -> list[str]:
    banks = [(DATA / f"demo-{name}.jsonl").read_text() for name in ("math", "code")]
    return [json.loads(line)["question"] for bank in banks for line in bank.splitlines()]


def topics() -> list[str]:
    return (DATA / "topics.txt").read_text().splitlines()


def write_prompts(questions: list[str]) -> Path:
    path = INPUTS / "prompts.jsonl"
    path.write_text("".join(json.dumps({"question": text}) + "\n" for text in questions))
    return path
