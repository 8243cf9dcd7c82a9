"""--lora, against PEFT and against merged weights."""

import functools
import re
import subprocess
import sys

import makers
import numpy as np
import pytest
import tiny_families
from mock_hub import REPOSITORY
from test_logits import MODELS, save_model
from tiny_adapter import write_adapter
from tiny_chat import Gguf, chat_weights, edit_json, write_chat_folder
from tiny_families import assert_close, logits_of
from tiny_folder import safetensors_bytes, write_folder

IDS = [(7 * i * i + 3 * i) % 96 for i in range(40)]
NOT_APART = re.compile(r"shared_expert|kv_b_proj|router|\.gate$|lm_head")


@pytest.fixture
def logits(packdot, tmp_path):
    def run(model, *options, tokens=IDS, device="cpu"):
        output, ids = tmp_path / "logits.npy", ",".join(map(str, tokens))
        packdot("logits", model, "--tokens", ids, "-o", output, "--device", device, *options)
        return np.load(output)

    return run


def trained(need, model, folder, skip=NOT_APART, **settings):
    """Gives `model` a random adapter on every linear layer, and saves that."""
    torch, peft = need("torch"), need("peft")
    linears = [name for name, each in model.named_modules() if isinstance(each, torch.nn.Linear)]
    names = [name for name in linears if not skip.search(name)]
    config = peft.LoraConfig(target_modules=names, **{"r": 4, "lora_alpha": 6} | settings)
    model = peft.get_peft_model(model, config).eval()
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if "lora_B" in name:
                parameter.normal_(0, 0.15)
    model.save_pretrained(folder, save_embedding_layers=False)
    return model


def saved_base(need, name, folder):
    if name in tiny_families.FAMILIES:
        # Its router has a choice so close that bf16 tips it, so there every expert is chosen.
        settings = {"num_experts_per_tok": 6} if name == "gpt-oss" else {}
        saved = tiny_families.save(name, folder, **settings)
        return saved.model, saved.tokens[:70]
    ids, _ = save_model(need, folder, MODELS[name][0], "float32", False, MODELS[name][3])
    model = need("transformers").AutoModelForCausalLM.from_pretrained(folder)
    return model, [int(each) for each in ids.split(",")][:70]


@pytest.fixture(scope="module")
def tuned(need, tmp_path_factory):
    @functools.cache
    def make(name):
        folder = tmp_path_factory.mktemp(name)
        base, tokens = saved_base(need, name, folder / "base")
        plain = logits_of(base, tokens)
        # These two damp what their blocks add.
        alpha = {"granitemoe": 24, "qwen4": 12}.get(name, 6)
        expected = logits_of(trained(need, base, folder / "adapter", lora_alpha=alpha), tokens)
        assert np.abs(expected - plain).mean() > 0.1
        return folder / "base", folder / "adapter", tokens, expected

    return make


# Each reorders, scales, splits or stacks its rows in a way of its own.
@pytest.mark.parametrize(
    "name",
    [
        "llama_linear_biases",
        "granitemoe",
        "qwen35",
        "qwen3next",
        "gemma4-e",
        "gpt-oss",
        "glm",
        "minimax",
        "qwen4",
    ],
)
def test_logits_equal_those_of_peft(packdot, tuned, logits, devices, tmp_path, name):
    base, adapter, tokens, expected = tuned(name)
    others = ("cuda", "webgpu") if name in ("llama_linear_biases", "qwen35") else ("cuda",)
    for device in ["cpu", *(each for each in devices if each.startswith(others))]:
        # A GPU holds the adapter in bf16.
        bound = 0.01 if device == "cpu" else 0.05
        assert_close(logits(base, "--lora", adapter, tokens=tokens, device=device), expected, bound)
    packdot("quantize", base, tmp_path / "m.gguf", "--type", "f32", "--lora", adapter)
    assert_close(logits(tmp_path / "m.gguf", tokens=tokens), expected)


def test_ranks_scales_and_a_tied_head(need, packdot, logits, tmp_path):
    base, tokens = saved_base(need, "qwen2_tied", tmp_path / "base")
    settings = {
        "use_rslora": True,
        "rank_pattern": {"k_proj": 20, "^model.layers.1.mlp.up_proj": 1},
        "alpha_pattern": {"v_proj": 2, r"layers\.0\.mlp\.down_proj": 11},
    }
    model = trained(need, base, tmp_path / "a", re.compile("q_proj|1.mlp.gate"), **settings)
    expected = logits_of(model, tokens)
    assert_close(logits(tmp_path / "base", "--lora", tmp_path / "a", tokens=tokens), expected)
    merged = tmp_path / "m.gguf"
    packdot("quantize", tmp_path / "base", merged, "--type", "f32", "--lora", tmp_path / "a")
    assert_close(logits(merged, tokens=tokens), expected)


def test_stacked_tensors_of_the_base(packdot, tuned, logits, tmp_path):
    base, adapter, tokens, expected = tuned("qwen35")
    gguf = Gguf.convert(packdot, base)
    tensors = {}
    for layer, name, parts in [
        (0, "attn_qkv_gate", ["attn_qkv", "attn_gate"]),
        (1, "ssm_beta_alpha", ["ssm_beta", "ssm_alpha"]),
        (2, "attn_qkv", ["attn_q", "attn_k", "attn_v"]),
    ]:
        names = [f"blk.{layer}.{part}.weight" for part in parts]
        tensors |= dict.fromkeys(names)
        tensors[f"blk.{layer}.{name}.weight"] = np.vstack([gguf.tensors[each] for each in names])
    path = gguf.write(tmp_path / "stacked.gguf", None, tensors)[0]
    assert_close(logits(path, "--lora", adapter, tokens=tokens), expected)


def test_what_llama_cpp_converts(tuned, logits, llama_cpp_source, tmp_path):
    base, adapter, tokens, expected = tuned("llama_linear_biases")
    script, path = llama_cpp_source / "convert_lora_to_gguf.py", tmp_path / "adapter.gguf"
    command = [sys.executable, script, adapter, "--base", base, "--outfile", path]
    result = subprocess.run([*command, "--outtype", "f32"], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert_close(logits(base, "--lora", path, tokens=tokens), expected)


def test_shared_experts_are_merged_or_refused(need, packdot, logits, tmp_path):
    base, tokens = saved_base(need, "qwen35moe", tmp_path / "base")
    model = trained(need, base, tmp_path / "a", re.compile("expert_gate|lm_head"))
    options = [tmp_path / "base", "--lora", tmp_path / "a"]
    message = packdot.refusal("logits", *options, "--tokens", 1, "-o", tmp_path / "o.npy")
    assert "shared experts" in message and "quantize --lora" in message
    packdot("quantize", *options, tmp_path / "m.gguf", "--type", "f32")
    assert_close(logits(tmp_path / "m.gguf", tokens=tokens), logits_of(model, tokens))


def test_a_base_whose_columns_are_sorted(need, tuned, logits, tmp_path):
    base, adapter, tokens, _ = tuned("mistral")
    floats = need("transformers").AutoModelForCausalLM.from_pretrained(base)
    floats.load_state_dict(makers.gptq(base, tmp_path / "packed", order="module"))
    expected = logits_of(need("peft").PeftModel.from_pretrained(floats, adapter), tokens)
    actual = logits(tmp_path / "packed", "--lora", adapter, tokens=tokens, device="reference")
    assert_close(actual, expected)


@pytest.fixture
def weights():
    return chat_weights(())


@pytest.fixture
def folder(tmp_path, weights):
    return write_chat_folder(tmp_path / "base", ())


def folder_of(path, weights):
    return write_folder(path, weights, vocab_size=len(weights["lm_head.weight"]))


def test_a_packed_base_is_not_quantised_again(packdot, folder, weights, logits, tmp_path):
    write_adapter(tmp_path / "a", weights)
    packed, exact = tmp_path / "q4.gguf", tmp_path / "exact.gguf"
    packdot("quantize", folder, packed, "--type", "q4_0")
    packdot("quantize", packed, exact, "--type", "f32", "--lora", tmp_path / "a")
    expected = logits(exact, device="reference")
    for model in [[packed], [folder, "--type", "q4_0"]]:
        actual = logits(*model, "--lora", tmp_path / "a", device="reference")
        assert np.abs(actual - expected).max() < 0.02
    assert np.abs(logits(packed) - expected).max() > 1


def test_layers_on_several_devices(folder, weights, logits, devices, tmp_path):
    write_adapter(tmp_path / "a", weights)
    options = ["--lora", tmp_path / "a"]
    for device in ["cpu", *(each for each in devices if each == "cuda:0")]:
        expected = logits(folder, *options, device=device)
        assert np.array_equal(logits(folder, *options, device=f"{device}+{device}"), expected)


def test_several_add_up_with_their_factors(folder, weights, logits, tmp_path):
    one = write_adapter(tmp_path / "one", weights, 1)
    two = write_adapter(tmp_path / "two", weights, 2, ("v_proj.weight", "lm_head.weight"))
    both = {name: w + (one[name] - w) / 2 - (two[name] - w) for name, w in weights.items()}
    options = ["--lora", tmp_path / "one", "--lora", tmp_path / "two/adapter_model.safetensors"]
    actual = logits(folder, *options, "--lora-scale", "0.5,-1")
    assert np.abs(actual - logits(folder_of(tmp_path / "both", both))).max() < 0.02


def test_an_adapter_beside_the_weights_is_applied(packdot, folder, weights, logits, tmp_path):
    expected = logits(folder_of(tmp_path / "merged", write_adapter(folder, weights)))
    assert np.abs(logits(folder) - expected).max() < 0.02
    packdot("quantize", folder, tmp_path / "m.gguf", "--type", "f32")
    assert np.abs(logits(tmp_path / "m.gguf") - expected).max() < 0.02
    (folder / "adapter_model.safetensors").rename(folder / "adapter_model.bin")
    assert "pickle" in packdot.refusal("run", folder, "-p", "a")


def test_from_the_hub(packdot, hub, folder, weights, logits, tmp_path):
    expected = logits(folder_of(tmp_path / "merged", write_adapter(tmp_path / "a", weights)))
    hub.files = {path.name: path.read_bytes() for path in (tmp_path / "a").iterdir()}
    assert np.abs(logits(folder, "--lora", REPOSITORY) - expected).max() < 0.02
    assert "adapter alone" in packdot("run", REPOSITORY, "-p", "a", status=1).stderr
    hub.files |= {path.name: path.read_bytes() for path in folder.iterdir()}
    hub.commit = "c1" * 20
    assert np.abs(logits(REPOSITORY) - expected).max() < 0.02


@pytest.mark.parametrize(
    "setting",
    [
        {"peft_type": "IA3"},
        {"use_dora": True},
        {"bias": "all"},
        {"lora_bias": True},
        {"modules_to_save": ["lm_head"]},
        {"trainable_token_indices": [3]},
        {"alora_invocation_tokens": [1, 2]},
        {"layer_replication": [[0, 2]]},
        {"target_parameters": ["mlp.experts.down_proj"]},
        {"init_lora_weights": "pissa"},
        {"alpha_pattern": {".*q_proj": 2}},
        {"a_variant_of_next_year": {"on": True}},
    ],
)
def test_variants_are_refused_by_name(packdot, folder, weights, tmp_path, setting):
    write_adapter(tmp_path / "a", weights, **setting)
    message = packdot.refusal("run", folder, "--lora", tmp_path / "a", "-p", "a")
    assert next(iter(setting)) in message and "not supported" in message


@pytest.mark.parametrize(
    ("tensors", "words"),
    [
        ({"model.embed_tokens.lora_embedding_A": (4, 8)}, "the embedding"),
        ({"lm_head.base_layer.weight": (4, 8)}, "save_embedding_layers"),
        ({"model.layers.0.mlp.experts.lora_A.weight": (4, 8)}, "LoRA on experts"),
        ({"model.layers.2.mlp.up_proj.lora_A.weight": (4, 64)}, "no matrix of this llama"),
        ({"model.layers.0.mlp.up_proj.lora_A.weight": (4, 64)}, "two matrices is missing"),
        ({"lm_head.lora_A.weight": (4, 32), "lm_head.lora_B.weight": (9, 4)}, "another model"),
        ({"lm_head.lora_magnitude_vector": (9,)}, "DoRA"),
    ],
)
def test_tensors_that_do_not_fit_are_refused(packdot, folder, weights, tmp_path, tensors, words):
    write_adapter(tmp_path / "a", weights)
    arrays = {f"base_model.model.{k}": np.ones(shape, np.float32) for k, shape in tensors.items()}
    (tmp_path / "a/adapter_model.safetensors").write_bytes(safetensors_bytes(arrays))
    assert words in packdot.refusal("run", folder, "--lora", tmp_path / "a", "-p", "a")


def test_other_mistakes(packdot, folder, weights, tmp_path):
    def refusal(path):
        return packdot.refusal("run", folder, "--lora", path, "-p", "a")

    assert "no adapter_config.json" in refusal(folder)
    assert "no such file" in refusal(tmp_path / "absent.gguf")
    packdot("quantize", folder, tmp_path / "model.gguf", "--type", "f16")
    assert "no adapter" in refusal(tmp_path / "model.gguf")
    write_adapter(tmp_path / "a", weights)
    assert "adapter alone" in packdot.refusal("run", tmp_path / "a", "-p", "a")
    kept = tmp_path / "a/adapter_model.safetensors"
    packdot.refusal("quantize", folder, kept, "--type", "f16", "--lora", tmp_path / "a")
    edit_json(tmp_path / "a/adapter_config.json", lora_alpha=1e300)
    assert "not finite" in refusal(tmp_path / "a")
