"""A mixture of experts: choosing them, and running those that were chosen."""

from typing import Literal, NoReturn, TypeAlias

from packdot import _core
from packdot._arrays import (
    Array,
    ArrayT,
    check_optional,
    empty,
    leading_shape,
    output,
    run,
    shape_of,
)
from packdot._device import DeviceLike, shared_device
from packdot._linear import Activation
from packdot._matrix import PackedMatrix, check_matrix

Scoring: TypeAlias = Literal["softmax", "sigmoid"]


class PackedExperts:
    """The packed weights of `count` gated feed-forward networks, on one device.

    Each matrix has the rows of one expert after another, as a Checkpoint gives them. They cannot be
    read back, so keep the matrices to load them elsewhere. It never changes, and threads may share
    it.

    Args:
        gate_up: [count * 2 * width, inputs], with each expert's gate and then its up. Or a pair of
            all gates and all ups, each [count * width, inputs], which may differ in format.
        down: [count * outputs, width].
        device: The default is that of `down`.
    """

    def __init__(
        self,
        gate_up: PackedMatrix | tuple[PackedMatrix, PackedMatrix],
        down: PackedMatrix,
        count: int,
        *,
        device: DeviceLike | None = None,
    ) -> None:
        halves = gate_up if isinstance(gate_up, tuple) else (gate_up,)
        for half in halves:
            check_matrix("gate_up", half)
        check_matrix("down", down)
        rows, width = down.shape
        if count < 1 or rows % count != 0:
            raise ValueError(f"down has {rows} rows, which are not those of {count} experts")
        shapes = [half.shape for half in halves]
        inputs = shapes[0][1] if shapes else 0
        if shapes not in ([(2 * count * width, inputs)], [(count * width, inputs)] * 2):
            raise ValueError(
                f"gate_up must have {2 * count * width} rows, or be a pair with {count * width} "
                f"each and one width, not {' and '.join(str(list(each)) for each in shapes)}"
            )
        self.count = count
        self.shape = rows // count, inputs
        """(outputs, inputs) of the mixture, as for a matrix that takes its place."""

        parts = [half._packed() for half in halves]
        if len(parts) == 2:
            parts = [part.slice_rows(e * width, width, 0) for e in range(count) for part in parts]
        self._width = width
        self._device = shared_device(down.device if device is None else device)
        self._gate_up = _core.load_experts(self._device._core, parts, count)
        self._down = _core.load_experts(self._device._core, [down._packed()], count)

    @property
    def device(self) -> str:
        """Where the arrays that it takes must lie: "cpu" or "cuda:0"."""
        return self._device.place

    def __repr__(self) -> str:
        return f"<packdot.PackedExperts: {self.count} of {list(self.shape)} on {self.device}>"

    def __reduce__(self) -> NoReturn:
        raise TypeError("PackedExperts cannot be pickled: pickle the matrices that it was made of")


def route(
    x: ArrayT,
    router: Array,
    top_k: int,
    *,
    bias: Array | None = None,
    norm: Array | None = None,
    eps: float = 1e-6,
    scoring: Scoring = "softmax",
    choice_bias: Array | None = None,
    normalize: bool = True,
    scale: float = 1.0,
    shared: bool = False,
    expert_scales: Array | None = None,
    device: DeviceLike | None = None,
) -> tuple[ArrayT, ArrayT]:
    """Chooses each token's experts, in float32, from the logits rms_norm(x) @ router.T + bias.

    Returns their numbers as int32 and their shares as float32, each [..., top_k], from the best
    down. Of equals the lower comes first. A logit that is not finite gives its token NaN shares.

    Args:
        x: [..., inputs].
        router: float32 [experts, inputs], contiguous, with at most 1024 experts.
        top_k: At most 32.
        bias: [experts].
        norm: [inputs], the weights of an RMS norm with `eps`.
        scoring: What turns logits into scores. The softmax is over all experts.
        choice_bias: [experts], only for "sigmoid". It is added to the scores just to choose.
        normalize: Divides the chosen scores by their sum.
        scale: Multiplies every share.
        shared: The last expert is no choice, but the last of every token's `top_k`. Its share is
            the sigmoid of its logit.
        expert_scales: float32 [experts]. Each multiplies its expert's share, after `normalize`.
        device: A back end for the arrays, in place of the usual one for where they lie.
    """
    count, inputs = shape_of("router", router, "experts", "inputs")
    shape = (*leading_shape("x", x, inputs), top_k)
    if not 1 <= top_k <= count:
        raise ValueError(f"top_k must be 1 to the {count} experts, not {top_k}")
    check_optional("bias", bias, count)
    check_optional("norm", norm, inputs)
    check_optional("choice_bias", choice_bias, count)
    check_optional("expert_scales", expert_scales, count)
    if choice_bias is not None and scoring != "sigmoid":
        raise ValueError("choice_bias needs scoring='sigmoid'")
    chosen, shares = empty(x, shape, "int32"), empty(x, shape, "float32")
    scores = (bias, norm, eps, scoring, choice_bias, normalize, scale, shared, expert_scales)
    run(_core.route, "x", x, device, x, router, chosen, shares, *scores)
    return chosen, shares


def experts(
    x: ArrayT,
    w: PackedExperts,
    chosen: Array,
    shares: Array,
    *,
    norm: Array | None = None,
    eps: float = 1e-6,
    residual: Array | None = None,
    activation: Activation = "silu",
    gate_up_bias: Array | None = None,
    down_bias: Array | None = None,
    out: ArrayT | None = None,
) -> ArrayT:
    """residual + the sum of share * swiglu(rms_norm(x) @ gate_up.T) @ down.T over chosen experts.

    Only those experts are read. Every array lies on `w.device`. No gradient is recorded.

    Args:
        x: [..., inputs].
        chosen: int32 [..., top_k], as `route` gives them. One outside `w`, like -1, adds nothing.
        shares: float32, shaped like `chosen`.
        norm: [inputs], the weights of an RMS norm with `eps`.
        residual: [..., outputs].
        activation: As for `linear`.
        gate_up_bias: float32 [count, 2 * width], with each expert's gate and then its up.
        down_bias: float32 [count, outputs], which the share multiplies too.
        out: Takes the result, and may be `x` or `residual`. By default it has the type of `x`.
    """
    if not isinstance(w, PackedExperts):
        raise TypeError(f"w must be a PackedExperts, not {type(w).__name__}")
    outputs, inputs = w.shape
    tokens = leading_shape("x", x, inputs)
    shape_of("shares", shares, *shape_of("chosen", chosen, *tokens, "top_k"))
    check_optional("norm", norm, inputs)
    check_optional("residual", residual, *tokens, outputs)
    check_optional("gate_up_bias", gate_up_bias, w.count, 2 * w._width)
    check_optional("down_bias", down_bias, w.count, outputs)
    y = output(out, x, (*tokens, outputs))
    weights = (w._gate_up, w._down)
    fused = (norm, eps, residual, activation, gate_up_bias, down_bias)
    run(_core.experts, "x", x, w._device, x, *weights, chosen, shares, y, *fused)
    return y
