"""The `weight` of a packed module, for code that reaches past its `forward`."""

import warnings
from collections.abc import Callable
from typing import Any, Self

import torch

from packdot.torch._joined import Weights, dequantized, device_of, product

FROZEN = (
    "packed weights cannot be changed, as {} would. To merge an adapter, load it onto the float "
    "model"
)


def _unpacked(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_unpacked(each) for each in value]
    return dequantized(value.packed) if isinstance(value, DenseView) else value


class DenseView(torch.Tensor):
    """Has the shape, type and device of the weights at no cost, and F.linear keeps them packed."""

    packed: Weights

    def __new__(cls, packed: Weights) -> Self:
        view: Self = torch.Tensor._make_wrapper_subclass(
            cls, packed.shape, dtype=packed.dtype, device=device_of(packed)
        )
        view.packed = packed
        return view

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is torch.nn.functional.linear and len(args) > 1 and isinstance(args[1], cls):
            return product(args[0], args[1].packed, *args[2:], **(kwargs or {}))
        if func == torch.Tensor.data.__set__:  # it would change only this view
            raise RuntimeError(FROZEN.format("assigning to data"))
        return torch._C._disabled_torch_function_impl(func, types, args, kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (torch.ops.aten.detach.default, torch.ops.aten.alias.default):
            return cls(args[0].packed)
        if func._schema.is_mutable and isinstance(args[0], cls):
            raise RuntimeError(FROZEN.format(func))
        warnings.warn(f"{func} dequantises packed weights, which is slow", stacklevel=2)
        return func(*_unpacked(args), **(kwargs or {}))


def dense_view(packed: Weights) -> torch.Tensor:
    # The compiler drops the dequantisation if only the type or the shape is used.
    return dequantized(packed) if torch.compiler.is_compiling() else DenseView(packed)
