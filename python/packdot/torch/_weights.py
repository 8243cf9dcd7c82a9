"""A packed matrix that a module owns."""

from collections.abc import Callable
from typing import Any, Self

import torch

from packdot._core import Error
from packdot._matrix import MatrixType, PackedMatrix, check_matrix
from packdot.torch._layout import describe, matrix_in, parse, repack
from packdot.torch._stored import KEYS, read_stored, stored_form


class PackedWeights(torch.nn.Module):
    """Holds a PackedMatrix in the layout of its device, and repacks it when it moves.

    A state_dict or a pickle gets the form of a file instead, which suits every back end. Modules
    with tied weights share one of these.

    Args:
        matrix: With only its type, the weights are absent until a state_dict is loaded.
        device: The default is that of `matrix`.
        dtype: The type that the weights stand for. It follows `Module.to`, but changes no weight.
    """

    memory: torch.Tensor

    def __init__(
        self,
        matrix: PackedMatrix | MatrixType,
        *,
        device: torch.device | str | None = None,
        dtype: torch.dtype = torch.float32,
    ) -> None:
        super().__init__()
        if isinstance(matrix, MatrixType):
            memory = torch.empty(0, dtype=torch.uint8, device=device)
            self.layout = describe(matrix, None)
        else:
            check_matrix("matrix", matrix)
            memory, self.layout = repack(matrix, torch.device(device or matrix.device))
        self.register_buffer("memory", memory, persistent=False)
        self.shape = self.kind.rows, self.kind.cols
        self.dtype = dtype

    @property
    def kind(self) -> MatrixType:
        """The format and the shape."""
        return parse(self.layout)[0]

    def matrix(self) -> PackedMatrix:
        """The weights, in the same memory."""
        return matrix_in(self.memory, self.layout)

    def extra_repr(self) -> str:
        return f"{self.kind.format}, {list(self.shape)}"

    def _is_absent(self) -> bool:
        return parse(self.layout)[1] is None

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        """What `to`, `cuda` and `half` call. Where `fn` sends a float is where the weights go."""
        sent = fn(self.memory.new_empty(0, dtype=self.dtype))
        if self._is_absent() or sent.is_meta:
            self.memory = sent.new_empty(0, dtype=torch.uint8)
            self.layout = describe(self.kind, None)
        elif sent.device != self.memory.device:
            self.memory, self.layout = repack(self.matrix(), sent.device)
        self.dtype = sent.dtype
        return self

    def _save_to_state_dict(
        self, destination: dict[str, Any], prefix: str, keep_vars: bool
    ) -> None:
        if not self._is_absent():
            destination.update({prefix + k: v for k, v in stored_form(self.matrix()).items()})

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        own = [key for key in state_dict if key.startswith(prefix)]
        unexpected_keys.extend(key for key in own if key.removeprefix(prefix) not in KEYS)
        if prefix + "header" not in state_dict:
            missing_keys.append(prefix + "header")
            return
        try:
            matrix = read_stored(state_dict, prefix)
            if matrix.shape != self.shape:
                raise ValueError(f"the shape is {list(matrix.shape)}, not {list(self.shape)}")
        except (Error, ValueError) as error:
            error_msgs.append(f"{prefix.rstrip('.')}: {error}")
            return
        assigned = local_metadata.get("assign_to_params_buffers", False)
        place = state_dict[prefix + "data"].device if assigned else self.memory.device
        memory, layout = repack(matrix, place)
        if layout == self.layout and memory.is_cuda and place == self.memory.device:
            self.memory.copy_(memory)  # a captured graph keeps the address
            torch.cuda.current_stream(place).synchronize()
        else:
            self.memory, self.layout = memory, layout

    def __getstate__(self) -> dict[str, Any]:
        state: dict[str, Any] = super().__getstate__()
        # The empty tensor keeps the device, where torch.load's map_location can change it.
        state["_buffers"] = {"memory": self.memory.new_empty(0)}
        state["layout"] = describe(self.kind, None)
        state["stored"] = None if self._is_absent() else stored_form(self.matrix())
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        stored = state.pop("stored")
        super().__setstate__(state)
        if stored is not None:
            self.memory, self.layout = repack(read_stored(stored, ""), self.memory.device)
