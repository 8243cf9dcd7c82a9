"""When a call may go round PyTorch's dispatcher, which costs the host more than the op itself."""

import torch
from torch import Tensor
from torch._C import DispatchKey, DispatchKeySet
from torch.autograd import forward_ad

# What an ordinary tensor or thread has. Any other key is a feature that must see the operator:
# a subclass, a mode, a transform, a tracer, another layout or device, a lazy negation.
_ORDINARY = (
    "CPU",
    "CUDA",
    "AutogradCPU",
    "AutogradCUDA",
    "AutocastCPU",
    "AutocastCUDA",
    "ADInplaceOrView",
    "BackendSelect",
)


def _bits_of(names: tuple[str, ...]) -> int:
    bits = 0
    for name in names:
        bits |= DispatchKeySet(getattr(DispatchKey, name)).raw_repr()
    return bits


_UNUSUAL = ~_bits_of(_ORDINARY)


def is_unobserved(*operands: Tensor | None) -> bool:
    """Whether the dispatcher would do no more than record a gradient and run the kernel."""
    if (
        torch.compiler.is_compiling()
        or torch.overrides.has_torch_function(operands)
        or torch.autograd._profiler_enabled()
        or forward_ad._current_level >= 0
    ):
        return False
    keys = torch._C._dispatch_tls_local_include_set().raw_repr()
    for each in operands:
        if isinstance(each, Tensor):
            keys |= torch._C._dispatch_keys(each).raw_repr()
        elif each is not None:
            return False
    return keys & _UNUSUAL == 0
