"""Wavefront decoding on Ouro's shape, where its guesses are good and where they are bad."""

from pathlib import Path
from statistics import median
from typing import Any

from harness import ratio, spread, table
from runner import Failure, Runner
from synthetic.ouro import agreeing_loops, random_weights

# The RMS of what each sublayer adds to a residual of RMS 1. More makes the loops agree less.
LOOP_CHANGE = 0.005
# What was published for the real weights. Synthetic ones must not make guessing any easier.
MOST_AGREEMENT = (0.80, 0.91, 0.96)
FEWEST_STEPS = 1.37

CACHED = 128
# Agreement needs many tokens to be measured, and a rate few.
MANY_TOKENS, FEW_TOKENS = 160, 24


def percentages(shares: Any) -> str:
    return " / ".join(f"{share:.1%}" for share in shares)


def check_difficulty(result: dict[str, Any]) -> None:
    agreement, steps = result["agreement"], result["steps_per_token"]
    is_hard = all(got <= most for got, most in zip(agreement, MOST_AGREEMENT, strict=True))
    if not (is_hard and steps >= FEWEST_STEPS):
        raise Failure(
            f"at LOOP_CHANGE = {LOOP_CHANGE}, agreement is {percentages(agreement)} with"
            f" {steps:.3f} steps per token, but it must be at most {percentages(MOST_AGREEMENT)}"
            f" with at least {FEWEST_STEPS}: raise the constant"
        )


def in_turns(runner: Runner, model: Path, tokens: int, is_checked: bool) -> list[list[Any]]:
    """Results with the wavefront and without. A drift in the machine's speed hits both."""
    work = {"batches": 1, "prompt_tokens": CACHED, "repeats": 1}
    wave, plain = [], []
    for _ in range(runner.repeats):
        wave.append(runner.decode(model, tokens=tokens, **work))
        if is_checked:
            check_difficulty(wave[-1])
        plain.append(runner.decode(model, tokens=FEW_TOKENS, no_wavefront=True, **work))
    return [wave, plain]


def measure(runner: Runner) -> str:
    with agreeing_loops(LOOP_CHANGE) as model:
        good = in_turns(runner, model, MANY_TOKENS, is_checked=True)
    bad = in_turns(runner, random_weights(), FEW_TOKENS, is_checked=False)

    bandwidth = median(result["bandwidth"] for results in good + bad for result in results)
    limit = bandwidth / good[1][0]["weight_bytes_per_token"]
    rows = []
    for label, results in {"Synthetic, loops mostly agree": good, "Synthetic, random": bad}.items():
        wave, plain = ([run["tokens_per_second"][0] for run in runs] for runs in results)
        guesses = results[0][0]
        rows.append(
            [
                label,
                percentages(guesses["agreement"]),
                f"{guesses['steps_per_token']:.2f}",
                *map(spread, (plain, wave)),
                ratio(wave, plain),
                ratio(wave, [limit]),
            ]
        )
    header = ["Weights", "Agreement after loops 1 / 2 / 3", "Steps per token", "Plain, tokens/s"]
    return (
        f"Ouro-1.4B's shape with synthetic weights: one sequence, after {CACHED} cached tokens."
        f" {runner.runs}\n\n"
        + table([*header, "Wavefront, tokens/s", "Over plain", "Over the limit"], rows)
        + f"\n\nThe bandwidth limit of plain decoding is {limit:.2f} tokens/s, at"
        f" {bandwidth / 1e9:.1f} GB/s."
    )
