"""Gemma, gpt-oss, GLM, MiniMax-M3 and Qwen4, in every form that they come in."""

import functools
import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tiny_families
from tiny_chat import Gguf, edit_json
from tiny_families import FAMILIES, ON_WEBGPU, VOCABULARY, assert_close


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return functools.cache(lambda name: tiny_families.save(name, tmp_path_factory.mktemp(name)))


@pytest.fixture
def logits(packdot, tmp_path):
    def run(saved, model=None, *options, device="cpu"):
        output = tmp_path / "logits.npy"
        model = model or saved.folder
        packdot("logits", model, "--tokens", saved.ids, "-o", output, "--device", device, *options)
        return np.load(output)

    return run


@pytest.fixture
def refusal(packdot, tmp_path):
    def run(model, *options, tokens="1"):
        return packdot.refusal(
            "logits", model, "--tokens", tokens, "-o", tmp_path / "o.npy", *options
        )

    return run


def types_in(packdot, path):
    tensors = json.loads(packdot("inspect", path, "--json").stdout)["tensors"]
    return {tensor["name"]: tensor["type"] for tensor in tensors}


@pytest.mark.parametrize("name", FAMILIES)
def test_logits_equal_those_of_transformers(
    packdot, tiny, logits, refusal, devices, tmp_path, name
):
    saved = tiny(name)
    for device in devices:
        if device.startswith("webgpu") and name not in ON_WEBGPU:
            assert "WebGPU" in refusal(saved.folder, "--device", device, tokens=saved.ids)
            continue
        # CUDA also rounds the activations to f16.
        bound = 0.02 if device.startswith("cuda") else 0.01
        assert_close(logits(saved, device=device), saved.expected, bound)
    packdot("quantize", saved.folder, tmp_path / "m.gguf", "--type", "f32")
    assert np.array_equal(logits(saved, tmp_path / "m.gguf"), logits(saved))


def with_vision_tower(need, saved, folder):
    """As such a model is published, where transformers takes pictures too."""
    transformers = need("transformers")
    text = saved.model.config
    vision = {
        "num_hidden_layers": 1,
        "hidden_size": 48,
        "intermediate_size": 16,
        "num_attention_heads": 2,
    }
    config = transformers.AutoConfig.for_model(
        text.model_type.removesuffix("_text"),
        text_config=text.to_dict(),
        vision_config=vision | {"depth": 1, "num_heads": 2, "position_embedding_size": 4},
        tie_word_embeddings=text.tie_word_embeddings,
        projector_hidden_size=16,
    )
    whole = transformers.AutoModelForImageTextToText.from_config(config)
    whole.model.language_model.load_state_dict(saved.model.model.state_dict())
    whole.lm_head.load_state_dict(saved.model.lm_head.state_dict())
    whole.save_pretrained(folder)
    if text.model_type.startswith("minimax"):
        own = json.loads((folder / "config.json").read_text())["text_config"]
        own["sparse_attention_config"] = {
            "sparse_num_index_heads": own.pop("index_n_heads"),
            "sparse_index_dim": own.pop("index_head_dim"),
            "sparse_topk_blocks": own.pop("index_topk_blocks"),
            "sparse_block_size": own.pop("index_block_size"),
            "sparse_local_block": own.pop("index_local_blocks"),
            "sparse_attention_freq": [
                int(kind != "full_attention") for kind in own.pop("layer_types")
            ],
        }
        own["moe_layer_freq"] = [int(kind == "sparse") for kind in own.pop("mlp_layer_types")]
        own |= {"n_shared_experts": 1, "scoring_func": "sigmoid", "hidden_act": "swigluoai"}
        del own["architectures"]
        edit_json(folder / "config.json", text_config=own)
    return folder


@pytest.mark.parametrize("name", ["gemma3", "gemma4-experts", "gemma4-e", "minimax", "flash-next"])
def test_a_published_folder_with_a_vision_tower(need, tiny, logits, tmp_path, name):
    saved = tiny(name)
    assert np.array_equal(
        logits(saved, with_vision_tower(need, saved, tmp_path / "m")), logits(saved)
    )


def convert(source, folder, path, *options):
    script = Path(__file__).with_name("convert.py")
    arguments = [
        sys.executable,
        script,
        source,
        folder,
        "--outfile",
        path,
        "--outtype",
        "f32",
        *options,
    ]
    result = subprocess.run(arguments, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr[-2000:]
    return path


@pytest.mark.parametrize("name", [name for name in FAMILIES if not name.startswith("qwen4")])
def test_as_llama_cpp_converts_them(need, tiny, logits, llama_cpp_source, tmp_path, name):
    saved, folder = tiny(name), tmp_path / "m"
    if name == "minimax":
        with_vision_tower(need, saved, folder)
    else:
        shutil.copytree(saved.folder, folder)
    if name.startswith("gemma"):  # the converter cuts the embedding to this
        vocabulary = {"model": {"vocab": dict.fromkeys(range(VOCABULARY))}, "added_tokens": []}
        (folder / "tokenizer.json").write_text(json.dumps(vocabulary))
    options = {"gemma4-experts": ["--fuse-qkv", "--fuse-gate-up-exps"], "flash-next": ["--no-mtp"]}
    assert_close(
        logits(
            saved, convert(llama_cpp_source, folder, tmp_path / "m.gguf", *options.get(name, []))
        ),
        saved.expected,
    )


@pytest.fixture(scope="module")
def mxfp4(need, tmp_path_factory):
    """gpt-oss with its experts as they are published."""
    torch, safetensors = need("torch"), need("safetensors.torch")
    levels = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    packed = {}

    def draw_experts(model):
        for key, tensor in model.state_dict().items():
            if not key.endswith("_proj"):
                continue
            experts, cols, rows = tensor.shape
            codes = torch.randint(16, (experts, rows, cols // 32, 32), dtype=torch.uint8)
            exponents = torch.randint(-4, -1, codes.shape[:-1]) - (0 if "gate" in key else 7)
            values = torch.cat([levels, -levels])[codes.long()] * 2.0 ** exponents[..., None]
            tensor.copy_(values.flatten(2).mT)
            packed[key + "_blocks"] = codes[..., ::2] | codes[..., 1::2] << 4
            packed[key + "_scales"] = (exponents + 127).to(torch.uint8)

    saved = tiny_families.save("gpt-oss", tmp_path_factory.mktemp("mxfp4"), draw_experts)
    path = saved.folder / "model.safetensors"
    floats = {
        key: tensor
        for key, tensor in safetensors.load_file(path).items()
        if not key.endswith("_proj")
    }
    safetensors.save_file(floats | packed, path)
    edit_json(saved.folder / "config.json", quantization_config={"quant_method": "mxfp4"})
    return saved


def test_gpt_oss_with_mxfp4_experts(packdot, mxfp4, logits, llama_cpp_source, tmp_path):
    theirs = convert(llama_cpp_source, mxfp4.folder, tmp_path / "theirs.gguf")
    for model in (mxfp4.folder, theirs):
        assert_close(logits(mxfp4, model, device="reference"), mxfp4.expected)
    for kind in ("mxfp4", "q8_0"):
        packdot("quantize", mxfp4.folder, tmp_path / "m.gguf", "--type", kind)
        types = types_in(packdot, tmp_path / "m.gguf")
        assert types["blk.0.ffn_up_exps.weight"] == types["blk.0.ffn_down_exps.weight"] == "mxfp4"
        assert types["blk.0.attn_q.weight"] == types["output.weight"] == "q8_0"
        assert types["blk.0.ffn_up_exps.bias"] == "f32"


@pytest.mark.parametrize("name", FAMILIES)
def test_quantised_weights_and_compressed_pages(packdot, tiny, logits, tmp_path, name):
    saved, path = tiny(name), tmp_path / "m.gguf"
    packdot("quantize", saved.folder, path, "--type", "q8_0")
    types = types_in(packdot, path)
    assert types["blk.2.attn_output.weight"] == "q8_0"
    assert all(kind == "f32" for key, kind in types.items() if "indexer" in key or "conv" in key)

    def typical_error(*arguments):
        return np.median(np.abs(logits(saved, *arguments) - saved.expected)[64:])

    exact = typical_error()
    assert exact < typical_error(path) < 0.05
    assert exact < typical_error(None, "--kv", "affine8") < 0.05


def test_gemma_s_scales_survive_a_format_with_tensor_scales(packdot, tiny, logits, tmp_path):
    saved = tiny("gemma4-experts")
    packdot("quantize", saved.folder, tmp_path / "fp8.gguf", "--type", "f8_e4m3")
    packdot("quantize", tmp_path / "fp8.gguf", tmp_path / "again.gguf", "--type", "f32")
    packed = logits(saved, tmp_path / "fp8.gguf", device="reference")
    assert np.median(np.abs(packed - saved.expected)) < 0.15
    assert_close(logits(saved, tmp_path / "again.gguf"), packed)


@pytest.mark.parametrize("name", ["gemma3", "gemma4-e", "glm", "qwen4"])
def test_keys_and_values_beyond_f16(logits, tmp_path, name):
    factor = 2.0**18

    def enlarge(model):
        for key, tensor in model.state_dict().items():
            if name == "qwen4":
                tensor *= factor if "index_qk_proj" in key else 1
            elif key.endswith(("v_proj.weight", "kv_a_layernorm.weight")):
                tensor *= factor
            elif key.endswith("kv_b_proj.weight"):
                tensor /= factor
            elif name == "gemma4-e" and key.endswith(("q_norm.weight", "k_norm.weight")):
                tensor *= factor if "k_norm" in key else 1 / factor

    saved = tiny_families.save(name, tmp_path / "m", enlarge)
    assert_close(logits(saved), saved.expected)


def test_the_fp4_index_is_a_choice(tiny, logits, refusal, tmp_path):
    saved = tiny("minimax")
    dense = shutil.copytree(saved.folder, tmp_path / "dense")
    edit_json(dense / "config.json", index_topk_blocks=4)
    fp4 = logits(saved, None, "--fp4-index")
    assert_close(fp4[:256], saved.expected[:256])  # up to here, every block is chosen

    def typical_error(found):
        return np.median(np.abs(found - saved.expected)[256:])

    assert (
        10 * typical_error(logits(saved))
        < typical_error(fp4)
        < typical_error(logits(saved, dense)) / 2
    )
    assert "--sparse" in refusal(saved.folder, "--sparse", "1")
    qwen4 = tiny("qwen4")
    assert "--fp4-index" in refusal(qwen4.folder, "--fp4-index", tokens=qwen4.ids)


def test_gemma_4_may_have_keys_that_no_layer_reads(packdot, tiny, logits, tmp_path):
    saved = tiny("gemma4-e")
    gguf = Gguf.convert(packdot, shutil.copytree(saved.folder, tmp_path / "m"))
    idle = {
        f"blk.5.attn_{part}.weight": gguf.tensors[f"blk.1.attn_{part}.weight"]
        for part in ("k", "v", "k_norm")
    }
    assert np.array_equal(
        logits(saved, gguf.write(tmp_path / "idle.gguf", {}, idle)[0]), logits(saved)
    )


@pytest.mark.parametrize(
    ("name", "setting"),
    [
        ("gemma3", {"attn_logit_softcapping": 50.0}),
        ("gemma3", {"use_bidirectional_attention": True}),
        ("gemma4-e", {"use_bidirectional_attention": "all"}),
        ("gemma4-e", {"hidden_activation": "silu"}),
        ("gemma4-e", {"per_layer_config": {"1": {"head_dim": 64}}}),
        ("gpt-oss", {"swiglu_limit": 6.0}),
        ("glm", {"n_group": 2}),
        ("glm", {"rope_interleave": False}),
        ("glm", {"mlp_layer_types": ["sparse", "dense"] * 2}),
        ("minimax", {"rotary_dim": 64}),
        ("flash-next", {"ple_layer_ids": [1, 2]}),
        ("flash-next", {"indexer_kv_heads": 2}),
    ],
)
def test_a_variant_is_refused_by_name(tiny, refusal, tmp_path, name, setting):
    folder = shutil.copytree(tiny(name).folder, tmp_path / "m")
    edit_json(folder / "config.json", **setting)
    assert next(iter(setting)) in refusal(folder)


def test_a_table_of_n_grams_must_hold_every_head(packdot, tiny, refusal, tmp_path):
    gguf = Gguf.convert(packdot, shutil.copytree(tiny("flash-next").folder, tmp_path / "m"))
    short = {"per_layer_token_embd.weight": gguf.tensors["per_layer_token_embd.weight"][:700]}
    assert "outside the table" in refusal(gguf.write(tmp_path / "short.gguf", {}, short)[0])
