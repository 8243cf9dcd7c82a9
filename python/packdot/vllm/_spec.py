"""What a GGUF file's decoder computes, for the families that the plugin has."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from packdot import Checkpoint, Error, _core
from packdot._checkpoint import open_core

ARCHITECTURES = ("llama", "qwen2", "qwen3", "qwen3moe", "granitemoe")
ADJACENT_PAIRS = ("llama", "granitemoe")


@dataclass(frozen=True)
class Rope:
    frequencies: tuple[float, ...]
    magnitude: float
    adjacent: bool
    """Whether the channels of a pair lie side by side, or half a head apart."""


@dataclass(frozen=True)
class Spec:
    layers: int
    width: int
    heads: int
    kv_heads: int
    head_size: int
    vocabulary: int
    context: int
    eps: float
    rope: Rope
    windows: tuple[int | None, ...]
    attention_scale: float
    embedding_scale: float
    residual_scale: float
    logit_scale: float
    experts: int
    chosen_experts: int
    normalize_shares: bool


def _yarn_shares(keys: dict[str, Any], size: int, base: float) -> Any:
    """How much of the scaling each pair takes: none if it turns often, and all if seldom."""
    context = keys.get("rope.scaling.original_context_length", keys["context_length"])
    fast, slow = (size / 2 * math.log(context / (math.tau * turns), base) for turns in (32, 1))
    if keys.get("rope.scaling.yarn_truncate", True):
        fast, slow = math.floor(fast), math.ceil(slow)
    first, last = max(fast, 0), min(slow, size - 1)
    return np.clip((np.arange(size // 2) - first) / max(last - first, 0.001), 0, 1)


def _rope(checkpoint: Checkpoint, keys: dict[str, Any], size: int, adjacent: bool) -> Rope:
    base = keys.get("rope.freq_base", 10000)
    factor = keys.get("rope.scaling.factor", keys.get("rope.scale_linear")) or 1
    scaling = keys.get("rope.scaling.type", "linear")
    magnitude = max(keys.get("rope.scaling.attn_factor", 0), 0) or 1
    shares = float(scaling == "linear")
    if scaling == "yarn":
        shares = _yarn_shares(keys, size, base)
        magnitude *= 1 + 0.1 * math.log(max(factor, 1))
        # Above 1, the library has checked that this only states the usual magnitude again.
        magnitude *= min(keys.get("rope.scaling.yarn_attn_factor") or 1, 1)
    frequencies = base ** (-np.arange(0, size, 2) / size) * (1 - shares + shares / factor)
    if "rope_freqs.weight" in checkpoint:
        frequencies /= checkpoint["rope_freqs.weight"].dequantize()[0]
    return Rope(tuple(frequencies.astype(np.float32).tolist()), magnitude, adjacent)


def _windows(keys: dict[str, Any]) -> tuple[int | None, ...]:
    """The library has refused a file that leaves open which layers have its window."""
    window = keys.get("attention.sliding_window", 0)
    if not 0 < window < keys["context_length"]:
        return (None,) * int(keys["block_count"])
    flags = keys.get("attention.sliding_window_pattern", [True] * keys["block_count"])
    return tuple(window if flag else None for flag in flags)


def open_model(path: str) -> tuple[Checkpoint, Spec]:
    """Reads no matrix. It refuses whatever the plugin would not compute as packdot does."""
    # This use makes the library check every setting, and every tensor's name and shape.
    open_core(path, _core.ModelUse.LOGITS, type=None, pure=False, force=False, tokenizer=None)
    checkpoint = Checkpoint(path)
    architecture = checkpoint.metadata["general.architecture"]
    if architecture not in ARCHITECTURES:
        raise Error(
            f"the vLLM plugin has no {architecture} models, only {', '.join(ARCHITECTURES)}: "
            "use `packdot serve`"
        )
    if "prism.hadamard.version" in checkpoint.metadata:
        raise Error("the vLLM plugin takes no rotated weights: use `packdot serve`")
    keys = {
        key.removeprefix(f"{architecture}."): value
        for key, value in checkpoint.metadata.items()
        if key.startswith(f"{architecture}.")
    }
    width, heads = keys["embedding_length"], keys["attention.head_count"]
    head_size = keys.get("attention.key_length", width // heads)
    scales = keys if architecture == "granitemoe" else {}
    return checkpoint, Spec(
        layers=keys["block_count"],
        width=width,
        heads=heads,
        kv_heads=keys.get("attention.head_count_kv", heads),
        head_size=head_size,
        vocabulary=checkpoint.tensors["token_embd.weight"].shape[0],
        context=keys["context_length"],
        eps=keys["attention.layer_norm_rms_epsilon"],
        rope=_rope(checkpoint, keys, head_size, architecture in ADJACENT_PAIRS),
        windows=_windows(keys),
        attention_scale=keys.get("attention.scale") or head_size**-0.5,
        embedding_scale=scales.get("embedding_scale") or 1.0,
        residual_scale=scales.get("residual_scale") or 1.0,
        logit_scale=1 / (scales.get("logit_scale") or 1.0),
        experts=keys.get("expert_count", 0),
        chosen_experts=keys.get("expert_used_count", 0),
        normalize_shares=keys.get("expert_weights_norm", True),
    )
