"""Ouro and Llama in float64 NumPy: slow, obvious, and independent of the engine under test."""

import json
import shutil
from pathlib import Path

import ml_dtypes
import numpy as np
from safetensors.numpy import load_file, save_file

OURO_TINY = Path(__file__).parent / "reference" / "ouro-tiny"
DTYPES = {"bf16": ml_dtypes.bfloat16, "f16": np.float16, "f32": np.float32}

# Only keys that every real config has, so that a test can leave the optional ones out.
REQUIRED = {
    "vocab_size": 384,
    "hidden_size": 64,
    "intermediate_size": 176,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-5,
    "max_position_embeddings": 2048,
    "bos_token_id": 1,
    "eos_token_id": 2,
}


def write_checkpoint(folder, config, *, shards=1, dtype="bf16", seed=0):
    """Writes a model folder with random weights, and returns its path.

    `config` needs `model_type`; what it lacks of `REQUIRED` is filled in.
    """
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    config = REQUIRED | {"torch_dtype": np.dtype(DTYPES[dtype]).name} | config
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(OURO_TINY / name, folder / name)

    rng = np.random.default_rng(seed)
    tensors = {
        name: random_weight(rng, name, shape).astype(DTYPES[dtype])
        for name, shape in tensor_shapes(config).items()
    }
    if shards == 1:
        save_file(tensors, folder / "model.safetensors")
        return folder

    # Dealt out like cards, so that every layer straddles files.
    files = {
        name: f"model-{i % shards + 1:05}-of-{shards:05}.safetensors"
        for i, name in enumerate(tensors)
    }
    for file in set(files.values()):
        save_file({name: tensors[name] for name in tensors if files[name] == file}, folder / file)
    size = sum(tensor.nbytes for tensor in tensors.values())
    index = {"metadata": {"total_size": size}, "weight_map": files}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))
    return folder


def head_layout(config):
    """Query heads, key-value heads, and the width of one head."""
    heads = config["num_attention_heads"]
    kv_heads = config.get("num_key_value_heads") or heads
    return heads, kv_heads, config.get("head_dim") or config["hidden_size"] // heads


def tensor_shapes(config):
    vocab, hidden, inner = (config[f"{key}_size"] for key in ("vocab", "hidden", "intermediate"))
    heads, kv_heads, head_dim = head_layout(config)
    outside = {"model.embed_tokens.weight": (vocab, hidden), "model.norm.weight": (hidden,)}
    layer = {
        "input_layernorm": (hidden,),
        "self_attn.q_proj": (heads * head_dim, hidden),
        "self_attn.k_proj": (kv_heads * head_dim, hidden),
        "self_attn.v_proj": (kv_heads * head_dim, hidden),
        "self_attn.o_proj": (hidden, heads * head_dim),
        "post_attention_layernorm": (hidden,),
        "mlp.gate_proj": (inner, hidden),
        "mlp.up_proj": (inner, hidden),
        "mlp.down_proj": (hidden, inner),
    }
    if not config.get("tie_word_embeddings"):
        outside["lm_head.weight"] = (vocab, hidden)
    if config["model_type"] == "ouro":
        outside["model.early_exit_gate.weight"] = (1, hidden)
        outside["model.early_exit_gate.bias"] = (1,)
        layer["input_layernorm_2"] = layer["post_attention_layernorm_2"] = (hidden,)
    return outside | {
        f"model.layers.{index}.{name}.weight": shape
        for index in range(config["num_hidden_layers"])
        for name, shape in layer.items()
    }


def random_weight(rng, name, shape):
    if "norm" in name:
        return rng.uniform(0.5, 1.5, shape)
    if "embed" in name:
        return rng.normal(0, 0.03, shape)  # Small enough for eps to matter in the first norm.
    # Attention scores spread by about 1.5: far from uniform, yet rounding errors stay small.
    gain = 1.2 if "q_proj" in name or "k_proj" in name else 1.0
    return rng.normal(0, gain / np.sqrt(shape[-1]), shape)


def forward(folder, ids, *, loops=None, replay=None, step=None, pushes=None, patches=None):
    """Runs one sequence without a cache.

    `replay=(a, b)` loops layers a..b-1 of a Llama, four times unless `loops` says otherwise, as
    h += step * (core(h) - h); `step` defaults to 1 / loops. `pushes` maps (loop index, K) to
    a vector that is added to resid.K inside the core. `patches` maps a site of the core, such as
    "q.1@2", to a function from its value to the one that replaces it. The result holds

        resid     [loops, core layers + 1, tokens, hidden]
        loop_out  [loops, tokens, hidden]
        logits    [loops, tokens, vocab], as if the model left after each loop
        sites     by name, as in `patches`: [tokens, width], or attn_probs [heads, queries, keys]
    """
    model = Model(Path(folder), patches)
    depth = model.config["num_hidden_layers"]
    if model.is_ouro:
        assert replay is None and step is None, "Ouro has its own loop"
        loops = loops or model.config.get("total_ut_steps", 4)
    else:
        loops = loops or (4 if replay else 1)
    start, end = replay or (0, depth)
    step = 1 / loops if step is None else step

    h = model.run(model.weights["model.embed_tokens.weight"][list(ids)], range(start))[-1]
    resid, loop_out, logits = [], [], []
    for t in range(loops):
        states, model.loop = [h], t + 1
        for layer in range(start, end):
            states[-1] = states[-1] + (pushes or {}).get((t, layer), 0)
            states.append(model.run(states[-1], [layer])[-1])
        if model.is_ouro:
            h = readout = model.site("loop_out", model.norm("model.norm", states[-1]))
            model.site("exit_gate", model.gate(h))
        else:
            h = model.site("loop_out", (1 - step) * h + step * states[-1])
            model.loop = None
            readout = model.norm("model.norm", model.run(h, range(end, depth))[-1])
        resid.append(states)
        loop_out.append(h)
        logits.append(model.linear(model.head, readout))
    return {
        "resid": np.array(resid),
        "loop_out": np.array(loop_out),
        "logits": np.array(logits),
        "sites": model.sites,
    }


class Model:
    """The layers of a model folder. Activations are [tokens, width]."""

    def __init__(self, folder, patches=None):
        # `loop` counts from 1, and is None outside the core.
        self.patches, self.sites, self.loop = patches or {}, {}, None
        self.config = json.loads((folder / "config.json").read_text())
        self.is_ouro = self.config["model_type"] == "ouro"
        self.head = "model.embed_tokens" if self.config.get("tie_word_embeddings") else "lm_head"
        self.weights = {
            name: tensor.astype(np.float64)
            for file in folder.glob("model*.safetensors")
            for name, tensor in load_file(file).items()
        }

    def site(self, point, value):
        """Patches and records a value of the core."""
        if self.loop is not None:
            name = f"{point}@{self.loop}"
            self.sites[name] = value = self.patches.get(name, np.asarray)(value)
        return value

    def run(self, h, layers):
        """The residual before these layers, and after each."""
        states = [h]
        for index in layers:
            states.append(self.layer(index, states[-1]))
        return states

    def layer(self, index, h):
        name = f"model.layers.{index}"

        def site(part, value):
            return self.site(f"{part}.{index}", value)

        for before, block, part, norm in (
            ("resid", self.attention, "self_attn", "input_layernorm"),
            ("resid_mid", self.mlp, "mlp", "post_attention_layernorm"),
        ):
            h = site(before, h)
            update = block(f"{name}.{part}", self.norm(f"{name}.{norm}", h), site)
            h = h + (self.norm(f"{name}.{norm}_2", update) if self.is_ouro else update)
        return h

    def attention(self, name, x, site):
        heads, kv_heads, head_dim = head_layout(self.config)
        q, k, v = (
            site(letter, self.linear(f"{name}.{letter}_proj", x)).reshape(len(x), -1, head_dim)
            for letter in "qkv"
        )
        angles = np.outer(np.arange(len(x)), rope_frequencies(self.config))
        patterns, outputs = [], []
        for head in range(heads):
            kv_head = head // (heads // kv_heads)
            scores = rotate(q[:, head], angles) @ rotate(k[:, kv_head], angles).T
            scores = np.where(np.tri(len(x)), scores / np.sqrt(head_dim), -np.inf)
            odds = np.exp(scores - scores.max(axis=1, keepdims=True))
            patterns.append(odds / odds.sum(axis=1, keepdims=True))
            outputs.append(patterns[-1] @ v[:, kv_head])
        site("attn_probs", np.array(patterns))
        joined = site("attn_heads", np.hstack(outputs))
        return site("attn_out", self.linear(f"{name}.o_proj", joined))

    def mlp(self, name, x, site):
        gate, up = self.linear(f"{name}.gate_proj", x), self.linear(f"{name}.up_proj", x)
        act = site("act", gate / (1 + np.exp(-gate)) * up)
        return site("mlp_out", self.linear(f"{name}.down_proj", act))

    def gate(self, h):
        return self.linear("model.early_exit_gate", h) + self.weights["model.early_exit_gate.bias"]

    def norm(self, name, x):
        rms = np.sqrt(np.mean(x**2, axis=1, keepdims=True) + self.config["rms_norm_eps"])
        return self.weights[f"{name}.weight"] * x / rms

    def linear(self, name, x):
        return x @ self.weights[f"{name}.weight"].T


def rotate(x, angles):
    """RoPE: dimensions i and i + head_dim / 2 turn together, as one complex number."""
    real, imaginary = np.hsplit(x, 2)
    turned = (real + 1j * imaginary) * np.exp(1j * angles)
    return np.hstack([turned.real, turned.imag])


def rope_frequencies(config):
    """Radians per position, [head_dim / 2]."""
    # transformers 5 moved `rope_theta` and `rope_scaling` into `rope_parameters`.
    rope = config | (config.get("rope_parameters") or config.get("rope_scaling") or {})
    _, _, head_dim = head_layout(config)
    frequencies = rope.get("rope_theta", 1e4) ** -(np.arange(0, head_dim, 2) / head_dim)
    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind == "default":
        return frequencies
    assert kind == "llama3", f"no oracle for {kind} RoPE"
    # Pairs that turn rarely within the original context are slowed, those that turn often are
    # kept, and those between are blended.
    turns = rope["original_max_position_embeddings"] * frequencies / (2 * np.pi)
    bounds = [rope["low_freq_factor"], rope["high_freq_factor"]]
    return frequencies * np.interp(turns, bounds, [1 / rope["factor"], 1])
