"""Which of a module's float weights are packed, and in which formats."""

import collections
import fnmatch
import warnings
from collections.abc import Iterable, Iterator

from torch import Tensor, nn

from packdot import _core
from packdot.torch._mixture import STACKS, is_mixture, matrices_of

ROUTERS = ("gate", "router", "shared_expert_gate")


def joined(*names: str) -> str:
    return ".".join(filter(None, names))


def modules_of(root: nn.Module) -> dict[str, nn.Module]:
    """A shared module is there under each of its names."""
    return dict(root.named_modules(remove_duplicate=False))


def is_linear(module: nn.Module) -> bool:
    """A subclass may compute something else, so it does not count."""
    return type(module) is nn.Linear


def is_embedding(module: nn.Module) -> bool:
    scaled = isinstance(module, nn.Embedding) and hasattr(module, "scalar_embed_scale")  # Gemma's
    return scaled or type(module) is nn.Embedding


def weight_names(module: nn.Module) -> Iterable[str]:
    return STACKS if is_mixture(module) else ("weight",)


def matrices_in(module: nn.Module, weight: Tensor) -> Tensor:
    """One of its weights as [matrices, outputs, inputs]."""
    return matrices_of(module, weight) if weight.dim() == 3 else weight[None]


def _kept_exact(modules: dict[str, nn.Module]) -> Iterator[str]:
    """What is being trained, and the routers, whose errors would change the choice of experts."""
    for name, module in modules.items():
        parent, _, own = name.rpartition(".")
        if own.startswith("lora_"):
            yield name
        yield from (joined(name, each) for each in getattr(module, "adapter_layer_names", ()))
        if is_mixture(module):
            while parent.endswith("base_layer"):
                parent = parent.rpartition(".")[0]
            if own == "base_layer":  # an adapter adds to the float tensors themselves
                yield name
                parent = parent.rpartition(".")[0]
            yield from (joined(parent, each) for each in ROUTERS)


def _has_experts(module: nn.Module) -> bool:
    stacked = any(each.dim() == 3 for each in module.parameters(recurse=False))
    named = any(word in type(module).__name__.lower() for word in ("expert", "moe"))
    return stacked and (named or is_mixture(module))


def choose_formats(
    root: nn.Module, format: str, skip: str | Iterable[str], kept: Iterable[str] = ()
) -> dict[str, dict[str, str]]:
    """For each layer to pack, the format of each of its weights. Those in `kept` are left out."""
    _core.fitted_format(format, 1)  # refuses an unknown one, even where there is no layer
    modules = modules_of(root)
    names = [name for name, each in modules.items() if is_linear(each) or _has_experts(each)]
    skipped = set(kept)
    for pattern in [skip] if isinstance(skip, str) else skip:
        if not (found := fnmatch.filter(names, pattern)):
            raise ValueError(f"skip has {pattern!r}, which matches no nn.Linear and no experts")
        skipped.update(found)

    exact = tuple(f"{name}." for name in _kept_exact(modules))
    formats, floats = {}, []
    for name in (name for name in names if name not in skipped):
        layer = modules[name]
        if f"{name}.".startswith(exact) or not (is_linear(layer) or is_mixture(layer)):
            floats += [] if is_linear(layer) else [name]
            continue
        formats[name] = {
            own: _core.fitted_format(format, matrices_in(layer, getattr(layer, own)).shape[2])
            for own in weight_names(layer)
        }
    if floats:
        warnings.warn(
            f"experts stay floats if they have an adapter, or a form that packdot does not know: "
            f"{floats[0]}, in all {len(floats)}",
            stacklevel=3,
        )
    counts = collections.Counter(each for own in formats.values() for each in own.values())
    for other, count in counts.items():
        if other != format.lower():
            message = f"layers whose inputs are not whole blocks fall back: {count} to {other}"
            warnings.warn(message, stacklevel=3)
    return formats


def check_trained_for(name: str, matrices: Tensor, format: str) -> None:
    if not _core.is_low_bit(format) or matrices.is_meta:
        return
    try:
        _core.check_trained_for(matrices.detach().cpu().flatten(0, 1).contiguous(), format)
    except _core.Error as error:
        raise _core.Error(f"{name or 'the module'}: {error}") from None
