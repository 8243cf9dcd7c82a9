"""A rank's packed weights, as modules that compile and that CUDA graphs capture.

The weights stay in packdot's own memory, since PyTorch can own neither experts nor what lets a
prompt run in int8. An operator finds its module by the address of a tensor. Unlike a name, that
lets all layers share a compiled graph.
"""

import itertools
import weakref
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

import packdot
from packdot._linear import Activations
from packdot.vllm._shards import ExpertsShard, Floats, Shard


@dataclass(frozen=True)
class Place:
    """Where the modules run, and what they round."""

    device: torch.device
    dtype: torch.dtype
    """Of all but the residual stream and the logits, which are float32."""
    activations: Activations

    def floats(self, values: Floats | None) -> Tensor | None:
        return None if values is None else torch.tensor(values, device=self.device)


_holders: weakref.WeakValueDictionary[int, "_Held"] = weakref.WeakValueDictionary()


@torch.library.custom_op("packdot::held", mutates_args=())
def _held(
    key: Tensor, x: Tensor, residual: Tensor | None, outputs: int, dtype: torch.dtype
) -> Tensor:
    y = x.new_empty((x.shape[0], outputs), dtype=dtype)
    residual = None if residual is None else residual.contiguous()
    _holders[key.data_ptr()].fill(y, x.contiguous(), residual)
    return y


@_held.register_fake
def _trace_held(
    key: Tensor, x: Tensor, residual: Tensor | None, outputs: int, dtype: torch.dtype
) -> Tensor:
    return x.new_empty((x.shape[0], outputs), dtype=dtype)


class _Held(nn.Module):
    """Turns each row of x into `outputs` values of any type, with the weights that it holds."""

    def __init__(self, place: Place, outputs: int) -> None:
        super().__init__()
        self.register_buffer("key", torch.zeros(1, device=place.device), persistent=False)
        self.outputs = outputs
        _holders[self.key.data_ptr()] = self

    def forward(self, x: Tensor, dtype: torch.dtype, residual: Tensor | None = None) -> Tensor:
        return torch.ops.packdot.held.default(self.key, x, residual, self.outputs, dtype)

    def fill(self, y: Tensor, x: Tensor, residual: Tensor | None) -> None:
        raise NotImplementedError


def _stack(shards: Sequence[Shard], scale: float) -> list[packdot.PackedMatrix]:
    """Joins the neighbours that have one format."""
    runs = itertools.groupby((each.matrix for each in shards), lambda m: m.type._replace(rows=0))
    stacks = [packdot.stack(run) for _, run in runs]
    if scale == 1:
        return stacks
    return [
        packdot.PackedMatrix.from_arrays(
            each.type._replace(multiplier=each.type.multiplier * scale), each.arrays()
        )
        for each in stacks
    ]


def _stack_biases(shards: Sequence[Shard], scale: float) -> Floats | None:
    if all(each.bias is None for each in shards):
        return None
    biases = [np.zeros(s.matrix.shape[0]) if s.bias is None else s.bias for s in shards]
    return np.concatenate(biases, dtype=np.float32) * np.float32(scale)


class Product(_Held):
    """residual + swiglu(scale * (rms_norm(x) @ w.T + bias)), where w has the rows of all shards.

    Only a single shard may have padding, or take a residual.
    """

    def __init__(
        self,
        shards: Sequence[Shard],
        place: Place,
        *,
        norm: Floats | None = None,
        eps: float = 1e-6,
        swiglu: bool = False,
        scale: float = 1.0,
    ) -> None:
        rows = sum(each.matrix.shape[0] for each in shards)
        super().__init__(place, rows // 2 if swiglu else rows)
        self.parts = [matrix.to(place.device) for matrix in _stack(shards, scale)]
        self.bias, self.norm = place.floats(_stack_biases(shards, scale)), place.floats(norm)
        self.eps, self.swiglu, self.padding = eps, swiglu, shards[0].padding
        self.activations = place.activations

    def fill(self, y: Tensor, x: Tensor, residual: Tensor | None) -> None:
        if any(self.padding):
            x = nn.functional.pad(x, self.padding)
        apart = self.swiglu and len(self.parts) > 1
        products = x.new_empty((len(x), 2 * self.outputs), dtype=torch.float32) if apart else y
        stop = 0
        for matrix in self.parts:
            own = slice(stop, stop := stop + matrix.shape[0])
            packdot.linear(
                x,
                matrix,
                None if self.bias is None else self.bias[own],
                norm=self.norm,
                eps=self.eps,
                swiglu=self.swiglu and not apart,
                residual=residual,
                activations=self.activations,
                out=products if len(self.parts) == 1 else products[:, own],
            )
        if apart:
            gate, up = products.chunk(2, 1)
            torch.mul(nn.functional.silu(gate), up, out=y)


class Table(_Held):
    """Looks up the rows of a matrix, which a Product may share."""

    def __init__(self, matrix: packdot.PackedMatrix, place: Place) -> None:
        super().__init__(place, matrix.shape[1])
        self.matrix, self.rows = matrix.to(place.device), matrix.shape[0]

    def fill(self, y: Tensor, x: Tensor, residual: Tensor | None) -> None:
        packdot.embed(x.int(), self.matrix, out=y)


class Mixture(_Held):
    """Chooses among all experts, and runs those of them that this rank has."""

    def __init__(
        self,
        shard: ExpertsShard,
        place: Place,
        *,
        norm: Floats | None,
        eps: float,
        top_k: int,
        normalize: bool,
        scale: float,
    ) -> None:
        super().__init__(place, shard.router.shape[1])
        self.first = shard.numbers.start
        self.experts = packdot.PackedExperts(
            shard.gate_up, shard.down, len(shard.numbers), device=place.device
        )
        self.router, self.norm = torch.tensor(shard.router, device=place.device), place.floats(norm)
        self.eps, self.top_k, self.normalize, self.scale = eps, top_k, normalize, scale

    def fill(self, y: Tensor, x: Tensor, residual: Tensor | None) -> None:
        chosen, shares = packdot.route(
            x,
            self.router,
            self.top_k,
            norm=self.norm,
            eps=self.eps,
            normalize=self.normalize,
            scale=self.scale,
        )
        if self.first:
            chosen -= self.first
        packdot.experts(
            x, self.experts, chosen, shares, norm=self.norm, eps=self.eps, residual=residual, out=y
        )
