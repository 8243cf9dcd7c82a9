"""The operators on packed weights."""

from typing import Any, cast

import torch
from torch import Tensor

import packdot
from packdot._arrays import leading_shape
from packdot._linear import Activation, Activations, product_shape
from packdot.torch._eager import is_unobserved, needs_gradient
from packdot.torch._layout import borrowed_matrix, parse
from packdot.torch._weights import PackedWeights


def _dense(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()


def _run_linear(
    x: Tensor,
    weights: Tensor,
    layout: str,
    bias: Tensor | None = None,
    norm: Tensor | None = None,
    residual: Tensor | None = None,
    gate: Tensor | None = None,
    eps: float = 1e-6,
    swiglu: bool = False,
    activations: str = "fastest",
    activation: str = "silu",
) -> Tensor:
    return packdot.linear(
        x.contiguous(),
        borrowed_matrix(weights, layout),
        _dense(bias),
        norm=_dense(norm),
        eps=eps,
        swiglu=swiglu,
        residual=_dense(residual),
        gate=_dense(gate),
        activations=cast(Activations, activations),
        activation=cast(Activation, activation),
    )


_linear = torch.library.custom_op("packdot::linear", _run_linear, mutates_args=())


@_linear.register_fake
def _trace_linear(
    x: Tensor,
    weights: Tensor,
    layout: str,
    bias: Tensor | None = None,
    norm: Tensor | None = None,
    residual: Tensor | None = None,
    gate: Tensor | None = None,
    eps: float = 1e-6,
    swiglu: bool = False,
    activations: str = "fastest",
    activation: str = "silu",
) -> Tensor:
    kind, _ = parse(layout)
    return x.new_empty(product_shape(x, (kind.rows, kind.cols), bias, norm, swiglu, residual, gate))


def _run_transposed(x: Tensor, weights: Tensor, layout: str) -> Tensor:
    return packdot.transposed_linear(x.contiguous(), borrowed_matrix(weights, layout))


_transposed = torch.library.custom_op(
    "packdot::transposed_linear", _run_transposed, mutates_args=()
)


@_transposed.register_fake
def _trace_transposed(x: Tensor, weights: Tensor, layout: str) -> Tensor:
    kind, _ = parse(layout)
    return x.new_empty((*leading_shape("x", x, kind.rows), kind.cols))


def _transposed_product(x: Tensor, weights: Tensor, layout: str) -> Tensor:
    if is_unobserved(x, weights) and not needs_gradient(x):
        return _run_transposed(x, weights, layout)
    return torch.ops.packdot.transposed_linear.default(x, weights, layout)


@torch.library.custom_op("packdot::embed", mutates_args=())
def _embed(ids: Tensor, weights: Tensor, layout: str, dtype: torch.dtype) -> Tensor:
    if ids.dtype == torch.int64:
        ids = ids.clamp(-1, 2**31 - 1).int()  # what is outside the table stays outside
    return packdot.embed(ids.contiguous(), borrowed_matrix(weights, layout), dtype=dtype)


@_embed.register_fake
def _trace_embed(ids: Tensor, weights: Tensor, layout: str, dtype: torch.dtype) -> Tensor:
    return ids.new_empty((*ids.shape, parse(layout)[0].cols), dtype=dtype)


def dequantize(weights: Tensor, layout: str, rows: int, dtype: torch.dtype) -> Tensor:
    ids = torch.arange(rows, dtype=torch.int32, device=weights.device)
    return torch.ops.packdot.embed(ids, weights, layout, dtype)


def _keep_for_backward(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, weights, ctx.layout, bias, norm, residual, gate, _, swiglu, _, _ = inputs
    ctx.fused = swiglu or any(each is not None for each in (norm, residual, gate))
    ctx.bias_type = bias.dtype if bias is not None and bias.requires_grad else None
    ctx.save_for_backward(weights)


def _linear_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    if ctx.fused:
        raise RuntimeError(
            "packdot's linear has a gradient only without norm, swiglu, residual and gate"
        )
    to_x = to_bias = None
    if ctx.needs_input_grad[0]:
        to_x = _transposed_product(grad, ctx.saved_tensors[0], ctx.layout)
    if ctx.bias_type is not None:
        to_bias = grad.reshape(-1, grad.shape[-1]).sum(0, dtype=ctx.bias_type)
    return to_x, None, None, to_bias, *[None] * 7


def _keep_weights(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, weights, ctx.layout = inputs
    ctx.save_for_backward(weights)


def _transposed_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return torch.ops.packdot.linear.default(grad, ctx.saved_tensors[0], ctx.layout), None, None


_linear.register_autograd(_linear_backward, setup_context=_keep_for_backward)
_transposed.register_autograd(_transposed_backward, setup_context=_keep_weights)


class _EagerLinear(torch.autograd.Function):
    """The operator with its gradient, but without the dispatcher."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        output = _run_linear(*inputs)
        _keep_for_backward(ctx, inputs, output)
        return output

    backward = staticmethod(_linear_backward)


def linear(
    x: Tensor,
    w: PackedWeights,
    bias: Tensor | None = None,
    *,
    norm: Tensor | None = None,
    eps: float = 1e-6,
    swiglu: bool = False,
    activation: Activation = "silu",
    residual: Tensor | None = None,
    gate: Tensor | None = None,
    activations: Activations = "fastest",
) -> Tensor:
    """`packdot.linear` as an operator, which takes any strides.

    Without norm, swiglu, residual and gate, gradients reach `x` and `bias`.
    """
    fused = (bias, norm, residual, gate, eps, swiglu, activations, activation)
    memory = w.memory
    if not is_unobserved(x, memory, bias, norm, residual, gate):
        return torch.ops.packdot.linear.default(x, memory, w.layout, *fused)
    if needs_gradient(x, bias, norm, residual, gate):
        return _EagerLinear.apply(x, memory, w.layout, *fused)
    return _run_linear(x, memory, w.layout, *fused)


def transposed_linear(x: Tensor, w: PackedWeights) -> Tensor:
    """`packdot.transposed_linear` as an operator, which takes any strides and has a gradient."""
    return _transposed_product(x, w.memory, w.layout)


def embed(ids: Tensor, table: PackedWeights) -> Tensor:
    """`packdot.embed` as an operator, which also takes int64. The result has `table.dtype`."""
    return torch.ops.packdot.embed.default(ids, table.memory, table.layout, table.dtype)
