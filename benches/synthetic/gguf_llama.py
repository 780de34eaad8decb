"""Llamas with random 16-bit weights and no tokenizer, for llama.cpp."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from harness import OURO
from workload import INPUTS


@dataclass(frozen=True)
class Shape:
    name: str
    layers: int
    hidden: int
    inner: int
    heads: int
    kv_heads: int
    vocab: int
    is_tied: bool

    def tensors(self) -> dict[str, tuple[int, ...]]:
        hidden, inner = self.hidden, self.inner
        shared = hidden // self.heads * self.kv_heads
        layer = {
            "attn_norm": (hidden,),
            "attn_q": (hidden, hidden),
            "attn_k": (shared, hidden),
            "attn_v": (shared, hidden),
            "attn_output": (hidden, hidden),
            "ffn_norm": (hidden,),
            "ffn_gate": (inner, hidden),
            "ffn_up": (inner, hidden),
            "ffn_down": (hidden, inner),
        }
        return {
            "token_embd": (self.vocab, hidden),
            **{f"blk.{i}.{name}": size for i in range(self.layers) for name, size in layer.items()},
            "output_norm": (hidden,),
            **({} if self.is_tied else {"output": (self.vocab, hidden)}),
        }


SMOLLM2_SHAPE = Shape(
    "smollm2", layers=30, hidden=576, inner=1536, heads=9, kv_heads=3, vocab=49152, is_tied=True
)
# llama.cpp cannot loop, so each loop has layers of its own: 10 GB in all.
OURO_SHAPE = Shape(
    "ouro",
    layers=OURO["num_hidden_layers"] * OURO["total_ut_steps"],
    hidden=OURO["hidden_size"],
    inner=OURO["intermediate_size"],
    heads=OURO["num_attention_heads"],
    kv_heads=OURO["num_key_value_heads"],
    vocab=OURO["vocab_size"],
    is_tied=OURO["tie_word_embeddings"],
)


def gguf_file(shape: Shape, dtype: str) -> Path:
    """`dtype` is f16 or bf16."""
    path = INPUTS / f"{shape.name}-{dtype}.gguf"
    if not path.exists():
        partial = path.with_suffix(".partial")
        write(shape, dtype, partial)
        partial.rename(path)
    return path


def write(shape: Shape, dtype: str, path: Path) -> None:
    import gguf  # Late, since only those who compare with llama.cpp need it.

    writer = gguf.GGUFWriter(path, "llama")
    writer.add_file_type(gguf.LlamaFileType[f"MOSTLY_{dtype.upper()}"])
    writer.add_tokenizer_model("no_vocab")
    writer.add_vocab_size(shape.vocab)
    writer.add_context_length(8192)
    writer.add_block_count(shape.layers)
    writer.add_embedding_length(shape.hidden)
    writer.add_feed_forward_length(shape.inner)
    writer.add_head_count(shape.heads)
    writer.add_head_count_kv(shape.kv_heads)
    writer.add_rope_dimension_count(shape.hidden // shape.heads)
    writer.add_layer_norm_rms_eps(1e-5)

    # By the number of axes. llama.cpp wants its norms in f32.
    noise = np.random.default_rng(0).normal(0, 0.02, 1_000_003)
    kinds = {1: gguf.GGMLQuantizationType.F32, 2: gguf.GGMLQuantizationType[dtype.upper()]}
    # Either type's bits travel as f16.
    halves = gguf.quantize(noise.astype(np.float32), kinds[2]).view(np.float16)
    blocks: dict[int, Any] = {1: np.ones(shape.hidden, np.float32), 2: halves}
    for name, size in shape.tensors().items():
        stored = blocks[len(size)].dtype
        length = math.prod(size) * stored.itemsize
        writer.add_tensor_info(f"{name}.weight", size, stored, length, kinds[len(size)])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for size in shape.tensors().values():
        writer.write_tensor_data(np.resize(blocks[len(size)], size))
    writer.close()
