"""Policies for the KV cache: their files, and the search for one."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
from test_calibrated_families import OTHER_TEXT, TEXT, tiny  # noqa: F401

import packdot as pd

ROOT = Path(__file__).parents[3]
NEAR = ["--kv-window", 0, "--kv-sink", 0]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "policy.json"


def mean_bits(policy):
    """Of heads of 64, where a page has half a bit of scales for each value."""
    formats = [entry[side] for entry in policy["layers"] for side in ("keys", "values")]
    return np.mean([16 if name == "f16" else int(name[len("affine")]) + 0.5 for name in formats])


def test_a_search_beats_one_format_of_the_same_size(packdot, real_model, path):
    options = ["-f", TEXT, "--tokens", 256, "--kv-window", 0, "--bits", 3.5, "--device", "cpu"]
    packdot("kv-policy", real_model, path, *options, "--by-head")
    policy = json.loads(path.read_text())
    assert len(policy["layers"]) == 30 * 3
    assert 3.45 < mean_bits(policy) <= 3.5

    tokens = pd.Tokenizer(real_model).encode(OTHER_TEXT.read_text())[:320]

    def log_probabilities(kv):
        logits = pd.LanguageModel(real_model, kv=kv, device="cpu").logits(tokens)[128:]
        return logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)

    exact = log_probabilities("f16")
    even = pd.KvOptions("affine3:g64", keys="affine3:g64:per-channel", sink=64)
    own, plain = (
        (np.exp(exact) * (exact - log_probabilities(kv))).sum() for kv in (str(path), even)
    )
    assert 0 < own < 0.8 * plain


@pytest.mark.parametrize("name", ["gemma4-e", "gpt-oss", "glm"])
def test_other_kinds_of_layers(packdot, tiny, path, name):  # noqa: F811
    """Borrowed caches, windows, sinks, and latent attention."""
    folder, tokens = tiny(name).folder, [7 * i % 101 for i in range(200)]
    search = ["kv-policy", folder, path, "-f", TEXT, "--tokens", 192, *NEAR, "--by-head"]
    exact = pd.LanguageModel(folder, device="cpu").logits(tokens)
    errors = []
    for bits in (6, 14):
        packdot(*search, "--bits", bits, "--device", "cpu")
        logits = pd.LanguageModel(folder, kv=str(path), device="cpu").logits(tokens)
        errors.append(np.linalg.norm(logits - exact))
    assert errors[1] < errors[0] / 2


def test_the_manual_s_file_and_python_s_formats_agree(packdot, real_model, path, tmp_path):
    manual = (ROOT / "docs/kv-cache.md").read_text()
    path.write_text(re.search(r"```json\n(.*?)```", manual, re.DOTALL)[1], encoding="utf-8-sig")
    tokens, out = list(range(100, 360)), tmp_path / "logits.npy"
    flags = ["--tokens", ",".join(map(str, tokens)), "--kv", path, "--device", "cpu", "-o", out]
    assert packdot("logits", real_model, *flags).stderr == ""
    formats = {0: ("affine8", "affine4:g64"), (0, 2): ("affine8", "f16")}
    model = pd.LanguageModel(real_model, kv=pd.KvOptions("compact", formats=formats), device="cpu")
    np.testing.assert_array_equal(model.logits(tokens), np.load(out))


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"packdot_kv_policy": None}, "no KV policy"),
        ({"packdot_kv_policy": 2}, "needs a newer packdot"),
        ({"windows": 1}, "windows is no field"),
        ({"layers": [{"layer": 0, "head": 1}]}, "head is no field"),
        ({"layers": [{"layer": 0, "values": "sketch"}]}, "holds only keys"),
        ({"layers": [{"layer": 30}]}, "layers are 0 to 29"),
        ({"layers": [{"layer": 1, "kv_head": 0}] * 2}, "layer 1 twice"),
        ({"layers": [3]}, "layer is missing"),
    ],
)
def test_bad_files(packdot, real_model, path, fields, message):
    path.write_text(json.dumps({"packdot_kv_policy": 1} | fields))
    assert message in packdot.refusal("run", real_model, "-p", "a", "--kv", path)


def test_bad_searches(real_model, path):
    with pytest.raises(pd.Error, match=r"takes 2\.5 to 16 bits, not 2"):
        pd.write_kv_policy(real_model, path, text=TEXT.read_text(), bits=2)
    with pytest.raises(pd.Error, match="needs 320 tokens in a row"):
        pd.write_kv_policy(real_model, path, text="Too short")
    assert not path.exists()
