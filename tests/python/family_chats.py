"""Tiny models that answer in the syntax of a family, under that family's chat template."""

import json
from dataclasses import dataclass
from importlib.util import find_spec
from itertools import pairwise
from pathlib import Path

import numpy as np
from availability import unavailable
from tiny_chat import byte_spellings, chat_weights
from tiny_folder import write_folder

REASONING = "I should look."
TEXT = "Sunny."
TAG = "]<]minimax[>["
# trl has no copy of MiniMax's template. This one has its marks and its switch.
MINIMAX_TEMPLATE = """\
{%- set tag = ']<]minimax[>[' %}{{ tools | tojson if tools }}
{%- for turn in messages %}]~b]{{ turn.role }}
{{ turn.reasoning_content }}{{ turn.content }}
{%- for call in turn.tool_calls %}{{ tag ~ call.function | tojson }}{% endfor %}[e~[
{% endfor %}]~b]ai
{{ {'enabled': '<mm:think>', 'disabled': '</mm:think>'}.get(thinking_mode or '', '') }}"""


def stock_template(name):
    trl = find_spec("trl") or unavailable("trl, which has copies of them, is not installed")
    return Path(trl.origin).parent / "chat_templates" / f"{name}.jinja"


@dataclass
class Family:
    """The scripts are lists of tokens, in which none comes twice. `text` and `call` end one."""

    template: str | None
    control: list[str]
    reasoning: list[str]
    text: list[str]
    call: list[str]


FAMILIES = {
    "gemma4": Family(
        "gemma4_v10",
        [
            "<|turn>",
            "<turn|>",
            "<|channel>",
            "<channel|>",
            "<|tool_call>",
            "<tool_call|>",
            '<|"|>',
            "<|tool_response>",
        ],
        ["<|channel>thought\n", REASONING, "<channel|>"],
        [TEXT, "<turn|>"],
        [
            "<|tool_call>",
            'call:weather{city:<|"|>Köln',
            '<|"|>',
            "}",
            "<tool_call|>",
            "<|tool_response>",
        ],
    ),
    "gpt-oss": Family(
        "gptoss",
        [
            "<|start|>",
            "<|channel|>",
            "<|constrain|>",
            "<|message|>",
            "<|end|>",
            "<|return|>",
            "<|call|>",
        ],
        [
            "<|channel|>analysis<|message|>",
            REASONING,
            "<|end|>",
            "<|start|>",
            "assistant",
            "<|channel|>",
        ],
        ["final", "<|message|>", TEXT, "<|return|>"],
        [
            "commentary to=functions.weather ",
            "<|constrain|>",
            "json",
            "<|message|>",
            '{"city": "Köln"}',
            "<|call|>",
        ],
    ),
    "glm": Family(
        "glm4_7",
        [
            "[gMASK]",
            "<|user|>",
            "<|observation|>",
            "<think>",
            "</think>",
            "<arg_key>",
            "</arg_value>",
        ],
        [REASONING, "</think>"],
        [TEXT, "<|user|>"],
        [
            "<tool_call>weather",
            "<arg_key>",
            "city</arg_key><arg_value>Köln",
            "</arg_value>",
            "</tool_call>",
            "<|observation|>",
        ],
    ),
    "minimax": Family(
        None,
        ["]~b]", "[e~[", TAG, "<mm:think>", "</mm:think>"],
        ["<mm:think>", REASONING, "</mm:think>"],
        [TEXT, "[e~["],
        [
            TAG,
            f'<tool_call>\n{TAG}<invoke name="weather">{TAG}<city>Köln{TAG}</city>',
            f"{TAG}</invoke>\n{TAG}</tool_call>",
            "[e~[",
        ],
    ),
}


def write_family_folder(folder, name, ending):
    """It goes on from a prompt's last token if the script has that, and else starts the script.

    No file names its end tokens.
    """
    family = FAMILIES[name]
    script = family.reasoning + getattr(family, ending)
    spell = byte_spellings()
    phrases = [text for text in script if len(text) > 1 and text not in family.control]
    vocab = [*spell, *("".join(spell[byte] for byte in text.encode()) for text in phrases)]
    ids = {
        text: token for token, text in enumerate([*map(chr, range(256)), *phrases, *family.control])
    }

    weights = {
        key: np.ones_like(array) if array.ndim == 1 else np.zeros_like(array)
        for key, array in chat_weights(()).items()
    }
    table, head = np.zeros((2, len(ids), 64), np.float32)
    table[:, 0], head[ids[script[0]], 0] = 1, 10
    for channel, (before, after) in enumerate(pairwise(script), 1):
        table[ids[before]], head[ids[after], channel] = np.eye(64)[channel], 10
    weights |= {"model.embed_tokens.weight": table, "lm_head.weight": head}
    write_folder(folder, weights, vocab_size=len(ids), max_position_embeddings=4096)
    tokenizer = {
        "added_tokens": [
            {"id": ids[text], "content": text, "special": True} for text in family.control
        ],
        "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": False},
        "model": {
            "type": "BPE",
            "vocab": {text: token for token, text in enumerate(vocab)},
            "merges": [],
        },
    }
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    source = stock_template(family.template).read_text() if family.template else MINIMAX_TEMPLATE
    (folder / "chat_template.jinja").write_text(source)
    return folder
