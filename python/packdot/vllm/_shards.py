"""One rank's share of a file's weights, cut between blocks and never quantised again."""

from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np
import numpy.typing as npt

from packdot import Checkpoint, PackedMatrix
from packdot.torch.distributed import shard_bounds
from packdot.vllm._spec import Spec

Floats: TypeAlias = npt.NDArray[np.float32]


class Shard(NamedTuple):
    matrix: PackedMatrix
    bias: Floats | None = None
    padding: tuple[int, int] = (0, 0)
    """The columns at each end that share a block with this rank's, but belong to another."""

    def rows(self, own: range) -> "Shard":
        if len(own) == self.matrix.shape[0]:
            return self
        bias = None if self.bias is None else self.bias[own.start : own.stop]
        return Shard(self.matrix.slice_rows(own.start, own.stop), bias)

    def columns(self, own: range) -> "Shard":
        """All the blocks that those columns touch. Only the first rank's share has the bias."""
        step, columns = self.matrix.column_step, self.matrix.shape[1]
        if len(own) == columns:
            return self
        start, stop = own.start // step * step, min(-(-own.stop // step) * step, columns)
        bias = self.bias if own.start == 0 else None
        padding = own.start - start, stop - own.stop
        return Shard(self.matrix.slice_cols(start, stop), bias, padding)


class ExpertsShard(NamedTuple):
    router: Floats
    """Whole."""
    numbers: range
    gate_up: PackedMatrix | tuple[PackedMatrix, PackedMatrix]
    down: PackedMatrix


def _scaled(units: range, size: int) -> range:
    return range(units.start * size, units.stop * size)


def head_shares(spec: Spec, rank: int, ranks: int) -> tuple[range, range]:
    """A rank's heads and KV heads. vLLM gives every rank as many, so ranks may share a KV head."""
    if spec.heads % ranks or (spec.kv_heads % ranks and ranks % spec.kv_heads):
        raise ValueError(
            f"{spec.heads} heads over {spec.kv_heads} KV heads cannot be divided "
            f"equally among {ranks} ranks"
        )
    heads, first = spec.heads // ranks, rank * spec.kv_heads // ranks
    kv_heads = max(spec.kv_heads // ranks, 1)
    return range(rank * heads, (rank + 1) * heads), range(first, first + kv_heads)


@dataclass(frozen=True)
class Cutter:
    """Reads the shards of one of several ranks. A layer is named as in the file, like "blk.0"."""

    checkpoint: Checkpoint
    spec: Spec
    rank: int
    ranks: int

    def floats(self, name: str) -> Floats | None:
        """A tensor that every rank has whole, if the file has it."""
        if name not in self.checkpoint:
            return None
        return self.checkpoint[name].dequantize().reshape(self.checkpoint.tensors[name].shape)

    def attention(self, layer: str) -> tuple[list[Shard], Shard]:
        """The projections of q, k and v, and that of the output."""
        spec = self.spec
        q, kv = (_scaled(each, spec.head_size) for each in head_shares(spec, self.rank, self.ranks))
        if f"{layer}.attn_qkv.weight" in self.checkpoint:
            fused = self._whole(f"{layer}.attn_qkv")
            ends = np.cumsum([0, spec.heads, spec.kv_heads, spec.kv_heads]) * spec.head_size
            whole = [fused.rows(range(*ends[i : i + 2])) for i in range(3)]
        else:
            whole = [self._whole(f"{layer}.attn_{part}") for part in "qkv"]
        inputs = [each.rows(own) for each, own in zip(whole, (q, kv, kv), strict=True)]
        return inputs, self._whole(f"{layer}.attn_output").columns(q)

    def mlp(self, layer: str) -> tuple[list[Shard], Shard]:
        """The gate and the up, and the down. Ranks get whole blocks, so shares may be unequal."""
        down = self._whole(f"{layer}.ffn_down")
        own = self._share(f"{layer}.ffn_down", down.matrix.shape[1], down.matrix.column_step)
        halves = [self._whole(f"{layer}.ffn_{half}").rows(own) for half in ("gate", "up")]
        return halves, down.columns(own)

    def experts(self, layer: str) -> ExpertsShard:
        """Ranks get whole experts, since one is often only two or three blocks wide."""
        own = self._share(f"the experts of {layer}", self.spec.experts, 1)

        def cut(part: str) -> PackedMatrix:
            whole = Shard(self.checkpoint[f"{layer}.ffn_{part}_exps.weight"])
            return whole.rows(_scaled(own, whole.matrix.shape[0] // self.spec.experts)).matrix

        fused = f"{layer}.ffn_gate_up_exps.weight" in self.checkpoint
        gate_up = cut("gate_up") if fused else (cut("gate"), cut("up"))
        router = self.checkpoint[f"{layer}.ffn_gate_inp.weight"].dequantize()
        return ExpertsShard(router, own, gate_up, cut("down"))

    @property
    def tokens_each(self) -> int:
        """Of the vocabulary. Only the last rank may have fewer."""
        return -(-self.spec.vocabulary // self.ranks)

    def embedding(self) -> Shard:
        return self._whole("token_embd").rows(self._tokens())

    def head(self) -> Shard:
        tied = "output.weight" not in self.checkpoint
        matrix = self.checkpoint["token_embd.weight" if tied else "output.weight"]
        return Shard(matrix, self.floats("output.bias")).rows(self._tokens())

    def _tokens(self) -> range:
        return self._share("the vocabulary", self.spec.vocabulary, self.tokens_each)

    def _whole(self, name: str) -> Shard:
        return Shard(self.checkpoint[f"{name}.weight"], self.floats(f"{name}.bias"))

    def _share(self, name: str, length: int, step: int) -> range:
        try:
            return range(*shard_bounds(length, step, self.ranks)[self.rank : self.rank + 2])
        except ValueError as error:
            raise ValueError(f"{name}: {error}") from None
