"""LoRA adapters on packed models."""

import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from availability import require
from hf_models import assert_same, error, from_pretrained, logits, pt, torch, with_weights_of

import packdot as pd

hf = require("packdot.torch.transformers")
peft = require("peft")

ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]


def adapted(model, targets=ATTENTION, **settings):
    """Its matrices are random, where a new adapter would change nothing."""
    torch.manual_seed(0)
    config = peft.LoraConfig(r=4, target_modules=targets, init_lora_weights=False, **settings)
    return peft.get_peft_model(model, config)


def trained(model):
    return {name: each for name, each in model.named_parameters() if each.requires_grad}


def loss_of(model, tokens):
    ids = torch.tensor([tokens], device=model.device)
    return model(ids, labels=ids).loss


@pytest.mark.parametrize(
    ("name", "targets"),
    [
        ("llama", "all-linear"),
        ("qwen35", "all-linear"),
        ("qwen3next", ["in_proj_qkvz", "in_proj_ba", "out_proj", *ATTENTION]),
        ("gemma3", ["embed_tokens", *ATTENTION]),
    ],
)
def test_an_adapter_suits_the_published_model_and_back(family, name, targets, place, tmp_path):
    # With this adapter a router has a choice so close that f16 tips it, so all experts are chosen.
    settings = {"num_experts_per_tok": 6} if name == "qwen3next" else {}
    folder, tokens, plain = family(name, **settings)

    def packed():
        return hf.load_model(folder, device=place, dtype=torch.float32)

    model = adapted(packed(), targets)
    got = logits(model, tokens)
    assert error(got, plain, 0.1) > 0.1
    model.save_pretrained(tmp_path, save_embedding_layers=False)
    floats = peft.PeftModel.from_pretrained(from_pretrained(folder), tmp_path, torch_device="cpu")
    assert_same(got, logits(floats, tokens), place)
    again = peft.PeftModel.from_pretrained(packed(), tmp_path)
    np.testing.assert_array_equal(logits(again, tokens), got)


@pytest.mark.parametrize("name", ["qwen3moe", "gpt-oss", "qwen35moe"])
def test_gradients_pass_through_packed_experts(family, name, place):
    folder, tokens, _ = family(name)
    packed = pt.quantize_module(from_pretrained(folder, place), "f32")
    models = adapted(packed), adapted(from_pretrained(folder, place))
    models[1].load_state_dict(trained(models[0]), strict=False)
    models[0].train().gradient_checkpointing_enable()
    for model in models:
        loss_of(model, tokens[:40]).backward()
    got, expected = (trained(model) for model in models)
    assert got.keys() == expected.keys() != set()
    for key, each in expected.items():
        bound = 1e-3 if place == "cpu" else 0.05
        assert (got[key].grad - each.grad).norm() < bound * each.grad.norm(), key


def test_an_adapter_learns_on_a_mixture_of_4_bits(family, place):
    folder, tokens, _ = family("qwen3moe")
    base = from_pretrained(folder, place, quantization_config=hf.PackdotConfig("q4_0"))
    model = peft.get_peft_model(base, peft.LoraConfig(target_modules=ATTENTION))
    optimizer, losses = torch.optim.Adam(trained(model).values(), 0.02), []
    for _ in range(15):
        optimizer.zero_grad()
        losses.append(loss_of(model, tokens[:24]))
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < 0.5 * losses[0]


def test_packing_leaves_an_adapter_to_train(family, place):
    folder, tokens, _ = family("llama")
    model = adapted(from_pretrained(folder, place), "all-linear", modules_to_save=["lm_head"])
    before, expected = trained(model), logits(model, tokens)
    pt.quantize_module(model, "q8_0")
    assert isinstance(model.model.model.layers[0].mlp.up_proj.base_layer, pt.PackedLinear)
    assert trained(model).keys() == before.keys()
    assert 0 < error(logits(model, tokens), expected) < 0.05
    loss_of(model, tokens[:20]).backward()
    assert all(each.grad.abs().sum() > 0 for each in before.values())


def test_experts_with_an_adapter_of_their_own_stay_floats(family):
    folder, tokens, _ = family("qwen3moe")
    stacks = ["experts.gate_up_proj", "experts.down_proj"]
    model = adapted(from_pretrained(folder), ["q_proj"], target_parameters=stacks)
    expected = logits(model, tokens)
    with pytest.warns(UserWarning, match="experts stay floats"):
        pt.quantize_module(model, "f32")
    assert_same(logits(model, tokens), expected, "cpu")


@pytest.mark.parametrize("settings", [{}, {"use_dora": True}], ids=["lora", "dora"])
@pytest.mark.parametrize("safe", [False, True])
@pytest.mark.filterwarnings("ignore:.*dequantises")
def test_merging_into_packed_weights_is_refused(family, settings, safe):
    folder, tokens, _ = family("llama")
    base = pt.quantize_module(from_pretrained(folder), "q8_0")
    floats = adapted(with_weights_of(base, from_pretrained(folder)), **settings)
    model = adapted(base, **settings)
    floats.load_state_dict(trained(model), strict=False)
    with pytest.raises(RuntimeError, match="load it onto the float model"):
        model.merge_and_unload(safe_merge=safe)
    assert error(logits(model, tokens), logits(floats, tokens), 0.5) < 0.05


@pytest.mark.filterwarnings("ignore:.*dequantises")
def test_an_initialisation_that_changes_the_base_is_refused(family):
    config = peft.LoraConfig(init_lora_weights="pissa")
    with pytest.raises(RuntimeError, match="cannot be changed"):
        peft.get_peft_model(hf.load_model(family("llama")[0]), config)


def test_what_cannot_train_on_packed_weights_says_so(family, tmp_path):
    model = adapted(hf.load_model(family("llama")[0]), modules_to_save=["lm_head"])
    with pytest.warns(UserWarning, match="lm_head.* not trained"):
        model.save_pretrained(tmp_path)
    with pytest.warns(RuntimeWarning, match="no parameter was matched"):
        adapted(hf.load_model(family("qwen3moe")[0]), ["q_proj", "gate_proj", "up_proj"])


def test_the_example_lowers_its_loss_and_writes_an_adapter(real_model, tmp_path):
    script = Path(__file__).parents[3] / "examples/fine_tune.py"
    flags = ["--model", real_model, "--steps", "1", "--tests", "1"]
    printed = subprocess.check_output(
        [sys.executable, script, tmp_path, *flags],
        env=os.environ | {"PYTHONPATH": str(Path(pd.__file__).parents[1])},
        text=True,
    )
    before, after = map(float, re.findall(r"loss (\S+) on 1 unseen", printed))
    assert after < before
    assert (tmp_path / "adapter/adapter_model.safetensors").is_file()
