"""Packed weights that no single matrix can hold, and what serves both kinds alike."""

from collections.abc import Mapping, Sequence
from typing import TypeAlias

import torch
from torch import Tensor, nn

from packdot._linear import Activations
from packdot._matrix import MatrixType
from packdot.torch._linear import dequantize, linear
from packdot.torch._stored import read_header
from packdot.torch._weights import PackedWeights


class JoinedWeights(nn.Module):
    """The rows of several matrices, which may differ in format, or one with shuffled columns.

    A file and transformers do not always cut and order a layer alike, and blocks can be neither
    mixed nor split without quantising them again. So the activations are rearranged instead.

    Args:
        rows: For each output, its place among those of all parts. None keeps their order.
        columns: For each column of the parts, the input that it multiplies. Likewise.
    """

    def __init__(
        self,
        parts: Sequence[PackedWeights],
        rows: Tensor | None = None,
        columns: Tensor | None = None,
    ) -> None:
        super().__init__()
        self.parts = nn.ModuleList(parts)
        self.shape = sum(part.shape[0] for part in parts), parts[0].shape[1]
        for name, order, size in zip(("rows", "columns"), (rows, columns), self.shape, strict=True):
            if order is not None and sorted(order.tolist()) != list(range(size)):
                raise ValueError(f"{name} must have each of the numbers below {size} once")
            self.register_buffer(name, None if order is None else order.to(device_of(self)))

    @property
    def dtype(self) -> torch.dtype:
        return self.parts[0].dtype


Weights: TypeAlias = PackedWeights | JoinedWeights


def device_of(weights: Weights) -> torch.device:
    return (weights if isinstance(weights, PackedWeights) else weights.parts[0]).memory.device


def product(
    x: Tensor, weights: Weights, bias: Tensor | None = None, activations: Activations = "fastest"
) -> Tensor:
    if isinstance(weights, PackedWeights):
        return linear(x, weights, bias, activations=activations)
    if weights.columns is not None:
        x = x[..., weights.columns]
    y = torch.cat([linear(x, part, activations=activations) for part in weights.parts], -1)
    if weights.rows is not None:
        y = y[..., weights.rows]
    return y if bias is None else y + bias.to(y.dtype)


def dequantized(weights: Weights) -> Tensor:
    if isinstance(weights, PackedWeights):
        return dequantize(weights.memory, weights.layout, weights.shape[0], weights.dtype)
    dense = torch.cat([dequantized(part) for part in weights.parts])
    if weights.columns is not None:
        dense = dense[:, weights.columns.argsort()]
    return dense if weights.rows is None else dense[weights.rows]


def is_stored(state: Mapping[str, Tensor], prefix: str) -> bool:
    return prefix + "header" in state or prefix + "parts.0.header" in state


def blank_weights(state: Mapping[str, Tensor], prefix: str, like: Tensor) -> Weights:
    """Absent weights in the place of the floats `like`, ready for the keys after `prefix`."""

    def blank(rows: int, cols: int) -> PackedWeights:
        return PackedWeights(MatrixType("f32", rows, cols), device=like.device, dtype=like.dtype)

    parts: list[PackedWeights] = []
    while (key := f"{prefix}parts.{len(parts)}.header") in state:
        parts.append(blank(read_header(state[key]).rows, like.shape[1]))
    if not parts:
        return blank(*like.shape)
    if (rows := sum(part.shape[0] for part in parts)) != like.shape[0]:
        raise ValueError(f"its parts have {rows} rows, not {like.shape[0]}")
    return JoinedWeights(parts, state.get(prefix + "rows"), state.get(prefix + "columns"))
