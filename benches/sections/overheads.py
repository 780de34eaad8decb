"""What recording and editing add to the cost of decoding looped SmolLM2."""

from statistics import median

from harness import spread, table
from runner import Runner
from workload import LOOPS, REPLAY, SMOLLM2

SUBJECT = f"SmolLM2-135M-Instruct, with {LOOPS} loops of layers {REPLAY}."
# The tokens to decode at each batch size.
STEPS = {1: 64, 32: 16}


def cost(runner: Runner, batch: int, option: str) -> list[str]:
    work = {"batches": batch, "tokens": STEPS[batch], "no_bandwidth": True, "repeats": 1}
    plain: list[float] = []
    burdened: list[float] = []
    for _ in range(runner.repeats):  # In turns, so that a drift in the machine's speed hits both.
        for rates, options in ((plain, {}), (burdened, {option: True})):
            rates += runner.decode(SMOLLM2, replay=REPLAY, **work, **options)["tokens_per_second"]
    lost = 1 - median(burdened) / median(plain)
    return [f"Batch {batch}", spread(plain), spread(burdened), f"{lost:.1%}"]


def recording(runner: Runner) -> str:
    rows = [cost(runner, batch, "record") for batch in STEPS]
    header = ["Tokens/s", "Plain", "Recording every residual", "Cost"]
    return f"{SUBJECT} {runner.runs}\n\n{table(header, rows)}"


def edits(runner: Runner) -> str:
    header = ["Tokens/s", "Plain", "A different edit on every row", "Cost"]
    return f"{SUBJECT} {runner.runs}\n\n{table(header, [cost(runner, 32, 'edits')])}"
