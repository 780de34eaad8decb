"""What the CPU and GPU benchmarks share. It needs only the standard library."""

from collections.abc import Sequence
from pathlib import Path
from statistics import median
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
BINARY = ROOT / "target" / "release" / "looplens"
TINY = ROOT / "tests" / "reference" / "ouro-tiny"
GIB = 2**30

OURO: dict[str, Any] = {
    "model_type": "ouro",
    "vocab_size": 49152,
    "hidden_size": 2048,
    "intermediate_size": 5632,
    "num_hidden_layers": 24,
    "num_attention_heads": 16,
    "num_key_value_heads": 16,
    "head_dim": 128,
    "total_ut_steps": 4,
    "early_exit_threshold": 1.0,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-6,
    "rope_theta": 1e6,
    "max_position_embeddings": 65536,
    "tie_word_embeddings": False,
    "torch_dtype": "bfloat16",
    "bos_token_id": 0,
    "eos_token_id": 0,
}

# For `bench --loop-change`: it makes random loops agree about as often as the real weights' do.
LOOP_CHANGE = 0.005
# What was published for those. Synthetic weights must not make guessing any easier.
MOST_AGREEMENT = (0.80, 0.91, 0.96)
FEWEST_STEPS = 1.37


def is_hard_enough(decode: dict[str, Any]) -> bool:
    pairs = zip(decode["agreement"], MOST_AGREEMENT, strict=True)
    return all(got <= most for got, most in pairs) and decode["steps_per_token"] >= FEWEST_STEPS


def percentages(shares: Sequence[float]) -> str:
    return " / ".join(f"{share:.1%}" for share in shares)


def ouro_shapes(config: dict[str, Any]) -> dict[str, list[int]]:
    vocab, hidden, inner = (config[f"{key}_size"] for key in ("vocab", "hidden", "intermediate"))
    norms = ("input_layernorm", "post_attention_layernorm")
    layer = {
        **{norm + suffix: [hidden] for norm in norms for suffix in ("", "_2")},
        **{f"self_attn.{letter}_proj": [hidden, hidden] for letter in "qkvo"},
        "mlp.gate_proj": [inner, hidden],
        "mlp.up_proj": [inner, hidden],
        "mlp.down_proj": [hidden, inner],
    }
    return {
        "lm_head.weight": [vocab, hidden],
        "model.embed_tokens.weight": [vocab, hidden],
        "model.norm.weight": [hidden],
        "model.early_exit_gate.weight": [1, hidden],
        "model.early_exit_gate.bias": [1],
    } | {
        f"model.layers.{index}.{name}.weight": shape
        for index in range(config["num_hidden_layers"])
        for name, shape in layer.items()
    }


def flags(**options: object) -> list[str]:
    """`max_tokens=8, raw=True` becomes `--max-tokens 8 --raw`."""
    words = []
    for name, value in options.items():
        words += ["--" + name.replace("_", "-"), *([] if value is True else [str(value)])]
    return words


def spread(values: Sequence[float]) -> str:
    middle = median(values)
    digits = 0 if middle >= 100 else 1 if middle >= 10 else 2
    if len(values) == 1:
        return f"{middle:,.{digits}f}"
    return f"{middle:,.{digits}f} ({min(values):,.{digits}f}-{max(values):,.{digits}f})"


def ratio(above: Sequence[float], below: Sequence[float]) -> str:
    return f"{median(above) / median(below):.2f}x"


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])


def print_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    print(table(header, rows), end="\n\n", flush=True)
