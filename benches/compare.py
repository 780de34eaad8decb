"""Measures looplens beside its peers on the CPU, one after the other, and prints Markdown.

A section that fails does not stop the others, and makes the exit status 1.
"""

import argparse
import os
import sys
from collections.abc import Callable
from pathlib import Path
from time import perf_counter

from harness import BINARY, ROOT
from runner import Failure, Runner
from sections import (
    capture,
    engines,
    evals,
    machine,
    overheads,
    patching,
    probe,
    scale,
    server,
    start,
    steering,
    study,
    wavefront,
)
from workload import INPUTS

PAGE = ROOT / "docs" / "speed.md"
SECTIONS: dict[str, Callable[[Runner], str]] = {
    "machine": machine.describe,
    "smollm2": engines.smollm2,
    "ouro": engines.ouro,
    "wavefront": wavefront.measure,
    "recording": overheads.recording,
    "edits": overheads.edits,
    "start": start.measure,
    "steering": steering.measure,
    "patching": patching.measure,
    "study": study.measure,
    "server": server.measure,
    "probe": probe.measure,
    "evals": evals.measure,
    "capture": capture.measure,
    "contexts": scale.contexts,
    "scale": scale.runs,
}


def with_block(page: str, name: str, text: str) -> str:
    """`page` with `text` between the section's markers, which go at the end if it lacks them."""
    opening, closing = f"<!-- {name} -->", f"<!-- /{name} -->"
    block = f"{opening}\n\n{text}\n\n{closing}"
    if opening not in page and closing not in page:
        return f"{page.rstrip()}\n\n{block}\n"
    before, _, rest = page.partition(opening)
    _, closed, after = rest.partition(closing)
    if not closed:
        raise Failure(f"{PAGE} needs {opening} and then {closing}, or neither")
    return before + block + after


def section_names(text: str) -> list[str]:
    names = text.split(",")
    if unknown := [name for name in names if name not in SECTIONS]:
        raise argparse.ArgumentTypeError(f"{unknown[0]!r} is none of {', '.join(SECTIONS)}")
    return names


def count(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("it must be at least 1")
    return int(text)


def program(text: str) -> Path:
    if not Path(text).is_file():
        raise argparse.ArgumentTypeError(f"{text} is missing: build it first")
    return Path(text).resolve()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--binary", type=program, default=str(BINARY))
    parser.add_argument("--threads", type=count, default=2)
    parser.add_argument("--repeats", type=count, default=3)
    parser.add_argument(
        "--only", type=section_names, metavar="A,B", help=f"among {', '.join(SECTIONS)}"
    )
    parser.add_argument("--write", action="store_true", help="rewrite the tables in docs/speed.md")
    parser.add_argument("--compile", action="store_true", help="also try torch.compile (slow)")
    parser.add_argument(
        "--llama-batched-bench",
        type=program,
        metavar="PATH",
        help="llama.cpp's benchmark, compiled for this machine",
    )
    args = parser.parse_args()
    for library in ("RAYON", "OMP", "MKL", "OPENBLAS"):
        os.environ[f"{library}_NUM_THREADS"] = str(args.threads)
    os.environ |= {"TRANSFORMERS_VERBOSITY": "error", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    INPUTS.mkdir(parents=True, exist_ok=True)

    runner = Runner(args.binary, args.threads, args.repeats, args.compile, args.llama_batched_bench)
    failed = []
    for name in dict.fromkeys(["machine", *(args.only or SECTIONS)]):
        began = perf_counter()
        try:
            text = SECTIONS[name](runner)
            print(f"## {name}\n\n{text}\n", flush=True)
            if args.write:
                PAGE.write_text(with_block(PAGE.read_text(), name, text))
        except Failure as failure:
            failed.append(name)
            print(f"FAILED {name}: {failure}", file=sys.stderr)
        print(f"{name} took {perf_counter() - began:.0f} s", file=sys.stderr)
    if failed:
        sys.exit(f"These sections failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
