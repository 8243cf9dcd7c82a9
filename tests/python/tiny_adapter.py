"""PEFT folders for tiny models, and the weights that they stand for, made without PEFT."""

import json

import numpy as np
from tiny_folder import safetensors_bytes

RANK, ALPHA = 4, 8


def write_adapter(folder, weights, seed=0, targets=("_proj.weight",), **settings):
    """Returns `weights` with the adapter merged."""
    random, tensors, merged = np.random.default_rng(seed), {}, dict(weights)
    for name, array in weights.items():
        if not name.endswith(targets):
            continue
        a = random.standard_normal((RANK, array.shape[1]), np.float32)
        b = random.standard_normal((len(array), RANK), np.float32) * array.std() / 8
        b[~array.any(axis=1)] = 0  # a scripted model stays so
        stem = "base_model.model." + name.removesuffix("weight")
        tensors |= {f"{stem}lora_A.weight": a, f"{stem}lora_B.weight": b}
        merged[name] = array + ALPHA / RANK * (b @ a)
    folder.mkdir(exist_ok=True)
    (folder / "adapter_model.safetensors").write_bytes(safetensors_bytes(tensors))
    config = {"peft_type": "LORA", "r": RANK, "lora_alpha": ALPHA} | settings
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return merged
