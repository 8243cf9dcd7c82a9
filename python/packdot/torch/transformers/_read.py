"""Takes rows from a checkpoint's tensors, as packed weights or as floats."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from packdot import Checkpoint, Error, PackedMatrix, stack
from packdot.torch._joined import JoinedWeights, Weights
from packdot.torch._weights import PackedWeights
from packdot.torch.transformers._names import Order, Rows


def _gathered(matrix: PackedMatrix, rows: Order) -> PackedMatrix:
    if (np.diff(rows) == 1).all():
        return matrix.slice_rows(int(rows[0]), int(rows[-1]) + 1)
    return matrix.gather_rows(rows.tolist())


class Reader:
    def __init__(self, checkpoint: Checkpoint, device: torch.device, dtype: torch.dtype) -> None:
        self.checkpoint, self.device, self.dtype = checkpoint, device, dtype

    def _values(self, name: str) -> Tensor:
        return torch.from_numpy(self.checkpoint[name].dequantize())

    def floats(self, rows: Rows) -> Tensor:
        """In f32 on the CPU, as [rows, columns]."""
        names = ((n if n in self.checkpoint else f"{n}.weight", count) for n, count in rows.tensors)
        return torch.cat([self._values(name).view(count, -1) for name, count in names])[rows.taken]

    def bias(self, rows: Rows) -> Tensor | None:
        """Likewise, as a vector. A part without a bias has zeros."""
        names = [(f"{name}.bias", count) for name, count in rows.tensors]
        if not any(name in self.checkpoint for name, _ in names):
            return None
        parts = [
            self._values(name).flatten() if name in self.checkpoint else torch.zeros(count)
            for name, count in names
        ]
        return torch.cat(parts)[rows.taken]

    def latent_up(self, rows: Rows, mixer: Any) -> Tensor:
        """A file has the keys' half transposed, which blocks cannot be, so this gives floats."""
        keys, values = (self._values(f"{name}.weight") for name, _ in rows.tensors)
        keys, values = (each.unflatten(0, (mixer.heads, -1)) for each in (keys, values))
        return torch.cat([keys.mT, values], 1).flatten(0, 1)

    def weights(self, rows: Rows, count: int = 1) -> Iterator[Weights]:
        """Cuts the rows into that many equal matrices. Nothing is quantised again."""
        matrices = {name: self.checkpoint[f"{name}.weight"] for name in dict(rows.tensors)}
        starts = np.cumsum([0, *(size for _, size in rows.tensors)])
        for taken in np.split(rows.taken, count):
            sources = np.searchsorted(starts, taken, "right") - 1
            parts = [
                _gathered(matrices[rows.tensors[at][0]], taken[sources == at] - starts[at])
                for at in np.unique(sources)
            ]
            yield self._joined(parts, sources.argsort(kind="stable").argsort(), rows.columns)

    def _joined(self, parts: list[PackedMatrix], rows: Order, columns: Order | None) -> Weights:
        order = None if (np.diff(rows) == 1).all() else torch.from_numpy(rows)
        with contextlib.suppress(Error):  # parts that differ in format stay apart
            parts, order = [_gathered(stack(parts), rows) if parts[1:] else parts[0]], None
        held = [PackedWeights(part, device=self.device, dtype=self.dtype) for part in parts]
        if len(held) == 1 and columns is None:
            return held[0]
        return JoinedWeights(held, order, None if columns is None else torch.from_numpy(columns))
