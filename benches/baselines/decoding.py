"""Decoding and prefill in transformers, at the best of its settings for each piece of work."""

from dataclasses import dataclass, replace
from functools import cache
from statistics import median
from time import perf_counter
from typing import Any

import torch
from torch.nn.functional import linear
from transformers import DynamicCache, LlamaConfig, StaticCache

from baselines.llama import load

# More than a processor's caches hold, so that the probe reads its weights from memory.
PROBE_WEIGHTS = 2**26
PROBE_SECONDS = 0.1
# A dtype whose matrix products take this many times as long as another's cannot win.
HOPELESS = 2
# Nor is it run for its own sake, if one pass would take longer than this.
PATIENCE_SECONDS = 8


@dataclass(frozen=True)
class Setting:
    dtype: str
    cache: str = "dynamic"
    compiled: bool = False

    def __str__(self) -> str:
        return f"{self.dtype}, {self.cache} cache" + (", compiled" if self.compiled else "")


@dataclass(frozen=True)
class Work:
    """A prompt for each sequence, then greedy steps. With no steps, the prefill is the work."""

    batch: int
    prompt: int
    steps: int

    @property
    def rows(self) -> int:
        """Of the matrix products that are timed."""
        return self.batch * (1 if self.steps else self.prompt)


@cache
def product_seconds(source: str, dtype: str, rows: int) -> float:
    """An estimate of one pass's matrix products, from a few of the MLP's size."""
    config, _ = LlamaConfig.get_config_dict(source)
    inner, hidden = config["intermediate_size"], config["hidden_size"]
    size = (PROBE_WEIGHTS // (inner * hidden), inner, hidden)
    matrices = torch.full(size, 0.02, dtype=getattr(torch, dtype))
    x = torch.ones(rows, hidden, dtype=matrices.dtype)
    seconds: list[float] = []
    for matrix in matrices:
        start = perf_counter()
        linear(x, matrix)
        seconds.append(perf_counter() - start)
        if sum(seconds[1:]) > PROBE_SECONDS:  # The first is cold.
            break
    layers: int = config["num_hidden_layers"] * config.get("total_ut_steps", 1)
    return float(median(seconds[1:]) * layers * (3 + 4 * hidden / inner))


def time_passes(source: str, setting: Setting, work: Work, room: int) -> list[float]:
    """Seconds for the prefill, then for each step. A static cache holds `room` tokens."""
    model = load(source, setting.dtype)
    compiled = torch.compile(model, dynamic=False) if setting.compiled else model
    first = model if work.steps else compiled  # Compiling is slow: spend it on what is measured.
    past = (
        StaticCache(config=model.config, max_cache_len=room)
        if setting.cache == "static"
        else DynamicCache(config=model.config)
    )
    ids = torch.randint(model.config.vocab_size, (work.batch, work.prompt))
    seconds = []
    with torch.inference_mode():
        for forward in [first] + [compiled] * work.steps:
            start = perf_counter()
            ids = forward(ids, cache=past, use_cache=True, logits_to_keep=1).logits.argmax(-1)
            seconds.append(perf_counter() - start)
    return seconds


def measure(source: str, setting: Setting, work: Work) -> float:
    """Tokens per second; a decoding rate excludes the prefill."""
    prefill, *steps = time_passes(source, setting, work, work.prompt + work.steps)
    return work.batch * (work.steps / sum(steps) if steps else work.prompt / prefill)


def screen(source: str, setting: Setting, work: Work) -> float:
    """A quick estimate of `measure`, from the fastest of a few passes, since the first is cold."""
    if not work.steps:
        return max(measure(source, setting, work) for _ in range(2))
    brief = replace(work, prompt=1, steps=min(work.steps, 3))
    _, *steps = time_passes(source, setting, brief, work.prompt + work.steps)
    return work.batch / min(steps)


def choose(source: str, work: Work, dtypes: list[str], screens: bool, compile: bool) -> Setting:
    seconds = {dtype: product_seconds(source, dtype, work.rows) for dtype in dtypes}
    best = Setting(min(seconds, key=seconds.__getitem__))
    if screens:
        hopeful = [dtype for dtype in dtypes if seconds[dtype] < HOPELESS * seconds[best.dtype]]
        caches = ["dynamic", "static"] if work.steps else ["dynamic"]
        settings = [Setting(dtype, kind) for dtype in hopeful for kind in caches]
        if len(settings) > 1:
            best = max(settings, key=lambda setting: screen(source, setting, work))
    if compile:
        # A growing cache would be compiled anew at every step.
        rival = Setting(best.dtype, "static", compiled=True)
        best = max(best, rival, key=lambda setting: screen(source, setting, work))
    return best


def main(
    source: str, works: list[list[int]], dtypes: list[list[str]], repeats: int, **search: bool
) -> dict[str, Any]:
    """Each work has its own `dtypes` to choose from. `search` is passed to `choose`."""
    cells: list[dict[str, Any]] = [{} for _ in works]
    chosen = []
    for cell, sizes, allowed in zip(cells, works, dtypes, strict=True):
        work = Work(*sizes)
        seconds = min(product_seconds(source, dtype, work.rows) for dtype in allowed)
        slowdown = seconds / product_seconds(source, "float32", work.rows)
        if slowdown > HOPELESS and seconds > PATIENCE_SECONDS:
            cell |= {"rates": [], "setting": f"its products take {slowdown:.0f}x float32's time"}
        else:
            chosen.append((choose(source, work, allowed, **search), work, cell))

    # By dtype, since one model is in memory at a time.
    for setting, work, cell in sorted(chosen, key=lambda choice: choice[0].dtype):
        model = load(source, setting.dtype)
        parts = [*model.model.layers, model.lm_head]
        read = [weight for part in parts for weight in part.parameters()]
        measure(source, Setting(setting.dtype), Work(1, 1, 0))  # Pages the weights in.
        cell["rates"] = [measure(source, setting, work) for _ in range(repeats)]
        cell |= {"setting": str(setting), "weight_bytes": sum(weight.nbytes for weight in read)}
    return {"cells": cells}
