"""Puts packed modules in the places of float ones."""

import collections
import fnmatch
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import nn

from packdot import _core
from packdot._matrix import MatrixType
from packdot.torch._modules import PackedEmbedding, PackedLinear
from packdot.torch._weights import PackedWeights


def swap(root: nn.Module, names: Iterable[str], make: Callable[[Any], nn.Module]) -> nn.Module:
    """Replaces the submodules of these names, each as soon as it is made. Returns the new root."""
    places: dict[int, list[str]] = {}  # a module may have several
    for name in names:
        places.setdefault(id(root.get_submodule(name)), []).append(name)
    for name, *others in places.values():
        old = root.get_submodule(name)
        try:
            new = make(old).train(old.training)
        except (_core.Error, TypeError, ValueError) as error:
            raise type(error)(f"{name or 'the module'}: {error}") from None
        if not name:
            return new
        for each in (name, *others):
            root.set_submodule(each, new)
    return root


def _names_of(root: nn.Module, *types: type) -> list[str]:
    """A subclass may compute something else, so it does not count."""
    return [
        name for name, each in root.named_modules(remove_duplicate=False) if type(each) in types
    ]


def _check_trained_for(root: nn.Module, formats: Mapping[str, str]) -> None:
    """Before any layer is swapped, so that a refusal leaves the module as it was."""
    for name, format in formats.items():
        weight = root.get_submodule(name).weight
        if not _core.is_low_bit(format) or weight.is_meta:
            continue
        try:
            _core.check_trained_for(weight.detach().cpu().contiguous(), format)
        except _core.Error as error:
            raise _core.Error(f"{name or 'the module'}: {error}") from None


def quantize_module(
    module: nn.Module,
    format: str,
    *,
    skip: str | Iterable[str] = (),
    group: int = 32,
    force: bool = False,
) -> nn.Module:
    """Swaps each nn.Linear for a PackedLinear, in place and one at a time. Returns the module.

    A layer whose inputs are not whole blocks of `format` gets a similar format with smaller blocks,
    or f16, with a warning. Subclasses of nn.Linear are left alone, and hooks on a swapped layer are
    dropped.

    Args:
        skip: Names of layers to leave as they are. They may have wildcards, as in "*.norm_out.*".
        group: For q4_zp and q4_zp_t, the inputs that share a scale.
        force: Allows a 1-bit or ternary format that the weights were not trained for.
    """
    _core.fitted_format(format, 1)  # refuses an unknown one, even where there is no layer
    names = _names_of(module, nn.Linear)
    skipped: set[str] = set()
    for pattern in [skip] if isinstance(skip, str) else skip:
        if not (found := fnmatch.filter(names, pattern)):
            raise ValueError(f"skip has {pattern!r}, which matches no nn.Linear")
        skipped.update(found)

    formats = {
        name: _core.fitted_format(format, module.get_submodule(name).in_features)
        for name in names
        if name not in skipped
    }
    if not force:
        _check_trained_for(module, formats)
    for other, count in collections.Counter(formats.values()).items():
        if other != format.lower():
            message = f"layers whose inputs are not whole blocks fall back: {count} to {other}"
            warnings.warn(message, stacklevel=2)

    def pack(layer: nn.Linear) -> nn.Module:
        fitted = _core.fitted_format(format, layer.in_features)
        return PackedLinear.from_linear(layer, fitted, group=group)

    return swap(module, formats, pack)


def load_state_dict(module: nn.Module, state: Mapping[str, torch.Tensor]) -> nn.Module:
    """Loads the state_dict of a packed module into a float one of the same design, and returns it.

    It swaps the layers that are packed in `state`, without quantising anything. What is on the meta
    device gets the device of `state`, so the float weights need never exist.
    """
    names = [
        name
        for name in _names_of(module, nn.Linear, nn.Embedding)
        if f"{name}.packed.header".removeprefix(".") in state
    ]
    # Tied layers have one weight, and so get one PackedWeights.
    blanks = {
        weight: PackedWeights(
            MatrixType("f32", *weight.shape), device=weight.device, dtype=weight.dtype
        )
        for weight in (module.get_submodule(name).weight for name in names)
    }

    def pack(layer: nn.Linear | nn.Embedding) -> nn.Module:
        packed = blanks[layer.weight]
        return (
            PackedLinear(packed, layer.bias)
            if type(layer) is nn.Linear
            else PackedEmbedding(packed)
        )

    assign = any(parameter.is_meta for parameter in module.parameters())
    module = swap(module, names, pack)
    blanks.clear()
    module.load_state_dict(state, assign=assign)
    return module
