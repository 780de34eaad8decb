"""Runs looplens and its peers as child processes, and reads what they print."""

import json
import shlex
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from harness import ROOT, flags
from workload import INPUTS

# A child's peak memory starts at its parent's, so a bare interpreter stands between us and it.
LAUNCHER = """
import resource, subprocess, sys, time
start = time.perf_counter()
status = subprocess.call(sys.argv[1:])
print(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
sys.exit(status)
"""


class Failure(Exception):
    """A section has no figures that can be trusted."""


def run(*command: object) -> dict[str, Any]:
    """The JSON that a command prints, with `peak_bytes` and, unless it timed itself, `seconds`.

    Several lines of JSON are under `lines`.
    """
    words = [str(word) for word in command]
    launch = [sys.executable, "-S", "-c", LAUNCHER, *words]
    done = subprocess.run(launch, stdout=subprocess.PIPE, text=True, check=False)
    if done.returncode:
        raise Failure(f"this command failed: {shlex.join(words)}")
    *output, usage = done.stdout.rstrip().split("\n")
    lines = [json.loads(line) for line in output]
    printed = lines[0] if len(lines) == 1 else {"lines": lines}
    seconds, peak = map(float, usage.split())
    unit = 1 if sys.platform == "darwin" else 1024
    return {"seconds": seconds, "peak_bytes": peak * unit, **printed}


def peer(name: str, **arguments: object) -> dict[str, Any]:
    return run(sys.executable, ROOT / "benches" / "peers.py", name, json.dumps(arguments))


@contextmanager
def run_folder() -> Iterator[Path]:
    # Not in the system's temporary folder, which may be held in memory.
    with TemporaryDirectory(dir=INPUTS) as folder:
        yield Path(folder) / "run"


def read_json(path: Path) -> Any:
    return json.loads(path.read_text())


def stages(folder: Path) -> dict[str, Any]:
    return {stage["stage"]: stage for stage in read_json(folder / "run.json")["stages"]}


@dataclass(frozen=True)
class Runner:
    binary: Path
    threads: int
    repeats: int
    compile: bool
    llama_batched_bench: Path | None

    @property
    def runs(self) -> str:
        """For a caption, since each table may have been written by a command of its own."""
        if self.repeats == 1:
            return "One run each."
        return f"Medians of {self.repeats} runs (lowest-highest)."

    def looplens(self, command: str, model: object, **options: object) -> dict[str, Any]:
        return run(self.binary, command, *flags(model=model, device="cpu", json=True, **options))

    def decode(self, model: object, **options: object) -> dict[str, Any]:
        """`looplens bench` with no prefill, with the entry of its one batch size merged in."""
        result = self.looplens("bench", model, prefill=0, **options)
        [entry] = result["decode"]
        return {**result, **entry}

    @contextmanager
    def study(self, text: str) -> Iterator[Path]:
        """The folder of a study that ran in f32. The study's paths start from `INPUTS`."""
        path = INPUTS / "study.toml"
        path.write_text(text)
        with run_folder() as out:
            run(self.binary, "run", path, *flags(out=out, device="cpu", dtype="f32", json=True))
            yield out
