"""Puts packed modules in the places of float ones."""

import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, cast

import torch
from torch import nn

from packdot import _core
from packdot.torch._choice import (
    check_trained_for,
    choose_formats,
    is_embedding,
    is_linear,
    joined,
    matrices_in,
    modules_of,
)
from packdot.torch._joined import Weights, blank_weights, is_stored
from packdot.torch._mixture import STACKS, PackedMixture, is_mixture
from packdot.torch._modules import PackedEmbedding, PackedLinear, quantized
from packdot.torch._stored import is_marker
from packdot.torch._weights import PackedWeights


def swap(root: nn.Module, names: Iterable[str], make: Callable[[str, Any], nn.Module]) -> nn.Module:
    """Replaces the submodules of these names, each as soon as it is made. Returns the new root."""
    places: dict[int, list[str]] = {}  # a module may have several
    for name in names:
        places.setdefault(id(root.get_submodule(name)), []).append(name)
    for name, *others in places.values():
        old = root.get_submodule(name)
        try:
            new = make(name, old).train(old.training)
        except (_core.Error, TypeError, ValueError) as error:
            raise type(error)(f"{name or 'the module'}: {error}") from None
        if not name:
            return new
        for each in (name, *others):
            root.set_submodule(each, new)
    return root


def stand_in(layer: nn.Module, weights: Mapping[str, Sequence[Weights]]) -> nn.Module:
    """The packed layer for a float one, from the matrices of each of its weights."""
    if is_mixture(layer):
        return PackedMixture(layer, *(weights[name] for name in STACKS))
    (matrix,) = weights["weight"]
    if is_linear(layer):
        return PackedLinear(matrix, layer.bias)
    scale = getattr(layer, "scalar_embed_scale", None)
    return PackedEmbedding(cast(PackedWeights, matrix), embed_scale=scale)


def _tell_transformers(root: nn.Module, **settings: Any) -> None:
    if (models := sys.modules.get("transformers.modeling_utils")) is None:
        return
    for each in root.modules():
        if isinstance(each, models.PreTrainedModel):
            try:
                from packdot.torch.transformers._quantizer import adopt
            except ImportError:  # too old a transformers, whose models still run packed
                return
            adopt(each, **settings)


def quantize_module(
    module: nn.Module,
    format: str,
    *,
    skip: str | Iterable[str] = (),
    group: int = 32,
    force: bool = False,
) -> nn.Module:
    """Packs each nn.Linear and transformers' experts, in place and in turn. Returns the module.

    A layer whose inputs are not whole blocks of `format` gets a similar format with smaller blocks,
    or f16, with a warning. The matrices of adapters such as LoRA, the routers of experts and
    subclasses of nn.Linear are left alone. Hooks on a swapped layer are dropped.

    Args:
        skip: Names of layers to leave as they are. They may have wildcards, as in "*.norm_out.*".
        group: For q4_zp and q4_zp_t, the inputs that share a scale.
        force: Allows a 1-bit or ternary format that the weights were not trained for.
    """
    formats = choose_formats(module, format, skip)

    def floats(name: str, own: str) -> torch.Tensor:
        layer = module.get_submodule(name)
        return matrices_in(layer, getattr(layer, own))

    for name in () if force else formats:  # first, so that a refusal leaves the module as it was
        for own, fitted in formats[name].items():
            check_trained_for(name, floats(name, own), fitted)

    def pack(name: str, layer: nn.Module) -> nn.Module:
        weights = {
            own: [quantized(matrix, fitted, group) for matrix in floats(name, own)]
            for own, fitted in formats[name].items()
        }
        return stand_in(layer, weights)

    module = swap(module, formats, pack)
    _tell_transformers(module, format=format, group=group)
    return module


def packed_prefix(name: str, layer: nn.Module) -> str:
    """What the keys of a matrix of this layer start with, once it is packed."""
    return joined(name, "downs.0." if is_mixture(layer) else "packed.")


def swap_stored(root: nn.Module, state: Mapping[str, torch.Tensor]) -> nn.Module:
    """Swaps the layers that are packed in `state` for packed ones whose weights are absent."""
    names = []
    # Tied layers have one weight, and so get the same packed ones. A folder stores those once.
    prefixes: dict[int, str] = {}
    for name, layer in modules_of(root).items():
        prefix, weight = packed_prefix(name, layer), joined(name, "weight")
        if is_mixture(layer) and is_stored(state, prefix):
            names.append(name)
        elif is_linear(layer) or is_embedding(layer):
            if is_stored(state, prefix):
                prefixes.setdefault(id(layer.weight), prefix)
            if is_stored(state, prefix) or (weight in state and is_marker(state[weight])):
                names.append(name)
    blanks: dict[str, Weights] = {}

    def blank(prefix: str, like: torch.Tensor) -> Weights:
        if prefix not in blanks:
            blanks[prefix] = blank_weights(state, prefix, like)
        return blanks[prefix]

    def make(name: str, layer: nn.Module) -> nn.Module:
        if not is_mixture(layer):
            prefix = prefixes.get(id(layer.weight), packed_prefix(name, layer))
            return stand_in(layer, {"weight": [blank(prefix, layer.weight)]})
        weights = {
            own: [
                blank(joined(name, f"{stored}.{expert}."), matrix)
                for expert, matrix in enumerate(matrices_in(layer, getattr(layer, own)))
            ]
            for own, stored in STACKS.items()
        }
        return stand_in(layer, weights)

    return swap(root, names, make)


def load_state_dict(module: nn.Module, state: Mapping[str, torch.Tensor]) -> nn.Module:
    """Loads the state_dict of a packed module into a float one of the same design, and returns it.

    It swaps the layers that are packed in `state`, without quantising anything. What is on the meta
    device gets the device of `state`, so the float weights need never exist.
    """
    assign = any(parameter.is_meta for parameter in module.parameters())
    module = swap_stored(module, state)
    module.load_state_dict(state, assign=assign)
    _tell_transformers(module)
    return module
