"""GGUF files and Hugging Face folders."""

import functools
import os
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias

from packdot import _core
from packdot._matrix import PackedMatrix

Path: TypeAlias = str | os.PathLike[str]


class TensorInfo(NamedTuple):
    """What a file says of a tensor. `type` is a format's name, or one that packdot cannot read."""

    shape: tuple[int, ...]
    type: str
    nbytes: int


class Checkpoint(Mapping[str, PackedMatrix]):
    """A model's tensors by their GGUF names, read when they are asked for.

    Each is a matrix whose rows run along its last axis, so a vector has one row.

    Args:
        source: A GGUF file, a Hugging Face folder, or OWNER/NAME[:TYPE] on the hub.
        type: Quantises the matrices as they are read: a format, or "q4_k_m".
        group: For q4_zp and q4_zp_t, the inputs that share a scale.
    """

    def __init__(self, source: "Source", *, type: str | None = None, group: int = 32) -> None:
        if not isinstance(source, Checkpoint | str | os.PathLike):
            raise TypeError(f"source must be a path, a name or a Checkpoint, not {source!r}")
        if type is not None:
            _core.check_recipe(type)  # before a long download
        core = source._core if isinstance(source, Checkpoint) else _core.Checkpoint.open(source)
        self._core: _core.Checkpoint = core if type is None else core.quantize(type, group, 0)
        listed = self._core.tensors()
        self._places = {tensor[0]: place for place, tensor in enumerate(listed)}
        self.tensors: dict[str, TensorInfo] = {
            name: TensorInfo(tuple(shape), kind, nbytes) for name, shape, kind, nbytes in listed
        }
        """The shape, type and size of each tensor."""

    @functools.cached_property
    def metadata(self) -> dict[str, Any]:
        """A copy of the settings, by their GGUF keys."""
        return self._core.metadata()

    def save(self, path: Path) -> None:
        """Writes a GGUF file, whole or not at all."""
        self._core.save(path)

    def __getitem__(self, name: str) -> PackedMatrix:
        return PackedMatrix(self._core.read(self._places[name]))

    def __contains__(self, name: object) -> bool:
        return name in self._places

    def __iter__(self) -> Iterator[str]:
        return iter(self._places)

    def __len__(self) -> int:
        return len(self._places)

    def __repr__(self) -> str:
        return f"<packdot.Checkpoint of {len(self)} tensors>"


Source: TypeAlias = Path | Checkpoint
