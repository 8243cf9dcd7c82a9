"""Every family from GGUF into transformers, into a folder and back, and on compressed pages."""

import copy
import re

import numpy as np
import pytest
from availability import require
from hf_models import assert_same, error, from_pretrained, logits, pt, torch, transformers
from test_logits import MODELS
from tiny_chat import Gguf
from tiny_families import FAMILIES

import packdot as pd

hf = require("packdot.torch.transformers")

FLOATS = r"router|gate\.weight|indexer|conv1d|kv_b_proj|_bias"


@pytest.mark.parametrize("name", [*MODELS, *FAMILIES])
def test_every_family_loads_from_gguf_and_survives_a_folder(family, name, place, tmp_path):
    folder, tokens, expected = family(name)
    pd.Checkpoint(folder, type="f32").save(tmp_path / "model.gguf")
    model = hf.load_model(tmp_path / "model.gguf", device=place, dtype=torch.float32)
    got = logits(model, tokens)
    assert_same(got, expected, place)
    for key, each in model.named_parameters():
        assert each.dim() == 1 or re.search(FLOATS, key), key

    model.save_pretrained(tmp_path / "saved")
    again, found = from_pretrained(tmp_path / "saved", place, output_loading_info=True)
    assert not any(found.values())
    np.testing.assert_array_equal(logits(again, tokens), got)
    assert (
        again.lm_head.packed is again.model.embed_tokens.packed
    ) == again.config.tie_word_embeddings


@pytest.mark.parametrize("name", ["mistral_window", "qwen2_some_windows", "qwen35moe", *FAMILIES])
def test_the_cache_serves_every_family(family, name, place):
    folder, tokens, _ = family(name)
    model = from_pretrained(folder, place)
    expected, cache = logits(model, tokens), hf.PackedCache(model, "f16", batch_tokens=64)
    parts = tokens[:100], tokens[100:-1], tokens[-1:]
    got = np.concatenate([logits(model, part, cache=cache) for part in parts])
    assert error(got, expected) < (1e-3 if place == "cpu" else 5e-3)
    # In the E model, later layers read the keys of the one global layer that has any.
    assert (cache.nbytes > 0) == (name not in ("mistral_window", "gemma4-e"))
    assert_same(logits(model, tokens), expected, place)


@pytest.mark.parametrize("name", ["gemma3", "qwen35", "glm", "gpt-oss", "minimax", "qwen4"])
def test_windows_and_states_follow_padding_and_beams(family, name, place):
    folder, tokens, _ = family(name)
    model = from_pretrained(folder, place)
    mask = (torch.arange(70) >= torch.tensor([[0], [31]])).long().to(place)
    ids = torch.tensor([tokens[:70], tokens[70:140]], device=place)
    options = {"attention_mask": mask, "max_new_tokens": 4, "num_beams": 2, "pad_token_id": 0}
    options |= {"return_dict_in_generate": True, "output_logits": True}
    expected = model.generate(ids, **options)
    got = model.generate(ids, **options, cache=hf.PackedCache(model, "f16"))
    assert torch.equal(got.sequences, expected.sequences)
    torch.testing.assert_close(got.logits, expected.logits, rtol=0, atol=0.01)


@pytest.mark.parametrize("name", ["gemma3", "qwen35", "minimax", "qwen4"])
def test_windows_and_states_take_tokens_back(family, name, place):
    folder, tokens, _ = family(name)
    model, ids = from_pretrained(folder, place), torch.tensor([tokens[:20] * 4], device=place)
    options = {"max_new_tokens": 12, "prompt_lookup_num_tokens": 6}
    got = model.generate(ids, **options, cache=hf.PackedCache(model, "f16"))
    assert torch.equal(got, model.generate(ids, max_new_tokens=12))


@pytest.mark.parametrize(
    ("name", "formats"),
    [
        ("qwen35", {}),
        ("qwen3next", {"attn_gate": "q4_0"}),
        ("gpt-oss", {"ffn_up_exps": "q4_0"}),
        ("minimax", {"ffn_up": "q4_0"}),
    ],
)
def test_blocks_are_never_quantised_again(family, name, formats, place, tmp_path):
    """One of transformers' layers then has parts in two formats, or columns in another order."""
    folder, tokens, _ = family(name)
    checkpoint = pd.Checkpoint(folder, type="q8_0", tensor_types=formats)
    model = hf.load_model(checkpoint, device=place, dtype=torch.float32)
    exact = hf.load_model(checkpoint, type="f32", device=place, dtype=torch.float32)
    assert any(type(each).__name__ == "JoinedWeights" for each in model.modules())
    got, expected = logits(model, tokens), logits(exact, tokens)
    own = pd.LanguageModel(checkpoint, device=place).logits(tokens)
    assert error(got, expected, 0.5) < 1.5 * max(error(own, expected, 0.5), 0.004)

    model.save_pretrained(tmp_path)
    for again in (from_pretrained(tmp_path, place), copy.deepcopy(model)):
        np.testing.assert_array_equal(logits(again, tokens), got)


def test_the_weight_of_a_joined_layer_reads_like_the_float_one(family):
    folder, *_ = family("qwen35")
    name = "model.layers.0.linear_attn.out_proj"
    with pytest.warns(UserWarning, match="dequantises"):
        weight = hf.load_model(folder).get_submodule(name).weight * 1
    assert torch.equal(weight, from_pretrained(folder).get_submodule(name).weight)


@pytest.mark.parametrize(
    ("name", "fusions"),
    [
        ("llama_linear_biases", {"attn_qkv": ("attn_q", "attn_k", "attn_v")}),
        (
            "qwen4-experts",
            {
                "attn_qkv_gate": ("attn_qkv", "attn_gate"),
                "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
                "hc_attn_down_inject": ("hc_attn_down", "hc_attn_inject"),
                "hc_ffn_down_inject": ("hc_ffn_down", "hc_ffn_inject"),
                "ffn_gate_up_exps": ("ffn_gate_exps", "ffn_up_exps"),
            },
        ),
        ("qwen3next", {"attn_qkv_gate": ("attn_qkv", "attn_gate")}),
    ],
)
def test_a_file_may_fuse_what_transformers_has_apart(packdot, family, name, fusions, tmp_path):
    folder, tokens, expected = family(name)
    gguf = Gguf.convert(packdot, folder)
    for fused, parts in fusions.items():
        firsts = [key for key in gguf.tensors if f".{parts[0]}." in key]
        assert firsts
        for first in firsts:
            arrays = [gguf.tensors.pop(first.replace(parts[0], part)) for part in parts]
            gguf.tensors[first.replace(parts[0], fused)] = np.concatenate(
                arrays, arrays[0].ndim // 3
            )
    (path,) = gguf.write(tmp_path / "fused.gguf")
    assert_same(logits(hf.load_model(path), tokens), expected, "cpu")


def test_what_no_config_states_survives_a_folder(packdot, family, tmp_path):
    folder, tokens, _ = family("llama3_tied")
    random = np.random.default_rng(0)
    tensors = {
        "rope_freqs.weight": random.uniform(1, 9, 8).astype(np.float32),
        "output.bias": random.standard_normal(131, np.float32),
    }
    keys = {"llama.attention.scale": (0.5, "FLOAT32")}
    (path,) = Gguf.convert(packdot, folder).write(tmp_path / "odd.gguf", keys, tensors)
    hf.load_model(path).save_pretrained(tmp_path / "saved")
    expected = pd.LanguageModel(path, device="cpu").logits(tokens)
    assert error(logits(from_pretrained(tmp_path / "saved"), tokens), expected, 1) < 0.01


def test_llama_3_keeps_the_name_of_its_scaling(family):
    rope = hf.load_model(family("llama3_tied")[0]).config.rope_parameters
    assert rope == {"rope_theta": 10000, **MODELS["llama3_tied"][3]["rope_scaling"]}


def test_a_family_that_transformers_lacks_is_refused_by_name(family, monkeypatch):
    folder, *_ = family("qwen35")
    monkeypatch.setattr(transformers, "CONFIG_MAPPING", {})
    with pytest.raises(pd.Error, match="no qwen3_5_text in transformers"):
        hf.load_model(folder)


def test_activations_in_bf16(family, place):
    folder, tokens, expected = family("glm")
    model = hf.load_model(folder, device=place, dtype=torch.bfloat16)
    assert isinstance(model.model.layers[1].mlp.experts, pt.PackedMixture)
    assert model.model.layers[1].mlp.gate.e_score_correction_bias.dtype == torch.float32
    got = model(torch.tensor([tokens], device=place)).logits[0]
    assert got.dtype == torch.bfloat16 and error(got.float().cpu().numpy(), expected, 0.5) < 0.03
