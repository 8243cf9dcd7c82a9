"""GGUF files and Hugging Face folders."""

import functools
import os
import warnings
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias

from packdot import _core
from packdot._adapters import Loras, with_loras
from packdot._matrix import PackedMatrix

Path: TypeAlias = str | os.PathLike[str]


class TensorInfo(NamedTuple):
    """What a file says of a tensor. `type` is a format's name, or one that packdot cannot read."""

    shape: tuple[int, ...]
    type: str
    nbytes: int


def rules_of(tensor_types: Mapping[str, str] | None) -> list[str]:
    return [f"{pattern}={format}" for pattern, format in (tensor_types or {}).items()]


def open_draft(draft: "Source", tokens: int | None) -> _core.DraftOptions:
    if isinstance(draft, Checkpoint):
        return _core.DraftOptions.of(draft._core, tokens or 0)
    if not isinstance(draft, str | os.PathLike):
        raise TypeError(f'draft must be "auto", "none", "ngram", "mtp" or a model, not {draft!r}')
    return _core.DraftOptions.open(draft, tokens or 0)


def open_core(
    source: "Source",
    use: _core.ModelUse,
    *,
    type: str | None,
    group: int = 32,
    pure: bool,
    force: bool,
    tokenizer: Path | None,
    tensor_types: Mapping[str, str] | None = None,
    imatrix: Path | None = None,
) -> _core.Checkpoint:
    if not isinstance(source, Checkpoint | str | os.PathLike):
        raise TypeError(f"source must be a path, a name or a Checkpoint, not {source!r}")
    if type is not None:
        _core.check_recipe(type)
    elif tensor_types or imatrix is not None:
        raise ValueError("tensor_types and imatrix need a type")
    elif pure or force or group != 32:
        warnings.warn("pure, force and group do nothing without a type", stacklevel=3)
    options = _core.QuantizeOptions(group, 0, pure, force, rules_of(tensor_types), imatrix)
    if not isinstance(source, Checkpoint):
        return _core.Checkpoint.open(source, use, type or "", options, tokenizer)
    if tokenizer is not None:
        raise ValueError("a Checkpoint takes another tokenizer only as it is opened")
    return source._core if type is None else source._core.quantize(type, options)


class Checkpoint(Mapping[str, PackedMatrix]):
    """A model's tensors by their GGUF names, read when they are asked for.

    Each is a matrix whose rows run along its last axis, so a vector has one row.

    Args:
        source: A GGUF file, a Hugging Face folder, or OWNER/NAME[:TYPE] on the hub.
        type: Quantises the matrices as they are read: a format, or a mix such as "q4_k_m".
        group: For q4_zp and q4_zp_t, the inputs that share a scale.
        pure: Gives one format to every matrix, the embedding and the output head too.
        force: Also makes the conversions that ruin a model: of an unknown architecture, or to a
            1-bit or ternary type that the weights were not trained for.
        tokenizer: A tokenizer.json, or a model that has one, in place of the source's.
        tensor_types: Formats for the matrices whose names match, by regular expression.
        imatrix: An importance matrix from llama.cpp, which makes rounding lose less.
        loras: LoRA adapters as for LanguageModel, to merge before any quantising.
    """

    def __init__(
        self,
        source: "Source",
        *,
        type: str | None = None,
        group: int = 32,
        pure: bool = False,
        force: bool = False,
        tokenizer: Path | None = None,
        tensor_types: Mapping[str, str] | None = None,
        imatrix: Path | None = None,
        loras: Loras = (),
    ) -> None:
        if loras:
            source = Checkpoint(source, tokenizer=tokenizer)
            source._core, tokenizer = _core.merge_adapters(with_loras(source._core, loras)), None
        self._core: _core.Checkpoint = open_core(
            source,
            _core.ModelUse.TENSORS,
            type=type,
            group=group,
            pure=pure,
            force=force,
            tokenizer=tokenizer,
            tensor_types=tensor_types,
            imatrix=imatrix,
        )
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
        """Writes a GGUF file, whole or not at all, and never over a file that is open as input."""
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
