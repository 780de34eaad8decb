"""Plain decoding and prefill, beside transformers and llama.cpp."""

from dataclasses import dataclass
from statistics import median
from typing import Any

from harness import GIB, ratio, spread, table
from runner import Runner, peer
from synthetic.gguf_llama import OURO_SHAPE, SMOLLM2_SHAPE, Shape, gguf_file
from synthetic.ouro import CHECKPOINT, random_weights
from workload import SMOLLM2

from sections.machine import halves

HALVES = ["float16", "bfloat16"]


@dataclass(frozen=True)
class Plan:
    shape: Shape
    prompt: int
    # The tokens to decode at each batch size. The first is 1, which the bandwidth limit is about.
    steps: dict[int, int]
    prefill: int
    # Whether transformers' settings are tried on the model, or only on single matrix products.
    screens: bool


SMOLLM2_PLAN = Plan(SMOLLM2_SHAPE, 16, {1: 32, 8: 32, 32: 32}, prefill=256, screens=True)
OURO_PLAN = Plan(OURO_SHAPE, 2, {1: 8, 8: 4, 32: 4}, prefill=64, screens=False)


def smollm2(runner: Runner) -> str:
    caption = "SmolLM2-135M-Instruct, unlooped. llama.cpp runs its shape, with random weights."
    return f"{caption}\n{compare(runner, SMOLLM2, SMOLLM2_PLAN)}"


def ouro(runner: Runner) -> str:
    model = random_weights()
    speeds = compare(runner, model, OURO_PLAN)
    # A run of its own, because the bandwidth test reads a 2 GiB buffer.
    ours = runner.decode(
        model, batches=1, tokens=4, repeats=1, no_bandwidth=True, no_wavefront=True
    )
    peak, weights = ours["peak_bytes"] / GIB, CHECKPOINT.stat().st_size / GIB
    return (
        "Ouro-1.4B's shape, with random weights. The peers run a Llama of 96 layers, which has two"
        f" norms fewer per layer.\n{speeds}\n"
        f"One sequence takes looplens {peak:.2f} GiB of memory, of which the checkpoint is"
        f" {weights:.2f} GiB and the cache {ours['cache_bytes'] / GIB:.2f} GiB."
    )


def prefill(runner: Runner, model: object, tokens: int, **options: object) -> list[float]:
    # `bench` always decodes too, so it is given the least that it accepts.
    least = {"batches": 1, "prompt_tokens": 1, "tokens": 4, "no_bandwidth": True}
    work = {"prefill": tokens, "repeats": runner.repeats, "no_wavefront": True}
    return list(runner.looplens("bench", model, **least, **work, **options)["prefill"])


def llama_cpp(runner: Runner, shape: Shape, works: list[tuple[int, int, int]]) -> list[list[float]]:
    """For each work, the rates at its better 16-bit type."""
    if not runner.llama_batched_bench:
        return [[] for _ in works]
    options = {"threads": runner.threads, "repeats": runner.repeats, "works": works}
    program = str(runner.llama_batched_bench)
    by_type = [
        peer("llama-cpp", program=program, model=str(gguf_file(shape, dtype)), **options)["rates"]
        for dtype in halves()
    ]
    return [max(rates, key=median) for rates in zip(*by_type, strict=True)]


def beside(ours: list[float], theirs: list[float]) -> list[str]:
    return [spread(theirs), ratio(ours, theirs)] if theirs else ["not run", ""]


def compare(runner: Runner, model: object, plan: Plan) -> str:
    decoding = [(batch, plan.prompt, steps) for batch, steps in plan.steps.items()]
    reading = (1, plan.prefill, 0)
    labels = [f"Decoding {steps} tokens, batch {batch}" for batch, _, steps in decoding]
    labels += [f"Prefill of {plan.prefill}, {precision}" for precision in ("16 bits", "f32")]

    plain: dict[str, Any] = {"repeats": runner.repeats, "no_wavefront": True}
    results, by_type = [], []
    for dtype in halves():
        results += [
            runner.decode(
                model, batches=batch, prompt_tokens=prompt, tokens=steps, dtype=dtype, **plain
            )
            for batch, prompt, steps in decoding
        ]
        rates = [result["tokens_per_second"] for result in results[-len(decoding) :]]
        by_type.append([*rates, prefill(runner, model, plan.prefill, dtype=dtype)])
    in_f32 = prefill(runner, model, plan.prefill, dtype="f32")
    ours = [*(max(rates, key=median) for rates in zip(*by_type, strict=True)), in_f32]
    by_default = [*map(spread, by_type[0]), ""]
    cells = peer(
        "decoding",
        source=str(model),
        works=[*decoding, reading, reading],
        dtypes=[*[["float32", *HALVES]] * len(decoding), HALVES, ["float32"]],
        repeats=runner.repeats,
        screens=plan.screens,
        compile=runner.compile,
    )["cells"]
    llama = [*llama_cpp(runner, plan.shape, [*decoding, reading]), []]

    weights = results[0]["weight_bytes_per_token"]
    bandwidth = max(
        median(result["bandwidth"] for result in results),
        median(cells[0]["rates"]) * cells[0]["weight_bytes"],
        median(llama[0] or [0]) * weights,
    )
    limit = bandwidth / weights
    usual, looplens, transformers, cpp = (
        f"{median(rates) / limit:.0%}" if rates else "not run"
        for rates in (by_type[0][0], ours[0], cells[0]["rates"], llama[0])
    )
    rows = [
        [
            label,
            default,
            spread(own),
            *beside(own, cell["rates"]),
            *beside(own, rival),
            cell["setting"],
        ]
        for label, default, own, cell, rival in zip(
            labels, by_default, ours, cells, llama, strict=True
        )
    ]
    rows.insert(
        1, ["Its share of the bandwidth limit", usual, looplens, transformers, "", cpp, "", ""]
    )
    header = [
        "Tokens/s",
        "looplens, f16",
        "At its best",
        "transformers",
        "Ratio",
        "llama.cpp",
        "Ratio",
    ]
    return (
        f"Plain greedy decoding after prompts of {plan.prompt} tokens. {runner.runs}\n"
        f"Ratios set each tool at its best. For looplens and llama.cpp that is {' or '.join(halves())}; f16 is looplens's default.\n\n"
        + table([*header, "transformers' setting"], rows)
        + f"\n\nA token reads {weights / 1e9:.2f} GB of 16-bit weights, so {bandwidth / 1e9:.1f}"
        f" GB/s limits one sequence to {limit:.3g} tokens/s.\nThat bandwidth is the best of a"
        " threaded 2 GiB read and the peers' own rates."
    )
