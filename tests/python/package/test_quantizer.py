"""Packing transformers' models, as they load or afterwards, and their folders."""

import copy
import json
import pickle

import numpy as np
import pytest
from availability import require
from hf_models import error, from_pretrained, logits, pt, torch, transformers, with_weights_of

import packdot as pd

hf = require("packdot.torch.transformers")
files = require("safetensors.torch")

MIXTURES = ["granitemoe", "qwen35moe", "gpt-oss", "gemma4-experts"]


def names_of(model, kind):
    return {name for name, each in model.named_modules() if isinstance(each, kind)}


@pytest.mark.parametrize("name", MIXTURES)
def test_experts_are_packed_and_routers_are_not(family, name, place):
    folder, tokens, unpacked = family(name)
    model = pt.quantize_module(from_pretrained(folder, place), "q4_0")
    assert len(names_of(model, pt.PackedMixture)) == model.config.num_hidden_layers
    assert all(each.dim() < 3 or each.shape[1] == 1 for each in model.parameters())
    assert not any(
        "router" in each or each.endswith("gate") for each in names_of(model, pt.PackedLinear)
    )
    expected = logits(with_weights_of(model, from_pretrained(folder, place)), tokens)
    assert error(logits(model, tokens), expected, 0.5) < 0.25 * error(unpacked, expected, 0.5)


def test_experts_that_stay_floats_are_named(family):
    model = from_pretrained(family("granitemoe")[0])
    model.model.layers[0].block_sparse_moe.experts.has_post_expert_norm = True
    with pytest.warns(UserWarning, match=r"experts stay floats.*layers\.0\..*in all 1"):
        pt.quantize_module(model, "q8_0", skip="*.1.*experts")
    assert not names_of(model, pt.PackedMixture)


@pytest.mark.parametrize("name", ["llama3_tied", "qwen3moe", "granitemoe", "gpt-oss", "minimax"])
def test_from_pretrained_packs_as_quantize_module_does(family, name, place):
    folder, tokens, _ = family(name)
    config = hf.PackdotConfig("q5_0", skip="*.0.self_attn.o_proj")
    model = from_pretrained(folder, place, quantization_config=config)
    later = pt.quantize_module(
        from_pretrained(folder, place), "q5_0", skip=[*config.skip, "lm_head"]
    )
    packed = (pt.PackedLinear, pt.PackedMixture)
    assert names_of(model, packed) == names_of(later, packed) != set()
    np.testing.assert_array_equal(logits(model, tokens), logits(later, tokens))


def packed_by(way, folder):
    if way == "from_pretrained":
        return from_pretrained(folder, quantization_config=hf.PackdotConfig("q4_0"))
    model = from_pretrained(folder)
    pt.quantize_module(model.model if way == "decoder" else model, "q4_0")
    if way == "load_state_dict":
        return pt.load_state_dict(from_pretrained(folder), model.state_dict())
    return model


@pytest.mark.parametrize("name", ["llama3_tied", "granitemoe"])
@pytest.mark.parametrize(
    "way", ["from_pretrained", "quantize_module", "decoder", "load_state_dict"]
)
def test_a_folder_gives_back_the_same_model(family, name, way, place, tmp_path):
    folder, tokens, _ = family(name)
    model = packed_by(way, folder).to(place)
    expected = logits(model, tokens)
    for turn in "ab":
        model.tie_weights()
        model.save_pretrained(tmp_path / turn, max_shard_size="40KB")
        model, found = from_pretrained(tmp_path / turn, place, output_loading_info=True)
        assert not any(found.values())
        np.testing.assert_array_equal(logits(model, tokens), expected)
    for again in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        np.testing.assert_array_equal(logits(again, tokens), expected)


def test_a_head_that_shares_its_bias_and_its_weights(tmp_path):
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=96, num_hidden_layers=1, **sizes)
    model, ids = transformers.BertForMaskedLM(config).eval(), torch.tensor([[1, 2, 3]])
    model.cls.predictions.bias.data.normal_()
    pt.quantize_module(model, "q8_0").save_pretrained(tmp_path)
    assert torch.equal(type(model).from_pretrained(tmp_path)(ids).logits, model(ids).logits)


def test_other_heads_take_a_packed_folder_and_stay_trainable(family, tmp_path):
    folder, tokens, _ = family("llama3_tied")
    model, ids = hf.load_model(folder, type="q8_0"), torch.tensor([tokens])
    model.save_pretrained(tmp_path)
    stored = files.load_file(tmp_path / "model.safetensors")
    assert "model.embed_tokens.packed.data" in stored and "lm_head.packed.data" not in stored
    decoder = transformers.AutoModel.from_pretrained(tmp_path)
    assert torch.equal(decoder(ids)[0], model.model(ids)[0])
    classifiers = transformers.AutoModelForSequenceClassification
    for each in (
        classifiers.from_pretrained(tmp_path),
        classifiers.from_pretrained(folder, quantization_config=hf.PackdotConfig("q8_0")),
    ):
        assert isinstance(each.model.layers[0].mlp.up_proj, pt.PackedLinear)
        assert each.score.weight.requires_grad


@pytest.mark.parametrize("name", ["llama3_tied", "granitemoe"])
def test_a_folder_never_loads_as_random_weights(packdot, family, name, monkeypatch, tmp_path):
    folder, *_ = family(name)
    hf.load_model(folder, type="q8_0").save_pretrained(tmp_path / "whole")
    assert "packdot" in packdot.refusal(
        "logits", tmp_path / "whole", "--tokens", 1, "-o", tmp_path / "x"
    )

    model = from_pretrained(folder)
    pt.quantize_module(model.model.layers[1].self_attn, "q8_0")  # of which the model knows nothing
    model.save_pretrained(tmp_path / "part")
    with pytest.raises(RuntimeError, match="ignore_mismatched_sizes"):
        from_pretrained(tmp_path / "part")

    # As if packdot had not been imported.
    monkeypatch.delitem(transformers.quantizers.auto.AUTO_QUANTIZATION_CONFIG_MAPPING, "packdot")
    with pytest.raises(RuntimeError, match="ignore_mismatched_sizes"):
        from_pretrained(tmp_path / "whole")


@pytest.mark.parametrize(
    "lost",
    [
        "model.layers.0.self_attn.q_proj.packed.header",
        "model.layers.0.self_attn.q_proj.packed.data",
        "model.layers.1.mlp.experts.downs.0.header",
        "model.layers.1.mlp.experts.gate_ups.3",
    ],
)
def test_a_folder_that_lacks_packed_weights_is_refused(family, lost, tmp_path):
    hf.load_model(family("qwen3moe")[0], type="q8_0").save_pretrained(tmp_path)
    stored = files.load_file(tmp_path / "model.safetensors")
    kept = {key: each.clone() for key, each in stored.items() if not key.startswith(lost)}
    files.save_file(kept, tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match="q_proj|experts"):
        from_pretrained(tmp_path)


def test_bad_settings_are_refused(family, tmp_path):
    folder, *_ = family("llama")
    with pytest.raises(pd.Error, match="unknown type 'int4'"):
        hf.PackdotConfig("int4")
    with pytest.raises(ValueError, match="needs a format"):
        from_pretrained(folder, quantization_config=hf.PackdotConfig())
    with pytest.raises(ValueError, match="one device"):
        from_pretrained(
            folder,
            {"model": "cpu", "lm_head": "disk"},
            quantization_config=hf.PackdotConfig("q8_0"),
        )
    packed_by("from_pretrained", folder).save_pretrained(tmp_path)
    stated = json.loads((tmp_path / "config.json").read_text())["quantization_config"]
    assert (stated["quant_method"], stated["format"]) == ("packdot", "q4_0")
