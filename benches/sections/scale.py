"""Inputs that nothing was tuned to: a long context, many loops, many questions and a large run."""

import random
from statistics import median
from typing import Any

from harness import TINY, flags, table
from runner import Runner, run, run_folder, stages
from workload import INPUTS, REPLAY, SMOLLM2, write_prompts

# The original study's activations, and GSM8K's test split.
SEQUENCES, TOKENS, QUESTIONS = 40, 778, 1319


def contexts(runner: Runner) -> str:
    rows = []
    for context, loops in [(128, 4), (128, 8), (4000, 4)]:
        work = {"batches": 1, "prompt_tokens": context, "prefill": context, "repeats": 1}
        result = runner.looplens("bench", SMOLLM2, replay=REPLAY, loops=loops, **work)
        decoding = median(result["decode"][0]["tokens_per_second"])
        read = result["weight_bytes_per_token"] + result["cache_bytes"]
        rates = [f"{median(result['prefill']):.0f}", f"{decoding:.1f}"]
        rows.append(
            [f"{context:,}", str(loops), *rates, f"{decoding * read / result['bandwidth']:.0%}"]
        )
    header = ["Context", "Loops", "Prefill, tokens/s", "Decoding, tokens/s", "Share of the limit"]
    caption = "Looped SmolLM2, one sequence, one run each. The limit counts weights and cache."
    return f"{caption}\n\n{table(header, rows)}"


def cost(result: dict[str, Any]) -> str:
    return f"{result['seconds']:.1f} s, {result['peak_bytes'] / 2**20:.0f} MiB"


def whole_run(runner: Runner, times: int) -> dict[str, str]:
    """Digits are a token each, so the texts have the length that is wanted."""
    draw, study = random.Random(0), INPUTS / "scale.toml"
    write_prompts(["".join(draw.choices("0123456789", k=TOKENS)) for _ in range(times * SEQUENCES)])
    study.write_text(
        f'name = "scale"\nmodel = {{ id = "{TINY}", device = "cpu" }}\nchat.raw = true\n'
        'text.prompts = "prompts.jsonl"\nactivations.sites = ["resid.2"]\n'
        "[probes]\ncontrols = false\n[lens]\n[convergence]\n[exit_gate]\n[attention]\n"
    )
    with run_folder() as out:
        again = [runner.binary, "run", study, *flags(out=out, json=True)]
        costs = {"`run`": cost(run(*again))}
        for name in ("activations", "probes", "lens"):
            costs[f"Its {name} stage"] = f"{stages(out)[name]['seconds']:.1f} s"
        site = flags(out=out.with_name("site"), max_size="1GB", json=True)
        costs["`run` again, which verifies it"] = cost(run(*again))
        costs["`export`"] = cost(run(runner.binary, "export", out, *site))

    questions = [f"What is {n} + {draw.randrange(99)}?" for n in range(times * QUESTIONS // 10)]
    write_prompts(questions)
    bank = '{ name = "sums", source = "prompts.jsonl", max_tokens = 64 }'
    study.write_text(f'name = "scale"\nmodel.id = "{TINY}"\nevals.banks = [{bank}]\n')
    with run_folder() as out:
        evals = run(runner.binary, "run", study, *flags(out=out, device="cpu", json=True))
    return costs | {f"Evals of {QUESTIONS // 10} or {QUESTIONS:,} questions": cost(evals)}


def runs(runner: Runner) -> str:
    small, large = whole_run(runner, 1), whole_run(runner, 10)
    rows = [[name, small[name], large[name]] for name in small]
    header = ["", f"{SEQUENCES} texts of {TOKENS} tokens", "Ten times as many"]
    return (
        "The tiny test model, so that all but the model's own work shows. One run each; peak memory"
        f" includes mapped files.\n\n{table(header, rows)}"
    )
