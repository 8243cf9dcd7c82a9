"""transformers' config for a model that packdot has described."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import transformers

from packdot import Error

Settings = dict[str, Any]


class Family(NamedTuple):
    model_type: str
    centred_norms: bool = False
    """transformers adds 1 to a norm's weights, which a GGUF file has added already."""
    renames: Mapping[str, str] = {}
    """From parts of the tensor table's names, which are the published ones, to the modules'."""


_SHARED = {".shared_expert.": ".shared_experts."}
_INDEX = {".indexer.q_norm": ".indexer.q_layernorm", ".indexer.k_norm": ".indexer.k_layernorm"}
FAMILIES = {
    "llama": Family("llama"),
    "qwen2": Family("qwen2"),
    "qwen3": Family("qwen3"),
    "qwen3moe": Family("qwen3_moe"),
    "qwen35": Family("qwen3_5_text", True),
    "qwen35moe": Family("qwen3_5_moe_text", True),
    "qwen3next": Family("qwen3_next", True),
    "granitemoe": Family(
        "granitemoe", renames={".mlp.gate": ".mlp.router", ".mlp.": ".block_sparse_moe."}
    ),
    "gemma3": Family("gemma3_text", True),
    "gemma4": Family("gemma4_text"),
    "gpt-oss": Family("gpt_oss"),
    "deepseek2": Family("glm4_moe_lite", renames=_SHARED),
    "minimax-m3": Family("minimax_m3_vl_text", True, _SHARED),
    "qwen4": Family("qwen4_text", True, _INDEX),
    "qwen4moe": Family("qwen4_moe_text", True, _INDEX),
    "qwen4exp": Family("qwen4_exp_text", True, _INDEX),
}


def attentions(spec: Any) -> list[Any]:
    return [layer.mixer for layer in spec.layers if layer.mixer.kind == "attention"]


def family_of(spec: Any) -> Family:
    if spec.rotated:
        raise Error("transformers cannot run rotated weights: use packdot.LanguageModel")
    family = FAMILIES.get(spec.architecture, Family(spec.architecture))
    if family.model_type == "llama" and any(0 < a.window < spec.context for a in attentions(spec)):
        family = Family("mistral")
    if spec.architecture not in FAMILIES or family.model_type not in transformers.CONFIG_MAPPING:
        raise Error(
            f"load_model finds no {family.model_type} in transformers {transformers.__version__}: "
            "upgrade that, or use packdot.LanguageModel"
        )
    return family


def _llama3(divisors: Any, plain: Any) -> Settings | None:
    """A file has Llama 3's scaling only as a table, so this looks for the context that made it."""
    factor = float(f"{divisors[-1]:.5g}")
    for context in (2**power for power in range(4, 20)):
        smooth = np.clip((context * plain / (2 * math.pi) - 1) / 3, 0, 1)
        if np.allclose(1 / divisors, (1 - smooth) / factor + smooth, rtol=1e-4):
            bands = {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
            return {"factor": factor, "original_max_position_embeddings": context, **bands}
    return None


def _scaling(rope: Any, context: int) -> tuple[str, Settings]:
    """The usual name for a table of frequencies, or else the kind that can state any."""
    pairs = len(rope.frequencies)
    plain = rope.base ** (-np.arange(pairs) / pairs)
    divisors = plain / np.maximum(rope.frequencies, 1e-60)
    if rope.yarn:
        return "yarn", {
            "factor": rope.factor,
            "original_max_position_embeddings": rope.original_context,
            "attention_factor": rope.magnitude,
            "truncate": rope.truncate,
        }
    turning, factor = divisors[divisors < 1e20], float(f"{divisors[0]:.6g}")
    if rope.magnitude == 1 and np.allclose(turning, factor, rtol=1e-5):
        stretch = {} if factor == 1 else {"factor": factor}
        if len(turning) < pairs:
            return "proportional", {"partial_rotary_factor": len(turning) / pairs, **stretch}
        return "linear" if stretch else "default", stretch
    if rope.magnitude == 1 and (settings := _llama3(divisors, plain)):
        return "llama3", settings
    return "longrope", {
        "short_factor": divisors.tolist(),
        "long_factor": divisors.tolist(),
        "factor": 1.0,
        "original_max_position_embeddings": context,
        "attention_factor": rope.magnitude,
    }


def _rope(spec: Any, attention: Any) -> Settings:
    rope = spec.ropes[attention.rope]
    kind, settings = _scaling(rope, spec.context)
    share = 2 * len(rope.frequencies) / (attention.head_size - attention.latent.rank)
    # The families with DeltaNet assume a share of their own where none is stated.
    if share < 1 or len(attentions(spec)) < len(spec.layers):
        settings["partial_rotary_factor"] = share
    return {"rope_type": kind, "rope_theta": rope.base, **settings}


def layer_type(mixer: Any) -> str:
    if mixer.kind == "delta_net":
        return "linear_attention"
    if mixer.index.heads:
        return "indexed_attention"
    return "sliding_attention" if mixer.window else "full_attention"


def _attention_settings(spec: Any) -> Settings:
    every = attentions(spec)
    usual = max(every, key=lambda each: each.window)  # Gemma 4 states its global layers apart
    index, latent = max(every, key=lambda each: each.index.heads).index, usual.latent
    settings = {
        "num_attention_heads": usual.heads,
        "num_key_value_heads": usual.kv_heads,
        "head_dim": usual.head_size,
        "layer_types": [layer_type(layer.mixer) for layer in spec.layers],
        "sliding_window": usual.window or None,
        "use_sliding_window": usual.window > 0,
        "rope_parameters": _rope(spec, usual),
        "rotary_dim": 2 * len(spec.ropes[usual.rope].frequencies),
        "attention_multiplier": usual.scale or usual.head_size**-0.5,
        "query_pre_attn_scalar": round(usual.scale**-2) if usual.scale else usual.head_size,
        "attention_k_eq_v": any(each.values_from_keys and each.cache_of < 0 for each in every),
        "num_kv_shared_layers": sum(each.cache_of >= 0 for each in every),
    }
    if len(spec.ropes) > 1:
        settings["rope_parameters"] = {layer_type(each): _rope(spec, each) for each in every}
        settings["sliding_window"] = usual.window or spec.context
        settings["per_layer_config"] = {
            layer: {"head_dim": each.head_size, "num_key_value_heads": each.kv_heads}
            for layer, each in enumerate(every)
            if (each.head_size, each.kv_heads) != (usual.head_size, usual.kv_heads)
        }
    if latent.rank:
        del settings["head_dim"]
        settings |= {
            "num_key_value_heads": usual.heads,
            "q_lora_rank": latent.query_rank,
            "kv_lora_rank": latent.rank,
            "qk_rope_head_dim": usual.head_size - latent.rank,
            "qk_nope_head_dim": latent.plain_size,
            "v_head_dim": latent.value_size,
        }
    if index.heads:
        settings |= {
            **dict.fromkeys(("index_n_heads", "indexer_n_heads"), index.heads),
            **dict.fromkeys(("index_head_dim", "indexer_head_dim"), index.head_size),
            **dict.fromkeys(("index_block_size", "indexer_compress_ratio"), index.block_tokens),
            "index_topk_blocks": index.chosen,
            "index_local_blocks": index.local,
            "indexer_budget": index.chosen * index.block_tokens,
            "indexer_kv_heads": 1,
        }
    return settings


def _delta_net_settings(spec: Any) -> Settings:
    own = next((each.mixer for each in spec.layers if each.mixer.kind == "delta_net"), None)
    if own is None:
        return {}
    return {
        "linear_num_value_heads": own.heads,
        "linear_num_key_heads": own.key_heads,
        "linear_key_head_dim": own.head_size,
        "linear_value_head_dim": own.head_size,
        "output_gate_type": "sigmoid" if own.sigmoid_gate else "silu",
    }


def _feed_forward_settings(spec: Any, stated: set[str]) -> Settings:
    halves = [layer.feed_forward for layer in spec.layers]
    widths = [each.width if each.kind == "mlp" else each.mlp_width for each in halves]
    dense = next(filter(None, widths), halves[0].width)
    settings = {
        "intermediate_size": dense,
        "dense_intermediate_size": dense,
        "use_double_wide_mlp": widths[-1] == 2 * dense,
        "mlp_layer_types": ["dense" if each.kind == "mlp" else "sparse" for each in halves],
        "first_k_dense_replace": sum(each.kind == "mlp" for each in halves),
    }
    if (own := halves[-1]).kind == "mlp":
        return settings
    width = "moe_intermediate_size" if "moe_intermediate_size" in stated else "intermediate_size"
    if not own.normalize and "norm_topk_prob" not in stated:
        raise Error(f"transformers always normalises the experts' shares in {spec.architecture}")
    return settings | {
        **dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts"), own.count),
        **dict.fromkeys(("num_experts_per_tok", "top_k_experts"), own.chosen),
        width: own.width,
        "shared_expert_intermediate_size": own.shared_width,
        "shared_intermediate_size": own.shared_width,
        "n_shared_experts": own.shared_width // own.width,
        "norm_topk_prob": own.normalize,
        "routed_scaling_factor": own.scale,
        "enable_moe_block": True,
    }


def _ngram_settings(own: Any, ends: list[int] | None) -> Settings:
    if own.layer < 0:
        return {}
    return {
        "ple_layer_ids": [own.layer + 1],
        "ple_embed_dim": own.width,
        "ple_conv_kernel_size": own.taps,
        "ngram_size": own.longest,
        "heads_per_ngram": own.heads_each,
        "ngram_vocab_size_base": own.sizes[0],
        "make_ngram_vocab_size_divisible_by": own.rows,
        "eos_token_id": list(dict.fromkeys([own.end_token, *(ends or ())])),  # it reads the first
    }


def config_of(spec: Any, family: Family, names: set[str], tokens: Settings) -> Any:
    """Families name a setting in several ways, so each gets those of all names that it declares.

    Args:
        names: Of the file's tensors.
        tokens: The ids of the special tokens.
    """
    kind = transformers.CONFIG_MAPPING[family.model_type]
    stated = {field.name for field in dataclasses.fields(kind)} | {"head_dim", "per_layer_config"}
    settings = {
        "vocab_size": spec.vocabulary,
        "hidden_size": spec.width,
        "num_hidden_layers": len(spec.layers),
        "max_position_embeddings": spec.context,
        "rms_norm_eps": spec.norm_eps,
        "tie_word_embeddings": spec.tied,
        "attention_bias": any(name.endswith(("attn_q.bias", "attn_qkv.bias")) for name in names),
        "mlp_bias": any(name.endswith("ffn_up.bias") for name in names),
        "embedding_multiplier": spec.embedding_scale,
        "residual_multiplier": spec.residual_scale,
        "logits_scaling": 1 / spec.logit_scale,
        "final_logit_softcapping": spec.logit_cap or None,
        "hidden_size_per_layer_input": spec.layer_input_width,
        "vocab_size_per_layer_input": spec.vocabulary,
        "hc_count": spec.streams,
        "hc_lowrank": spec.stream_rank,
        "pad_token_id": None,
        **tokens,
        **_attention_settings(spec),
        **_delta_net_settings(spec),
        **_feed_forward_settings(spec, stated),
        **_ngram_settings(spec.ngrams, tokens["eos_token_id"]),
    }
    windows = {min(each.window or spec.context, spec.context) for each in attentions(spec)}
    if len(windows) > 1 and "layer_types" not in stated:
        raise Error(f"transformers' {family.model_type} has a window in every layer or in none")
    return kind(**{name: value for name, value in settings.items() if name in stated})
