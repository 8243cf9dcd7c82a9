"""What the vLLM plugin tells vLLM of a GGUF file, read back by transformers."""

import json
import os
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from availability import require
from test_tokenizers import TEXTS, folder, texts, train  # noqa: F401
from tiny_chat import Gguf

import packdot as pd

transformers = require("transformers")
folders = require("packdot.vllm._folder")
conversion = require("packdot.vllm._tokenizer")


def described(path, tokenizer=True):
    return folders.write_folder(path, path.parent / "cache", tokenizer=tokenizer)


def check_tokenizer(path):
    own, converted = pd.Tokenizer(path), transformers.AutoTokenizer.from_pretrained(described(path))
    for text in texts():
        tokens = converted.encode(text)
        assert tokens == own.encode(text, start=True, control=True), text
        assert converted.decode(tokens) == own.decode(tokens), text
    return own, converted


def test_the_entry_point_imports_little_and_survives_another_vllm(tmp_path):
    project = tomllib.loads((Path(__file__).parents[3] / "pyproject.toml").read_text())["project"]
    (tmp_path / "vllm.py").touch()
    program = f"""
import pkgutil, sys
register = pkgutil.resolve_name({project["entry-points"]["vllm.general_plugins"]["packdot"]!r})
assert not {{"torch", "vllm"}} & set(sys.modules)
register()
"""
    paths = os.pathsep.join([str(tmp_path), str(Path(pd.__file__).parents[1])])
    result = subprocess.run(
        [sys.executable, "-c", program],
        env=os.environ | {"PYTHONPATH": paths},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0 and "does not fit this vLLM" in result.stderr, result.stderr


def test_a_real_model_keeps_its_sizes_tokens_and_chat_template(real_gguf, real_model):
    own, converted = check_tokenizer(real_gguf)
    chat = [{"role": "user", "content": "Why is the sky blue?"}]
    prompt = converted.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    assert prompt == own.encode_chat(chat)
    assert "<|im_" not in converted.decode(prompt, skip_special_tokens=True)

    written = described(real_gguf)
    ours, theirs = (transformers.AutoConfig.from_pretrained(p) for p in (written, real_model))
    for name in json.loads((written / "config.json").read_text()):
        if name not in ("architectures", "model_type"):
            assert getattr(ours, name) == getattr(theirs, name), name
    assert transformers.GenerationConfig.from_pretrained(written).eos_token_id == own.end_tokens


@pytest.mark.parametrize("style", ["qwen2", "llama3", "gpt2", "prepend", "first", "never"])
def test_trained_tokenizers_are_converted(need, folder, style):  # noqa: F811
    train(need, style).save(str(folder / "tokenizer.json"))
    if style in ("llama3", "prepend"):
        settings = {"bos_token": "<s>", "add_bos_token": True}
        (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    pd.Checkpoint(folder).save(folder.parent / "model.gguf")
    own, _ = check_tokenizer(folder.parent / "model.gguf")
    assert (own.start_token is not None) == (style in ("llama3", "prepend"))


def test_each_pre_tokenizer_cuts_as_packdots(packdot, need, folder):  # noqa: F811
    library = need("tokenizers")
    as_bytes = library.pre_tokenizers.ByteLevel
    # These merges cross every kind of boundary, so a missing cut shows.
    tokenizer = library.Tokenizer(library.models.BPE())
    tokenizer.pre_tokenizer = as_bytes(add_prefix_space=False, use_regex=False)
    sizes = {"vocab_size": 1000, "max_token_length": 6, "initial_alphabet": as_bytes.alphabet()}
    trainer = library.trainers.BpeTrainer(show_progress=False, **sizes)
    tokenizer.train_from_iterator(TEXTS[:-2], trainer)
    tokenizer.pre_tokenizer = as_bytes(add_prefix_space=False)
    tokenizer.save(str(folder / "tokenizer.json"))
    model = Gguf.convert(packdot, folder)

    def named(name):
        return model.write(folder / f"{name}.gguf", {"tokenizer.ggml.pre": (name, "STRING")})[0]

    for names, *_ in conversion.PRE_TOKENIZERS:
        for name in names:
            checkpoint = pd.Checkpoint(named(name))
            own, converted = pd.Tokenizer(checkpoint), conversion.convert_tokenizer(checkpoint)
            for text in TEXTS:
                assert converted.encode(text).ids == own.encode(text, control=True), (name, text)
    with pytest.raises(pd.Error, match="lacks the pre-tokenizer 'deepseek-llm': pass --tokenizer"):
        described(named("deepseek-llm"))


def test_a_file_without_a_tokenizer_and_with_sampling_settings(packdot, folder):  # noqa: F811
    model = Gguf.convert(packdot, folder)
    settings = {"general.sampling.temp": (0.5, "FLOAT32"), "general.sampling.top_k": (7, "INT32")}
    (path,) = model.write(folder / "model.gguf", settings)
    with pytest.raises(pd.Error, match="pass --tokenizer, or --skip-tokenizer-init"):
        described(path)
    written = described(path, tokenizer=False)
    sampling = transformers.GenerationConfig.from_pretrained(written)
    assert (sampling.temperature, sampling.top_k, sampling.eos_token_id) == (0.5, 7, None)
    assert described(path, tokenizer=False) == written
    model.write(path)
    assert described(path, tokenizer=False) != written
