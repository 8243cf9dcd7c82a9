"""Packed matrices."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, Self, cast

import numpy as np
import numpy.typing as npt

from packdot import _core
from packdot._arrays import Array, any_shape, bytes_of, on_host, shape_of, torch_of
from packdot._device import Device, DeviceLike, shared_device

ARRAY_NAMES = ("data", "scales", "zeros")
PICKLE_VERSION = 1


class MatrixType(NamedTuple):
    """All of a packed matrix but its arrays. docs/formats.md has their layouts."""

    format: str
    rows: int
    cols: int
    group: int = 0
    """For a format with groups, such as q4_zp: the inputs that share a scale."""
    scale_type: str = "f16"
    """Of such groups: "f16", "bf16" or "f32". For others, "f32" gives each row a scale."""
    zero_type: str = "u8"
    """For q4_zp: "u8" for two zero points to a byte, "f16" or "f32"."""
    multiplier: float = 1.0
    """Scales every weight."""


class PackedMatrix:
    """Packed weights of shape [outputs, inputs]. It never changes, and threads may share it.

    It comes from `quantize`, a `Checkpoint`, `from_matmul_nbits` or `from_arrays`. Its first use
    repacks it for the kernels, without loss, and it then keeps only that form.
    """

    def __init__(self, packed: _core.Packed) -> None:
        self.type = MatrixType(*packed.type)
        self._held: _core.Packed | tuple[Device, _core.Resident] = packed

    @classmethod
    def from_arrays(cls, type: MatrixType, arrays: Mapping[str, Array]) -> Self:
        """The inverse of `arrays()`. It copies their bytes, whatever their element types."""
        if "data" not in arrays or not set(arrays) <= set(ARRAY_NAMES):
            raise ValueError(
                f"arrays must be data, and perhaps scales and zeros, not {list(arrays)}"
            )
        data, scales, zeros = (bytes_of(arrays[n]) if n in arrays else None for n in ARRAY_NAMES)
        return cls(_core.Packed.from_arrays(type, data, scales, zeros))

    @classmethod
    def _of_resident(cls, type: MatrixType, device: Device, resident: _core.Resident) -> Self:
        matrix = cls.__new__(cls)
        matrix.type, matrix._held = type, (device, resident)
        return matrix

    @property
    def nbytes(self) -> int:
        """Its size in a file. A device needs up to 15% more, or 2 bits for base-3 formats."""
        return _core.packed_bytes(self.type)

    @property
    def format(self) -> str:
        """As in "q4_k"."""
        return self.type.format

    @property
    def shape(self) -> tuple[int, int]:
        """(outputs, inputs), as for the weight of a torch.nn.Linear."""
        return self.type.rows, self.type.cols

    @property
    def device(self) -> str:
        """Where the arrays that it multiplies must lie: "cpu" or "cuda:0"."""
        held = self._held
        return held[0].place if isinstance(held, tuple) else "cpu"

    @property
    def column_step(self) -> int:
        """`slice_cols` cuts at multiples of this: the columns that share a block or a scale."""
        return _core.column_step(self.type)

    def to(self, device: DeviceLike) -> "PackedMatrix":
        """The same weights, repacked for a device."""
        target = shared_device(device)
        if isinstance(held := self._held, tuple) and held[0] is target:
            return self
        moved = PackedMatrix(self._packed())
        moved._resident(target)
        return moved

    def dequantize(self) -> npt.NDArray[np.float32]:
        """The exact weights, in host memory."""
        return self._packed().dequantize()

    def arrays(self) -> dict[str, npt.NDArray[np.uint8]]:
        """Its read-only bytes as a file stores them: "data", and perhaps "scales" and "zeros"."""
        named = zip(ARRAY_NAMES, self._packed().arrays(), strict=True)
        return {name: array for name, array in named if array is not None}

    def slice_rows(self, start: int, stop: int) -> "PackedMatrix":
        """Some of the outputs, on the CPU. Nothing is quantised again."""
        return PackedMatrix(self._packed().slice_rows(start, stop - start, 0))

    def slice_cols(self, start: int, stop: int) -> "PackedMatrix":
        """Some of the inputs, likewise. Each cut is a multiple of `column_step`, or the end."""
        return PackedMatrix(self._packed().slice_cols(start, stop - start, 0))

    def gather_rows(self, rows: Iterable[int]) -> "PackedMatrix":
        """The outputs with these numbers, likewise."""
        return PackedMatrix(self._packed().gather_rows([int(row) for row in rows]))

    def __repr__(self) -> str:
        return f"<packdot.PackedMatrix {self.format} {list(self.shape)} on {self.device}>"

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles as a file would store it, so it comes back on the CPU of any machine."""
        return _unpickle, (PICKLE_VERSION, tuple(self.type), self.arrays())

    def _packed(self) -> _core.Packed:
        held = self._held
        return held[1].unload() if isinstance(held, tuple) else held

    def _resident(self, device: DeviceLike = "cpu") -> tuple[Device, _core.Resident]:
        """Loads it on `device`, unless it is on one already."""
        held = self._held
        if not isinstance(held, tuple):
            target = shared_device(device)
            held = self._held = target, _core.load(target._core, held)
        return held


def _unpickle(version: int, type: tuple[Any, ...], arrays: Mapping[str, Array]) -> PackedMatrix:
    """Stored pickles name this function and give it these arguments."""
    if version != PICKLE_VERSION:
        raise ValueError(f"the pickle has version {version}, but packdot reads {PICKLE_VERSION}")
    return PackedMatrix.from_arrays(MatrixType(*type), arrays)


def check_matrix(name: str, matrix: object) -> None:
    if not isinstance(matrix, PackedMatrix):
        raise TypeError(f"{name} must be a PackedMatrix, not {type(matrix).__name__}")


def formats() -> list[str]:
    """The names that `quantize` takes."""
    return _core.formats()


def quantize(array: Array, format: str, *, group: int = 32, threads: int = 0) -> PackedMatrix:
    """Packs finite weights. The result is on the device of `array`, though the CPU does the work.

    Args:
        array: float32, float16 or bfloat16 [outputs, inputs]. The inputs must be whole blocks of
            the format: a multiple of 256 for "q4_k", for instance.
        format: One of `formats()`, in any letter case.
        group: For q4_zp and q4_zp_t, the inputs that share a scale.
        threads: 0 is every core.
    """
    if not isinstance(format, str):
        raise TypeError(f"format must be a name, not {type(format).__name__}")
    if 0 in shape_of("array", array, "outputs", "inputs"):
        raise ValueError(f"array is empty: its shape is {list(any_shape('array', array))}")
    matrix = PackedMatrix(_core.quantize(on_host(array), format, group, threads))
    on_gpu = torch_of(array) and cast(Any, array).is_cuda
    return matrix.to(cast(Any, array).device) if on_gpu else matrix


def stack(matrices: Iterable[PackedMatrix]) -> PackedMatrix:
    """Joins the rows of matrices of one format, on the CPU: a gate and an up, for `swiglu`."""
    parts = list(matrices)
    for part in parts:
        check_matrix("each of matrices", part)
    return PackedMatrix(_core.stack_rows([part._packed() for part in parts]))
