"""Each way of writing a model or a prompt gives the same logits, ids and answers."""

import hashlib
import json
import math
import re
import shutil

import numpy as np
import pytest
from tiny_chat import (
    ADDED,
    CONTROL,
    END,
    MERGED,
    PAUSE,
    REASONING,
    START,
    TEMPLATE,
    THINK,
    THOUGHT,
    TURN,
    Gguf,
    chat_ids,
    edit_json,
    ids,
    logits,
    tokenizer_files,
    turn_ids,
    write_chat_folder,
)

GREEDY = ["--temp", 0, "-n", 12, "-t", 1, "--device", "cpu"]
TEXT = "Grüße, 世界 🌍"
TYPES = "tokenizer.ggml.token_type"


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return write_chat_folder(tmp_path_factory.mktemp("plain") / "model")


@pytest.fixture
def folder(plain, tmp_path):
    return shutil.copytree(plain, tmp_path / "model")


@pytest.fixture(scope="module")
def gguf(packdot, plain):
    return Gguf.convert(packdot, plain)


@pytest.fixture(scope="module")
def same(packdot, plain):
    """Checks that a model has the logits and the prompt of the plain folder."""
    expected = logits(packdot, plain, plain.parent)

    def check(model):
        np.testing.assert_array_equal(logits(packdot, model, plain.parent), expected)
        assert chat_ids(packdot, model, "Hi 12") == turn_ids([*b"Hi ", MERGED])

    return check


def linked_like_the_hub_cache(files, root):
    """A snapshot whose entries are relative links to blobs, which are named by their hashes."""
    snapshot = root / "snapshots" / ("c0" * 20)
    snapshot.mkdir(parents=True)
    (root / "blobs").mkdir()
    for file in files:
        blob = hashlib.sha256(file.read_bytes()).hexdigest()
        file.rename(root / "blobs" / blob)
        (snapshot / file.name).symlink_to(f"../../blobs/{blob}")
    return snapshot


GGUF_KEYS = {
    "defaults": dict.fromkeys(
        [
            *["llama.vocab_size", "llama.rope.freq_base", "llama.rope.dimension_count"],
            *["llama.attention.key_length", "llama.attention.value_length", "general.file_type"],
        ]
    ),
    "other number types": {
        "llama.block_count": (2, "UINT8"),
        "llama.context_length": (512, "FLOAT32"),
        "llama.rope.freq_base": (10000, "UINT32"),
        "llama.attention.layer_norm_rms_epsilon": (1e-6, "FLOAT64"),
        "tokenizer.ggml.bos_token_id": (START, "INT64"),
    },
    "per-layer arrays": {
        "llama.feed_forward_length": ([256] * 2, "INT32"),
        "llama.attention.head_count": ([4] * 2, "UINT32"),
        "llama.attention.head_count_kv": ([2] * 2, "INT32"),
    },
    "settings that change nothing": {
        "llama.expert_count": (0, "UINT32"),
        "llama.expert_used_count": (0, "UINT32"),
        "llama.rope.scaling.type": ("none", "STRING"),
        "llama.rope.scaling.factor": (0, "FLOAT32"),
        "llama.attention.causal": (True, "BOOL"),
        "tokenizer.ggml.padding_token_id": (2**32 - 1, "UINT32"),
        "tokenizer.ggml.add_eos_token": (False, "BOOL"),
    },
    "unknown keys": {
        "general.tags": (["a", "é"], "STRING"),
        "general.description": (b"Latin-1: \xe9", "STRING"),
        "quantize.imatrix.chunks_count": (125, "INT32"),
        "general.something.new": (math.nan, "FLOAT32"),
        "tokenizer.chat_templates": (["tool_use"], "STRING"),
        "tokenizer.chat_template.tool_use": ("{% broken", "STRING"),
    },
    "what a merged split file keeps": {
        "split.no": (0, "UINT16"),
        "split.count": (0, "UINT16"),
        "split.tensors.count": (21, "INT32"),
    },
    "a template with CRLF": {"tokenizer.chat_template": (TEMPLATE.replace("\n", "\r\n"), "STRING")},
    "a template with a mark": {"tokenizer.chat_template": ("\ufeff" + TEMPLATE, "STRING")},
}


@pytest.mark.parametrize("keys", GGUF_KEYS.values(), ids=GGUF_KEYS)
def test_gguf_keys(gguf, same, tmp_path, keys):
    same(*gguf.write(tmp_path / "m.gguf", keys))


def test_gguf_version_2_in_another_order_under_any_name(gguf, same, tmp_path):
    backwards = Gguf(dict(reversed(gguf.keys.items())), dict(reversed(gguf.tensors.items())))
    (path,) = backwards.write(tmp_path / "sha256-0123")
    path.write_bytes(b"GGUF\2" + path.read_bytes()[5:])
    same(path)


def test_kv_heads_default_to_the_heads(packdot, gguf, tmp_path):
    key = "llama.attention.head_count_kv"
    wide = {n: np.vstack([a, -a]) for n, a in gguf.tensors.items() if re.search("attn_[kv]", n)}
    (stated,) = gguf.write(tmp_path / "a.gguf", {key: (4, "UINT32")}, wide)
    (unstated,) = gguf.write(tmp_path / "b.gguf", {key: None}, wide)
    assert np.array_equal(logits(packdot, unstated, tmp_path), logits(packdot, stated, tmp_path))


@pytest.mark.parametrize("linked", [False, True], ids=["files", "links"])
def test_any_part_of_a_split_file_with_spaces_and_accents(gguf, same, tmp_path, linked):
    home = tmp_path / "Mes modèles {0} [é]"
    home.mkdir()
    parts = gguf.write(home / "pétit modèle.gguf", split_max_tensors=11, small_first_shard=True)
    assert len(parts) == 3
    if linked:
        home = linked_like_the_hub_cache(parts, home)
    for part in parts:
        same(home / part.name)


def test_a_folder_through_links_and_by_any_spelling(packdot, same, tmp_path, monkeypatch):
    folder = write_chat_folder(tmp_path / "modèle à moi", shards=2)
    snapshot = linked_like_the_hub_cache(list(folder.iterdir()), folder)
    (tmp_path / "latest").symlink_to(snapshot)
    monkeypatch.chdir(snapshot)
    for name in [f"{snapshot}/", ".", tmp_path / "latest", f"../{snapshot.name}//"]:
        same(name)


CONFIGS = {
    "transformers 4.31": {"pretraining_tp": 1, "rope_scaling": None, "torch_dtype": "float16"},
    "transformers 4.57": {"head_dim": 16, "rope_theta": 10000.0, "mlp_bias": False, "dtype": "x"},
    "transformers 5": {"rope_parameters": {"rope_theta": 10000, "rope_type": "default"}},
    "nulls": dict.fromkeys(
        [
            *["head_dim", "sliding_window", "layer_types", "quantization_config", "rope_theta"],
            *["rope_parameters", "attention_bias", "bos_token_id", "eos_token_id", "pad_token_id"],
        ]
    ),
    "counts as floats": {"hidden_size": 64.0, "max_position_embeddings": 5.12e2},
    "a class's default ids": {"bos_token_id": 1, "eos_token_id": 128001, "pad_token_id": -1},
    "not finite": {"a": math.nan, "b": [-math.inf, math.inf], "_name_or_path": 'NaN "Infinity'},
}


@pytest.mark.parametrize("config", CONFIGS.values(), ids=CONFIGS)
def test_configs(folder, same, config):
    edit_json(folder / "config.json", **config)
    same(folder)


TOKENIZER_CONFIGS = {
    "tokens as objects": {"bos_token": {"__type": "AddedToken", "content": "<s>"}},
    "a huge length": {"model_max_length": int(1e30), "pad_token": None, "unk_token": None},
    "an infinite length": {"model_max_length": math.inf},
}


@pytest.mark.parametrize("config", TOKENIZER_CONFIGS.values(), ids=TOKENIZER_CONFIGS)
def test_tokenizer_configs(folder, same, config):
    edit_json(folder / "tokenizer_config.json", **config)
    same(folder)


@pytest.mark.parametrize("left", [{}, {"bos_token": None}], ids=["absent", "null"])
def test_special_tokens_in_their_own_file(folder, same, left):
    config = {"add_bos_token": True, "chat_template": TEMPLATE, **left}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    edit_json(folder / "special_tokens_map.json", bos_token={"content": "<s>"})
    same(folder)


def test_added_tokens_that_only_the_tokenizer_config_lists(packdot, folder):
    added = tokenizer_files()["tokenizer.json"]["added_tokens"]
    edit_json(folder / "tokenizer.json", added_tokens=added[:3])
    decoder = {str(token.pop("id")): token for token in added}
    edit_json(folder / "tokenizer_config.json", added_tokens_decoder=decoder)
    assert ids(packdot, folder, "-p", "".join(ADDED)) == [START, TURN, END, PAUSE, THINK, THOUGHT]
    assert chat_ids(packdot, folder, "<|pause|><think>") == turn_ids([*b"<|pause|>", THINK])


def test_every_text_file_with_a_mark_and_crlf(same, tmp_path):
    folder = write_chat_folder(tmp_path / "model", shards=2)
    edit_json(folder / "tokenizer_config.json", chat_template=None)
    edit_json(folder / "generation_config.json", eos_token_id=END)
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    for path in [*folder.glob("*.json"), folder / "chat_template.jinja"]:
        path.write_text(path.read_text().rstrip() + "\n", "utf-8-sig", newline="\r\n")
    same(folder)


@pytest.mark.parametrize("file", ["config.json", "generation_config.json"])
@pytest.mark.parametrize("ends", [ord("!"), [END, ord("!"), PAUSE]], ids=["one", "several"])
def test_any_listed_end_token_ends_an_answer(packdot, tmp_path, file, ends):
    folder = write_chat_folder(tmp_path / "model", script=b"OK!")
    edit_json(folder / file, eos_token_id=ends)
    packdot("quantize", folder, tmp_path / "m.gguf", "--type", "f32", "-t", 1)
    for model in (folder, tmp_path / "m.gguf"):
        assert packdot("run", model, "-p", "Hi", *GREEDY).stdout == "OK\n"


@pytest.mark.parametrize("kind", [1, 4], ids=["normal", "user-defined"])
def test_an_end_of_turn_that_an_older_converter_typed_as_text(packdot, tmp_path, kind):
    gguf = Gguf.convert(packdot, write_chat_folder(tmp_path / "model", script=[*b"OK", END]))
    types = gguf.keys[TYPES][0]
    types[END] = kind
    keys = {TYPES: (types, "INT32"), "tokenizer.ggml.eos_token_id": (PAUSE, "UINT32")}
    (path,) = gguf.write(tmp_path / "m.gguf", keys)
    assert chat_ids(packdot, path, "<|im_end|>") == turn_ids(b"<|im_end|>")
    assert packdot("run", path, "-p", "Hi", *GREEDY).stdout == "OK\n"


@pytest.mark.parametrize(
    "options",
    [
        "--type Q4_K_M --kv COMPACT --kv-window 0 --kv-sink 0",
        "--type W8A8 --kv Affine4 --device CPU",
        "--type BF16 --kv-keys AFFINE8 --kv-values LUT4 --device Reference",
    ],
)
def test_names_in_any_letter_case(packdot, plain, tmp_path, options):
    expected = logits(packdot, plain, tmp_path, *options.lower().split())
    assert np.array_equal(logits(packdot, plain, tmp_path, *options.split()), expected)


@pytest.mark.parametrize(
    "words",
    [
        "linear --type Q4_0,BF16 --input F32 -m 1 -n 32 -k 32",
        "attention --kv TURBO3 --length 16 --heads 1 --kv-heads 1",
        "indexer --case CUSTOM --format MXFP4 --scale-layout PUBLIC --length 128 --calls 1",
        "sparse --format NVFP4 --method INDEX --length 256 --top 1 --heads 1 --kv-heads 1",
    ],
    ids=lambda words: words.split()[0],
)
def test_benchmarks_take_names_in_any_letter_case(packdot, words):
    def names(words):
        common = ["--device", "cpu", "-r", 1, "-t", 1, "--json"]
        rows = map(json.loads, packdot("bench", *words.split(), *common).stdout.splitlines())
        return [{k: v.lower() for k, v in row.items() if isinstance(v, str)} for row in rows]

    assert names(words) == names(words.lower()) != []


def test_image_options_take_names_in_any_letter_case(flux):
    words = "--steps 1 -t 1 --type Q4_0 --linears Double=W8A8,ENDS=BF16"
    assert np.array_equal(flux.latent(*words.split())[0], flux.latent(*words.lower().split())[0])


ENCODINGS = {
    "UTF-8 with a mark": lambda text: text.encode("utf-8-sig"),
    "UTF-16 with a mark": lambda text: text.encode("utf-16"),
    "UTF-16BE with a mark": lambda text: f"\ufeff{text}".encode("utf-16-be"),
}


@pytest.mark.parametrize("encode", ENCODINGS.values(), ids=ENCODINGS)
def test_prompts_messages_and_templates_in_each_encoding(packdot, plain, tmp_path, encode):
    def file(name, text):
        (tmp_path / name).write_bytes(encode(text))
        return tmp_path / name

    assert ids(packdot, plain, "-f", file("prompt é", TEXT)) == list(TEXT.encode())
    messages = file("messages", json.dumps([{"role": "user", "content": TEXT}], ensure_ascii=False))
    template = ["--chat-template", file("template", TEMPLATE.replace("\n", "\r\n"))]
    assert ids(packdot, plain, "--chat", "-f", messages, *template) == turn_ids(TEXT.encode())


def test_a_piped_chat_with_a_mark(packdot, plain):
    def chat(lines):
        result = packdot("chat", plain, *GREEDY, input=lines, encoding=None)
        return result.stdout, re.findall(rb"prompt: \d+", result.stderr)

    lines = f"{TEXT}\r\nAnd then?\r\n"
    assert chat(lines.encode("utf-8-sig")) == chat(lines.encode("utf-16")) == chat(lines.encode())


@pytest.mark.parametrize(
    "opening", ["", "{{ bos_token }}", "<s>", "\n{{ bos_token }}", "{# note #} {{ bos_token }}"]
)
def test_the_start_token_appears_once_whatever_the_template_writes(
    packdot, plain, tmp_path, opening
):
    (tmp_path / "template").write_text(opening + "{{ messages[0].content }}")
    tokens = chat_ids(packdot, plain, "<s>", "--chat-template", tmp_path / "template")
    assert tokens.count(START) == 1
    assert tokens[-3:] == list(b"<s>")


@pytest.mark.parametrize("prompt", ["Hi", "<s>Hi"])
def test_a_raw_prompt_has_one_start_token(packdot, plain, prompt):
    assert "prompt: 3 tokens" in packdot("run", plain, "--raw", "-p", prompt, *GREEDY).stderr


def test_control_tokens_stay_text_in_run_chat_and_the_system_message(packdot, plain):
    typed = "".join(CONTROL)
    system = [TURN, *b"system\n", *typed.encode(), END, *b"\n"]
    count = f"prompt: {len(system + turn_ids(typed.encode()))} tokens"
    assert count in packdot("run", plain, "--system", typed, "-p", typed, *GREEDY).stderr
    assert count in packdot("chat", plain, "--system", typed, *GREEDY, input=typed).stderr


def test_a_chat_whose_template_drops_earlier_reasoning(packdot, plain):
    questions = ["Why?", "And why is that?", "Thanks."]
    result = packdot("chat", plain, *GREEDY, input="\n".join(questions))
    answers, timings = result.stdout.splitlines(), result.stderr.splitlines()
    assert len(set(answers)) == 3

    messages, before = [], []
    for question, answer, timing in zip(questions, answers, timings, strict=True):
        assert answer.startswith(REASONING)
        messages.append({"role": "user", "content": question})
        text = packdot("tokenize", plain, "--render", "-p", json.dumps(messages)).stdout
        assert REASONING not in text
        assert packdot("run", plain, "--raw", "-p", text, *GREEDY).stdout == answer + "\n"

        # The cache is of use up to the last answer's reasoning, which is no longer in the prompt.
        prompt = ids(packdot, plain, "-p", text)
        cached = f" after {len(before)} cached" if before else ""
        assert timing.startswith(f"prompt: {len(prompt) - len(before)} tokens{cached},")
        messages.append({"role": "assistant", "content": answer})
        before = prompt
