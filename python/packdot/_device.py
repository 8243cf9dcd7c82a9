"""Back ends and their devices."""

import functools
import math
import sys
from typing import NamedTuple, Protocol, TypeAlias

from packdot import _core


class DeviceInfo(NamedTuple):
    """A line of `packdot devices`. The description of an unavailable one says why."""

    name: str
    description: str
    available: bool


def devices() -> list[DeviceInfo]:
    """Every back end of this build, with each of its devices and SIMD targets."""
    return [DeviceInfo(*info) for info in _core.list_devices()]


class Device:
    """A back end and one of its devices. Threads that share it take turns.

    Wherever a device is wanted, its name will do. Make one to choose the number of CPU threads or
    a budget of memory, or to let two Python threads run at once.

    Args:
        name: "auto", "cpu", "cuda", "webgpu", or a name from `devices()`. "auto" is CUDA or else
            the CPU, though a model then tries a fast WebGPU device first. A language model divides
            its layers among names joined by "+".
        threads: For CPU kernels and for repacking. 0 is every core.
        gpu_memory: The most MiB to take of a GPU. A language model keeps the rest on the CPU.
    """

    def __init__(
        self, name: str = "auto", *, threads: int = 0, gpu_memory: float | None = None
    ) -> None:
        if gpu_memory is not None and not 0 < gpu_memory <= 2**30:
            raise ValueError(f"gpu_memory must be above 0 and at most 2**30 MiB, not {gpu_memory}")
        self._core = _core.Device(name, threads, math.ceil((gpu_memory or 0) * 2**20))
        self._threads = threads
        self.name: str = self._core.name
        """As in "cpu:avx2" or "cuda:0"."""
        on_gpu = self.name.startswith(("cuda", "webgpu"))
        self.place: str = ":".join(self.name.split("+")[0].split(":")[:2]) if on_gpu else "cpu"
        """Where its arrays lie, as PyTorch would say: "cpu" or "cuda:0". WebGPU takes none."""

    def __repr__(self) -> str:
        return f"<packdot.Device {self.name}: {self._core.description}>"


class TorchDevice(Protocol):
    @property
    def type(self) -> str: ...


DeviceLike: TypeAlias = Device | str | TorchDevice


def name_of(device: str | TorchDevice) -> str:
    """Takes PyTorch's names too, where "cuda" is its current device."""
    name = str(device).lower()
    torch = sys.modules.get("torch")
    if name == "cuda" and torch is not None and torch.cuda.is_initialized():
        return f"cuda:{torch.cuda.current_device()}"
    return "cpu" if name == "cpu:0" else name


@functools.cache
def _shared(name: str, threads: int) -> Device:
    device = Device(name, threads=threads)
    return device if device.name == name else _shared(device.name, threads)


def shared_device(device: DeviceLike, threads: int = 0) -> Device:
    """The one Device that all callers get for a name."""
    return device if isinstance(device, Device) else _shared(name_of(device), threads)


def own_device(device: DeviceLike) -> Device:
    """A new Device for a name, so that a model's long calls keep nobody else waiting."""
    return device if isinstance(device, Device) else Device(name_of(device))


def device_in_use(given: Device, name: str) -> Device:
    """Where a model has loaded, which for "auto" may be WebGPU."""
    return given if name == given.name else Device(name)
