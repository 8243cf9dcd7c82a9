"""Weights in a tensor, ready for a launch.

Eager training is bound by the host, where every line of Python between two kernels counts. So
what depends only on the weights is worked out once, and the plain products call the core directly.
"""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from packdot import _core
from packdot._arrays import current_stream, leading_shape, shape_of
from packdot.torch._layout import matrix_in


class Borrowed:
    """Says what lies at an address. It keeps no weights alive, and suits any that lie there."""

    def __init__(self, memory: Tensor, layout: str) -> None:
        self.matrix = matrix_in(memory, layout, holds=False)
        self._rows, self._cols = self.matrix.shape
        self._device, self._resident = self.matrix._resident()
        self._gpu = memory.get_device() if memory.is_cuda else None
        self._allocate = functools.partial(torch.empty, dtype=torch.uint8, device=memory.device)

    def linear(self, x: Tensor, bias: Tensor | None, activations: str) -> Tensor:
        if bias is not None:
            shape_of("bias", bias, self._rows)
            bias = bias.contiguous()
        fused = bias, None, 0.0, False, None, None, activations, "silu"
        return self._run(_core.linear, x, self._cols, self._rows, fused)

    def transposed_linear(self, x: Tensor) -> Tensor:
        return self._run(_core.transposed_linear, x, self._rows, self._cols, ())

    def _run(
        self,
        op: Callable[..., None],
        x: Tensor,
        inputs: int,
        outputs: int,
        rest: tuple[object, ...],
    ) -> Tensor:
        shape = list(x.shape)
        if not shape or shape[-1] != inputs:
            leading_shape("x", x, inputs)  # raises
        shape[-1] = outputs
        y = x.new_empty(shape)
        queue: _core.Queue = (
            (self._device._core, 0, None)
            if self._gpu is None
            else (self._device._core, current_stream(torch, self._gpu), self._allocate)
        )
        op(queue, x.contiguous(), self._resident, y, *rest)
        return y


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
