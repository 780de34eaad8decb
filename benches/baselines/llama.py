"""Checkpoints as transformers' Llama."""

import copy
from functools import lru_cache
from typing import Any

import transformers


@lru_cache(maxsize=1)
def load(source: str, dtype: str) -> Any:
    """A Llama. Ouro becomes one with its layers listed once per loop, less two norms per layer."""
    settings, _ = transformers.LlamaConfig.get_config_dict(source)
    model = transformers.LlamaForCausalLM.from_pretrained(
        source, dtype=dtype, attn_implementation="sdpa"
    )
    layers = model.model.layers
    shared = {id(part): part for part in (model.config, *layers.parameters())}
    for layer in list(layers) * (settings.get("total_ut_steps", 1) - 1):
        again = copy.deepcopy(layer, memo=dict(shared))
        again.self_attn.layer_idx = len(layers)  # Its own slot in the cache.
        layers.append(again)
    model.config.num_hidden_layers = len(layers)
    return model
