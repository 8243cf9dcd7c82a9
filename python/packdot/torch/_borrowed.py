"""Weights in a tensor, ready for a launch.

Eager training is bound by the host, where every line of Python between two kernels counts. So
what depends only on the weights is worked out once, and the plain products give the core addresses.
"""

import functools
from collections.abc import Callable
from typing import NoReturn

import torch
from torch import Tensor

from packdot import _core
from packdot._arrays import current_stream, leading_shape
from packdot._matrix import PackedMatrix
from packdot.torch._layout import matrix_in

_TYPE_NAMES = {torch.float32: "f32", torch.float16: "f16", torch.bfloat16: "bf16"}


class Product:
    """A product with a matrix, in one direction."""

    __slots__ = "_allocate", "_core", "_gpu", "_inputs", "_op", "_outputs", "_place", "_resident"

    def __init__(
        self, op: Callable[..., None], matrix: PackedMatrix, outputs: int, inputs: int
    ) -> None:
        device, self._resident = matrix._resident()
        self._op, self._core, self._outputs, self._inputs = op, device._core, outputs, inputs
        self._place = torch.device(device.place)
        self._gpu = self._place.index
        self._allocate = functools.partial(torch.empty, dtype=torch.uint8, device=self._place)

    def run(self, x: Tensor, *options: object) -> Tensor:
        shape, type_name = [*x.shape], _TYPE_NAMES.get(x.dtype)
        if not shape or shape[-1] != self._inputs or not type_name or x.device != self._place:
            self._refuse(x)
        shape[-1] = self._outputs
        x, y = x.contiguous(), x.new_empty(shape)
        queue: _core.Queue = (
            (self._core, 0, None)
            if self._gpu is None
            else (self._core, current_stream(torch, self._gpu), self._allocate)
        )
        addresses = type_name, x.numel() // self._inputs, x.data_ptr(), y.data_ptr()
        self._op(queue, addresses, self._resident, *options)
        return y

    def _refuse(self, x: Tensor) -> NoReturn:
        leading_shape("x", x, self._inputs)
        if x.dtype not in _TYPE_NAMES:
            raise TypeError(f"x must be float32 or float16 or bfloat16, not {x.dtype}")
        raise ValueError(f"x must be on {self._place}, not on {x.device}")


class Borrowed:
    """Says what lies at an address. It keeps no weights alive, and suits any that lie there."""

    def __init__(self, memory: Tensor, layout: str) -> None:
        self.matrix = matrix_in(memory, layout, holds=False)
        rows, cols = self.matrix.shape
        self.linear = Product(_core.linear_at, self.matrix, rows, cols)
        self.transposed = Product(_core.transposed_linear_at, self.matrix, cols, rows)


_MOST_KNOWN = 4096
_known: dict[tuple[object, ...], Borrowed] = {}


def borrow(memory: Tensor, layout: str) -> Borrowed:
    """The result is good for as long as the caller holds `memory`."""
    key = memory.data_ptr(), memory.nbytes, memory.get_device(), torch.get_num_threads(), layout
    if (borrowed := _known.get(key)) is None:
        if len(_known) >= _MOST_KNOWN:
            _known.clear()
        borrowed = _known[key] = Borrowed(memory, layout)
    return borrowed
