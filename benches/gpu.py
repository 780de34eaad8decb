"""Checks looplens on a GPU and measures it beside PyTorch, in under eight minutes; prints Markdown.

It needs no network, and only the standard library; the baseline runs if torch is installed.
The exit status is 1 if a step failed. A missed speed target is not a failure.
"""

import argparse
import ctypes
import json
import math
import os
import shlex
import shutil
import subprocess
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass, field, replace
from importlib.util import find_spec
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from time import monotonic
from typing import Any

from harness import (
    BINARY,
    GIB,
    LOOP_CHANGE,
    OURO,
    ROOT,
    TINY,
    flags,
    is_hard_enough,
    ouro_shapes,
    percentages,
    print_table,
    spread,
)

SECONDS = 465
T4_BYTES = 15 * GIB
MARGIN = 2 * GIB  # Activations, logits and the driver.
PAGE = 32  # Tokens in a page of looplens's cache.


@dataclass(frozen=True)
class Work:
    config: dict[str, Any]
    prompt: int
    tokens: int
    batch: int
    repeats: int

    def cache_tokens(self, batch: int) -> int:
        # `looplens bench` lengthens the replies by the time that it takes to read every prompt.
        length = self.prompt + self.tokens + 1 + (batch - 1) * self.prompt // 256
        return batch * PAGE * math.ceil(length / PAGE)

    def batch_within(self, memory: float) -> int:
        """The most sequences, up to `batch`, whose f16 cache fits beside the weights."""
        weights = 2 * sum(map(math.prod, ouro_shapes(self.config).values()))
        axes = ("total_ut_steps", "num_hidden_layers", "num_key_value_heads", "head_dim")
        room = (memory - MARGIN - weights) / (2 * 2 * math.prod(self.config[a] for a in axes))
        return max((n for n in range(1, self.batch + 1) if self.cache_tokens(n) <= room), default=1)


FULL = Work(OURO, prompt=512, tokens=32, batch=32, repeats=3)
SMALL = Work(
    json.loads((TINY / "config.json").read_text()), prompt=16, tokens=4, batch=4, repeats=1
)


@dataclass
class Steps:
    """Runs commands against one deadline, and keeps what they print in `out`."""

    out: Path
    binary: Path
    deadline: float
    toolkit: dict[str, str] = field(default_factory=dict)
    failures: list[str] = field(default_factory=list)

    def fail(self, name: str, reason: str) -> None:
        self.failures.append(f"{name}: {reason}")
        print(f"FAILED {name}: {reason}", file=sys.stderr)

    def run(self, name: str, limit: float, words: list[str], env: dict[str, str]) -> Any:
        """The JSON that a command prints, or None if it fails or takes over `limit` seconds."""
        start = monotonic()
        limit = min(limit, self.deadline - start)
        if limit <= 0:
            self.fail(name, "no time was left")
            return None
        output, log = self.out / f"{name}.json", self.out / f"{name}.log"
        try:
            with output.open("w") as stdout, log.open("w") as stderr:
                print(shlex.join(words), file=stderr, flush=True)
                subprocess.run(
                    words,
                    stdout=stdout,
                    stderr=stderr,
                    env=os.environ | env,
                    timeout=limit,
                    check=True,
                )
            print(f"{name} took {monotonic() - start:.0f} s", file=sys.stderr)
            return json.loads(output.read_text())
        except subprocess.TimeoutExpired:
            self.fail(name, f"stopped after {limit:.0f} s")
        except subprocess.CalledProcessError as error:
            lines = log.read_text(errors="replace").strip().splitlines()[1:]
            last = [line for line in lines if line.startswith("error")] or lines[-1:]
            self.fail(name, " ".join([f"status {error.returncode}.", *last]))
        except (OSError, ValueError) as error:
            self.fail(name, str(error))
        return None

    def looplens(self, name: str, limit: float, command: str, **options: object) -> Any:
        words = [str(self.binary), command, *flags(json=True, **options)]
        return self.run(name, limit, words, self.toolkit)


def unpack(pack: Path, folder: Path) -> dict[str, str]:
    """The environment that selects the pack's NVRTC; empty if the driver is too old for it."""
    shutil.unpack_archive(pack, folder)
    toolkit, supported = folder / "cuda", ctypes.c_int()
    [builtins] = toolkit.glob("lib/libnvrtc-builtins.so.*")
    major, minor = map(int, builtins.name.split(".")[-2:])
    try:
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(supported))
    except OSError:
        return {}
    if supported.value < 1000 * major + 10 * minor:
        print(f"The driver predates NVRTC {major}.{minor}: using this machine's toolkit.\n")
        return {}
    # First on the path, or a toolkit that is installed would be found by its name instead.
    path = filter(None, [str(toolkit / "lib"), os.environ.get("LD_LIBRARY_PATH")])
    return {"CUDA_PATH": str(toolkit), "LD_LIBRARY_PATH": os.pathsep.join(path)}


def ask_card(query: str) -> str:
    """What nvidia-smi says of the card that CUDA takes, or nothing."""
    card = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")[0] or "0"
    words = ["nvidia-smi", f"--id={card}", f"--query-gpu={query}", "--format=csv,noheader,nounits"]
    try:
        return subprocess.check_output(words, text=True, timeout=5).strip()
    except (OSError, subprocess.SubprocessError):
        return ""


def card_bytes(kind: str) -> int | None:
    answer = ask_card(f"memory.{kind}")
    return int(answer) * 2**20 if answer.isdigit() else None


def parity(steps: Steps, device: str) -> str:
    """Prints a table, and returns the device's name if any check passed."""
    rows, name = [], ""
    for dtype in ("f32", "f16", "bf16"):
        report = steps.looplens(
            f"{device}-check-{dtype}", 60, "check", model=TINY, device=device, dtype=dtype
        )
        verdict = "FAILED"
        if report:
            name, comparison = report["device"], report["comparison"]
            worst = max(difference["relative"] for difference in comparison["differences"])
            verdict = f"within {worst:.1e} of the CPU ({comparison['tolerance']:.0e} is allowed)"
            verdict += f", on {name}"
        rows.append([f"`check` in {dtype}", verdict])

    expected, step = json.loads((TINY / "expected.json").read_text()), f"{device}-greedy"
    text = {"raw": True, "prompt": expected["text"], "max_tokens": len(expected["greedy"])}
    reply = steps.looplens(step, 30, "generate", model=TINY, device=device, dtype="f32", **text)
    is_equal = reply and reply["ids"] == expected["greedy"]
    if reply and not is_equal:
        steps.fail(step, "the ids differ from the reference")
    rows.append(["Greedy ids in f32", "equal to the reference" if is_equal else "FAILED"])
    print_table([f"Parity on {device}", "Result"], rows)
    return name


def run_bench(
    steps: Steps, name: str, device: str, work: Work, batches: list[int], **options: object
) -> Any:
    with TemporaryDirectory() as model:
        (Path(model) / "config.json").write_text(json.dumps(work.config))
        return steps.looplens(
            name,
            120,
            "bench",
            model=model,
            random_weights=True,
            device=device,
            dtype="f16",
            batches=",".join(map(str, batches)),
            prompt_tokens=work.prompt,
            prefill=work.prompt,
            tokens=work.tokens,
            repeats=work.repeats,
            cache_tokens=work.cache_tokens(batches[-1]),
            **options,
        )


def bench(steps: Steps, name: str, device: str, work: Work, batches: list[int]) -> Any:
    """Rates of plain decoding for each batch and then for the prefill, or None."""
    result = run_bench(steps, name, device, work, batches, no_wavefront=True)
    return result and [*(cell["tokens_per_second"] for cell in result["decode"]), result["prefill"]]


def wavefront(steps: Steps, device: str, work: Work) -> None:
    work = replace(work, prompt=min(work.prompt, 128), tokens=5 * work.tokens)
    if result := run_bench(
        steps, f"{device}-wavefront", device, work, [1], loop_change=LOOP_CHANGE
    ):
        [decode] = result["decode"]
        guesses = f"{percentages(decode['agreement'])}, in {decode['steps_per_token']:.2f} steps"
        caveat = "" if is_hard_enough(decode) else ", which is easier than the real weights"
        print_table(
            [f"Wavefront on {device}, synthetic weights", "Agreement", "Target on an H100"],
            [[f"{spread(decode['tokens_per_second'])} tokens/s", guesses + caveat, "450"]],
        )


def baseline(steps: Steps, device: str, work: Work, batches: list[int]) -> dict[str, Any]:
    """By mode: rates as from `bench`, or the reason that there are none."""
    modes = ("eager", "graphs")
    if not find_spec("torch"):
        return dict.fromkeys(modes, "not installed")
    arguments = {**vars(work), "device": device, "batches": batches}
    del arguments["batch"]
    words = [sys.executable, str(ROOT / "benches" / "plain_torch.py"), json.dumps(arguments)]
    result = steps.run("torch", 120, words, {})
    if not result:
        return dict.fromkeys(modes, "FAILED")
    print(f"The baseline is plain torch {result['version']} on {device}, not transformers:")
    print("the same layers, with SDPA and a static KV cache.\n")
    cells = result["cells"]
    return {m: [cell[m] for cell in cells] if m in cells[0] else "needs CUDA" for m in modes}


def fit_t4(steps: Steps, work: Work, memory: float) -> None:
    batch, before = work.batch_within(min(memory, T4_BYTES)), card_bytes("used")
    if before is None:
        steps.fail("t4", "nvidia-smi does not report the memory in use")
        return
    with ThreadPoolExecutor() as pool:
        job = pool.submit(bench, steps, "t4", "cuda", replace(work, repeats=1), [batch])
        used = [before]
        while wait([job], timeout=0.1).not_done:
            used.append(card_bytes("used") or 0)
    (steps.out / "t4-memory.json").write_text(json.dumps(used))
    if not job.result():
        return
    peak = max(used) - before
    if not 0 < peak <= T4_BYTES:
        steps.fail("t4", f"nvidia-smi showed a peak of {peak / GIB:.2f} GiB")
    print_table(
        ["Within a T4's 15 GiB, in f16", "Cache, tokens", "Peak in nvidia-smi, less idle use"],
        [[f"{batch} sequences", f"{work.cache_tokens(batch):,}", f"{peak / GIB:.2f} GiB"]],
    )


def print_speeds(labels: Sequence[str], ours: dict[str, Any], theirs: dict[str, Any]) -> None:
    engines = {f"looplens, {device}": rates or "FAILED" for device, rates in ours.items()}
    engines |= {"PyTorch, eager": theirs["eager"], "PyTorch, CUDA graphs": theirs["graphs"]}
    rows = [
        [name, *([rates] * len(labels) if isinstance(rates, str) else map(spread, rates))]
        for name, rates in engines.items()
    ]
    for device, rates in ours.items():
        for mode, rivals in theirs.items():
            if rates and not isinstance(rivals, str):
                ratios = [median(a) / median(b) for a, b in zip(rates, rivals, strict=True)]
                rows.append([f"{device} over PyTorch's {mode}", *(f"{r:.2f}x" for r in ratios)])
    rows.append(["Target on an H100", "200, and 5x eager", "2,500 at batch 32", "1x PyTorch"])
    print_table(["Tokens/s", *labels], rows)


def measure(steps: Steps, args: argparse.Namespace) -> None:
    work = SMALL if args.small else FULL
    memory = args.memory * GIB if args.memory else card_bytes("free") or 8 * GIB
    batches = [1, work.batch_within(memory)]
    card = ask_card("name,driver_version") or "No NVIDIA card"
    shape = "A tiny shape" if args.small else "Ouro-1.4B's shape"
    print(f"{card}; {memory / GIB:.0f} GiB to fill. {shape}, with random weights in f16.")
    print(f"{work.tokens} greedy tokens after {work.prompt} cached ones;")
    print(f"medians of {work.repeats} runs (lowest-highest).\n")

    names = {device: parity(steps, device) for device in args.devices}
    # The baseline and the memory check come before wgpu's turn, which may use up the time.
    has_cuda = "cuda" in names
    theirs = baseline(steps, "cpu" if args.small and not has_cuda else "cuda", work, batches)
    ours = {}
    for device, name in names.items():
        step = f"{device}-bench"
        if "llvmpipe" in name and not args.small:
            steps.fail(step, "a software adapter was found, not the card. Install a Vulkan driver")
            continue
        ours[device] = bench(steps, step, device, work, batches)
        wavefront(steps, device, work)
        if device == "cuda":
            fit_t4(steps, work, memory)
    labels = [*(f"Decoding, batch {batch}" for batch in batches), f"Prefill, {work.prompt} tokens"]
    print_speeds(labels, ours, theirs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--binary", type=Path, default=BINARY)
    source.add_argument("--pack", type=Path, help="the archive that scripts/pack-gpu wrote")
    parser.add_argument("--out", type=Path, default=ROOT / "target" / "bench" / "gpu")
    parser.add_argument(
        "--devices", choices=["cuda,wgpu", "cuda", "wgpu"], default="cuda,wgpu", metavar="cuda,wgpu"
    )
    parser.add_argument(
        "--memory", type=float, metavar="GIB", help="[default: what nvidia-smi shows free, or 8]"
    )
    parser.add_argument(
        "--small", action="store_true", help="a tiny shape; without cuda, torch runs on the CPU"
    )
    args = parser.parse_args()
    args.devices = args.devices.split(",")
    if not (needed := args.pack or args.binary).is_file():
        parser.error(f"{needed} is missing: run `cargo build --release` or scripts/pack-gpu")
    args.out.mkdir(parents=True, exist_ok=True)
    os.environ["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"  # As nvidia-smi counts.

    steps = Steps(args.out, args.binary.resolve(), monotonic() + SECONDS)
    with TemporaryDirectory() as folder:
        if args.pack:
            steps.binary, steps.toolkit = Path(folder) / "looplens", unpack(args.pack, Path(folder))
        measure(steps, args)
    for failure in steps.failures:
        print(f"- FAILED {failure}")
    print(f"\nRaw results and logs are in {args.out}.")
    sys.exit(bool(steps.failures))


if __name__ == "__main__":
    main()
