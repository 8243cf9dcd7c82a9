"""What a GGUF file's decoder computes, for the families that the plugin has."""

from dataclasses import dataclass

from packdot import Checkpoint, Error

ARCHITECTURES = ("llama", "qwen2", "qwen3", "qwen3moe", "granitemoe")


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


def open_model(path: str) -> tuple[Checkpoint, Spec]:
    """Reads no matrix. It refuses whatever the plugin would not compute as packdot does."""
    checkpoint = Checkpoint(path)
    model = checkpoint._core.spec()
    if model.architecture not in ARCHITECTURES:
        raise Error(
            f"the vLLM plugin has no {model.architecture} models, only {', '.join(ARCHITECTURES)}: "
            "use `packdot serve`"
        )
    if model.rotated:
        raise Error("the vLLM plugin takes no rotated weights: use `packdot serve`")
    # In these families, layers differ only in their windows.
    attention, feed_forward = model.layers[0].mixer, model.layers[0].feed_forward
    routed, rope = feed_forward.kind == "experts", model.ropes[attention.rope]
    # A file may not say which layers have its window. Within that window it makes no difference.
    context = min(model.unplaced_window or model.context, model.context)
    windows = (layer.mixer.window for layer in model.layers)
    return checkpoint, Spec(
        layers=len(model.layers),
        width=model.width,
        heads=attention.heads,
        kv_heads=attention.kv_heads,
        head_size=attention.head_size,
        vocabulary=model.vocabulary,
        context=context,
        eps=model.norm_eps,
        rope=Rope(tuple(rope.frequencies), rope.magnitude, rope.adjacent),
        windows=tuple(window if 0 < window < context else None for window in windows),
        attention_scale=attention.scale or attention.head_size**-0.5,
        embedding_scale=model.embedding_scale,
        residual_scale=model.residual_scale,
        logit_scale=model.logit_scale,
        experts=feed_forward.count if routed else 0,
        chosen_experts=feed_forward.chosen if routed else 0,
        normalize_shares=not routed or feed_forward.normalize,
    )
