"""A Hugging Face folder without weights, from which vLLM reads a GGUF file's settings."""

import hashlib
import json
import os
from pathlib import Path
from typing import Any

from packdot import Checkpoint, Error, Tokenizer, __version__
from packdot.vllm._spec import Spec, open_model
from packdot.vllm._tokenizer import convert_tokenizer

ARCHITECTURE = "PackdotForCausalLM"
TEMPLATE = "tokenizer.chat_template"
SAMPLING = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
    "max_tokens": "max_new_tokens",
}
NAMED_TOKENS = {"bos": "bos", "eos": "eos", "unknown": "unk", "padding": "pad"}


def _config(spec: Spec) -> dict[str, Any]:
    """Just what sizes vLLM's cache. The decoder takes the rest from the file."""
    return {
        "architectures": [ARCHITECTURE],
        "model_type": "qwen3",  # transformers lets its heads have any size
        "dtype": "bfloat16",
        "num_hidden_layers": spec.layers,
        "hidden_size": spec.width,
        "num_attention_heads": spec.heads,
        "num_key_value_heads": spec.kv_heads,
        "head_dim": spec.head_size,
        "vocab_size": spec.vocabulary,
        "max_position_embeddings": spec.context,
    }


def _generation_config(checkpoint: Checkpoint) -> dict[str, Any]:
    config = {
        name: checkpoint.metadata[f"general.sampling.{key}"]
        for key, name in SAMPLING.items()
        if f"general.sampling.{key}" in checkpoint.metadata
    }
    try:
        ends = Tokenizer(checkpoint).end_tokens
    except Error:  # the user may have named another tokenizer
        ends = []
    return config | {"do_sample": True, "eos_token_id": ends or None}


def _tokenizer_config(metadata: dict[str, Any]) -> dict[str, Any]:
    config: dict[str, Any] = {"tokenizer_class": "TokenizersBackend"}
    spellings = metadata["tokenizer.ggml.tokens"]
    for key, name in NAMED_TOKENS.items():
        if 0 <= (token := metadata.get(f"tokenizer.ggml.{key}_token_id", -1)) < len(spellings):
            config[f"{name}_token"] = spellings[token]
    templates = [
        {"name": key.removeprefix(TEMPLATE)[1:] or "default", "template": template}
        for key, template in metadata.items()
        if key == TEMPLATE or key.startswith(f"{TEMPLATE}.")
    ]
    if templates:
        config["chat_template"] = templates if len(templates) > 1 else templates[0]["template"]
    return config


def write_folder(path: Path, root: Path, *, tokenizer: bool) -> Path:
    """Returns a folder under `root`, which processes may write at the same time."""
    checkpoint, spec = open_model(str(path))
    files = {
        "config.json": json.dumps(_config(spec)),
        "generation_config.json": json.dumps(_generation_config(checkpoint)),
    }
    if tokenizer:
        try:
            files["tokenizer.json"] = convert_tokenizer(checkpoint).to_str()
        except Error as error:
            raise Error(f"{error}: pass --tokenizer, or --skip-tokenizer-init") from None
        files["tokenizer_config.json"] = json.dumps(_tokenizer_config(checkpoint.metadata))

    # vLLM keeps compiled graphs by the folder's name, so another file must get another name.
    status = path.stat()
    identity = (__version__, str(path), status.st_size, status.st_mtime_ns, checkpoint.tensors)
    folder = root / hashlib.sha256(repr(identity).encode()).hexdigest()[:16]
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in files.items():
        unfinished = folder / f".{name}.{os.urandom(8).hex()}"
        unfinished.write_text(text, "utf-8")
        unfinished.replace(folder / name)
    return folder
