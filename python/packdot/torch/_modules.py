"""Stand-ins for nn.Linear and nn.Embedding."""

import warnings
from typing import Any, Self, cast

import torch

from packdot._arrays import check_optional
from packdot._linear import Activations
from packdot._matrix import PackedMatrix, quantize
from packdot.torch._dense import dense_view
from packdot.torch._joined import JoinedWeights, Weights, device_of, product
from packdot.torch._linear import embed
from packdot.torch._stored import Marked
from packdot.torch._weights import PackedWeights


def quantized(weight: torch.Tensor, format: str, group: int) -> PackedWeights:
    if weight.is_meta:
        raise ValueError("source is on the meta device, and has no weights to quantise")
    matrix = quantize(weight.detach().cpu().contiguous(), format, group=group)
    return PackedWeights(matrix, device=weight.device, dtype=weight.dtype)


class _Packed(Marked):
    """Its subclasses also derive from the float layers, since PEFT knows a layer by its class."""

    packed: Any

    def __init__(self, weights: PackedMatrix | Weights) -> None:
        torch.nn.Module.__init__(self)  # a float layer's own would make its weights
        owned = isinstance(weights, PackedWeights | JoinedWeights)
        self.packed = weights if owned else PackedWeights(cast(PackedMatrix, weights))

    @property
    def weight(self) -> torch.Tensor:
        """Reads like the dense weights. Most uses of its values dequantise them, with a warning."""
        return dense_view(self.packed)

    def _save_to_state_dict(
        self, destination: dict[str, Any], prefix: str, keep_vars: bool
    ) -> None:
        if ".modules_to_save." in prefix:  # PEFT's copy, which learns of its purpose no earlier
            warnings.warn(f"{prefix[:-1]} is packed, so its weights were not trained", stacklevel=2)
        super()._save_to_state_dict(destination, prefix, keep_vars)


class PackedLinear(_Packed, torch.nn.Linear):
    """An nn.Linear whose weights stay packed, and frozen. The result has the type of the input.

    Args:
        weights: [out_features, in_features].
        bias: [out_features]. It is moved to the weights' device.
        activations: As for `packdot.linear`.
    """

    def __init__(
        self,
        weights: PackedMatrix | Weights,
        bias: torch.Tensor | None = None,
        *,
        activations: Activations = "fastest",
    ) -> None:
        super().__init__(weights)
        self.out_features, self.in_features = self.packed.shape
        self.activations = activations
        check_optional("bias", bias, self.out_features)
        place = device_of(self.packed)
        if bias is not None and not (isinstance(bias, torch.nn.Parameter) and bias.device == place):
            bias = torch.nn.Parameter(bias.detach().to(place), bias.requires_grad)
        self.register_parameter("bias", bias)

    @classmethod
    def from_linear(cls, source: torch.nn.Linear, format: str, *, group: int = 32) -> Self:
        """Quantises an nn.Linear, and takes over its bias."""
        return cls(quantized(source.weight, format, group), source.bias)

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return product(input, self.packed, self.bias, self.activations)

    def extra_repr(self) -> str:
        return f"bias={self.bias is not None}"


class PackedEmbedding(_Packed, torch.nn.Embedding):
    """An nn.Embedding whose table, [num_embeddings, embedding_dim], stays packed.

    Args:
        embed_scale: Multiplies the result, as in Gemma.
    """

    embed_scale: float | None = None
    padding_idx, max_norm, norm_type, scale_grad_by_freq, sparse = None, None, 2.0, False, False

    def __init__(
        self, weights: PackedMatrix | PackedWeights, *, embed_scale: float | None = None
    ) -> None:
        super().__init__(weights)
        self.num_embeddings, self.embedding_dim = self.packed.shape
        self.embed_scale = embed_scale

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        rows = embed(input, self.packed)
        return rows if self.embed_scale is None else rows * self.embed_scale
