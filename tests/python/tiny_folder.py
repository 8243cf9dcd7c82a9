"""A tiny random Llama model as a Hugging Face folder, made without transformers."""

import json
import struct

import numpy as np

CONFIG = {
    "model_type": "llama",
    "num_hidden_layers": 2,
    "hidden_size": 64,
    "intermediate_size": 256,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 96,
    "max_position_embeddings": 512,
}


def random_weights(ffn_width=256):
    shapes = {"model.embed_tokens": (96, 64), "model.norm": (64,), "lm_head": (96, 64)}
    for layer in range(2):
        for part, shape in {
            "input_layernorm": (64,),
            "self_attn.q_proj": (64, 64),
            "self_attn.k_proj": (32, 64),
            "self_attn.v_proj": (32, 64),
            "self_attn.o_proj": (64, 64),
            "post_attention_layernorm": (64,),
            "mlp.gate_proj": (ffn_width, 64),
            "mlp.up_proj": (ffn_width, 64),
            "mlp.down_proj": (64, ffn_width),
        }.items():
            shapes[f"model.layers.{layer}.{part}"] = shape
    random = np.random.default_rng(0)
    return {
        f"{name}.weight": random.standard_normal(shape, np.float32)
        for name, shape in shapes.items()
    }


def safetensors_bytes(weights, edit_header=None):
    header, data = {"__metadata__": {"format": "pt"}}, b""
    for name, array in weights.items():
        header[name] = {
            "dtype": f"{array.dtype.kind.upper()}{8 * array.itemsize}",
            "shape": list(array.shape),
            "data_offsets": [len(data), len(data) + array.nbytes],
        }
        data += array.tobytes()
    if edit_header:
        edit_header(header)
    text = json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + data


def folder_files(weights=None, shards=1, **config):
    """The contents of each file, by name."""
    weights = weights or random_weights()
    files = {"config.json": json.dumps({**CONFIG, **config}).encode()}
    if shards == 1:
        return {**files, "model.safetensors": safetensors_bytes(weights)}
    places = {name: f"model-{i % shards}.safetensors" for i, name in enumerate(weights)}
    for shard in sorted(set(places.values())):
        files[shard] = safetensors_bytes(
            {name: array for name, array in weights.items() if places[name] == shard}
        )
    return {**files, "model.safetensors.index.json": json.dumps({"weight_map": places}).encode()}


def write_folder(folder, *arguments, **options):
    folder.mkdir(exist_ok=True)
    for name, contents in folder_files(*arguments, **options).items():
        (folder / name).write_bytes(contents)
    return folder
