"""--calibrate, --size and --imatrix, on the tiny models of tiny_families."""

import functools
import json
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import tiny_families
from imatrix import older_imatrix
from tiny_chat import Gguf, tokenizer_files
from tiny_families import FAMILIES, SIZES, assert_close, logits_of

TEXT, OTHER_TEXT = (Path("/usr/share/common-licenses") / name for name in ("GPL-3", "Apache-2.0"))
CALIBRATE = ["--calibrate", TEXT, "--calibrate-tokens", 2048, "--device", "cpu"]


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    """Their tokens are bytes, and one pair of them."""
    tokenizer = tokenizer_files()["tokenizer.json"] | {"added_tokens": []}
    size = len(tokenizer["model"]["vocab"])

    @functools.cache
    def get(name, **settings):
        sizes = {key: size for key in SIZES | FAMILIES[name][1] if key.startswith("vocab_size")}
        saved = tiny_families.save(name, tmp_path_factory.mktemp(name), **sizes, **settings)
        (saved.folder / "tokenizer.json").write_text(json.dumps(tokenizer))
        return saved

    return get


@pytest.fixture
def output(tmp_path):
    return tmp_path / "out.gguf"


@pytest.fixture
def loss(packdot, output):
    def measure(source, *options):
        packdot("quantize", source, output, "-t", 1, *options)
        scoring = ["-f", OTHER_TEXT, "-c", 128, "--chunks", 8, "--reference", source, "--json"]
        result = packdot("eval", output, *scoring, "--device", "cpu", "-t", 1)
        return json.loads(result.stdout)["kl_divergence"]

    return measure


def tensors_in(need, path):
    return {tensor.name: tensor for tensor in need("gguf").GGUFReader(path).tensors}


@pytest.mark.parametrize("name", FAMILIES)
def test_the_stages_give_the_logits_of_transformers(packdot, tiny, name):
    saved, length = tiny(name), 48  # twice the windows, and the least budget of an index
    program = packdot.path.parent / "tests/calibration/staged_logits"
    tokens = saved.tokens[: 2 * length]
    printed = subprocess.check_output([program, saved.folder, *map(str, [length, *tokens])])
    expected = np.concatenate([saved.expected[:length], logits_of(saved.model, tokens[length:])])
    assert_close(np.array(printed.split(), float).reshape(len(tokens), -1), expected)


@pytest.mark.parametrize("name", FAMILIES)
def test_calibration_loses_less_on_another_text(tiny, loss, name):
    folder = tiny(name).folder
    assert loss(folder, "--type", "q4_0", *CALIBRATE) < 0.8 * loss(folder, "--type", "q4_0")


@pytest.mark.parametrize(
    ("name", "matrices"),
    [
        ("gemma4-experts", "ffn_down_exps"),
        ("gemma4-e", "per_layer_model_proj"),
        ("gemma4-e", r"\.(inp_gate|proj)\."),
        ("gpt-oss", "ffn_down_exps"),
        ("glm", "attn_k_b"),
        ("glm", "attn_v_b"),
        ("flash-next", "ple_(key|value)"),
        ("flash-next", "output_hc"),
    ],
)
def test_a_matrix_with_an_input_of_its_own_gains_alone(tiny, loss, name, matrices):
    options = ["--type", "q4_0", "--tensor-type", f"{matrices}=q4_0", "--tensor-type", ".=f32"]
    # With every expert chosen, no tipped choice drowns the loss of one matrix.
    every = {key: 6 for key in ("top_k_experts", "num_experts_per_tok") if key in FAMILIES[name][1]}
    folder = tiny(name, **every).folder
    assert loss(folder, *options, *CALIBRATE) < 0.9 * loss(folder, *options)


@pytest.mark.parametrize("name", FAMILIES)
def test_a_size_is_filled(tiny, loss, output, name):
    folder = tiny(name).folder
    narrowest = loss(folder, "--type", "iq4_nl")
    size = int(1.3 * output.stat().st_size)
    assert loss(folder, "--size", size, "--device", "cpu") < narrowest
    assert 0.97 * size < output.stat().st_size <= size


@pytest.mark.parametrize("name", FAMILIES)
def test_an_importance_matrix_as_llama_cpp_makes_it(need, packdot, tiny, output, tmp_path, name):
    """It has only the layers' products, with a run of columns for each expert or head."""
    plain = tmp_path / "plain.gguf"
    packdot("quantize", tiny(name).folder, plain, "--type", "q4_0")
    before, random = tensors_in(need, plain), np.random.default_rng(1)
    entries = {
        key: random.exponential(size=int(tensor.n_elements // tensor.shape[1]))
        for key, tensor in before.items()
        if key.startswith("blk.") and key.endswith(".weight") and len(tensor.shape) > 1
    }
    (tmp_path / "i.dat").write_bytes(older_imatrix(entries))
    options = ["--type", "q4_0", "--imatrix", tmp_path / "i.dat"]
    assert "lacks" not in packdot("quantize", tiny(name).folder, output, *options).stderr
    for key, tensor in tensors_in(need, output).items():
        weighed = key in entries and tensor.tensor_type.name == "Q4_0"
        assert np.array_equal(tensor.data, before[key].data) != weighed, key


@pytest.mark.parametrize("name", ["gemma4-e", "flash-next"])
def test_a_table_is_converted_plainly(need, packdot, tiny, output, tmp_path, name):
    packdot("quantize", tiny(name).folder, tmp_path / "plain.gguf", "--type", "q4_0")
    packdot("quantize", tiny(name).folder, output, "--type", "q4_0", *CALIBRATE)
    plain, calibrated = tensors_in(need, tmp_path / "plain.gguf"), tensors_in(need, output)
    table = "per_layer_token_embd.weight"
    assert np.array_equal(calibrated[table].data, plain[table].data)


def test_keys_that_no_layer_reads_are_written_too(need, packdot, tiny, output, tmp_path):
    gguf = Gguf.convert(packdot, shutil.copytree(tiny("gemma4-e").folder, tmp_path / "m"))
    idle = {"blk.5.attn_k.weight": gguf.tensors["blk.1.attn_k.weight"]}
    source = gguf.write(tmp_path / "idle.gguf", {}, idle)[0]
    packdot("quantize", source, output, "--size", "1GB", *CALIBRATE)
    written = tensors_in(need, output)
    assert written["blk.1.attn_k.weight"].tensor_type.name == "Q8_0"
    assert written["blk.5.attn_k.weight"].tensor_type.name == "Q5_0"


def test_mxfp4_experts_stay_as_they_are(need, packdot, tiny, loss, output, tmp_path):
    source = tmp_path / "published.gguf"
    packdot(
        "quantize", tiny("gpt-oss").folder, source, "--type", "f32", "--tensor-type", "exps=mxfp4"
    )
    experts = {
        key: tensor for key, tensor in tensors_in(need, source).items() if "exps.weight" in key
    }
    plain = loss(source, "--type", "q4_0")
    size = int(1.2 * output.stat().st_size)
    for choice in (["--type", "q4_0"], ["--size", size]):
        assert loss(source, *choice, *CALIBRATE) < 0.8 * plain
        assert output.stat().st_size <= size
        written = tensors_in(need, output)
        assert {written[key].tensor_type.name for key in experts} == {"MXFP4"}
        assert all(np.array_equal(written[key].data, own.data) for key, own in experts.items())
