"""The command line itself, `quantize`, `inspect` and `devices`."""

import json
import os
import re
from pathlib import Path

import numpy as np
import pytest
from tiny_chat import write_chat_folder
from tiny_folder import random_weights, write_folder


@pytest.fixture
def folder(tmp_path):
    return write_folder(tmp_path / "model")


def commands(packdot, *words):
    """Every command that --help leads to, with the help of each."""
    text = packdot(*words, "--help").stdout
    if "Commands:" not in text:
        return {" ".join(words): text}
    found = {}
    for name in re.findall(r"^  ([\w-]+)", text, re.MULTILINE):
        found |= commands(packdot, *words, name)
    return found


def test_the_manual_has_every_command_and_only_real_options(packdot):
    manual = (Path(__file__).parents[2] / "docs/command.md").read_text()
    options = {"--help", "--version"}
    for command, text in commands(packdot).items():
        assert f"packdot {command}" in manual
        options |= set(re.findall(r"^  (?:-\w,)?(--[\w-]+)", text, re.MULTILINE))
    assert set(re.findall(r"(?<![\w-])--[a-z][\w-]*", manual)) <= options


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("", "a command is needed"),
        ("frobnicate", "unknown command 'frobnicate'"),
        ("inspect", "MODEL is required"),
        ("inspect a --colour", "--colour"),
        ("devices extra", "extra"),
        ("quantize a b", "--type or --size is required"),
        ("quantize a b --type f16 -t two", "a whole number, not 'two'"),
        ("quantize a b --type f16 -t -1", "--threads: Value -1 not in range 0 to 1024"),
        ("quantize a b --type f16 -t 99999999999", "99999999999"),
        ("logits a -o b --tokens 1,,2", "a whole number, not ''"),
        ("logits a -o b --tokens 1,2,", "a whole number, not ''"),
        ("logits a -o b --tokens 0x10", "a whole number, not '0x10'"),
        ("logits a -o b --tokens 1 --kv-exact-layers 0,-2", "Value -2 not in range"),
        ("run a -p b --seed -1", "--seed: must be a whole number from 0"),
        ("run a -p b --temp nan", "--temp: must be a number"),
        ("run a -p b --min-p 1.5", "--min-p: Value 1.5 not in range"),
        ("image a --steps 2 --times 1,0", "--steps excludes --times"),
        ("image a --only decode", "decode not in {setup,text,warm-up}"),
    ],
)
def test_bad_usage_is_one_line_and_status_2(packdot, words, cause):
    assert cause in packdot.refusal(*words.split(), status=2)


def test_numbers_are_decimal_and_the_last_of_a_repeated_option_counts(packdot, folder, tmp_path):
    packdot("logits", folder, "--tokens", "10,3", "-o", tmp_path / "a.npy")
    packdot("logits", "--tokens", 7, "--tokens", "010, 3", folder, "-o", tmp_path / "b.npy")
    np.testing.assert_array_equal(np.load(tmp_path / "a.npy"), np.load(tmp_path / "b.npy"))


def test_devices_lists_the_back_ends(packdot):
    names = {line.split()[0].split(":")[0] for line in packdot("devices").stdout.splitlines()}
    assert names >= {"cpu", "cuda", "reference"}


@pytest.mark.parametrize("name", ["Q4_0", "q5_1", "Q8_0", "BF16"])
def test_quantize_writes_the_bytes_of_the_gguf_package(packdot, need, folder, tmp_path, name):
    gguf = need("gguf")
    result = packdot("quantize", folder, tmp_path / "out.gguf", "--type", name)
    assert result.stdout == ""
    assert "100%" in result.stderr
    reader = gguf.GGUFReader(tmp_path / "out.gguf")
    assert (
        reader.fields["general.file_type"].contents()
        == gguf.LlamaFileType[f"MOSTLY_{name.upper()}"]
    )
    tensors = {tensor.name: tensor for tensor in reader.tensors}
    assert tensors["output_norm.weight"].tensor_type.name == "F32"
    source = random_weights()["model.layers.1.mlp.down_proj.weight"]
    expected = gguf.quantize(source, gguf.GGMLQuantizationType[name.upper()])
    assert tensors["blk.1.ffn_down.weight"].data.tobytes() == expected.tobytes()


def test_type_at_load_equals_the_written_file_whatever_the_threads(packdot, folder, tmp_path):
    packdot("quantize", folder, tmp_path / "out.gguf", "--type", "q4_k_m", "-t", 3)
    common = ["--tokens", "5,6,7", "-t", 1, "-o"]
    packdot("logits", tmp_path / "out.gguf", *common, tmp_path / "a.npy")
    packdot("logits", folder, "--type", "Q4_K_M", "--kv", "F16", *common, tmp_path / "b.npy")
    np.testing.assert_array_equal(np.load(tmp_path / "a.npy"), np.load(tmp_path / "b.npy"))
    assert "'q9'" in packdot.refusal("logits", folder, "--kv", "q9", *common, tmp_path / "c.npy")


def test_quantize_warnings(packdot, folder, tmp_path):
    first, second = tmp_path / "a.gguf", tmp_path / "b.gguf"
    assert "no tokenizer" in packdot("quantize", folder, first, "--type", "q8_0").stderr
    assert "requantising" not in packdot("quantize", first, second, "--type", "f16").stderr
    assert "requantising" in packdot("quantize", first, second, "--type", "q4_0").stderr
    assert "llama.cpp" in packdot("quantize", folder, second, "--type", "ptq1_0", "--force").stderr


def test_quantize_refusals(packdot, folder, tmp_path):
    out, link = tmp_path / "out.gguf", tmp_path / "link.gguf"
    assert "unknown type 'q7'" in packdot.refusal("quantize", folder, out, "--type", "q7")
    assert "cannot hold w8a8" in packdot.refusal("quantize", folder, out, "--type", "w8a8")
    assert "cannot write" in packdot.refusal("quantize", folder, out / "x", "--type", "f16")
    packdot("quantize", folder, out, "--type", "f16")
    link.symlink_to(out)
    for source, target in [(out, out), (out, link), (folder, folder / "model.safetensors")]:
        assert "is the input" in packdot.refusal("quantize", source, target, "--type", "q8_0")


def test_outputs_are_checked_before_any_work(packdot, folder, tmp_path):
    weights, nowhere = folder / "model.safetensors", tmp_path / "absent/out"
    before = weights.read_bytes()
    assert "is the input" in packdot.refusal("logits", folder, "--tokens", 1, "-o", weights)
    assert weights.read_bytes() == before
    assert "cannot write" in packdot.refusal("logits", "absent.gguf", "--tokens", 1, "-o", nowhere)
    assert "cannot write" in packdot.refusal("quantize", "absent.gguf", nowhere, "--type", "f16")


def test_threads_are_limited_to_the_cores(packdot, folder, tmp_path):
    def logits(threads):
        output = tmp_path / "logits.npy"
        result = packdot("logits", folder, "--tokens", "5,6", "-o", output, "-t", threads)
        return result.stderr, output.read_bytes()

    cores = len(os.sched_getaffinity(0))
    (silence, expected), (warning, actual) = logits(cores), logits(cores + 1)
    assert silence == ""
    assert f"using {cores} threads" in warning
    assert actual == expected


def test_inspect_lists_everything_and_passes_no_escapes(packdot, need, tmp_path):
    gguf = need("gguf")
    path = tmp_path / "m.gguf"
    nasty = "é\x1b[2J\x07\x9b1m\n"
    writer = gguf.GGUFWriter(path, "other")
    writer.add_string(f"key{nasty}", nasty)
    writer.add_array("words", [nasty] * 9)
    writer.add_tensor(f"a{nasty}", np.zeros((2, 128), np.float16))
    writer.add_tensor("b", np.zeros((1, 256), np.float64))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()

    text, as_json = packdot("inspect", path).stdout, packdot("inspect", path, "--json").stdout
    assert "é\\x1b[2J" in text
    assert "f64" in text
    assert all(line.isprintable() for line in (text + as_json).split("\n"))
    summary = json.loads(as_json)
    assert summary["metadata"]["words"] == [nasty] * 9
    assert summary["tensors"][1] == {"name": "b", "type": "f64", "shape": [1, 256], "bytes": 2048}
    assert summary["bits_per_weight"] == (16 + 64) / 2
    assert "F64" in packdot.refusal("quantize", path, tmp_path / "out.gguf", "--type", "f16")
    assert packdot.refusal("inspect", tmp_path / nasty).isprintable()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
def test_text_files_may_have_a_byte_order_mark(packdot, real_model, tmp_path, encoding):
    text = "Grüße, 世界 🌍\n"
    path = tmp_path / "text"
    path.write_bytes(f"\ufeff{text}".encode(encoding))
    expected = packdot("tokenize", real_model, "-f", "-", input=text).stdout
    assert len(expected.split()) > 5
    assert packdot("tokenize", real_model, "-f", path).stdout == expected


def test_an_option_that_does_nothing_is_warned_of(packdot, tmp_path):
    model = write_chat_folder(tmp_path / "model")
    for command, option, when in [
        (["tokenize", "-p", "Hi"], "--no-think", "without --chat"),
        (["tokenize", "--chat", "-p", "[]"], "--no-control", "on messages"),
        (["run", "-p", "Hi", "-n", 1], "--shortlist-sink=64", "without --shortlist"),
        (["run", "-p", "Hi", "-n", 1], "--pure", "without --type"),
        (["run", "-p", "Hi", "-n", 1, "--temp", 0], "--top-p=0.5", "a temperature of 0"),
        (["run", "-p", "Hi", "-n", 1], "--penalty-window=8", "without a penalty"),
    ]:
        assert "warning" not in packdot(*command, model).stderr
        (warning, *_) = packdot(*command, model, option).stderr.splitlines()
        assert f"warning: {option.split('=')[0]}" in warning
        assert when in warning
