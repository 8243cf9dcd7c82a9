"""A real model in transformers, and generate() on compressed pages."""

import numpy as np
import pytest
from availability import require

import packdot as pd

torch = require("torch")
transformers = require("transformers")
pt = require("packdot.torch")
hf = require("packdot.torch.transformers")

# Its newer name, `cache`, is not in every version that packdot supports.

QUESTION = (
    "Here is a list of facts. "
    + " ".join(f"Box {i} holds {7 * i % 23} red apples." for i in range(30))
    + " Now forget the boxes. What is the capital of France, and what is it known for?"
)


def distance(got, expected):
    return np.linalg.norm(np.asarray(got) - np.asarray(expected)) / np.linalg.norm(expected)


def divergence(expected, got):
    expected, got = (torch.as_tensor(each).log_softmax(-1) for each in (expected, got))
    return float((expected.exp() * (expected - got)).sum(-1).mean())


def test_the_weights_stay_packed(real_gguf):
    model = hf.load_model(real_gguf)
    held = sum(each.nbytes for each in [*model.parameters(), *model.buffers()])
    assert held < 1.02 * real_gguf.stat().st_size
    assert model.lm_head.packed is model.model.embed_tokens.packed


@pytest.fixture(scope="module")
def prompt(real_model):
    tokenizer = transformers.AutoTokenizer.from_pretrained(real_model)
    messages = [{"role": "user", "content": QUESTION}]
    inputs = tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, return_tensors="pt"
    )
    assert inputs["input_ids"].shape[1] > 5 * 64  # some pages are then beyond compact's window
    return tokenizer, inputs["input_ids"]


@pytest.mark.parametrize("kv", [None, "f16", "compact"])
def test_generate_gives_the_answer_of_the_command(packdot, real_model, prompt, kv, tmp_path):
    """On a CPU, bf16 weights round no activations, so no near tie can fall the other way."""
    path = tmp_path / "model.gguf"
    packdot("quantize", real_model, path, "--type", "bf16")
    flags = ["-p", QUESTION, "-n", 30, "--temp", 0, "--device", "cpu", "--kv", kv or "f16"]
    printed = packdot("run", path, *flags).stdout.removesuffix("\n")
    (tokenizer, ids), model = prompt, hf.load_model(path)
    cache = hf.PackedCache(model, kv) if kv else None
    tokens = model.generate(ids, cache=cache, max_new_tokens=30)[0, ids.shape[1] :]
    assert "Paris" in printed
    assert tokenizer.decode(tokens, skip_special_tokens=True) == printed


@pytest.mark.parametrize("kv", ["f16", "compact"])
def test_quantised_weights_are_as_exact_as_in_packdots_own_model(real_model, prompt, place, kv):
    """Both round their activations, so each is measured from the same weights in f32."""
    checkpoint, (_, ids) = pd.Checkpoint(real_model, type="q4_k_m"), prompt
    exact = pd.LanguageModel(checkpoint, type="f32", kv=kv, device="cpu").logits(ids[0])
    own = pd.LanguageModel(checkpoint, kv=kv, device=place).logits(ids[0])
    model = hf.load_model(checkpoint, device=place, dtype=torch.float32)
    cache = hf.PackedCache(model, kv)
    logits = model(ids.to(place), cache=cache).logits[0].cpu()
    assert divergence(exact, logits) < 1.5 * divergence(exact, own) < 0.01


@pytest.fixture
def tiny(place):
    torch.manual_seed(0)
    config = transformers.Qwen3Config(
        vocab_size=101,
        hidden_size=64,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=64,
        initializer_range=0.1,
        pad_token_id=0,
    )
    return transformers.Qwen3ForCausalLM(config).eval().requires_grad_(False).to(place)


def padded_batch(place):
    ids = torch.randint(1, 101, (3, 150), generator=torch.Generator().manual_seed(1))
    mask = torch.arange(150) >= torch.tensor([[0], [149], [61]])
    return {"input_ids": (ids * mask).to(place), "attention_mask": mask.long().to(place)}


@pytest.mark.parametrize(
    "kv",
    [
        "affine4",
        "compact",
        pd.KvOptions("affine2", exact_layers=(1,)),
        pd.KvOptions("affine8", formats={0: ("affine4", "affine2")}),
    ],
)
def test_compressed_pages_give_the_logits_of_packdots_own_model(tiny, place, kv, tmp_path):
    tiny.save_pretrained(tmp_path)
    tokens = [7 * i * i % 101 for i in range(400)]
    expected = pd.LanguageModel(tmp_path, device=place, kv=kv).logits(tokens)
    exact = tiny(torch.tensor([tokens], device=place)).logits[0].cpu()
    cache = hf.PackedCache(tiny, kv, batch_tokens=100)
    parts = torch.tensor([tokens], device=place).split([330, 69, 1], 1)
    logits = torch.cat([tiny(part, cache=cache).logits[0] for part in parts]).cpu()
    assert distance(logits, expected) < 0.4 * distance(exact, expected)
    assert cache.nbytes < 0.85 * 2 * 7 * 64 * 2 * 2 * 64 * 2  # of two layers' seven pages in f16


@pytest.mark.parametrize("settings", [{}, {"num_beams": 3}], ids=["greedy", "beams"])
def test_a_padded_batch_generates_as_with_the_usual_cache(tiny, place, settings):
    options = {"max_new_tokens": 8, "return_dict_in_generate": True, "output_logits": True}
    options |= padded_batch(place) | settings
    expected = tiny.generate(**options)
    got = tiny.generate(**options, cache=hf.PackedCache(tiny, "f16", batch_tokens=100))
    assert torch.equal(got.sequences, expected.sequences)
    torch.testing.assert_close(got.logits, expected.logits, rtol=0, atol=0.01)
    assert torch.equal(tiny.generate(**options).sequences, expected.sequences)


def test_assisted_decoding_takes_tokens_back(tiny, place):
    ids = torch.arange(1, 21, device=place).repeat(6)[None]
    expected, got = (
        tiny.generate(ids, cache=hf.PackedCache(tiny, "affine8"), max_new_tokens=20, **assistance)
        for assistance in ({}, {"prompt_lookup_num_tokens": 12})
    )
    assert torch.equal(got, expected)


def test_the_cache_refuses_what_it_would_get_wrong(tiny, place):
    ids = torch.ones(1, 4, dtype=torch.long, device=place)
    everything = torch.ones(1, 1, 4, 4, dtype=torch.bool, device=place)
    with pytest.raises(ValueError, match="only a causal mask"):
        tiny(ids, attention_mask=everything, cache=hf.PackedCache(tiny))
    with pytest.raises(ValueError, match="context of 3"):
        tiny(ids, cache=hf.PackedCache(tiny, context=3))
    with pytest.raises(pd.Error, match="neither compact"):
        hf.PackedCache(tiny, "small")
    cache = hf.PackedCache(tiny)
    tiny(ids, cache=cache)
    with pytest.raises(ValueError, match="holds 1 sequences, not 2"):
        tiny(ids.repeat(2, 1), cache=cache)
    tiny.set_attn_implementation("sdpa")
    with pytest.raises(ValueError, match="attention function"):
        tiny(ids, cache=cache)
    tiny.config.layer_types[1] = "chunked_attention"
    with pytest.raises(ValueError, match="chunked_attention"):
        hf.PackedCache(tiny)


def test_the_swap_works_on_a_float_model(tiny, place):
    inputs = padded_batch(place)
    expected = tiny(**inputs).logits[:, -1].cpu()
    pt.quantize_module(tiny, "q8_0")
    assert 0 < distance(tiny(**inputs).logits[:, -1].cpu(), expected) < 0.05
    assert tiny.generate(**inputs, max_new_tokens=2).shape == (3, 152)
