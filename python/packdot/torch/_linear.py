"""The operators on packed weights."""

from typing import Any, cast

import torch
from torch import Tensor

import packdot
from packdot._arrays import leading_shape, shape_of
from packdot._linear import Activation, Activations, product_shape
from packdot.torch._borrowed import borrow
from packdot.torch._eager import is_unobserved
from packdot.torch._layout import parse
from packdot.torch._weights import PackedWeights


def _dense(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()


@torch.library.custom_op("packdot::linear", mutates_args=())
def _linear(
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
        borrow(weights, layout).matrix,
        _dense(bias),
        norm=_dense(norm),
        eps=eps,
        swiglu=swiglu,
        residual=_dense(residual),
        gate=_dense(gate),
        activations=cast(Activations, activations),
        activation=cast(Activation, activation),
    )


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


@torch.library.custom_op("packdot::transposed_linear", mutates_args=())
def _transposed(x: Tensor, weights: Tensor, layout: str) -> Tensor:
    return borrow(weights, layout).transposed.run(x)


@_transposed.register_fake
def _trace_transposed(x: Tensor, weights: Tensor, layout: str) -> Tensor:
    kind, _ = parse(layout)
    return x.new_empty((*leading_shape("x", x, kind.rows), kind.cols))


def _transposed_product(x: Tensor, weights: Tensor, layout: str) -> Tensor:
    if is_unobserved(x, weights) and not (x.requires_grad and torch.is_grad_enabled()):
        return borrow(weights, layout).transposed.run(x)
    return torch.ops.packdot.transposed_linear.default(x, weights, layout)


@torch.library.custom_op("packdot::embed", mutates_args=())
def _embed(ids: Tensor, weights: Tensor, layout: str, dtype: torch.dtype) -> Tensor:
    if ids.dtype == torch.int64:
        ids = ids.clamp(-1, 2**31 - 1).int()  # what is outside the table stays outside
    return packdot.embed(ids.contiguous(), borrow(weights, layout).matrix, dtype=dtype)


@_embed.register_fake
def _trace_embed(ids: Tensor, weights: Tensor, layout: str, dtype: torch.dtype) -> Tensor:
    return ids.new_empty((*ids.shape, parse(layout)[0].cols), dtype=dtype)


def dequantize(weights: Tensor, layout: str, rows: int, dtype: torch.dtype) -> Tensor:
    ids = torch.arange(rows, dtype=torch.int32, device=weights.device)
    return torch.ops.packdot.embed(ids, weights, layout, dtype)


def _keep(ctx: Any, weights: Tensor, layout: str, bias: Tensor | None = None) -> None:
    # Not by save_for_backward, whose hooks would offload or recompute weights that stay anyway.
    bias_type = bias.dtype if bias is not None and bias.requires_grad else None
    ctx.kept = weights, weights._version, layout, bias_type


_OVERWRITTEN = "packed weights were overwritten between a product and its gradient"


def _plain_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    """For x, weights, layout, bias and one more input."""
    weights, version, layout, bias_type = ctx.kept
    if weights._version != version:
        raise RuntimeError(_OVERWRITTEN)
    to_x = to_bias = None
    if ctx.needs_input_grad[0]:
        to_x = _transposed_product(grad, weights, layout)
    if bias_type is not None:
        to_bias = grad.reshape(-1, grad.shape[-1]).sum(0, dtype=bias_type)
    return to_x, None, None, to_bias, None


def _set_up_linear(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, weights, layout, bias, norm, residual, gate, _, swiglu, _, _ = inputs
    ctx.fused = swiglu or any(each is not None for each in (norm, residual, gate))
    _keep(ctx, weights, layout, bias)


def _linear_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    if ctx.fused:
        raise RuntimeError(
            "packdot's linear has a gradient only without norm, swiglu, residual and gate"
        )
    return *_plain_backward(ctx, grad), *[None] * 6


def _set_up_transposed(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _keep(ctx, *inputs[1:])


def _transposed_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    weights, version, layout, _ = ctx.kept
    if weights._version != version:
        raise RuntimeError(_OVERWRITTEN)
    return torch.ops.packdot.linear.default(grad, weights, layout), None, None


_linear.register_autograd(_linear_backward, setup_context=_set_up_linear)
_transposed.register_autograd(_transposed_backward, setup_context=_set_up_transposed)


class _PlainLinear(torch.autograd.Function):
    """A product with at most a bias, which records its gradient without the dispatcher."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weights: Tensor, layout: str, bias: Tensor | None, activations: str
    ) -> Tensor:
        _keep(ctx, weights, layout, bias)
        return borrow(weights, layout).linear.run(x, bias, activations)

    backward = staticmethod(_plain_backward)


# What Function.apply comes to when no transform is active.
_record_plain_linear = super(torch.autograd.Function, _PlainLinear).apply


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
    memory = w._buffers["memory"]  # as an attribute, it is found only after a failed search
    plain = norm is None and residual is None and gate is None and not swiglu
    if not (plain and activation == "silu" and is_unobserved(x, memory, bias)):
        fused = (bias, norm, residual, gate, eps, swiglu, activations, activation)
        return torch.ops.packdot.linear.default(x, memory, w.layout, *fused)
    if bias is not None:
        shape_of("bias", bias, w.shape[0])
        bias = bias.contiguous()
    if (x.requires_grad or (bias is not None and bias.requires_grad)) and torch.is_grad_enabled():
        return _record_plain_linear(x, memory, w.layout, bias, activations)
    return borrow(memory, w.layout).linear.run(x, bias, activations)


def transposed_linear(x: Tensor, w: PackedWeights) -> Tensor:
    """`packdot.transposed_linear` as an operator, which takes any strides and has a gradient."""
    return _transposed_product(x, w.memory, w.layout)


def embed(ids: Tensor, table: PackedWeights) -> Tensor:
    """`packdot.embed` as an operator, which also takes int64. The result has `table.dtype`."""
    return torch.ops.packdot.embed.default(ids, table.memory, table.layout, table.dtype)
