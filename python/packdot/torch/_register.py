from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar, cast

import torch

from packdot._arrays import shapes_only

P = ParamSpec("P")
R = TypeVar("R")


def operator(name: str, *mutated: str) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Registers a function made of packdot's ops as torch.ops.packdot.NAME.

    Tracing runs the same function, whose ops then only check shapes and make their outputs.
    """

    def register(function: Callable[P, R]) -> Callable[P, R]:
        # Inductor may otherwise hand the op any strides that suit its own kernels.
        tags = (torch.Tag.needs_exact_strides,)
        op = torch.library.custom_op(f"packdot::{name}", function, mutates_args=mutated, tags=tags)

        def traced(*arguments: Any, **keywords: Any) -> R:
            with shapes_only():
                return function(*arguments, **keywords)

        op.register_fake(traced)
        return cast(Callable[P, R], getattr(torch.ops.packdot, name).default)

    return register
