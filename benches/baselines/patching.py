"""A loop x layer x position patching map with forward hooks. Each cell is a row of a batch."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from itertools import count
from time import perf_counter
from typing import Any

import torch
from torch import Tensor

from baselines.looped import Looped, copies

Hook = Callable[[object, tuple[Tensor]], Tensor]


def patch(cells: Tensor, layer: int, clean: list[Tensor]) -> Hook:
    """A layer's pre-hook, for one pass. `cells` has each row's loop, layer and position."""
    loops: Iterator[int] = count()

    def hook(_: object, inputs: tuple[Tensor]) -> Tensor:
        loop = next(loops)
        [rows] = torch.where((cells[:, 0] == loop) & (cells[:, 1] == layer))
        if not len(rows):
            return inputs[0]
        # A copy, since the damping needs the loop's input as it was.
        return inputs[0].index_put((rows, cells[rows, 2]), clean[loop][0, cells[rows, 2]])

    return hook


def patching_map(model: Looped, clean: str, corrupted: str, answer: str, foil: str) -> Tensor:
    layers, text = range(model.start, model.end), model.encode(corrupted)
    states = model.run(torch.tensor([model.encode(clean)]), layers).resid
    [right], [wrong] = model.encode(answer), model.encode(foil)
    readout = model.head[right] - model.head[wrong]

    axes = torch.arange(model.loops), torch.tensor(layers), torch.arange(len(text))
    values = []
    for ids, cells in copies(text, torch.cartesian_prod(*axes)):
        with ExitStack() as hooks:
            for layer in layers:
                hook = patch(cells, layer, states[layer])
                hooks.enter_context(model.model.layers[layer].register_forward_pre_hook(hook))
            values.append(model.coda(model.run(ids).loop_out[-1])[:, -1] @ readout)
    return torch.cat(values).view(*map(len, axes))


def main(looped: dict[str, Any], case: dict[str, str], repeats: int) -> dict[str, Any]:
    model, times = Looped(**looped), []
    with torch.inference_mode():
        model.coda(model.run(torch.tensor([[0]])).loop_out[-1])  # The first pass is cold.
        for _ in range(repeats):
            start = perf_counter()
            values = patching_map(model, **case)
            times.append(perf_counter() - start)
    return {"values": values.tolist(), "times": times}
