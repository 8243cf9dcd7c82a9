"""Token ids against the `tokenizers` package and transformers."""

import json
import random
import subprocess
import unicodedata
from pathlib import Path

import numpy as np
import pytest
from tiny_chat import Gguf, inspect
from tiny_folder import random_weights, write_folder

TEXTS = [
    "",
    " ",
    "Hello, world! It's 9:41, isn't it? WE'LL see; they'Ve gone.",
    "  two leading, two trailing  ",
    "tabs\t\tand\r\nline ends\n\n\n  \n   indented\u00a0\u2003\u3000\u180e\u0085 x",
    "1 12 123 1234 1234567 3.14159 -0.5e10 1,000 ½ ² Ⅷ ٣٤٥ १२३",
    "def f(x):\n    return {'a': [x ** 2, None]}  # note\n\n\tif (p->q != 0) { a<<=1; }\n",
    "naïve café, cafe\u0301, A\u030a \u212b, q\u0307\u0323, ﬁn, İstanbul, straße",
    "Привет, мир! Γειά σου. שלום مرحبا नमस्ते สวัสดี",
    "日本語のテキスト、中文。한국어 \u1112\u1161\u11ab",
    "🙂 👩\u200d👩\u200d👧 🇳🇿 ❤\ufe0f \ufffd \U000e0041 ▁ a▁b",
    "control \x00\x01\x04\x1b[0m\x1c\x7f bytes",
    "<|im_start|>user\nhi <think> there</think><|im_end|> <|im_end <s> a</s>b<0x41>",
    "a" * 700 + " " * 300 + "!" * 200,
]
WORD = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|"
REST = r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
CONTROL = ["<unk>", "<s>", "</s>", "<|im_start|>", "<|im_end|>"]
VOCABULARY = 1024
BYTE_LEVEL = ["qwen2", "qwen35", "llama3", "gpt2", "gpt-4o", "glm4", "minimax-m2"]
# By these, the reader of a folder tells a family.
FAMILY_TOKENS = {
    "gemma3": ["<start_of_turn>"],
    "gemma4": ["<|turn>", "<|channel>"],
    "glm4": ["[gMASK]"],
    "minimax-m2": ["[e~["],
}


def texts():
    """The samples, then a very long word and a long shuffle of their pieces."""
    rng = random.Random(0)
    everything = "".join(TEXTS[:-1])
    starts = [rng.randrange(len(everything)) for _ in range(4000)]
    shuffle = "".join(everything[at : at + rng.randint(1, 6)] for at in starts)
    return [*TEXTS, "".join(filter(str.isalpha, shuffle)) * 3, shuffle]


def ids(packdot, model, text, *options):
    output = packdot("tokenize", model, "-f", "-", *options, input=text.encode(), encoding=None)
    return [int(word) for word in output.stdout.split()]


def train(need, style):
    library = need("tokenizers")
    normalizers, pre = library.normalizers, library.pre_tokenizers
    byte_level = style in BYTE_LEVEL
    tokenizer = library.Tokenizer(library.models.BPE())
    if byte_level:
        tokenizer.pre_tokenizer = pre.ByteLevel(add_prefix_space=False)
        if style != "gpt2":
            digits = r"\p{N}" if style.startswith("qwen") else r"\p{N}{1,3}"
            pattern = WORD + digits + REST
            if style == "qwen35":
                pattern = need("transformers.models.qwen3_5.tokenization_qwen3_5").PRETOKENIZE_REGEX
            if style in ("gpt-4o", "minimax-m2"):
                pattern = need("transformers.integrations.gguf.gguf_tokenizer_mapping")._GPT4O_SPLIT
            tokenizer.pre_tokenizer = pre.Sequence(
                [
                    pre.Split(library.Regex(pattern), "isolated"),
                    pre.ByteLevel(add_prefix_space=False, use_regex=False),
                ]
            )
        if style.startswith("qwen"):
            tokenizer.normalizer = normalizers.NFC()
        options = {"special_tokens": CONTROL, "initial_alphabet": pre.ByteLevel.alphabet()}
    else:
        tokenizer.pre_tokenizer = pre.Metaspace()
        fallback = [f"<0x{byte:02X}>" for byte in range(256)]
        options = {"special_tokens": CONTROL + fallback, "limit_alphabet": 120}
    trainer = library.trainers.BpeTrainer(vocab_size=1000, show_progress=False, **options)
    tokenizer.train_from_iterator([Path(__file__).read_text("utf-8"), *TEXTS[:-2] * 3], trainer)

    if style in ("llama3", "gpt-4o", "glm4"):
        tokenizer.model.ignore_merges = True
    if not byte_level:
        data = json.loads(tokenizer.to_str())
        data["added_tokens"] = data["added_tokens"][: len(CONTROL)]
        data["model"].update(byte_fallback=True, fuse_unk=True, unk_token="<unk>")
        tokenizer = library.Tokenizer.from_str(json.dumps(data))
        if style == "prepend":
            tokenizer.pre_tokenizer = None
            tokenizer.normalizer = normalizers.Sequence(
                [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
            )
        elif style.startswith("gemma"):
            tokenizer.pre_tokenizer = pre.Split(" ", "merged_with_previous")
            tokenizer.normalizer = normalizers.Replace(" ", "▁")
        else:
            tokenizer.pre_tokenizer = pre.Metaspace(prepend_scheme=style, split=False)
    tokenizer.add_tokens([library.AddedToken(t, normalized=False) for t in ("<think>", "</think>")])
    tokenizer.add_special_tokens(FAMILY_TOKENS.get(style, []))
    return tokenizer


def write_json(path, value):
    path.write_text(json.dumps(value), "utf-8")


@pytest.fixture
def folder(tmp_path):
    """A tiny model that has no tokenizer yet."""
    weights = random_weights()
    for name in ("model.embed_tokens.weight", "lm_head.weight"):
        weights[name] = np.resize(weights[name], (VOCABULARY, weights[name].shape[1]))
    return write_folder(tmp_path / "model", weights, vocab_size=VOCABULARY)


def test_the_real_model_matches_transformers(packdot, need, real_model):
    # This class follows tokenizer.json. Since version 5, AutoTokenizer drops its step for digits.
    reference = need("transformers").PreTrainedTokenizerFast(
        tokenizer_file=str(real_model / "tokenizer.json")
    )
    for text in texts():
        assert ids(packdot, real_model, text) == reference.encode(text, add_special_tokens=False)
    text = TEXTS[-2]
    plain = reference.encode(text, add_special_tokens=False, split_special_tokens=True)
    assert ids(packdot, real_model, text, "--no-control") == plain


@pytest.mark.parametrize(
    "style", [*BYTE_LEVEL, "prepend", "first", "always", "never", "gemma3", "gemma4"]
)
def test_trained_tokenizers_match_in_a_folder_and_in_gguf(packdot, need, folder, style):
    tokenizer = train(need, style)
    tokenizer.save(str(folder / "tokenizer.json"))
    gguf = folder.parent / "model.gguf"
    packdot("quantize", folder, gguf, "--type", "f16")
    for text in texts():
        expected = tokenizer.encode(text).ids
        assert ids(packdot, folder, text) == expected, text
        assert ids(packdot, gguf, text) == expected, text


@pytest.mark.parametrize(
    ("style", "name"),
    [("qwen2", "qwen2"), ("llama3", "llama-bpe"), ("prepend", "llama"), ("gemma3", "llama")]
    + [(name, name) for name in ("gemma4", "gpt-4o", "glm4", "minimax-m2")],
)
def test_llama_cpp_reads_the_tokenizers_that_we_write(
    packdot, need, llama_cpp, folder, style, name
):
    tokenizer = train(need, style)
    tokenizer.save(str(folder / "tokenizer.json"))
    packdot("quantize", folder, folder.parent / "model.gguf", "--type", "f16")
    metadata = inspect(packdot, folder.parent / "model.gguf")[0]
    assert metadata.get("tokenizer.ggml.pre", metadata["tokenizer.ggml.model"]) == name
    text = " ".join(TEXTS[i] for i in (2, 5, 8, 12))
    if style in ("gpt-4o", "minimax-m2"):  # older builds cut a word at its combining marks
        text = "".join(c for c in text if not unicodedata.category(c).startswith("M"))
    command = [
        llama_cpp / "llama-tokenize",
        "-m",
        folder.parent / "model.gguf",
        "--ids",
        "--no-bos",
        "-p",
        text,
    ]
    output = subprocess.run(command, capture_output=True, check=True).stdout
    assert json.loads(output) == tokenizer.encode(text).ids


@pytest.mark.parametrize(
    "name", ["dbrx", "smaug-bpe", "tekken", "pixtral", "deepseek-llm", "deepseek-coder", "minicpm5"]
)
def test_named_pre_tokenizers_cut_where_their_makers_do(packdot, need, llama_cpp, folder, name):
    library = need("tokenizers")
    pre = library.pre_tokenizers
    # These merges cross every kind of boundary, so a missing cut shows.
    tokenizer = library.Tokenizer(library.models.BPE())
    tokenizer.pre_tokenizer = as_bytes = pre.ByteLevel(add_prefix_space=False, use_regex=False)
    options = {
        "vocab_size": 1000,
        "max_token_length": 6,
        "initial_alphabet": pre.ByteLevel.alphabet(),
    }
    tokenizer.train_from_iterator(
        TEXTS[:-2], library.trainers.BpeTrainer(show_progress=False, **options)
    )
    tokenizer.pre_tokenizer = pre.ByteLevel(add_prefix_space=False)
    tokenizer.save(str(folder / "tokenizer.json"))
    gguf = Gguf.convert(packdot, folder)
    # Pixtral's tokenizer is Tekken, though llama.cpp cuts as for Llama 3 under that name.
    (path,), (theirs,) = (
        gguf.write(folder / f"{each}.gguf", {"tokenizer.ggml.pre": (each, "STRING")})
        for each in (name, name.replace("pixtral", "tekken"))
    )

    for text in [*TEXTS[2:7], "Привет, мир! Γειά σου. 日本語のテキスト、中文。한국어 a/b//\n/"]:
        if name == "minicpm5":  # older builds of llama.cpp lack it
            patterns = [r"\p{N}{1,3}", WORD + r"\p{N}+" + REST]
            steps = [pre.Split(library.Regex(pattern), "isolated") for pattern in patterns]
            tokenizer.pre_tokenizer = pre.Sequence([*steps, as_bytes])
            tokenizer.model.ignore_merges = True
            expected = tokenizer.encode(text).ids
        else:
            if name.startswith("deepseek"):  # llama.cpp leaves spaces out of the makers' CJK range
                text = text.replace("\u3000", " ").replace("\u2003", " ")
            flags = ["--ids", "--no-bos", "--no-escape", "-p", text]
            command = [llama_cpp / "llama-tokenize", "-m", theirs, *flags]
            expected = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
        assert ids(packdot, path, text) == expected, text


def test_the_runs_of_spaces_that_gemma_3_adds_stand_for_spaces(packdot, need, folder):
    vocab = {spelling: token for token, spelling in enumerate(["a", "▁", "▁▁▁", "▁▁", "▁a"])}
    library = need("tokenizers")
    tokenizer = library.Tokenizer(library.models.BPE(vocab, [("▁▁", "▁"), ("▁", "▁"), ("▁", "a")]))
    tokenizer.normalizer = library.normalizers.Replace(" ", "▁")
    tokenizer.add_tokens([library.AddedToken(run, normalized=False) for run in ("▁▁", "▁▁▁")])
    tokenizer.save(str(folder / "tokenizer.json"))
    text = "a".join(" " * count for count in range(9))
    assert ids(packdot, folder, text) == tokenizer.encode(text).ids


def test_older_files_with_merges_as_strings(packdot, need, folder):
    tokenizer = train(need, "qwen2")
    data = json.loads(tokenizer.to_str())
    data["model"]["merges"] = [" ".join(pair) for pair in data["model"]["merges"]]
    write_json(folder / "tokenizer.json", data)
    assert ids(packdot, folder, texts()[-1]) == tokenizer.encode(texts()[-1]).ids


def test_special_tokens_and_templates_are_gathered(packdot, need, folder):
    tokenizer = train(need, "llama3")
    tokenizer.post_processor = need("tokenizers").processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", 1)]
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    write_json(folder / "generation_config.json", {"eos_token_id": [2, 4, 3]})
    named = [{"name": "default", "template": "{{ eos_token }}"}, {"name": "rag", "template": "x"}]
    write_json(
        folder / "tokenizer_config.json",
        {"eos_token": {"content": "<|im_end|>"}, "chat_template": named},
    )
    assert ids(packdot, folder, "[]", "--chat") == [1, 4]
    write_json(folder / "chat_template.json", {"chat_template": "{{ bos_token }}<think>"})
    assert ids(packdot, folder, "[]", "--chat") == [1, tokenizer.token_to_id("<think>")]
    (folder / "chat_template.jinja").write_bytes(b"\xef\xbb\xbf{% if 1 %}\r\n</s>{% endif %}\r\n")
    assert ids(packdot, folder, "[]", "--chat") == [1, 2]

    packdot("quantize", folder, folder.parent / "model.gguf", "--type", "f16")
    fields = need("gguf").GGUFReader(folder.parent / "model.gguf").fields
    assert fields["tokenizer.ggml.pre"].contents() == "llama-bpe"
    assert fields["tokenizer.ggml.eos_token_ids"].contents() == [4, 2, 3]
    assert {
        fields[f"tokenizer.ggml.{end}_token_id"].contents() for end in ("eos", "eot", "eom")
    } == {2, 3, 4}
    assert len(set(fields["tokenizer.ggml.tokens"].contents())) == VOCABULARY


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"pre_tokenizer": {"type": "Whitespace"}}, "Whitespace"),
        ({"pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": True}}, "add_prefix_space"),
        ({"normalizer": {"type": "Lowercase"}}, "Lowercase"),
        ({"model": {"type": "Unigram"}}, "Unigram"),
        ({"added_tokens": [{"id": 5000, "content": "x"}]}, "5000"),
        ({"added_tokens": [{"id": 5}]}, "content"),
    ],
)
def test_other_tokenizers_are_refused_by_name(packdot, need, folder, change, cause):
    write_json(folder / "tokenizer.json", json.loads(train(need, "llama3").to_str()) | change)
    assert cause in packdot.refusal("tokenize", folder, "-p", "a")
