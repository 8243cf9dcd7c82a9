"""A tiny chat model whose tokens are bytes, as a Hugging Face folder or a GGUF file to edit."""

import json
from dataclasses import dataclass

import numpy as np
from availability import require
from tiny_folder import random_weights, write_folder

CONTROL = ["<s>", "<|im_start|>", "<|im_end|>", "<|pause|>"]
ADDED = [*CONTROL, "<think>", "</think>"]
MERGED = 256
START, TURN, END, PAUSE, THINK, THOUGHT = range(MERGED + 1, MERGED + 1 + len(ADDED))
VOCABULARY = THOUGHT + 2  # the last row is padding, as in Qwen's models
REASONING = "<think>?</think>"
TEMPLATE = """\
{{- bos_token }}
{%- for turn in messages %}
<|im_start|>{{ turn.role }}
{{ turn.content.split('</think>')[-1] }}<|im_end|>
{% endfor %}
{% if add_generation_prompt %}
<|im_start|>assistant
{% endif %}
"""
TOKENS = [(7 * i * i + 3 * i) % VOCABULARY for i in range(12)]


def byte_spellings():
    hidden = iter(range(256, 512))
    return [chr(b if 32 < b < 127 or (b > 160 and b != 173) else next(hidden)) for b in range(256)]


def tokenizer_files():
    """Only "12" is merged, so other text has the ids of its bytes."""
    vocab = {spelling: token for token, spelling in enumerate([*byte_spellings(), "12"])}
    added = [
        {"id": token, "content": text, "special": text in CONTROL}
        for token, text in enumerate(ADDED, START)
    ]
    return {
        "tokenizer.json": {
            "added_tokens": added,
            "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": False},
            "model": {"type": "BPE", "vocab": vocab, "merges": [["1", "2"]]},
        },
        "tokenizer_config.json": {
            "add_bos_token": True,
            "bos_token": "<s>",
            "eos_token": "<|im_end|>",
            "chat_template": TEMPLATE,
        },
    }


def chat_weights(script):
    """After a newline the model says `script`, then letters that depend on the whole context."""
    weights = random_weights()
    random = np.random.default_rng(1)
    table = random.standard_normal((VOCABULARY, 64), np.float32)
    head = np.zeros_like(table)
    head[ord("a") : ord("z") + 1] = random.standard_normal((26, 64))
    # Each step of the script has a channel of its own, which no layer writes to.
    table[:, : len(script)] = 0
    for channel, (before, after) in enumerate(zip([ord("\n"), *script], script, strict=False)):
        table[before, channel], head[after, channel] = 8, 100
    for name, array in weights.items():
        if array.ndim == 1:
            array[:] = 1
        else:
            array *= 2 / np.sqrt(array.shape[1])
        if name.endswith(("o_proj.weight", "down_proj.weight")):
            array[: len(script)] = 0
    return weights | {"model.embed_tokens.weight": table, "lm_head.weight": head}


def write_chat_folder(folder, script=(THINK, *b"?", THOUGHT), shards=1, **config):
    write_folder(folder, chat_weights(script), shards, **{"vocab_size": VOCABULARY, **config})
    for name, value in tokenizer_files().items():
        (folder / name).write_text(json.dumps(value, indent=1))
    return folder


def write_bigram_folder(folder, follows):
    """After token t the logits are follows[t], and 0 elsewhere. Other tokens end the turn."""
    weights = {
        name: np.ones_like(array) if array.ndim == 1 else np.zeros_like(array)
        for name, array in chat_weights(()).items()
    }
    table, head = weights["model.embed_tokens.weight"], weights["lm_head.weight"]
    table[:, 0], head[END, 0] = 1, 100 / 8  # the last norm turns a lone 1 into 8
    for channel, (before, afters) in enumerate(follows.items(), 1):
        table[token_of(before)] = np.eye(64)[channel]
        for after, logit in afters.items():
            head[token_of(after), channel] = logit / 8
    write_chat_folder(folder)
    return write_folder(folder, weights, vocab_size=VOCABULARY, max_position_embeddings=65536)


def token_of(token):
    return ord(token) if isinstance(token, str) else token


def edit_json(path, **fields):
    old = json.loads(path.read_text()) if path.exists() else {}
    path.write_text(json.dumps(old | fields))


@dataclass
class Gguf:
    """The keys, each with its value and the name of its type, and the tensors of an f32 file."""

    keys: dict
    tensors: dict
    architecture: str = "llama"

    @classmethod
    def convert(cls, packdot, folder):
        path = folder.with_suffix(".gguf")
        packdot("quantize", folder, path, "--type", "f32", "-t", 1)
        reader = require("gguf").GGUFReader(path)
        keys = {
            name: (field.contents(), field.types[-1].name)
            for name, field in reader.fields.items()
            if not name.startswith(("GGUF.", "general.architecture"))
        }
        tensors = {tensor.name: np.array(tensor.data) for tensor in reader.tensors}
        return cls(keys, tensors, reader.fields["general.architecture"].contents())

    def write(self, path, keys=None, tensors=None, **options):
        """`keys` and `tensors` replace its own, and None removes one. Returns the files."""
        gguf = require("gguf")
        types = gguf.GGUFValueType
        writer = gguf.GGUFWriter(path, self.architecture, **options)
        for name, entry in (self.keys | (keys or {})).items():
            if entry is None:
                continue
            value, kind = entry
            kinds = (types.ARRAY, types[kind]) if isinstance(value, list) else (types[kind],)
            writer.add_key_value(name, value, *kinds)
        for name, array in (self.tensors | (tensors or {})).items():
            if array is not None:
                writer.add_tensor(name, array)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return writer.format_shard_names(path)


def inspect(packdot, model):
    """The metadata, and the type of each tensor."""
    found = json.loads(packdot("inspect", model, "--json").stdout)
    return found["metadata"], {tensor["name"]: tensor["type"] for tensor in found["tensors"]}


def logits(packdot, model, scratch, *options, **settings):
    output = scratch / "logits.npy"
    ids = ",".join(map(str, TOKENS))
    packdot("logits", model, "--tokens", ids, "-o", output, "-t", 1, *options, **settings)
    return np.load(output)


def ids(packdot, model, *options, **settings):
    return [int(word) for word in packdot("tokenize", model, *options, **settings).stdout.split()]


def chat_ids(packdot, model, text="Hi", *options):
    messages = json.dumps([{"role": "user", "content": text}])
    return ids(packdot, model, "--chat", "-p", messages, *options)


def turn_ids(text=b"Hi"):
    """What TEMPLATE makes of one message."""
    return [START, TURN, *b"user\n", *text, END, *b"\n", TURN, *b"assistant\n"]
