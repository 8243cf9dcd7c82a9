"""--calibrate, --size and --imatrix, on tiny random models of each kind of layer."""

import json
from pathlib import Path

import numpy as np
import pytest
from imatrix import older_imatrix
from test_logits import GRANITE, HYBRID_EXPERTS, QWEN_EXPERTS, save_model

import packdot as pd

TEXT, OTHER_TEXT = (Path("/usr/share/common-licenses") / name for name in ("GPL-3", "Apache-2.0"))
WIDE = {
    "vocab_size": 256,
    "hidden_size": 256,
    "intermediate_size": 256,
    "num_attention_heads": 4,
    "head_dim": 64,
}
EXPERTS = {"num_experts": 4, "moe_intermediate_size": 256}
MODELS = {
    "biases": ("llama", {**WIDE, "attention_bias": True, "mlp_bias": True}),
    "granite": ("granitemoe", {**GRANITE, **WIDE}),
    "experts": ("qwen3_moe", {**QWEN_EXPERTS, **WIDE, **EXPERTS}),
    "hybrid": (
        "qwen3_5_moe_text",
        {
            **HYBRID_EXPERTS,
            **WIDE,
            **EXPERTS,
            "num_hidden_layers": 2,
            "layer_types": ["linear_attention", "full_attention"],
        },
    ),
}


@pytest.fixture(scope="module")
def model(need, tmp_path_factory):
    """A folder whose tokens are bytes."""
    tokenizers, folders = need("tokenizers"), {}
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.BPE({each: i for i, each in enumerate(alphabet)}, [])
    )
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()

    def get(name="biases"):
        if name not in folders:
            folders[name] = tmp_path_factory.mktemp(name)
            architecture, settings = MODELS[name]
            save_model(
                need,
                folders[name],
                architecture,
                "bfloat16",
                False,
                {**settings, "bos_token_id": None, "eos_token_id": None},
            )
            tokenizer.save(str(folders[name] / "tokenizer.json"))
        return folders[name]

    return get


@pytest.fixture
def loss(packdot, tmp_path):
    def measure(source, *options):
        path = tmp_path / "model.gguf"
        packdot("quantize", source, path, *options)
        scoring = ["-f", OTHER_TEXT, "-c", 256, "--chunks", 8, "--reference", source, "--json"]
        return json.loads(packdot("eval", path, *scoring).stdout)["kl_divergence"]

    return measure


@pytest.mark.parametrize("name", MODELS)
def test_calibration_loses_less_on_another_text(model, loss, name):
    plain = loss(model(name), "--type", "q3_k_m")
    assert (
        loss(model(name), "--type", "q3_k_m", "--calibrate", TEXT, "--calibrate-tokens", 8192)
        < 0.8 * plain
    )


def test_every_device_calibrates(model, loss, devices):
    options = ["--type", "q3_k_m", "--calibrate", TEXT, "--calibrate-tokens", 1024, "--device"]
    expected = loss(model("granite"), *options, "cpu")
    for device in devices:
        if device in ("reference", "webgpu:0", "cuda:0"):
            assert loss(model("granite"), *options, device) == pytest.approx(expected, rel=0.25), (
                device
            )


def test_python_and_any_thread_count_write_the_commands_file(packdot, model, tmp_path):
    options = ["--type", "q2_k", "--calibrate", TEXT, "--calibrate-tokens", 512, "--device", "cpu"]
    result = packdot(
        "quantize", model(), tmp_path / "a.gguf", *options, "-t", 1, "--tensor-type", "attn_k=f16"
    )
    assert "calibrating and writing a.gguf: 100%" in result.stderr
    pd.write_calibrated(
        model(),
        tmp_path / "b.gguf",
        type="q2_k",
        text=TEXT.read_text(),
        tokens=512,
        tensor_types={"attn_k": "f16"},
        device="cpu",
    )
    assert (tmp_path / "a.gguf").read_bytes() == (tmp_path / "b.gguf").read_bytes()
    plain = pd.Checkpoint(model(), type="q2_k", tensor_types={"attn_k": "f16"})
    assert pd.Checkpoint(tmp_path / "a.gguf").tensors == plain.tensors


@pytest.mark.parametrize("name", ["biases", "hybrid"])
def test_a_size_is_filled_and_beats_one_format(model, loss, tmp_path, name):
    uniform = loss(model(name), "--type", "q4_k")
    size = (tmp_path / "model.gguf").stat().st_size
    assert loss(model(name), "--size", size) < uniform
    assert 0.97 * size < (tmp_path / "model.gguf").stat().st_size <= size


def test_a_size_keeps_to_the_formats_that_are_asked_for(model, tmp_path):
    pd.write_calibrated(
        model(),
        tmp_path / "m.gguf",
        size="0.6 MB",
        tensor_types={"attn_q": "q5_0"},
        text=TEXT.read_text(),
        tokens=512,
    )
    assert (tmp_path / "m.gguf").stat().st_size <= 600_000
    assert pd.Checkpoint(tmp_path / "m.gguf").tensors["blk.1.attn_q.weight"].type == "q5_0"
    pd.write_calibrated(model(), tmp_path / "m.gguf", size=10**12)
    assert {each.type for each in pd.Checkpoint(tmp_path / "m.gguf").tensors.values()} == {
        "f32",
        "q8_0",
    }


def test_each_expert_has_its_own_importance(model, tmp_path):
    name, importance = "blk.0.ffn_up_exps.weight", np.ones((4, 256))
    for expert in range(3):
        importance[expert, expert::16] = 1000
    importance[3] = 0  # never chosen
    (tmp_path / "i.dat").write_bytes(older_imatrix({name: importance.ravel()}))
    with pytest.warns(UserWarning, match="lacks 13 of the matrices"):
        rounded = pd.Checkpoint(model("experts"), type="q2_k", imatrix=tmp_path / "i.dat")[name]
    errors = np.square(rounded.dequantize() - pd.Checkpoint(model("experts"))[name].dequantize())
    errors = errors.reshape(4, -1, 16).mean(1)
    assert list(errors[:3].argmin(1)) == [0, 1, 2]
    assert errors[0, 0] < 0.1 * errors[3, 0] and errors[3].mean() < errors[0].mean()


def test_refusals_name_the_cause_and_write_nothing(packdot, model, tiny_llama, tmp_path):
    output, file = tmp_path / "out.gguf", tmp_path / "input"

    def refusal(*options, contents=b"", status=1, source=None):
        file.write_bytes(contents)
        return packdot.refusal("quantize", source or model(), output, *options, status=status)

    assert "--type or --size" in refusal(status=2)
    assert "--size" in refusal("--type", "q2_k", "--size", "1GB", status=2)
    assert "--imatrix" in refusal(
        "--type", "q2_k", "--calibrate", TEXT, "--imatrix", file, status=2
    )
    assert "needs at least" in refusal("--size", "100kB")
    assert "a size must be" in refusal("--size", "4,5GB")
    assert "cannot be pure" in refusal("--size", "1GB", "--pure")
    assert "not mxfp4" in refusal("--type", "mxfp4", "--calibrate", TEXT)
    assert "does not quantise to it" in refusal("--type", "iq2_xxs")
    assert "matches no matrix" in refusal("--type", "q2_k", "--tensor-type", "q_proj=q8_0")
    assert "at least 32 tokens" in refusal("--type", "q2_k", "--calibrate", file, contents=b"Hello")
    assert "tokenizer" in refusal("--type", "q4_0", "--calibrate", TEXT, source=tiny_llama)
    for contents, cause in [
        (b"some text that is no importance matrix", "no importance matrix"),
        (older_imatrix({"blk.0.attn_q.weight": np.ones(256)})[:-8], "cut short"),
        (older_imatrix({"blk.0.attn_q.weight": np.ones(64)}), "another model"),
        (older_imatrix({"blk.0.attn_q.weight": np.full(256, np.nan)}), "not finite"),
        (older_imatrix({"other": [1]}), "names none of its tensors"),
    ]:
        assert cause in refusal("--type", "q2_k", "--imatrix", file, contents=contents)
    assert not output.exists()
    file.write_bytes(TEXT.read_bytes())
    packdot.refusal("quantize", model(), file, "--type", "q2_k", "--calibrate", file)
    assert file.read_bytes() == TEXT.read_bytes()
