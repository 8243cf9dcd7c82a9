"""Stand-ins for nn.Linear and nn.Embedding."""

from typing import Self

import torch

from packdot._arrays import check_optional
from packdot._linear import Activations
from packdot._matrix import PackedMatrix, quantize
from packdot.torch._dense import dense_view
from packdot.torch._linear import embed, linear
from packdot.torch._weights import PackedWeights


class _Packed(torch.nn.Module):
    def __init__(self, weights: PackedMatrix | PackedWeights) -> None:
        super().__init__()
        self.packed = weights if isinstance(weights, PackedWeights) else PackedWeights(weights)

    @property
    def weight(self) -> torch.Tensor:
        """Reads like the dense weights. Most uses of its values dequantise them, with a warning."""
        return dense_view(self.packed)


class PackedLinear(_Packed):
    """An nn.Linear whose weights stay packed, and frozen. The result has the type of the input.

    Args:
        weights: [out_features, in_features].
        bias: [out_features]. It is moved to the weights' device.
        activations: As for `packdot.linear`.
    """

    def __init__(
        self,
        weights: PackedMatrix | PackedWeights,
        bias: torch.Tensor | None = None,
        *,
        activations: Activations = "fastest",
    ) -> None:
        super().__init__(weights)
        self.out_features, self.in_features = self.packed.shape
        self.activations = activations
        check_optional("bias", bias, self.out_features)
        place = self.packed.memory.device
        if bias is not None and not (isinstance(bias, torch.nn.Parameter) and bias.device == place):
            bias = torch.nn.Parameter(bias.detach().to(place), bias.requires_grad)
        self.register_parameter("bias", bias)

    @classmethod
    def from_linear(cls, source: torch.nn.Linear, format: str, *, group: int = 32) -> Self:
        """Quantises an nn.Linear, and takes over its bias."""
        weight = source.weight
        if weight.is_meta:
            raise ValueError("source is on the meta device, and has no weights to quantise")
        matrix = quantize(weight.detach().cpu(), format, group=group)
        return cls(PackedWeights(matrix, device=weight.device, dtype=weight.dtype), source.bias)

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return linear(input, self.packed, self.bias, activations=self.activations)

    def extra_repr(self) -> str:
        return f"bias={self.bias is not None}"


class PackedEmbedding(_Packed):
    """An nn.Embedding whose table, [num_embeddings, embedding_dim], stays packed."""

    def __init__(self, weights: PackedMatrix | PackedWeights) -> None:
        super().__init__(weights)
        self.num_embeddings, self.embedding_dim = self.packed.shape

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return embed(input, self.packed)
