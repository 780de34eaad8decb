"""A loop probe of the original study's size, beside scikit-learn."""

from harness import GIB, ratio, spread, table
from runner import Runner, peer, run
from synthetic.activations import write_activations
from workload import INPUTS

ACTIVATIONS = (31112, 4, 2048)  # Tokens, loops and width.
L2 = 1e-2


def measure(runner: Runner) -> str:
    array, meta = INPUTS / "probe" / "activations.npy", INPUTS / "probe" / "meta.npz"
    if not meta.exists():
        write_activations(array, meta, ACTIVATIONS)
    options = ["--meta", meta, "--l2", L2, "--keep-prefix", "--no-controls", "--json"]
    ours, theirs = [], []
    for _ in range(runner.repeats):
        ours.append(run(runner.binary, "probe", array, *options))
        theirs.append(peer("scikit-learn", array=str(array), meta=str(meta), l2=L2))
    rows = [
        [
            name,
            spread([fit["seconds"] for fit in fits]),
            ratio([fit["seconds"] for fit in theirs], [fit["seconds"] for fit in fits]),
            f"{max(fit['peak_bytes'] for fit in fits) / GIB:.2f} GiB",
            f"{fits[0]['objective']:.6f}",
            str(fits[0]["iterations"]),
            f"{fits[0]['test_accuracy']:.2%}",
        ]
        for name, fits in (("looplens", ours), ("scikit-learn", theirs))
    ]
    header = ["", "Seconds", "Speed", "Peak memory", "Objective", "Iterations", "Test accuracy"]
    return (
        f"A loop probe on synthetic {list(ACTIVATIONS)} activations in f16, with L2 = {L2}.\n"
        "looplens is timed as a whole process, and scikit-learn without its imports."
        f" {runner.runs}\n\n{table(header, rows)}"
    )
