"""What the ops need to know about NumPy arrays and PyTorch tensors. It never imports PyTorch."""

import contextlib
import contextvars
import sys
from collections.abc import Callable, Iterator
from typing import Any, Protocol, TypeVar, cast

import numpy as np

from packdot import _core
from packdot._device import Device, DeviceLike, shared_device

CUDA_STREAM_LEGACY = 1


class Array(Protocol):
    """A NumPy array, a PyTorch tensor, or another array in host memory that supports DLPack."""

    @property
    def shape(self) -> Any: ...

    @property
    def dtype(self) -> Any: ...


ArrayT = TypeVar("ArrayT", bound=Array)


def torch_of(array: object) -> Any:
    """The module torch if `array` is one of its tensors, and otherwise None."""
    torch = sys.modules.get("torch")
    return torch if torch is not None and isinstance(array, torch.Tensor) else None


def dtype_name(array: Array) -> str:
    return str(array.dtype).removeprefix("torch.")


def any_shape(name: str, array: Array) -> tuple[int, ...]:
    if not hasattr(array, "shape") or not hasattr(array, "dtype"):
        raise TypeError(f"{name} must be an array, not {type(array).__name__}")
    return tuple(array.shape)


def shape_of(name: str, array: Array, *axes: int | str) -> tuple[int, ...]:
    """Checks a shape and returns it. An axis that is given as a word may have any extent."""
    shape = any_shape(name, array)
    if len(shape) != len(axes) or any(
        not isinstance(axis, str) and extent != axis
        for extent, axis in zip(shape, axes, strict=True)
    ):
        wanted = ", ".join(map(str, axes))
        raise ValueError(f"{name} must have the shape [{wanted}], not {list(shape)}")
    return shape


def leading_shape(name: str, array: Array, last: int) -> tuple[int, ...]:
    """Checks the extent of the last axis, and returns those of the others."""
    shape = any_shape(name, array)
    if not shape or shape[-1] != last:
        raise ValueError(f"{name} must have the shape [..., {last}], not {list(shape)}")
    return shape[:-1]


def check_optional(name: str, array: Array | None, *axes: int | str) -> None:
    if array is not None:
        shape_of(name, array, *axes)


def empty(like: ArrayT, shape: tuple[int, ...], dtype: Any = None) -> ArrayT:
    """An array of the kind of `like`, on its device. `dtype` may be a name."""
    if torch := torch_of(like):
        dtype = getattr(torch, dtype) if isinstance(dtype, str) else dtype
        return cast(ArrayT, cast(Any, like).new_empty(shape, dtype=dtype))
    return cast(ArrayT, np.empty(shape, dtype_name(like) if dtype is None else dtype))


def output(out: ArrayT | None, like: ArrayT, shape: tuple[int, ...], dtype: Any = None) -> ArrayT:
    if out is None:
        return empty(like, shape, dtype)
    shape_of("out", out, *shape)
    return out


def on_host(array: Array) -> Array:
    """The same values, contiguous and in host memory. It copies only if it has to."""
    if torch_of(array):
        return cast(Array, cast(Any, array).detach().cpu().contiguous())
    return np.ascontiguousarray(array)


def bytes_of(array: Array) -> Array:
    """The bytes of an array of any type, in host memory."""
    uint8 = torch.uint8 if (torch := torch_of(array)) else np.uint8
    return cast(Array, cast(Any, on_host(array)).reshape(-1).view(uint8))


def device_of(name: str, array: Array, device: DeviceLike | None = None) -> Device:
    """`device`, or else the usual one for where `array` lies."""
    torch = torch_of(array)
    if device is not None or torch is None:
        return shared_device("cpu" if device is None else device)
    place = cast(Any, array).device
    if place.type not in ("cpu", "cuda"):
        raise ValueError(f"{name} must be on cpu or cuda, not on {place}")
    return shared_device(place, torch.get_num_threads() if place.type == "cpu" else 0)


def current_stream(torch: Any, gpu: int) -> int:
    # torch.cuda.current_stream takes longer than a launch.
    return torch._C._cuda_getCurrentRawStream(gpu) or CUDA_STREAM_LEGACY


def stream_of(device: Device) -> int:
    """PyTorch's current stream, or 0 on a CPU."""
    torch = sys.modules.get("torch")
    if not device.place.startswith("cuda") or torch is None:
        return 0
    return current_stream(torch, int(device.place.removeprefix("cuda:")))


_shapes_only = contextvars.ContextVar("shapes_only", default=False)


@contextlib.contextmanager
def shapes_only() -> Iterator[None]:
    """Makes the ops check their shapes and make their outputs, but compute nothing."""
    token = _shapes_only.set(True)
    try:
        yield
    finally:
        _shapes_only.reset(token)


def run(
    op: Callable[..., None], name: str, first: Array, device: DeviceLike | None, *arguments: object
) -> None:
    """Runs an op of `_core` on `device`, or else where the array `first` lies."""
    if _shapes_only.get():
        return
    chosen = device_of(name, first, device)
    queue: _core.Queue = (chosen._core, 0, None)
    if chosen.place.startswith("cuda"):
        if not torch_of(first):
            kind = type(first).__name__
            raise ValueError(f"{name} must be a PyTorch tensor on {chosen.place}, not {kind}")
        # PyTorch's allocator knows about streams and graphs, which the device's own does not.
        queue = (chosen._core, stream_of(chosen), lambda size: empty(first, (size,), "uint8"))
    op(queue, *arguments)
