"""The demo's questions, beside transformers in padded batches."""

from harness import ratio, spread, table
from runner import Runner, peer
from workload import SMOLLM2, demo_questions, write_prompts

CAP, BATCH = 192, 8


def measure(runner: Runner) -> str:
    questions = demo_questions()
    # The peer goes first, so that looplens is not timed downloading on a first run.
    theirs = peer("padded-batches", source=SMOLLM2, questions=questions, batch=BATCH, cap=CAP)
    prompts = write_prompts(questions)
    ours = [
        runner.looplens("generate", SMOLLM2, prompts=prompts, max_tokens=CAP)
        for _ in range(runner.repeats)
    ]
    engines = {
        "looplens": (
            [result["seconds"] for result in ours],
            [len(reply["ids"]) for reply in ours[0]["lines"]],
        ),
        f"transformers, {theirs['dtype']}, padded batches of {BATCH}, one run": (
            [theirs["seconds"]],
            theirs["lengths"],
        ),
    }
    rows = [
        [name, spread(seconds), f"{sum(lengths):,}", ratio([theirs["seconds"]], seconds)]
        for name, (seconds, lengths) in engines.items()
    ]
    return (
        f"The demo's {len(questions)} questions on unlooped SmolLM2, with greedy replies of up to"
        f" {CAP} tokens.\nlooplens is timed as a whole process, and transformers without its"
        f" loading. {runner.runs}\n\n{table(['', 'Seconds', 'Tokens generated', 'Speed'], rows)}"
    )
