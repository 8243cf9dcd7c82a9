"""Folders that the makers' own packages packed give the weights that those packages decode."""

import json
import warnings

import makers
import numpy as np
import pytest
from test_logits import GRANITE, HYBRID_EXPERTS, QWEN_EXPERTS, TOKENS, save_model

import packdot as pd

WIDE = {"hidden_size": 256, "intermediate_size": 384, "num_attention_heads": 4, "head_dim": 64}
EXPERTS = {**WIDE, **QWEN_EXPERTS, "num_experts": 3, "moe_intermediate_size": 128}
HYBRID = {
    **HYBRID_EXPERTS,
    **EXPERTS,
    "num_hidden_layers": 2,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "shared_expert_intermediate_size": 128,
}
SOURCES = {
    "llama": ("llama", WIDE),
    "tied": ("qwen3", {**WIDE, "tie_word_embeddings": True}),
    "experts": ("qwen3_moe", EXPERTS),
    "granite": (
        "granitemoe",
        {**GRANITE, "hidden_size": 256, "intermediate_size": 128, "num_attention_heads": 4},
    ),
    "hybrid": ("qwen3_5_moe_text", HYBRID),
}
EXACT, IN_F16, IN_BF16 = 1e-6, 2**-10, 2**-8

# name: source, maker, options, the format of its matrices, how finely the maker decodes
CASES = {
    "gptq4": ("llama", makers.gptq, {}, "q4_zp", EXACT),
    "gptq8": ("llama", makers.gptq, {"bits": 8, "group": 128}, "q8_zp", EXACT),
    "gptq_by_row": ("llama", makers.gptq, {"group": -1}, "q4_zp", EXACT),
    "gptq_desc_act": ("llama", makers.gptq, {"order": "input"}, "q4_zp", EXACT),
    "gptq8_orders_differ": ("llama", makers.gptq, {"bits": 8, "order": "module"}, "q8_zp", EXACT),
    "gptq_experts": ("experts", makers.gptq, {"order": "input"}, "q4_zp", EXACT),
    "gptq_hybrid": ("hybrid", makers.gptq, {"order": "input"}, "q4_zp", EXACT),
    "awq": ("llama", makers.awq, {}, "q4_zp", EXACT),
    "awq_hybrid": ("hybrid", makers.awq, {}, "q4_zp", EXACT),
    "w4a16": ("llama", makers.compressed, {"preset": "W4A16", "group_size": 32}, "q4_zp", IN_BF16),
    "w4a16_asymmetric": (
        "experts",
        makers.compressed,
        {"preset": "W4A16_ASYM", "dtype": "float16"},
        "q4_zp",
        IN_F16,
    ),
    "w8a16": ("llama", makers.compressed, {"preset": "W8A16"}, "q8_zp", IN_BF16),
    "w8a8": ("experts", makers.compressed, {"preset": "W8A8"}, "w8a8", IN_BF16),
    "fp8_tensor": ("experts", makers.compressed, {"preset": "FP8"}, "f8_e4m3", IN_BF16),
    "fp8_channel": ("hybrid", makers.compressed, {"preset": "FP8_DYNAMIC"}, "f8_e4m3", IN_BF16),
    "fp8_block": ("llama", makers.compressed, {"preset": "FP8_BLOCK"}, "f8_groups", IN_BF16),
    "nvfp4": ("experts", makers.compressed, {"preset": "NVFP4"}, "nvfp4", 2 * IN_BF16),
    "transformers_fp8": ("hybrid", makers.fp8_blocks, {}, "f8_groups", EXACT),
    "modelopt_nvfp4": ("hybrid", makers.modelopt, {}, "nvfp4", EXACT),
    "modelopt_own_file": ("llama", makers.modelopt, {"own_file": True}, "nvfp4", EXACT),
    "modelopt_fp8": ("llama", makers.modelopt, {"algorithm": "FP8"}, "f8_e4m3", EXACT),
    "mlx1": ("llama", makers.mlx, {"bits": 1, "group": 128}, "q1_affine", EXACT),
    "mlx2": ("tied", makers.mlx, {"bits": 2, "dtype": "float16"}, "q2_affine", EXACT),
    "mlx4": ("experts", makers.mlx, {"group": 32}, "q4_affine", EXACT),
    "mlx8": ("granite", makers.mlx, {"bits": 8}, "q8_affine", EXACT),
}


@pytest.fixture(scope="module")
def source(need, tmp_path_factory):
    folders = {}

    def get(name):
        if name not in folders:
            folders[name] = tmp_path_factory.mktemp(name)
            architecture, settings = SOURCES[name]
            save_model(need, folders[name], architecture, "float32", False, settings)
        return folders[name]

    return get


def pack(source, tmp_path, name):
    """The packed folder, and one of its decoded weights."""
    model, maker, options, *_ = CASES[name]
    decoded = maker(source(model), tmp_path / "packed", **options)
    if isinstance(decoded, dict):
        makers.save(
            source(model),
            tmp_path / "decoded",
            {key: each.float() for key, each in decoded.items()},
        )
    return tmp_path / "packed", tmp_path / "decoded"


def logits_of(packdot, model, device, *options):
    output = model.parent / "logits.npy"
    packdot(
        "logits",
        model,
        "--tokens",
        ",".join(map(str, TOKENS[:40])),
        "-o",
        output,
        "--device",
        device,
        *options,
    )
    return np.load(output)


def distance(logits, expected):
    """For the median token, since rounding can tip a router's choice for a few."""
    return np.median(np.linalg.norm(logits - expected, axis=1) / np.linalg.norm(expected, axis=1))


@pytest.mark.parametrize("name", CASES)
def test_a_folder_gives_its_makers_weights_and_runs_packed(
    packdot, devices, source, tmp_path, name
):
    *_, format, precision = CASES[name]
    folder, decoded = pack(source, tmp_path, name)
    ours, theirs = pd.Checkpoint(folder), pd.Checkpoint(decoded)
    assert list(ours) == list(theirs)
    assert ours.tensors["blk.1.attn_q.weight"].type == format
    for tensor in ours:
        expected = theirs[tensor].dequantize()
        np.testing.assert_allclose(
            ours[tensor].dequantize(), expected, rtol=precision, atol=EXACT, err_msg=tensor
        )

    packdot("quantize", folder, tmp_path / "floats.gguf", "--type", "f32")
    expected = logits_of(packdot, tmp_path / "floats.gguf", "cpu")
    # Only w8a8 rounds activations by definition. The devices round them to 8 bits.
    assert distance(logits_of(packdot, folder, "reference"), expected) < (
        0.06 if format == "w8a8" else 2e-3
    )
    for device in {"cpu", *(each for each in devices if each.startswith(("cuda", "webgpu:0")))}:
        assert distance(logits_of(packdot, folder, device), expected) < 0.06, device
    held = pd.LanguageModel(folder, device="cpu").weight_bytes
    assert held <= 1.15 * (folder / "model.safetensors").stat().st_size


def test_mlx_changes_the_norms_and_convolutions_of_hybrids(packdot, source, tmp_path):
    # mlx-lm knows this family only with its settings for pictures around those for text.
    text = json.loads((source("hybrid") / "config.json").read_text())
    tensors = makers.load(source("hybrid"))
    torch = makers.require("torch")
    for layer in range(2):
        experts = f"model.layers.{layer}.mlp.experts"
        parts = {
            part: torch.stack([tensors.pop(f"{experts}.{e}.{part}_proj.weight") for e in range(3)])
            for part in ("gate", "up", "down")
        }
        tensors[f"{experts}.gate_up_proj"] = torch.cat([parts["gate"], parts["up"]], 1)
        tensors[f"{experts}.down_proj"] = parts["down"]
    makers.save(source("hybrid"), tmp_path / "whole", tensors)
    (tmp_path / "whole/config.json").write_text(
        json.dumps(
            {"model_type": "qwen3_5_moe", "text_config": {**text, "full_attention_interval": 2}}
        )
    )
    makers.mlx(tmp_path / "whole", tmp_path / "packed", bits=8, dtype="float16")
    assert (
        distance(
            logits_of(packdot, tmp_path / "packed", "reference"),
            logits_of(packdot, tmp_path / "whole", "cpu"),
        )
        < 0.06
    )


def test_groups_that_older_compressed_tensors_reordered(source, tmp_path):
    folder, _ = pack(source, tmp_path, "w4a16")
    name = "blk.0.ffn_down.weight"
    before = pd.Checkpoint(folder)[name].dequantize()
    tensors, torch = makers.load(folder), makers.require("torch")
    groups = torch.randperm(384) // 32
    tensors["model.layers.0.mlp.down_proj.weight_g_idx"] = groups.int()
    makers.save(folder, tmp_path / "reordered", tensors)
    scales = tensors["model.layers.0.mlp.down_proj.weight_scale"].float().numpy()
    expected = before / scales.repeat(32, 1) * scales[:, groups]
    np.testing.assert_allclose(
        pd.Checkpoint(tmp_path / "reordered")[name].dequantize(), expected, rtol=EXACT
    )


@pytest.mark.parametrize(("name", "type"), [("nvfp4", "nvfp4"), ("fp8_tensor", "f8_e4m3")])
def test_scales_of_each_expert_pass_through_gguf(packdot, source, tmp_path, name, type):
    folder, _ = pack(source, tmp_path, name)
    packdot("quantize", folder, tmp_path / "same.gguf", "--type", type)
    ours, written = pd.Checkpoint(folder), pd.Checkpoint(tmp_path / "same.gguf")
    assert len(set(written["blk.0.ffn_up_exps.scale"].dequantize()[0])) == 3
    for tensor in ("blk.0.ffn_up_exps.weight", "blk.1.attn_k.weight"):
        np.testing.assert_array_equal(written[tensor].dequantize(), ours[tensor].dequantize())
    packdot("quantize", tmp_path / "same.gguf", tmp_path / "q8.gguf", "--type", "q8_0")
    assert not any(tensor.endswith(".scale") for tensor in pd.Checkpoint(tmp_path / "q8.gguf"))
    assert (
        distance(
            logits_of(packdot, tmp_path / "q8.gguf", "reference"),
            logits_of(packdot, tmp_path / "same.gguf", "reference"),
        )
        < 0.06
    )


def test_scales_for_each_row_are_not_dropped_in_silence(packdot, source, tmp_path):
    folder, _ = pack(source, tmp_path, "fp8_channel")
    result = packdot("quantize", folder, tmp_path / "m.gguf", "--type", "f8_e4m3", status=1)
    assert "a scale for each row" in result.stderr
    assert not (tmp_path / "m.gguf").exists()


def test_f32_scales_that_lose_bits_are_reported(source, tmp_path):
    decoded = makers.mlx(source("llama"), tmp_path / "packed", dtype="float32")
    with pytest.warns(UserWarning, match="11 bits"):
        ours = pd.Checkpoint(tmp_path / "packed")
    with warnings.catch_warnings(action="error"):
        expected = pd.Checkpoint(decoded)["blk.0.ffn_up.weight"].dequantize()
    np.testing.assert_allclose(
        ours["blk.0.ffn_up.weight"].dequantize(), expected, atol=2 * IN_F16 * np.abs(expected).max()
    )


def groups_of(**weights):
    return {
        "quant_method": "compressed-tensors",
        "config_groups": {"group_0": {"weights": weights}},
    }


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"quant_method": "bitsandbytes"}, "quant_method bitsandbytes"),
        ({"quant_method": "gptq", "bits": 3}, "gptq: bits 3"),
        ({"quant_method": "gptq", "bits": 4, "checkpoint_format": "marlin"}, "marlin"),
        ({"quant_method": "awq", "bits": 4, "version": "GEMV"}, "version GEMV"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "fmt e5m2"),
        ({"quant_method": "fp8", "weight_block_size": [0, 128]}, "weight_block_size"),
        ({"quant_method": "modelopt", "quant_algo": "W4A8_AWQ"}, "quant_algo W4A8_AWQ"),
        ({"quant_method": "compressed-tensors", "format": "marlin-24"}, "format marlin-24"),
        ({"quant_method": "compressed-tensors", "transform_config": {"a": 1}}, "transform_config"),
        (groups_of(type="int", num_bits=3), "num_bits 3"),
        (groups_of(type="float", num_bits=4, group_size=32), "FP4 in groups"),
        ({"group_size": 64, "bits": 6}, "mlx: bits 6"),
        ({"group_size": 32, "bits": 4, "mode": "mxfp4"}, "mode mxfp4"),
        ({"group_size": 64, "bits": 4, "lm_head": {"group_size": 64, "bits": 3}}, "bits 3"),
    ],
)
def test_other_variants_are_refused_by_name(packdot, source, tmp_path, config, cause):
    makers.save(source("llama"), tmp_path, makers.load(source("llama")), quantization_config=config)
    assert cause in packdot.refusal("inspect", tmp_path)


@pytest.mark.parametrize(
    ("name", "ending", "change", "cause"),
    [
        ("gptq4", "g_idx", lambda each: each * 0, "does not put 32 columns in each group"),
        ("gptq4", "scales", lambda each: each[:, :8], "does not fit"),
        ("gptq4", "bias", lambda each: each + 1, "has no place"),
        ("awq", "qzeros", None, "qzeros is missing"),
        ("w4a16", "weight_shape", lambda each: -each, "neither 4 nor 8 bits"),
        ("fp8_block", "weight_scale", lambda each: each.flatten()[:5], "fits no declared group"),
        ("fp8_block", "weight_scale", None, "weight_scale is missing"),
        ("modelopt_nvfp4", "weight_scale_2", lambda each: each.repeat(2), "one element"),
        ("mlx1", "biases", lambda each: each[:1], "biases has the shape"),
    ],
)
def test_tensors_that_do_not_fit_are_refused(
    packdot, source, tmp_path, name, ending, change, cause
):
    folder, _ = pack(source, tmp_path, name)
    tensors, broken = makers.load(folder), f"model.layers.1.self_attn.q_proj.{ending}"
    stored = tensors.pop(broken)
    makers.save(
        folder, tmp_path / "broken", {**tensors, **({broken: change(stored)} if change else {})}
    )
    assert cause in packdot.refusal("inspect", tmp_path / "broken")


def test_packed_tensors_without_a_config_are_refused(packdot, source, tmp_path):
    folder, _ = pack(source, tmp_path, "modelopt_own_file")
    (folder / "hf_quant_config.json").unlink()
    assert "tensor model.layers.0" in packdot.refusal("inspect", folder)
