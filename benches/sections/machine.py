"""The hardware and versions behind the figures."""

import os
import platform
import re
import subprocess
from importlib.metadata import version
from pathlib import Path

from harness import GIB
from runner import Runner

# As /proc/cpuinfo names them.
INSTRUCTIONS = {
    "avx2": "AVX2",
    "avx512f": "AVX-512",
    "avx512_bf16": "bf16",
    "amx_bf16": "AMX",
    "asimd": "NEON",
    "bf16": "bf16",
}


def read_cpuinfo() -> str:
    path = Path("/proc/cpuinfo")
    return path.read_text() if path.exists() else ""


def halves() -> list[str]:
    """The 16-bit types that are worth trying. bf16 is faster only with instructions of its own."""
    return ["f16", "bf16"] if "avx512_bf16" in read_cpuinfo().split() else ["f16"]


def describe(runner: Runner) -> str:
    cpuinfo = read_cpuinfo()
    named = re.search(r"model name\s*: (.*)", cpuinfo)
    cpu = named[1] if named else platform.processor()
    if sets := [name for flag, name in INSTRUCTIONS.items() if flag in cpuinfo.split()]:
        cpu += f" ({', '.join(sets)})"
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / GIB
    versions = [
        subprocess.check_output([runner.binary, "--version"], text=True).strip(),
        *(f"{name} {version(name)}" for name in ("torch", "transformers", "scikit-learn")),
        f"Python {platform.python_version()}",
    ]
    return (
        f"{cpu}, {platform.machine()} {platform.system()}, {memory:.0f} GiB of memory."
        f" Threads for each tool: {runner.threads}.\n{', '.join(versions)}."
    )
