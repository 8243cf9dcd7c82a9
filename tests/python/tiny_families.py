"""Tiny random models of the families with more than attention and an MLP, made by transformers.

Every feature is made to matter: the clamps cut, the cap bends, and windows and indices leave keys
out.
"""

import copy
import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from availability import require

VOCABULARY = 131
END = 5
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 96,
    "intermediate_size": 160,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
    "rms_norm_eps": 1e-3,
    "pad_token_id": None,
    "bos_token_id": 1,
    "eos_token_id": END,
}
WINDOWS = {"sliding_window": 24, "layer_types": ["sliding_attention", "full_attention"] * 2}
GEMMA4 = WINDOWS | {
    "head_dim": 32,
    "global_head_dim": 64,
    "final_logit_softcapping": 3.0,
    "hidden_size_per_layer_input": 0,
    "vocab_size_per_layer_input": VOCABULARY,
    "num_kv_shared_layers": 0,
}
K_IS_V = {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
QWEN4 = {
    "layer_types": ["linear_attention", "linear_attention", "full_attention", "full_attention"],
    "head_dim": 32,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.5},
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "hc_count": 4,
    "hc_lowrank": 32,
    "indexer_n_heads": 16,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 24,
    "indexer_budget": 48,
    "indexer_compress_ratio": 4,
}
QWEN4_EXPERTS = QWEN4 | {
    "num_experts": 6,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 64,
    "shared_expert_intermediate_size": 64,
    "ple_layer_ids": [2],
    "ple_embed_dim": 128,
    "heads_per_ngram": 2,
    "ngram_vocab_size_base": 200,
    "split_ngram_parts": 4,
}

# The model_type and its settings.
FAMILIES = {
    "gemma3": (
        "gemma3_text",
        {
            "num_hidden_layers": 7,
            "sliding_window": 24,
            "head_dim": 32,
            "query_pre_attn_scalar": 32,
            "rope_parameters": {
                "full_attention": {"rope_type": "linear", "factor": 4.0, "rope_theta": 1e5},
                "sliding_attention": {"rope_type": "default", "rope_theta": 1e3},
            },
        },
    ),
    "gemma4": ("gemma4_text", GEMMA4 | K_IS_V | {"head_dim": 256, "global_head_dim": 512}),
    "gemma4-experts": (
        "gemma4_text",
        GEMMA4
        | K_IS_V
        | {
            "enable_moe_block": True,
            "num_experts": 6,
            "top_k_experts": 2,
            "moe_intermediate_size": 64,
        },
    ),
    "gemma4-e": (
        "gemma4_text",
        GEMMA4
        | {
            "num_hidden_layers": 6,
            "layer_types": ["sliding_attention", "full_attention"] * 3,
            "hidden_size_per_layer_input": 32,
            "num_kv_shared_layers": 3,
            "use_double_wide_mlp": True,
        },
    ),
    "gpt-oss": (
        "gpt_oss",
        WINDOWS
        | {
            "head_dim": 64,
            "intermediate_size": 64,
            "num_local_experts": 6,
            "num_experts_per_tok": 2,
            "rope_parameters": {
                "rope_type": "yarn",
                "rope_theta": 1500.0,
                "factor": 4.0,
                "truncate": False,
                "original_max_position_embeddings": 256,
            },
        },
    ),
    "glm": (
        "glm4_moe_lite",
        {
            "num_attention_heads": 5,
            "num_key_value_heads": 5,
            "q_lora_rank": 64,
            "qk_nope_head_dim": 32,
            "v_head_dim": 64,
            "n_routed_experts": 6,
            "num_experts_per_tok": 2,
            "moe_intermediate_size": 64,
            "first_k_dense_replace": 1,
        },
    ),
    "minimax": (
        "minimax_m3_vl_text",
        {
            "head_dim": 64,
            "rotary_dim": 32,
            "rope_parameters": {
                "rope_type": "default",
                "rope_theta": 1e4,
                "partial_rotary_factor": 0.5,
            },
            "intermediate_size": 64,
            "dense_intermediate_size": 160,
            "shared_intermediate_size": 64,
            "num_local_experts": 6,
            "num_experts_per_tok": 2,
            "layer_types": ["full_attention"] + ["indexed_attention"] * 3,
            "mlp_layer_types": ["dense"] + ["sparse"] * 3,
            "index_n_heads": 2,
            "index_head_dim": 128,
            "index_topk_blocks": 2,
        },
    ),
    "qwen4": ("qwen4_text", QWEN4),
    "qwen4-experts": ("qwen4_moe_text", QWEN4_EXPERTS | {"shared_expert_intermediate_size": 96}),
    "flash-next": ("qwen4_exp_text", QWEN4_EXPERTS | {"output_gate_type": "sigmoid"}),
}
ON_WEBGPU = [name for name in FAMILIES if name.startswith(("gemma", "gpt-oss"))]


def randomise(torch, model, name):
    centred = name in ("gemma3", "minimax", "qwen4", "qwen4-experts", "flash-next")
    clamped = name in ("gpt-oss", "minimax")
    for key, tensor in model.state_dict().items():
        if not tensor.is_floating_point():
            continue
        is_gain = "norm" in key or key.endswith(("scale", "layer_scalar"))
        gain = 1.0 if is_gain and (not centred or "linear_attn" in key) else 0.0
        tensor.normal_(gain, 0.2 if tensor.ndim == 1 else 1 / np.sqrt(tensor.shape[-1]))
        if key.endswith("A_log"):
            tensor.copy_(torch.linspace(-6, 1, len(tensor)))
        elif key.endswith("sinks"):
            tensor.normal_(2, 1)
        elif key.endswith(("embed_tokens.weight", "ngram_embedding.weight")):
            tensor.normal_(0, 0.15 if name.startswith("gemma") else 1)
        elif key.endswith("q_norm.weight") and name.startswith("gemma4"):
            tensor /= np.sqrt(len(tensor))  # its scores have no scale
        elif clamped and "gate_up_proj" in key:
            tensor *= 5
        elif clamped and "down_proj" in key:
            tensor /= 25


@dataclass
class Tiny:
    folder: Path
    model: object
    tokens: list[int]
    expected: np.ndarray

    @property
    def ids(self):
        return ",".join(map(str, self.tokens))

    def config(self):
        return json.loads((self.folder / "config.json").read_text())


def logits_of(model, tokens):
    torch = require("torch")
    with torch.no_grad():
        return model(torch.tensor([tokens])).logits[0].numpy()


def save(name, folder, change=None, **settings):
    """`change(model)` may edit the weights."""
    torch, transformers = require("torch"), require("transformers")
    model_type, own = FAMILIES[name]
    torch.manual_seed(1)
    config = transformers.AutoConfig.for_model(model_type, **copy.deepcopy(SIZES | own | settings))
    model = transformers.AutoModelForCausalLM.from_config(
        config, attn_implementation="eager"
    ).eval()
    with torch.no_grad():
        randomise(torch, model, name)
        if change:
            change(model)
    model.save_pretrained(folder)
    tokens = torch.randint(VOCABULARY, (500 if name == "minimax" else 150,)).tolist()
    tokens[40] = tokens[70] = tokens[71] = END
    return Tiny(folder, model, tokens, logits_of(model, tokens))


def assert_close(actual, expected, bound=0.01):
    """The logits have a deviation near 1, and the cache rounds keys and values to f16.

    Rounding can tip a close choice of experts or of blocks, which changes that token by far more.
    So one position in twenty may be off; a wrong formula changes most of them.
    """
    assert actual.shape == expected.shape and np.isfinite(actual).all()
    errors = np.abs(actual - expected).max(axis=-1)
    assert np.quantile(errors, 0.95) < bound, np.quantile(errors, [0.5, 0.95, 1])
