"""Whether recording to disk takes more memory as the text grows."""

import numpy as np
from harness import table
from runner import Runner, run_folder
from workload import SMOLLM2, demo_questions, write_prompts

COPIES = (1, 10)


def measure(runner: Runner) -> str:
    rows = []
    for copies in COPIES:
        prompts = write_prompts(demo_questions()[:10] * copies)
        with run_folder() as out:
            result = runner.looplens("capture", SMOLLM2, prompts=prompts, tier="B", out=out)
            tokens = len(np.load(out / "activations" / "meta.npz")["token_id"])
            written = sum(array.stat().st_size for array in out.rglob("*.npy"))
        sizes = [f"{size / 2**20:,.0f} MiB" for size in (written, result["peak_bytes"])]
        rows.append([f"{tokens:,}", *sizes, f"{result['seconds']:.1f}"])
    header = ["Tokens", "Written", "Peak memory", "Seconds"]
    return f"Capturing tier B of unlooped SmolLM2. One run each.\n\n{table(header, rows)}"
