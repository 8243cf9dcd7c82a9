"""Repacked weights as operators take them: a tensor of bytes, and a string that describes it."""

import functools
import json

import torch

from packdot import _core
from packdot._arrays import device_of
from packdot._device import Device
from packdot._matrix import MatrixType, PackedMatrix


def _kernels_of(device: Device) -> str:
    """Devices for which this is equal lay their weights out alike."""
    return f"{device.name if device.place == 'cpu' else 'cuda'} in packdot {_core.version}"


def describe(kind: MatrixType, device: Device | None) -> str:
    """Without a device, it describes weights that have no memory."""
    return json.dumps([*kind, device and _kernels_of(device)])


@functools.cache
def parse(layout: str) -> tuple[MatrixType, str | None]:
    *fields, kernels = json.loads(layout)
    return MatrixType(*fields), kernels


def repack(matrix: PackedMatrix, place: torch.device) -> tuple[torch.Tensor, str]:
    """The memory and the layout of a matrix on a device."""
    nothing = torch.empty(0, dtype=torch.uint8, device=place)
    if nothing.is_meta:
        return nothing, describe(matrix.type, None)
    device = device_of("the module", nothing)
    loaded = matrix.to(device)
    memory = torch.from_dlpack(loaded._resident()[1].memory())
    if memory.is_cuda:
        # In PyTorch's own memory it shows in the statistics, and is freed without a wait.
        memory = memory.clone()
        torch.cuda.current_stream(place).synchronize()  # kernels read their weights ahead of turn
    return memory, describe(loaded.type, device)


def matrix_in(memory: torch.Tensor, layout: str, *, holds: bool = True) -> PackedMatrix:
    """The inverse, which shares the memory, and keeps it alive if it `holds` it."""
    kind, kernels = parse(layout)
    if kernels is None:
        raise ValueError("weights are absent, as on the meta device: load a state_dict first")
    device = device_of("weights", memory)
    if kernels != _kernels_of(device):
        raise ValueError(
            f"weights are laid out for {kernels}, not {_kernels_of(device)}: "
            "move them with Module.to, or through a state_dict"
        )
    return PackedMatrix._of_resident(kind, device, _core.adopt(device._core, kind, memory, holds))
