"""The ops on packed weights."""

from typing import Any, Literal, TypeAlias

from packdot import _core
from packdot._arrays import Array, ArrayT, any_shape, check_optional, leading_shape, output, run
from packdot._device import Device
from packdot._matrix import PackedMatrix, check_matrix

Activation: TypeAlias = Literal["silu", "gelu_tanh", "clamped"]
Activations: TypeAlias = Literal["fastest", "floats", "int8_groups", "int8_rows", "int8_allowed"]


def product_shape(
    x: Array,
    weights: tuple[int, int],
    bias: Array | None,
    norm: Array | None,
    swiglu: bool,
    residual: Array | None,
    gate: Array | None,
) -> tuple[int, ...]:
    """Checks the shapes of the arguments of `linear`, and returns that of its result."""
    rows, cols = weights
    shape = (*leading_shape("x", x, cols), rows // 2 if swiglu else rows)
    check_optional("bias", bias, rows)
    check_optional("norm", norm, cols)
    check_optional("residual", residual, *shape)
    check_optional("gate", gate, shape[-1])
    return shape


def _loaded(name: str, matrix: PackedMatrix) -> tuple[Device, _core.Resident]:
    check_matrix(name, matrix)
    return matrix._resident()


def linear(
    x: ArrayT,
    w: PackedMatrix,
    bias: Array | None = None,
    *,
    norm: Array | None = None,
    eps: float = 1e-6,
    swiglu: bool = False,
    activation: Activation = "silu",
    residual: Array | None = None,
    gate: Array | None = None,
    activations: Activations = "fastest",
    out: ArrayT | None = None,
) -> ArrayT:
    """residual + gate * swiglu(rms_norm(x) @ w.T + bias), where all but the product is optional.

    Every array is float32, float16 or bfloat16, and lies on `w.device`. No gradient is recorded.

    Args:
        x: [..., inputs]. Its rows may have gaps between them, but not within.
        w: [outputs, inputs].
        bias: [outputs].
        norm: [inputs], the weights of an RMS norm with `eps`.
        swiglu: Gives silu(first half) * second half, which halves the outputs.
        activation: With `swiglu`, what joins the halves g and u. "gelu_tanh" is GeGLU. "clamped"
            is g * sigmoid(1.702 * g) * (u + 1), once g is cut to at most 7 and u to within 7 of 0.
        residual: Shaped like the result, and may be `out` itself.
        gate: A factor for each column of the result.
        activations: What q4_zp weights are multiplied with: "floats" is W4A16, and "int8_groups"
            and "int8_rows" are W4A8. With any format, "int8_allowed" lets a GPU round to int8 as
            a CPU does.
        out: Takes the result. By default that is new, with the type of `x`.
    """
    device, weights = _loaded("w", w)
    if activation != "silu" and not swiglu:
        raise ValueError("activation needs swiglu=True")
    y = output(out, x, product_shape(x, w.shape, bias, norm, swiglu, residual, gate))
    fused = (bias, norm, eps, swiglu, residual, gate, activations, activation)
    run(_core.linear, "x", x, device, x, weights, y, *fused)
    return y


def transposed_linear(x: ArrayT, w: PackedMatrix, *, out: ArrayT | None = None) -> ArrayT:
    """x @ w, which carries a gradient back through `linear`. The weights stay packed.

    `x` is [..., outputs], and is never rounded to int8. The result is [..., inputs].
    """
    device, weights = _loaded("w", w)
    rows, cols = w.shape
    y = output(out, x, (*leading_shape("x", x, rows), cols))
    run(_core.transposed_linear, "x", x, device, x, weights, y)
    return y


def embed(
    ids: ArrayT, table: PackedMatrix, *, dtype: Any = "float32", out: ArrayT | None = None
) -> ArrayT:
    """The rows of a packed table, as [*ids.shape, columns].

    `ids` is int32. One outside the table is an IndexError on a CPU, and gives zeros on a GPU.
    """
    device, weights = _loaded("table", table)
    y = output(out, ids, (*any_shape("ids", ids), table.shape[1]), dtype)
    run(_core.embed, "ids", ids, device, ids, weights, y)
    return y
