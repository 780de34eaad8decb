"""Decoding and prefill in llama.cpp, through its `llama-batched-bench`."""

import json
import subprocess
from typing import Any

# llama.cpp rounds each sequence's cache up to this many tokens.
CACHE_STEP = 256


def measure(program: str, model: str, threads: int, repeats: int, work: list[int]) -> list[float]:
    batch, prompt, steps = work
    # With no steps, it would print a rate that is not a number, and so not JSON.
    tokens = max(steps, 1)
    words = [program, "-m", model, "-t", threads, "-ngl", 0, "--output-format", "jsonl"]
    words += ["-npp", prompt, "-ntg", tokens, "-npl", ",".join([str(batch)] * repeats)]
    if batch * (prompt + tokens) <= CACHE_STEP:  # A cache for each would be gigabytes of padding.
        words += ["-c", CACHE_STEP, "--kv-unified"]
    else:
        words += ["-c", batch * max(prompt + tokens, CACHE_STEP)]
    done = subprocess.run(list(map(str, words)), capture_output=True, text=True, check=False)
    runs = [json.loads(line) for line in done.stdout.splitlines() if line.startswith("{")]
    if done.returncode or len(runs) != repeats:
        raise SystemExit(f"llama.cpp finished {len(runs)} of {repeats} runs:\n{done.stderr}")
    return [run["speed_tg" if steps else "speed_pp"] for run in runs]


def main(
    program: str, model: str, threads: int, repeats: int, works: list[list[int]]
) -> dict[str, Any]:
    """A work is a batch size, a prompt length and decoding steps; with no steps, a prefill."""
    return {"rates": [measure(program, model, threads, repeats, work) for work in works]}
