"""`quantize` ruins nothing in silence, loses no file and leaks no path."""

import os
import stat
import subprocess

import numpy as np
import pytest
from tiny_chat import TEMPLATE, Gguf, edit_json, inspect, logits, write_chat_folder
from tiny_folder import random_weights, write_folder

LOW_BIT = ["q1_0", "tq1_0", "tq2_0", "pq2_0"]


def wide_folder(folder, matrix):
    """Its rows are whole blocks of every type. `matrix` makes those of the layers."""
    random = np.random.default_rng(0)
    weights = {}
    for name, array in random_weights().items():
        shape = [{32: 128, 64: 256, 96: 300}.get(n, n) for n in array.shape]
        normal = random.standard_normal(shape, np.float32)
        weights[name] = (
            np.ones_like(normal)
            if array.ndim == 1
            else matrix(normal)
            if "layers" in name
            else normal / 16
        )
    return write_folder(folder, weights, hidden_size=256, vocab_size=300)


def error(got, expected):
    return np.linalg.norm(got - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize("kind", LOW_BIT)
def test_low_bit_types_keep_the_tables_wider(packdot, tmp_path, kind):
    folder = wide_folder(tmp_path / "model", lambda normal: np.sign(normal) / 32)
    path = tmp_path / "m.gguf"
    packdot("quantize", folder, path, "--type", kind)
    _, types = inspect(packdot, path)
    assert [types[f"{name}.weight"] for name in ["token_embd", "output", "blk.0.attn_q"]] == [
        "q4_k",
        "q6_k",
        kind,
    ]
    assert error(logits(packdot, path, tmp_path), logits(packdot, folder, tmp_path)) < 0.15
    assert (
        "token_embd.weight was not trained"
        in packdot("quantize", folder, path, "--type", kind, "--pure").stderr
    )
    assert set(inspect(packdot, path)[1].values()) == {kind, "f32"}


@pytest.mark.parametrize("kind", LOW_BIT)
def test_low_bit_types_refuse_weights_that_were_not_trained_for_them(packdot, tmp_path, kind):
    folder = wide_folder(tmp_path / "model", lambda normal: normal / 16)
    path = tmp_path / "m.gguf"
    assert "--force" in packdot.refusal("quantize", folder, path, "--type", kind)
    assert "--force" in packdot.refusal("logits", folder, "--type", kind, "--tokens", 1, "-o", path)
    assert not path.exists()
    packdot("quantize", folder, path, "--type", kind, "--force")
    assert inspect(packdot, path)[1]["blk.1.ffn_up.weight"] == kind


def test_nvfp4_has_its_tensor_scale(packdot, need, tmp_path):
    gguf = need("gguf")
    folder = wide_folder(tmp_path / "model", lambda normal: normal * 0.002)
    exact = Gguf.convert(packdot, folder).tensors
    packdot("quantize", folder, tmp_path / "m.gguf", "--type", "nvfp4")
    tensors = {tensor.name: tensor for tensor in gguf.GGUFReader(tmp_path / "m.gguf").tensors}
    for name in ["blk.0.attn_k", "blk.1.ffn_down"]:
        codes = tensors[f"{name}.weight"]
        values = gguf.dequantize(codes.data, codes.tensor_type) * tensors[f"{name}.scale"].data
        assert error(values, exact[f"{name}.weight"]) < 0.11
    at_load = logits(packdot, folder, tmp_path, "--type", "nvfp4")
    assert np.array_equal(logits(packdot, tmp_path / "m.gguf", tmp_path), at_load)


def test_a_fallback_to_another_type_is_told(packdot, tmp_path):
    folder = write_chat_folder(tmp_path / "model")
    assert (
        "14 from q2_k to q4_0"
        in packdot("quantize", folder, tmp_path / "m.gguf", "--type", "q2_k", "--pure").stderr
    )
    assert (
        "warning" not in packdot("quantize", folder, tmp_path / "m.gguf", "--type", "q4_0").stderr
    )


def test_an_unknown_architecture_is_refused(packdot, tmp_path):
    model = Gguf.convert(packdot, write_chat_folder(tmp_path / "model"))
    (path,) = model.write(
        tmp_path / "a.gguf", tensors={"blk.0.ffn_gate_inp.weight": np.ones((8, 64), np.float32)}
    )
    command = ["quantize", path, tmp_path / "b.gguf", "--type", "q4_0"]
    assert "ffn_gate_inp" in packdot.refusal(*command)
    path.write_bytes(path.read_bytes().replace(b"llama", b"mamba"))
    assert "mamba" in packdot.refusal(*command)


def test_the_name_the_licence_and_named_templates_are_kept(packdot, tmp_path):
    folder = write_chat_folder(tmp_path / "model", _name_or_path="someone/Tiny-1")
    (folder / "README.md").write_bytes(
        b"\xef\xbb\xbf---\r\nlicense: 'mit' # free\r\n---\r\nlicense: no\r\n"
    )
    templates = [{"name": "default", "template": TEMPLATE}, {"name": "tool_use", "template": "x"}]
    edit_json(folder / "tokenizer_config.json", chat_template=templates)
    packdot("quantize", folder, tmp_path / "m.gguf", "--type", "f16")
    metadata, _ = inspect(packdot, tmp_path / "m.gguf")
    assert (
        metadata.items()
        >= {
            "general.name": "Tiny-1",
            "general.license": "mit",
            "tokenizer.chat_template": TEMPLATE,
            "tokenizer.chat_template.tool_use": "x",
        }.items()
    )


def test_no_local_path_or_error_goes_into_the_file(packdot, tmp_path):
    folder = write_chat_folder(tmp_path / "private", _name_or_path=str(tmp_path / "private"))
    edit_json(folder / "tokenizer.json", model={"type": "WordPiece"})
    assert "WordPiece" in packdot("quantize", folder, tmp_path / "m.gguf", "--type", "f16").stderr
    contents = (tmp_path / "m.gguf").read_bytes()
    assert b"private" not in contents and b"WordPiece" not in contents


def test_a_replaced_file_keeps_its_mode(packdot, tmp_path):
    path = tmp_path / "m.gguf"
    path.touch(0o600)
    packdot("quantize", write_chat_folder(tmp_path / "model"), path, "--type", "f16")
    assert (stat.S_IMODE(path.stat().st_mode), path.read_bytes()[:4]) == (0o600, b"GGUF")


@pytest.mark.parametrize("closed", [[2], [0, 1, 2]])
def test_closed_streams_leave_the_file_clean(packdot, tmp_path, closed):
    command = ["quantize", write_chat_folder(tmp_path / "model"), "--type", "q2_k"]
    packdot(*command, tmp_path / "a.gguf")
    subprocess.run(
        [packdot.path, *command, tmp_path / "b.gguf"],
        check=True,
        preexec_fn=lambda: [os.close(n) for n in closed],
    )
    assert (tmp_path / "b.gguf").read_bytes() == (tmp_path / "a.gguf").read_bytes()
