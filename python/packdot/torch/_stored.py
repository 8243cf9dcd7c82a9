"""The form of packed weights in a state_dict, which docs/pytorch.md defines."""

import json
from collections.abc import Mapping
from typing import Any

import torch

from packdot._matrix import ARRAY_NAMES, MatrixType, PackedMatrix

VERSION = 1
KEYS = ("header", *ARRAY_NAMES)
MOST_HEADER_BYTES = 4096


def stored_form(matrix: PackedMatrix) -> dict[str, torch.Tensor]:
    header = json.dumps({"version": VERSION, **matrix.type._asdict()}).encode()
    arrays = {name: torch.from_numpy(array.copy()) for name, array in matrix.arrays().items()}
    return {"header": torch.tensor(list(header), dtype=torch.uint8), **arrays}


def is_marker(tensor: torch.Tensor) -> bool:
    return tensor.shape == (1,)


class Marked(torch.nn.Module):
    """Stores one byte under the name of each float tensor that packed weights stand in for.

    Loaders that forgive a missing key, as transformers does, would leave a float layer random.
    None forgives a wrong shape.
    """

    replaced: tuple[str, ...] = ("weight",)

    def _save_to_state_dict(
        self, destination: dict[str, Any], prefix: str, keep_vars: bool
    ) -> None:
        for name in self.replaced:
            destination[prefix + name] = torch.zeros(1, dtype=torch.uint8, device="cpu")
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *others: Any) -> None:
        for key in (prefix + name for name in self.replaced):
            if key in state_dict and is_marker(state_dict[key]):
                del state_dict[key]  # from PyTorch's own copy
        super()._load_from_state_dict(state_dict, prefix, *others)


def read_header(header: torch.Tensor) -> MatrixType:
    try:
        if header.dim() != 1 or len(header) > MOST_HEADER_BYTES:
            raise ValueError(f"its shape is {list(header.shape)}")
        fields: dict[str, Any] = dict(json.loads(bytes(header.tolist())))
    except (TypeError, ValueError) as error:
        raise ValueError(f"the header is no JSON object: {error}") from None
    if (version := fields.pop("version", None)) != VERSION:
        raise ValueError(f"the header has version {version}, but this packdot reads only {VERSION}")
    if {name: type(value) for name, value in fields.items()} != MatrixType.__annotations__:
        raise ValueError(f"the header must have the fields of a MatrixType, not {fields}")
    if any(abs(fields[name]) >= 2**31 for name in ("rows", "cols", "group")):
        raise ValueError(f"the header has a size that is too large: {fields}")
    return MatrixType(**fields)


def read_stored(state: Mapping[str, torch.Tensor], prefix: str) -> PackedMatrix:
    """The matrix whose keys start with `prefix`."""
    tensors = {key: state[prefix + key] for key in KEYS if prefix + key in state}
    for key, tensor in tensors.items():
        if tensor.dtype != torch.uint8:
            raise ValueError(f"{key} must be uint8, not {tensor.dtype}: was it cast?")
    return PackedMatrix.from_arrays(read_header(tensors.pop("header")), tensors)
