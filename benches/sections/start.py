"""From the start of the process to its first token."""

from harness import spread, table
from runner import Runner
from workload import SMOLLM2


def measure(runner: Runner) -> str:
    # The first run may download the model.
    _, *results = (
        runner.looplens("generate", SMOLLM2, prompt="What is a looped model?", max_tokens=1)
        for _ in range(1 + runner.repeats)
    )
    row = ["`generate --max-tokens 1`", spread([result["seconds"] for result in results])]
    caption = f"SmolLM2-135M-Instruct, already downloaded and in the page cache. {runner.runs}"
    return f"{caption}\n\n{table(['The whole process', 'Seconds'], [row])}"
