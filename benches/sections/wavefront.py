"""Wavefront decoding on Ouro's shape, where its guesses are good and where they are bad."""

from statistics import median
from typing import Any

from harness import LOOP_CHANGE, is_hard_enough, percentages, ratio, spread, table
from runner import Failure, Runner
from synthetic.ouro import random_weights

CACHED = 128
# Agreement needs many tokens to be measured, and a rate few.
MANY_TOKENS, FEW_TOKENS = 160, 24


def in_turns(runner: Runner, tokens: int, **weights: object) -> list[list[Any]]:
    """Results with the wavefront and without. A drift in the machine's speed hits both."""
    work = {"batches": 1, "prompt_tokens": CACHED, "repeats": 1, "random_weights": True, **weights}
    wave, plain = [], []
    for _ in range(runner.repeats):
        wave.append(runner.decode(random_weights(), tokens=tokens, **work))
        plain.append(runner.decode(random_weights(), tokens=FEW_TOKENS, no_wavefront=True, **work))
    return [wave, plain]


def measure(runner: Runner) -> str:
    good = in_turns(runner, MANY_TOKENS, loop_change=LOOP_CHANGE)
    if not is_hard_enough(guesses := good[0][0]):
        raise Failure(
            f"agreement of {percentages(guesses['agreement'])} at {guesses['steps_per_token']:.2f}"
            " steps per token is better than the real weights': raise LOOP_CHANGE"
        )
    bad = in_turns(runner, FEW_TOKENS)

    # Bandwidth drifts, and the limit cannot be less than what plain decoding reached.
    weights = good[1][0]["weight_bytes_per_token"]
    read = median(result["bandwidth"] for results in good + bad for result in results)
    reached = (median(run["tokens_per_second"][0] for run in plain) for _, plain in (good, bad))
    limit = max(read / weights, *reached)
    bandwidth = limit * weights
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
