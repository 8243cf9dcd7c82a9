"""`packdot logits` against transformers, on tiny random models of every architecture."""

import copy

import pytest

LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
LINEAR = {"rope_type": "linear", "factor": 4.0}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
QWEN_EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
GRANITE = {
    "num_local_experts": 5,
    "num_experts_per_tok": 3,
    "tie_word_embeddings": True,
    "embedding_multiplier": 12.0,
    "residual_multiplier": 0.22,
    "attention_multiplier": 0.4,
    "logits_scaling": 1.5,
}
HYBRID = {
    "num_hidden_layers": 4,
    "layer_types": ["linear_attention", "linear_attention", "full_attention", "linear_attention"],
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
}
HYBRID_EXPERTS = {**HYBRID, **QWEN_EXPERTS, "shared_expert_intermediate_size": 64}

# name: architecture, weight type, sharded, settings
MODELS = {
    "llama": ("llama", "float32", False, {"num_key_value_heads": 6}),
    "llama3_tied": (
        "llama",
        "bfloat16",
        True,
        {"rope_scaling": LLAMA3, "tie_word_embeddings": True},
    ),
    "llama_linear_biases": (
        "llama",
        "float16",
        False,
        {"rope_scaling": LINEAR, "attention_bias": True, "mlp_bias": True},
    ),
    "qwen2_tied": ("qwen2", "bfloat16", False, {"tie_word_embeddings": True, "rope_theta": 1e6}),
    "qwen2_yarn": ("qwen2", "float32", True, {"rope_scaling": YARN}),
    "qwen3": ("qwen3", "float32", False, {"head_dim": 40, "num_key_value_heads": 1}),
    "qwen3_yarn_tied": (
        "qwen3",
        "bfloat16",
        True,
        {"head_dim": 32, "rope_scaling": YARN, "tie_word_embeddings": True},
    ),
    "qwen2_some_windows": (
        "qwen2",
        "float32",
        False,
        {"use_sliding_window": True, "sliding_window": 20, "max_window_layers": 1},
    ),
    "mistral": ("mistral", "bfloat16", False, {"sliding_window": None, "head_dim": 32}),
    "mistral_window": ("mistral", "float32", False, {"sliding_window": 37}),
    "qwen3moe": ("qwen3_moe", "float32", True, {**QWEN_EXPERTS, "norm_topk_prob": True}),
    "qwen3moe_unnormalised_window": (
        "qwen3_moe",
        "float16",
        False,
        {**QWEN_EXPERTS, "use_sliding_window": True, "sliding_window": 70},
    ),
    "granitemoe": ("granitemoe", "float32", False, GRANITE),
    "qwen35": ("qwen3_5_text", "float32", False, HYBRID),
    "qwen35_wide_heads_yarn_tied": (
        "qwen3_5_text",
        "float16",
        True,
        {
            **HYBRID,
            "head_dim": 256,
            "linear_key_head_dim": 128,
            "linear_value_head_dim": 128,
            "attention_bias": True,
            "rope_scaling": YARN,
            "tie_word_embeddings": True,
        },
    ),
    "qwen35moe": ("qwen3_5_moe_text", "float32", False, HYBRID_EXPERTS),
    "qwen3next": (
        "qwen3_next",
        "float32",
        True,
        {**HYBRID_EXPERTS, "shared_expert_intermediate_size": 96, "norm_topk_prob": False},
    ),
}
VOCABULARY = 131
TOKENS = [(7 * i * i + 3 * i) % VOCABULARY for i in range(150)]


def clearly_routed(torch, model, tokens):
    """Replaces each token for which rounding could tip a router's choice."""
    tokens, margins = torch.tensor([tokens]), []

    def measure(router, inputs):
        best = (inputs[0] @ router.weight.T).sort(descending=True).values.view(tokens.numel(), -1)
        chosen = model.config.num_experts_per_tok
        if chosen < best.shape[1]:
            margins.append(best[:, chosen - 1] - best[:, chosen])

    for name, module in model.named_modules():
        if name.endswith((".gate", ".router")):
            module.register_forward_pre_hook(measure)
    while True:
        margins[:] = [torch.ones(tokens.numel())]
        model(tokens)
        close = torch.stack(margins).min(0).values < 0.02
        if not close.any():
            return tokens
        tokens[0, close] = (tokens[0, close] + 1) % VOCABULARY


def save_model(need, folder, architecture, dtype, sharded, settings, **saving):
    """Writes a random model. Returns some tokens, and transformers' logits for them in f32."""
    torch, transformers = need("torch"), need("transformers")
    sizes = {
        "vocab_size": VOCABULARY,
        "hidden_size": 96,
        "intermediate_size": 160,
        "num_hidden_layers": 2,
        "num_attention_heads": 6,
        "num_key_value_heads": 2,
        "max_position_embeddings": 256,
        "rms_norm_eps": 1e-3,
        "tie_word_embeddings": False,
    }
    torch.manual_seed(1)
    config = transformers.AutoConfig.for_model(architecture, **copy.deepcopy({**sizes, **settings}))
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    with torch.no_grad():
        # The defaults leave biases 0, norms 1 and attention flat, which would hide mistakes.
        for name, parameter in model.named_parameters():
            parameter.normal_(1.0 if "norm" in name else 0.0, 0.1 if parameter.ndim > 1 else 0.3)
            if "layer_types" in settings and name.endswith("norm.weight") and "linear" not in name:
                parameter -= 1  # these families add it back
            if name.endswith("A_log"):
                parameter.copy_(torch.linspace(-6, 1, len(parameter)))
            if name.endswith("conv1d.weight"):
                parameter *= 5
            parameter.copy_(parameter.to(getattr(torch, dtype)))
        tokens = clearly_routed(torch, model, TOKENS)
        logits = model(tokens).logits[0].numpy()
    model.to(getattr(torch, dtype)).save_pretrained(
        folder, max_shard_size="100KB" if sharded else "1GB", **saving
    )
    assert (folder / "model.safetensors.index.json").exists() == sharded
    return ",".join(map(str, tokens[0].tolist())), logits


@pytest.mark.parametrize("name", MODELS)
def test_logits_equal_those_of_transformers(packdot, need, devices, tmp_path, name):
    numpy = need("numpy")
    folder, gguf, output = tmp_path / "model", tmp_path / "model.gguf", tmp_path / "logits.npy"
    ids, expected = save_model(need, folder, *MODELS[name])
    dtype = {"float32": "f32", "float16": "f16", "bfloat16": "bf16"}[MODELS[name][1]]
    packdot("quantize", folder, gguf, "--type", dtype)
    for device in devices:
        # The logits have a deviation near 1. The cache rounds keys and values to f16, and CUDA
        # also rounds the activations: to bf16, which is 8 times coarser, for bf16 weights.
        bound = 0.01
        if device.startswith("cuda"):
            bound = 0.1 if dtype == "bf16" else 0.02
        for model in (folder, gguf):
            packdot("logits", model, "--tokens", ids, "-o", output, "--device", device)
            actual = numpy.load(output)
            assert actual.dtype == numpy.float32 and actual.shape == expected.shape
            assert numpy.abs(actual - expected).max() < bound, (device, model.name)


@pytest.mark.parametrize("name", ["qwen3moe", "granitemoe"])
def test_experts_as_transformers_holds_them(packdot, need, tmp_path, name):
    numpy = need("numpy")
    folder, output = tmp_path / "model", tmp_path / "logits.npy"
    ids, expected = save_model(need, folder, *MODELS[name], save_original_format=False)
    assert any(b"experts.gate_up_proj" in path.read_bytes() for path in folder.iterdir())
    packdot("logits", folder, "--tokens", ids, "-o", output, "--device", "cpu")
    assert numpy.abs(numpy.load(output) - expected).max() < 0.01


def test_refusals_write_nothing(packdot, need, tmp_path):
    folder, output = tmp_path / "model", tmp_path / "logits.npy"
    save_model(need, folder, *MODELS["llama"])

    def refusal(tokens, *options, status=1):
        arguments = ["logits", folder, "--tokens", tokens, "-o", output, *options]
        return packdot.refusal(*arguments, status=status)

    assert "token 131 is outside the vocabulary of 131" in refusal("1,131")
    assert "--tokens" in refusal("", status=2)
    assert "unknown device 'tpu'" in refusal("1", "--device", "tpu")
    assert not output.exists()
