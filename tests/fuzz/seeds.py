"""Small valid inputs for each fuzzer to start from: seeds.py FOLDER writes FOLDER/FUZZER/*."""

import json
import math
import struct
import sys
import zlib
from pathlib import Path

TEMPLATES = [
    "{{ bos_token }}{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m['content'] | trim }}"
    "<|im_end|>\n{% endfor %}{%- if add_generation_prompt -%} go {% endif %}{# note #}",
    "{% set ns = namespace(n=0) %}{% for m in messages[::-1] if m.role != 'system' %}"
    "{% if loop.first %}{% continue %}{% elif loop.index0 > 2 %}{% break %}{% else %}"
    "{% set ns.n = ns.n + 1 %}{{ m.content.split('</think>')[-1].lstrip('\\n') }}{% endif %}"
    "{% else %}{{ raise_exception('none') }}{% endfor %}",
    "{% macro f(a, b=2) %}{{ a * b }}{{ f(a - 1) if a > 0 }}{% endmacro %}{{ f(3) }}"
    "{% set t %}x{% endset %}{% filter upper %}{{ t ~ 'é' }}{% endfilter %}"
    "{% generation %}{% for k, v in dict(a=1).items() %}{{ k, v }}{% endfor %}{% endgeneration %}",
    "{{ 7 // -2, 7 % 3, 2 ** 10, 1.5 / 2, not 1 < 2 <= 3, 'a' in 'ab', [1] + [2] * 2, (1,), 1e3 }}"
    "{{ range(1, 9, 3) | list, 'héllo'[1:-1:2], {'a': none, 1: true}.get('a', 2) }}"
    "{{ '\\u00e9\\x41' }}",
    "{{ messages | tojson(indent=2, sort_keys=true, ensure_ascii=true, separators=(',', ':')) }}"
    "{{ messages | selectattr('role', 'equalto', 'user') | map(attribute='content') | join('-') }}"
    "{{ [3, 1] | sort(reverse=true) | unique | reject('odd') | sum, {'b': 1} | dictsort }}"
    "{{ strftime_now('%d %b %Y'), 'a\\nb' | indent(2, true) | replace('a', 'bb', 1) | title }}",
    *(
        "{{ 'a b,1'" + call + " }}{{ [1.5, -2]" + call + " }}"
        for call in [
            *(f" | {name}" for name in ["capitalize", "first", "last", "length", "max", "min"]),
            *(f" | {name}" for name in ["int(7)", "float", "abs", "reverse", "default(1, true)"]),
            *(f".{name}(' ', 1)" for name in ["split", "rsplit", "format"]),
            *(f".{name}('a')" for name in ["count", "find", "join", "strip", "startswith"]),
            *(f" is {name}" for name in ["defined", "iterable", "sameas 1", "divisibleby 2"]),
        ]
    ),
]
WORDS = ["<unk>", "<s>", "</s>", "<think>", "a", "b", "1", "2", "ab", "12"]
TURNS = "{% for m in messages %}<s>{{ m.content }}</s>{% endfor %}"


def gguf(keys, tensors):
    """A tensor is its shape, its type's id, and the elements and bytes of that type's block."""
    codes = {int: (4, "I"), float: (6, "f"), bool: (7, "?"), str: (8, "")}

    def pack(value):
        if isinstance(value, str):
            return struct.pack("<Q", len(value.encode())) + value.encode()
        if isinstance(value, list):
            head = struct.pack("<IQ", codes[type(value[0])][0], len(value))
            return head + b"".join(map(pack, value))
        return struct.pack("<" + codes[type(value)][1], value)

    head, data = struct.pack("<4sIQQ", b"GGUF", 3, len(tensors), len(keys)), b""
    for key, value in keys.items():
        head += pack(key) + pack(9 if isinstance(value, list) else codes[type(value)][0])
        head += pack(value)
    for name, (shape, kind, elements, size) in tensors.items():
        head += pack(name) + struct.pack(f"<I{len(shape)}Q", len(shape), *shape[::-1])
        head += struct.pack("<IQ", kind, len(data))
        data += b"\x35" * (math.prod(shape) // elements * size)
        data += bytes(-len(data) % 32)
    return head + bytes(-len(head) % 32) + data


def gguf_seeds():
    for name, scaling in [("llama", "linear"), ("qwen3", "yarn")]:
        sizes = {"block_count": 1, "embedding_length": 4, "feed_forward_length": 4}
        sizes |= {"context_length": 64, "attention.head_count": 2, "attention.head_count_kv": [1]}
        sizes |= {"attention.key_length": 2, "attention.layer_norm_rms_epsilon": 1e-5}
        sizes |= {"rope.freq_base": 1e4, "rope.scaling.type": scaling, "rope.scaling.factor": 2.0}
        shapes = {"attn_norm": [4], "ffn_norm": [4], "attn_k": [2, 4], "attn_v": [2, 4]}
        shapes |= dict.fromkeys(["attn_q", "attn_output", "ffn_gate", "ffn_up", "ffn_down"], [4, 4])
        if name == "qwen3":
            shapes |= {"attn_q_norm": [2], "attn_k_norm": [2]}
        shapes = {f"blk.0.{part}": shape for part, shape in shapes.items()}
        shapes |= {"token_embd": [3, 4], "output_norm": [4], "rope_freqs": [1]}
        yield gguf(
            {"general.architecture": name, **{f"{name}.{key}": n for key, n in sizes.items()}},
            {f"{part}.weight": (shape, 1, 1, 2) for part, shape in shapes.items()},
        )
    for model in ["gpt2", "llama"]:
        keys = {"model": model, "pre": "qwen2", "tokens": [*WORDS, "<0xFF>"], "bos_token_id": 1}
        keys |= {"token_type": [2, 3, 3, 4, *[1] * 6, 6], "scores": [-1.0] * 11}
        keys |= {"merges": ["a b", "1 2"], "unknown_token_id": 0, "eos_token_ids": [2]}
        keys = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
        yield gguf(
            {**keys, "tokenizer.ggml.add_bos_token": True, "tokenizer.chat_template": TURNS}, {}
        )
    for block in [(2, 32, 18), (12, 256, 144), (16, 256, 66), (40, 64, 36), (42, 128, 34)]:
        tensors = {"a.weight": ([2, 256], *block), "a.scale": ([1], 0, 1, 4)}
        yield gguf({"general.architecture": "qwen3", "llm.block_count": 1}, tensors)
    yield gguf(
        {"split.count": 2, "split.no": 0, "split.tensors.count": 0, "general.alignment": 32}, {}
    )


def safetensors(shapes, kind="BF16", size=2):
    header, end = {"__metadata__": {"format": "pt"}}, 0
    for name, shape in shapes.items():
        start, end = end, end + math.prod(shape) * size
        header[name] = {"dtype": kind, "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    return struct.pack("<Q", len(text)) + text + b"\x35" * end


def safetensors_seeds():
    yield safetensors({"a": [2, 3], "b": [], "c": [0, 4]}, "F32", 4)
    yield safetensors({"a": [2, 1, 2]}, "I64", 8)
    ends = ["x_embedder", "context_embedder", "norm_out.linear", "proj_out"]
    ends += [f"time_guidance_embed.timestep_embedder.linear_{i}" for i in (1, 2)]
    ends += [f"double_stream_modulation_{kind}.linear" for kind in ("img", "txt")]
    ends += ["single_stream_modulation.linear"]
    double = [f"attn.{form.format(x)}" for form in ("to_{}", "add_{}_proj") for x in "qkv"]
    double += [f"attn.norm_{added}{x}" for added in ("", "added_") for x in "qk"]
    double += [f"ff{text}.linear_{way}" for text in ("", "_context") for way in ("in", "out")]
    double += ["attn.to_out.0", "attn.to_add_out"]
    single = ["to_qkv_mlp_proj", "to_out", "norm_q", "norm_k"]
    names = ends + [f"transformer_blocks.0.{name}" for name in double]
    names += [f"single_transformer_blocks.0.attn.{name}" for name in single]
    yield safetensors({f"{name}.weight": [2, 2] for name in names})
    yield safetensors(
        {
            f"model.diffusion_model.{name}.weight": [2, 2]
            for name in ["img_in", "double_blocks.0.img_attn.qkv"]
        }
    )
    vae = ["conv_in", "up_blocks.0.resnets.0.conv1", "mid_block.attentions.0.to_q", "conv_out"]
    yield safetensors(
        {"bn.running_mean": [4], **{f"decoder.{name}.weight": [2, 1, 3, 3] for name in vae}}
    )


def npy_seeds():
    for version, size, order in [(1, 4, False), (2, 2, True), (3, 8, False)]:
        header = f"{{'descr': '<f{size}', 'fortran_order': {order}, 'shape': (2, 1, 3), }}\n"
        length = struct.pack("<H" if version == 1 else "<I", len(header))
        yield b"\x93NUMPY" + bytes([version, 0]) + length + header.encode() + bytes(6 * size)


def bundle_seeds():
    linear = {
        "id": "single_blocks.0.linear1",
        "shape": {"K": 32, "N": 4},
        "matmul_nbits": {"block_size": 16, "groups_per_col": 2, "packed_group_words": 2},
        "q4": {"packed_u32": "64", "scales_f16": "16", "zero_points_u32": "32", "scale_count": 8},
        "i8_dp4a": {"packed_u32": "128", "scales_f32": "16", "k_words": 8},
    }
    files = {"query_norm_scale_f16": "8", "key_norm_scale_f16": "./8"}
    norms = [{"name": "single_blocks.0.norm", "files": files}]
    yield json.dumps({"linears": [linear], "constants": {"qk_norms": norms}}).encode()


def tokenizer_seeds():
    vocab = {word: token for token, word in enumerate([*WORDS, "Ġ", "▁", "▁a", "<0xC3>"])}
    model = {"type": "BPE", "vocab": vocab, "unk_token": "<unk>", "ignore_merges": False}
    added = [{"id": i, "content": WORDS[i], "special": i < 3} for i in (1, 2, 3)]
    first = {"type": "TemplateProcessing", "single": [{"SpecialToken": {"id": "<s>"}}]}
    cuts = [{"type": "Digits", "individual_digits": True}, {"type": "ByteLevel"}]
    marks = [{"type": "Prepend", "prepend": "▁"}]
    marks += [{"type": "Replace", "pattern": {"String": " "}, "content": "▁"}]
    spaces = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": False}
    config = {"num_hidden_layers": 2, "hidden_size": 8, "intermediate_size": 8, "vocab_size": 40}
    config |= {"num_attention_heads": 2, "eos_token_id": [2, 3], "sliding_window": None}
    config |= {"layer_types": ["full_attention"], "max_position_embeddings": 64, "head_dim": 4}
    rope = {"factor": 4, "low_freq_factor": 1, "high_freq_factor": 4, "rope_theta": 1e4}
    for name, scaling, normalizer, pre in [
        ("llama", "llama3", {"type": "NFC"}, {"type": "Sequence", "pretokenizers": cuts}),
        ("qwen2", "yarn", {"type": "Sequence", "normalizers": marks}, None),
        ("qwen3", "linear", None, spaces),
    ]:
        merges = [["a", "b"], "1 2", "▁ a"]
        files = {
            "text": "<s>ab  a12 e\u0301<think>",
            "config.json": config | {"model_type": name, "rope_scaling": rope | {"type": scaling}},
            "generation_config.json": {"bos_token_id": 1},
            "special_tokens_map.json": {"eos_token": {"content": "</s>"}, "pad_token": "<unk>"},
            "tokenizer_config.json": {
                "add_bos_token": True,
                "added_tokens_decoder": {"30": {"content": "<x>", "special": True}},
                "chat_template": [{"name": "default", "template": TURNS}],
            },
            "tokenizer.json": {
                "model": model | {"merges": merges, "byte_fallback": True},
                "added_tokens": added,
                "normalizer": normalizer,
                "pre_tokenizer": pre,
                "post_processor": {"type": "Sequence", "processors": [first]},
            },
        }
        yield json.dumps(files).encode()


def request_seeds():
    schema = {"type": "object", "properties": {"s": {"type": "string", "pattern": "a+"}}}
    function = {"name": "f", "parameters": schema, "strict": True}
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    user = {"role": "user", "content": [{"type": "text", "text": "Hi"}]}
    loop = [user, {"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": "x"}]
    use = {"type": "tool_use", "id": "1", "name": "f", "input": {"s": 1}}
    result = {"type": "tool_result", "tool_use_id": "1", "content": "x"}
    blocks = [{"role": "assistant", "content": [use]}, {"role": "user", "content": [result]}]
    item = {"type": "function_call", "call_id": "1", "name": "f", "arguments": "{}"}
    common = {"max_tokens": 2, "stream": True, "top_p": 0.5, "seed": 1, "logit_bias": {"5": 2}}
    for path, body in [
        ("chat/completions", {"messages": loop, "tools": [{"function": function}], "n": 2}),
        (
            "chat/completions",
            {"messages": [user], "response_format": {"type": "json_schema", "schema": schema}},
        ),
        (
            "completions",
            {"prompt": [[1, 2]], "echo": True, "logprobs": 2, "stop": ["a"], "stream": False},
        ),
        (
            "completions",
            {"prompt": "a", "response_format": {"type": "grammar", "grammar": 'root ::= "a"+'}},
        ),
        ("responses", {"input": [item], "tools": [function], "reasoning": {"effort": "low"}}),
        (
            "messages",
            {
                "messages": blocks,
                "system": "a",
                "tools": [{"name": "f", "input_schema": schema}],
                "tool_choice": {"type": "any"},
            },
        ),
        ("messages/count_tokens", {"messages": [user], "thinking": {"type": "enabled"}}),
        ("embeddings", {"input": ["a", "b"], "dimensions": 3, "encoding_format": "base64"}),
    ]:
        yield json.dumps({"path": f"/v1/{path}", "host": "[::1]:1", "body": common | body}).encode()


ANSWERS = [
    b'\0<think>a</think>\nb<tool_call>{"name": "f", "arguments": {"s": 1}}</tool_call>',
    b"\1<tool_call><function=f><parameter=s>\n1\n</parameter></function></tool_call>",
    b'\2<|tool_call|>[{"name": "f"}]',
    b"\4[TOOL_CALLS]f[ARGS]{}[TOOL_CALLS]f[ARGS]{}",
    b'\5{"name": "f", "parameters": {}}',
    b'\6<|channel>thought\na<channel|><|tool_call>call:f{s:<|"|>a<|"|>,l:[1,{k:"v"}]}<tool_call|>',
    b"\7<tool_call>f<arg_key>s</arg_key><arg_value>1</arg_value></tool_call>",
    b'\10@<tool_call>@<invoke name="f">@<s>@<item>1@</item>@</s>@</invoke>@</tool_call>'.replace(
        b"@", b"]<]minimax[>["
    ),
    b"\11<|channel|>analysis<|message|>a<|end|><|start|>assistant to=functions.f<|message|>{}",
]


def picture_seeds():
    def chunk(name, data):
        checksum = zlib.crc32(name + data)
        return struct.pack(">I", len(data)) + name + data + struct.pack(">I", checksum)

    def segment(marker, data):
        return struct.pack(">BBH", 0xFF, marker, len(data) + 2) + data

    turned = b"MM\0*" + struct.pack(">IHHHIHHI", 8, 1, 0x0112, 3, 1, 6, 0, 0)
    head = chunk(b"IHDR", struct.pack(">IIBBBBB", 64, 64, 8, 4, 0, 0, 0))
    pixels = chunk(b"IDAT", zlib.compress(bytes(64 * 129)))
    yield b"\x89PNG\r\n\x1a\n" + head + chunk(b"eXIf", turned) + pixels + chunk(b"IEND", b"")
    # Plain grey: each table has one code, of one bit, and each block two of those.
    tables = [segment(0xC4, bytes([kind, 1]) + bytes(16)) for kind in (0x00, 0x10)]
    yield b"".join(
        [
            b"\xff\xd8" + segment(0xE1, b"Exif\0\0" + turned),
            segment(0xDB, b"\0" + b"\1" * 64),
            segment(0xC0, struct.pack(">BHHBBBB", 8, 64, 64, 1, 1, 0x11, 0)),
            *tables,
            segment(0xDA, bytes([1, 1, 0, 0, 63, 0])) + bytes(16) + b"\xff\xd9",
        ]
    )


def form_seeds():
    for picture in picture_seeds():
        fields = {b"prompt": b"a", b"size": b"32x16", b"strength": b"0.5", b"image[]": picture}
        head = b'--b\r\nContent-Disposition: form-data; name="%s"\r\n\r\n%s\r\n'
        yield b"".join(head % field for field in fields.items()) + b"--b--\r\n"


SEEDS = {
    "picture": picture_seeds(),
    "form": form_seeds(),
    "gguf": gguf_seeds(),
    "safetensors": safetensors_seeds(),
    "npy": npy_seeds(),
    "bundle": bundle_seeds(),
    "tokenizer": tokenizer_seeds(),
    "answer": ANSWERS,
    "request": request_seeds(),
    "template": map(str.encode, TEMPLATES),
}

if __name__ == "__main__":
    for fuzzer, seeds in SEEDS.items():
        folder = Path(sys.argv[1], fuzzer)
        folder.mkdir(parents=True, exist_ok=True)
        for index, seed in enumerate(seeds):
            (folder / str(index)).write_bytes(seed)
