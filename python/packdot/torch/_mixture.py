"""A stand-in for the modules in which transformers keeps a layer's experts as 3-D tensors."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from packdot.torch._joined import Weights, product
from packdot.torch._stored import Marked

STACKS = {"gate_up_proj": "gate_ups", "down_proj": "downs"}
"""The float tensors, and the lists of packed weights that take their places."""
BIASES = ("gate_up_proj_bias", "down_proj_bias")


def is_mixture(module: nn.Module) -> bool:
    """Whether it declares transformers' common form of experts, and holds nothing more."""
    if not (getattr(module, "has_gate", False) and hasattr(module, "_apply_gate")):
        return False
    names = {name for name, _ in module.named_parameters()}
    plain = not getattr(module, "has_post_expert_norm", False)
    return plain and names - set(BIASES) == set(STACKS)


def matrices_of(module: nn.Module, stack: Tensor) -> Tensor:
    """One of a mixture's stacks as [experts, outputs, inputs]."""
    return stack.mT if module.is_transposed else stack


class PackedMixture(Marked):
    """A layer's experts with packed, frozen weights. Gradients reach the input and the shares.

    It runs the chosen experts one after another, so it waits for a GPU and breaks a compiled graph.

    Args:
        source: The float module, of which it takes the activation and the biases.
        gate_ups, downs: For each expert, [outputs, inputs], with the rows in the source's order.
    """

    replaced = tuple(STACKS)

    def __init__(
        self, source: nn.Module, gate_ups: Sequence[Weights], downs: Sequence[Weights]
    ) -> None:
        super().__init__()
        self.num_experts = len(downs)
        self.gate_ups, self.downs = nn.ModuleList(gate_ups), nn.ModuleList(downs)
        for name in BIASES:
            self.register_parameter(name, getattr(source, name, None))
        # A copy without weights. As a submodule, it would be taken for float experts.
        self.__dict__["_gating"] = gating = copy.copy(source)
        gating._parameters = {}

    @torch.compiler.disable
    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        """Takes [tokens, inputs], and each token's experts and their shares as [tokens, top_k]."""
        chosen, pairs = top_k_index.flatten().sort(stable=True)
        experts, counts = (each.tolist() for each in chosen.unique_consecutive(return_counts=True))
        runs = hidden_states[pairs // top_k_index.shape[1]].split(counts)
        y = torch.cat([self._expert(expert, x) for expert, x in zip(experts, runs, strict=True)])
        y = y[pairs.argsort()].unflatten(0, top_k_index.shape)
        return (y * top_k_weights.unsqueeze(-1)).sum(1).to(hidden_states.dtype)

    def _expert(self, expert: int, x: Tensor) -> Tensor:
        def bias(stack: Any) -> Tensor | None:
            return None if stack is None else stack[expert]

        both = product(x, self.gate_ups[expert], bias(self.gate_up_proj_bias))
        return product(
            self._gating._apply_gate(both), self.downs[expert], bias(self.down_proj_bias)
        )

    def __repr__(self) -> str:
        return f"PackedMixture({self.num_experts} of {self.gate_ups[0]} and {self.downs[0]})"
