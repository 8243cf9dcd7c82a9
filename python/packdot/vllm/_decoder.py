"""One rank's part of a decoder. The caller brings attention, and the ranks' communication."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from packdot.vllm._products import Mixture, Place, Product, Table
from packdot.vllm._shards import Cutter, head_shares
from packdot.vllm._spec import Rope


class Collectives(NamedTuple):
    """Among the ranks that share a layer. Each gives every rank the result."""

    sum: Callable[[Tensor], Tensor]
    join_columns: Callable[[Tensor], Tensor]


def _rope_table(rope: Rope, context: int) -> Tensor:
    """[context, 2, head size]: the factors of each channel, and of its partner."""
    angles = np.outer(np.arange(context), rope.frequencies)
    cos, sin = np.cos(angles), np.sin(angles)
    axis = 2 if rope.adjacent else 1
    factors = [np.stack(pair, axis).reshape(context, -1) for pair in ((cos, cos), (-sin, sin))]
    return torch.from_numpy((np.stack(factors, 1) * rope.magnitude).astype(np.float32))


class _Attention(nn.Module):
    def __init__(self, cutter: Cutter, layer: str, place: Place, attend: nn.Module) -> None:
        super().__init__()
        spec = cutter.spec
        inputs, output = cutter.attention(layer)
        norm = cutter.floats(f"{layer}.attn_norm.weight")
        self.qkv = Product(inputs, place, norm=norm, eps=spec.eps)
        self.output = Product([output], place, scale=spec.residual_scale)
        self.attend = attend

        counts = [len(each) for each in head_shares(spec, cutter.rank, cutter.ranks)]
        norms = [cutter.floats(f"{layer}.attn_{part}_norm.weight") for part in "qk"]
        present = [each for each in norms if each is not None]
        gains = np.repeat(present, counts, 0) if present else None
        self.register_buffer("gains", place.floats(gains), persistent=False)
        self.q_width, self.kv_width = (count * spec.head_size for count in counts)
        self.head_size, self.adjacent = spec.head_size, spec.rope.adjacent
        self.eps, self.dtype = spec.eps, place.dtype

    def forward(
        self, x: Tensor, turns: Tensor, dtype: torch.dtype, residual: Tensor | None
    ) -> Tensor:
        qkv = self.qkv(x, self.dtype)
        turning = self.q_width + self.kv_width
        qk = self._turned(qkv[:, :turning].unflatten(1, (-1, self.head_size)).float(), turns)
        qk = qk.to(self.dtype).flatten(1)
        mixed = self.attend(qk[:, : self.q_width], qk[:, self.q_width :], qkv[:, turning:])
        return self.output(mixed, dtype, residual)

    def _turned(self, heads: Tensor, turns: Tensor) -> Tensor:
        """The heads of q and k go together, and the norm divides last, so that it is one kernel."""
        y = heads if self.gains is None else heads * self.gains
        pairs, axis = ((-1, 2), 3) if self.adjacent else ((2, -1), 2)
        y = y * turns[:, :1] + y.unflatten(2, pairs).flip(axis).flatten(2) * turns[:, 1:]
        if self.gains is None:
            return y
        return y * torch.rsqrt(heads.square().mean(2, keepdim=True) + self.eps)


class _Mlp(nn.Module):
    def __init__(self, cutter: Cutter, layer: str, place: Place) -> None:
        super().__init__()
        halves, down = cutter.mlp(layer)
        norm = cutter.floats(f"{layer}.ffn_norm.weight")
        self.gate_up = Product(halves, place, norm=norm, eps=cutter.spec.eps, swiglu=True)
        self.down = Product([down], place, scale=cutter.spec.residual_scale)
        self.dtype = place.dtype

    def forward(self, x: Tensor, dtype: torch.dtype, residual: Tensor | None) -> Tensor:
        return self.down(self.gate_up(x, self.dtype), dtype, residual)


def _mixture(cutter: Cutter, layer: str, place: Place) -> Mixture:
    return Mixture(
        cutter.experts(layer),
        place,
        norm=cutter.floats(f"{layer}.ffn_norm.weight"),
        eps=cutter.spec.eps,
        top_k=cutter.spec.chosen_experts,
        normalize=cutter.spec.normalize_shares,
        scale=cutter.spec.residual_scale,
    )


class Decoder(nn.Module):
    """A run of layers, with the embedding if it is the first and the output head if the last.

    Args:
        attention: For each of `layers`, what takes q, k and v, and gives the heads' outputs. Each
            of those is [tokens, this rank's heads * head size].
        context: Every position is below this.
    """

    def __init__(
        self,
        cutter: Cutter,
        place: Place,
        layers: range,
        attention: Sequence[nn.Module],
        collectives: Collectives,
        context: int,
    ) -> None:
        super().__init__()
        spec = cutter.spec
        self.first, self.last = layers.start == 0, layers.stop == spec.layers
        self.alone, self.collectives, self.dtype = cutter.ranks == 1, collectives, place.dtype
        self.embedding_scale, self.eps = spec.embedding_scale, spec.eps
        self.tokens_each, self.vocabulary = cutter.tokens_each, spec.vocabulary
        self.first_token = cutter.rank * cutter.tokens_each

        feed_forward = _mixture if spec.experts else _Mlp
        self.mixers = nn.ModuleList(
            _Attention(cutter, f"blk.{layer}", place, attend)
            for layer, attend in zip(layers, attention, strict=True)
        )
        self.networks = nn.ModuleList(feed_forward(cutter, f"blk.{n}", place) for n in layers)
        turns = _rope_table(spec.rope, context).to(place.device)
        self.register_buffer("turns", turns, persistent=False)
        if self.last:
            # Its scale goes to the norm, so that a tied embedding can share the head's weights.
            norm = cutter.checkpoint["output_norm.weight"].dequantize()[0] * spec.logit_scale
            self.register_buffer("norm", place.floats(norm), persistent=False)
            head = cutter.head()
            if head.bias is not None:
                head = head._replace(bias=head.bias * np.float32(spec.logit_scale))
            self.head = Product([head], dataclasses.replace(place, activations="fastest"))
        if self.first and self.last and "output.weight" not in cutter.checkpoint:
            self.table = Table(self.head.parts[0], place)
        elif self.first:
            self.table = Table(cutter.embedding().matrix, place)

    def embed(self, ids: Tensor) -> Tensor:
        """The tokens' rows, before any scale."""
        if self.alone:
            return self.table(ids, torch.float32)
        ids = ids - self.first_token
        own = (ids >= 0) & (ids < self.table.rows)
        return self.collectives.sum(self.table(ids * own, torch.float32) * own.unsqueeze(1))

    def forward(self, x: Tensor, positions: Tensor) -> Tensor:
        """Takes what `embed` or the run before gave. The last run gives the input of `logits`."""
        x = x.float()
        if self.first and self.embedding_scale != 1:
            x = x * self.embedding_scale
        turns = self.turns[positions]
        for mixer, network in zip(self.mixers, self.networks, strict=True):
            x = self._add(network, self._add(mixer, x, turns))
        if not self.last:
            return x
        return nn.functional.rms_norm(x, self.norm.shape, self.norm, self.eps).to(self.dtype)

    def logits(self, hidden: Tensor) -> Tensor:
        own = self.head(hidden, torch.float32)
        if self.alone:
            return own
        own = nn.functional.pad(own, (0, self.tokens_each - own.shape[1]))
        return self.collectives.join_columns(own)[:, : self.vocabulary]

    def _add(self, half: nn.Module, x: Tensor, *more: Tensor) -> Tensor:
        """Adds a half of a layer to the stream. Alone, its last product does that itself."""
        if self.alone:
            return half(x, *more, torch.float32, x)
        return x + self.collectives.sum(half(x, *more, self.dtype, None))
