"""When a call may go round PyTorch's dispatcher, which costs the host more than the op itself."""

import torch
from torch import _C, Tensor
from torch.autograd import forward_ad, profiler

_ORDINARY = (Tensor, torch.nn.Parameter)


def is_unobserved(x: Tensor, weights: Tensor, bias: Tensor | None = None) -> bool:
    """Whether the dispatcher would do no more than record a gradient and run the kernel."""
    return not (
        torch.compiler.is_dynamo_compiling()
        or type(x) not in _ORDINARY
        or type(weights) is not Tensor
        or (bias is not None and (type(bias) not in _ORDINARY or bias.is_neg()))
        or x.is_meta
        or x.is_neg()
        or not _C._has_storage(x)  # as in a batch of gradients
        or _C._is_torch_function_mode_enabled()
        or _C._len_torch_dispatch_stack()
        or _C._are_functorch_transforms_active()
        or _C._is_tracing()
        or forward_ad._current_level >= 0
        or profiler._is_profiler_enabled
    )
