"""Hugging Face folders, seen through `inspect` and `quantize`."""

import json

import numpy as np
import pytest
from tiny_folder import random_weights, safetensors_bytes, write_folder

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
NORM = "model.norm.weight"


@pytest.fixture
def describe(packdot, tmp_path):
    def run(*arguments, **options):
        folder = write_folder(tmp_path / "model", *arguments, **options)
        return json.loads(packdot("inspect", folder, "--json").stdout)

    return run


@pytest.fixture
def convert(packdot, need, tmp_path):
    """The tensors of the folder's GGUF file, as the gguf package reads them."""

    def run(*arguments, **options):
        folder = write_folder(tmp_path / "mödel folder", *arguments, **options)
        packdot("quantize", folder, tmp_path / "out.gguf", "--type", "f32")
        return {t.name: t.data for t in need("gguf").GGUFReader(tmp_path / "out.gguf").tensors}

    return run


@pytest.mark.parametrize("shards", [1, 3])
def test_llama_queries_and_keys_are_reordered(convert, shards):
    weights = random_weights()
    for name, array in list(weights.items()):
        if "self_attn" in name:
            weights[name.replace(".weight", ".bias")] = array[:, 0].astype(np.float16)
    tensors = convert(weights, shards, attention_bias=True)
    assert len(tensors) == len(weights)
    for kind in ["weight", "bias"]:
        for part in "qkv":
            expected = weights[f"model.layers.1.self_attn.{part}_proj.{kind}"]
            if part != "v":
                halves = expected.reshape(-1, 2, 8, *expected.shape[1:])
                expected = halves.swapaxes(1, 2).reshape(expected.shape)
            np.testing.assert_array_equal(tensors[f"blk.1.attn_{part}.{kind}"], expected)


@pytest.mark.parametrize("dropped", ["lm_head.weight", "model.embed_tokens.weight", None])
def test_tied_tables_become_one(convert, dropped):
    weights = random_weights()
    table = weights["lm_head.weight"] = weights["model.embed_tokens.weight"]
    weights.pop(dropped, None)
    tensors = convert(weights, tie_word_embeddings=True)
    assert "output.weight" not in tensors
    np.testing.assert_array_equal(tensors["token_embd.weight"], table)


def test_tied_tables_that_differ_stay_apart(convert):
    tensors = convert(tie_word_embeddings=True)
    np.testing.assert_array_equal(tensors["output.weight"], random_weights()["lm_head.weight"])


def test_llama3_scaling_becomes_a_tensor(convert):
    rope = {**YARN, "rope_type": "llama3", "low_freq_factor": 1, "high_freq_factor": 4}
    turns = 128 * 10000 ** (-np.arange(8) / 8) / (2 * np.pi)
    kept = np.interp(turns, [1, 4], [0, 1])
    assert ((kept > 0) & (kept < 1)).any()
    divisors = convert(rope_scaling=rope)["rope_freqs.weight"]
    np.testing.assert_allclose(1 / divisors, kept + (1 - kept) / 4, rtol=1e-6)


@pytest.mark.parametrize(
    "config",
    [
        {"rope_theta": 5e5, "rope_scaling": YARN},
        {"rope_theta": 500000, "rope_scaling": {**YARN, "rope_type": None, "type": "yarn"}},
        {"rope_parameters": {**YARN, "rope_theta": 5e5}, "rope_scaling": None},
        {"rope_parameters": {"rope_type": "default", "rope_theta": 5e5}, "rope_scaling": YARN},
    ],
)
def test_rope_settings_are_found_in_either_place(describe, config):
    metadata = describe(**config)["metadata"]
    assert metadata["llama.rope.freq_base"] == 5e5
    assert metadata["llama.rope.scaling.type"] == "yarn"
    assert metadata["llama.rope.scaling.factor"] == 4
    assert metadata["llama.rope.scaling.original_context_length"] == 128


@pytest.mark.parametrize(
    "config",
    [
        {"use_sliding_window": False, "sliding_window": 16, "max_window_layers": 0},
        {"use_sliding_window": True, "sliding_window": 16, "max_window_layers": 2},
        {"use_sliding_window": True, "sliding_window": 512, "max_window_layers": 0},
        {"sliding_window": 16, "layer_types": ["full_attention"] * 2},
    ],
)
def test_a_window_that_is_not_in_use_is_accepted(describe, config):
    weights = random_weights()
    for name, array in list(weights.items()):
        if name.endswith(("q_proj.weight", "k_proj.weight", "v_proj.weight")):
            weights[name.replace(".weight", ".bias")] = array[:, 0]
    assert describe(weights, model_type="qwen2", **config)["metadata"]["qwen2.block_count"] == 2


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"model_type": "gemma2"}, "architecture gemma2"),
        ({"hidden_act": "gelu"}, "hidden_act gelu"),
        ({"quantization_config": {"quant_method": "hqq"}}, "quant_method hqq"),
        ({"sliding_window": 16}, "sliding_window is not supported in a llama"),
        (
            {"model_type": "qwen3", "layer_types": ["sliding_attention"] * 2},
            "use_sliding_window is off",
        ),
        ({"model_type": "mistral", "layer_types": ["sliding_attention"]}, "1 entries for 2 layers"),
        (
            {
                "model_type": "qwen3_moe",
                "num_experts": 4,
                "num_experts_per_tok": 2,
                "mlp_only_layers": [0],
            },
            "mlp_only_layers",
        ),
        ({"layer_types": ["linear_attention"] * 2}, "linear_attention"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "RoPE type dynamic"),
        ({"rope_scaling": {"type": "linear"}}, "factor is missing"),
        ({"rope_scaling": {**YARN, "beta_fast": 16}}, "beta_fast"),
        ({"rope_parameters": {"full_attention": YARN}}, "one object for all layers"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"hidden_size": None}, "hidden_size is missing"),
        ({"hidden_size": "64"}, "hidden_size must be a number"),
        ({"num_attention_heads": 0}, "num_attention_heads must be a whole number"),
        ({"vocab_size": 100}, "has the shape [96, 64], but config.json implies [100, 64]"),
        ({"num_hidden_layers": 2**31 - 1}, "num_hidden_layers must be 1 to 1024"),
        ({"num_hidden_layers": 1000}, "model.layers.2.input_layernorm.weight is missing"),
        ({"num_hidden_layers": 1}, "model.layers.1.input_layernorm.weight has no place"),
        ({"mlp_bias": True}, "gate_proj.bias is missing"),
    ],
)
def test_a_config_that_would_go_wrong_is_refused(packdot, tmp_path, config, cause):
    assert cause in packdot.refusal("inspect", write_folder(tmp_path, **config))


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        ({"shape": [65]}, "do not span"),
        ({"shape": [-64]}, "shape is not a list of whole numbers"),
        ({"shape": [2**40, 2**40]}, "overflows"),
        ({"data_offsets": [0, 256]}, "overlaps"),
        ({"data_offsets": [2**62, 2**62 + 256]}, "truncated"),
        ({"dtype": "F4"}, "type F4"),
        ({"dtype": None}, "no dtype"),
    ],
)
def test_a_bad_safetensors_header_is_refused(packdot, tmp_path, edit, cause):
    contents = safetensors_bytes(random_weights(), lambda header: header[NORM].update(edit))
    (write_folder(tmp_path) / "model.safetensors").write_bytes(contents)
    assert cause in packdot.refusal("inspect", tmp_path)


def test_broken_downloads_are_named(packdot, tmp_path):
    assert "no config.json" in packdot.refusal("inspect", tmp_path)
    shard = write_folder(tmp_path, shards=2) / "model-1.safetensors"
    whole = shard.read_bytes()
    for contents, cause in [
        (whole[:-1], "truncated"),
        (whole[:100], "truncated"),
        (whole + b"x", "follow the last tensor"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        ((tmp_path / "model-0.safetensors").read_bytes(), "duplicate tensor"),
    ]:
        shard.write_bytes(contents)
        message = packdot.refusal("inspect", tmp_path)
        assert cause in message
        assert shard.name in message
    shard.unlink()
    assert "model-1.safetensors: No such file" in packdot.refusal("inspect", tmp_path)
    index = tmp_path / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": {NORM: "../other.safetensors"}}))
    assert "not a file beside it" in packdot.refusal("inspect", tmp_path)


def test_an_unreadable_tokenizer_fails_only_what_needs_it(packdot, tmp_path):
    folder = write_folder(tmp_path / "model")
    (folder / "tokenizer.json").write_text("{")
    packdot("logits", folder, "--tokens", "1,2", "-o", tmp_path / "logits.npy")
    assert np.load(tmp_path / "logits.npy").shape == (2, 96)
    result = packdot("quantize", folder, tmp_path / "out.gguf", "--type", "q8_0")
    assert "the file has no tokenizer" in result.stderr
    message = packdot.refusal("tokenize", folder, "-f", folder / "config.json")
    assert "tokenizer.json is truncated" in message
