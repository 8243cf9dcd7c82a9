"""Tensor parallelism for inference: each rank keeps a shard of the packed weights.

Shards are cut from the packed form, so together they hold the very same weights. Load a model on
the CPU, shard it, and then move it to the rank's device.
"""

import math
from typing import Literal

import torch
import torch.distributed as dist
from torch import Tensor, nn

from packdot.torch._joined import Weights
from packdot.torch._linear import embed, linear
from packdot.torch._modules import PackedEmbedding, PackedLinear
from packdot.torch._weights import PackedWeights

__all__ = ["ShardedEmbedding", "ShardedLinear", "shard_bounds", "shard_model"]

Axis = Literal["rows", "columns"]
MODEL_TYPES = ("llama", "qwen2", "qwen3")


def shard_bounds(length: int, step: int, ranks: int) -> list[int]:
    """The ranks + 1 bounds that divide `length` most evenly at multiples of `step`."""
    if step < 1 or ranks < 1:
        raise ValueError(f"step and ranks must be positive, not {step} and {ranks}")
    pieces = -(-length // step)
    if pieces < ranks:
        raise ValueError(
            f"{length} can be cut only every {step}, which is too few for {ranks} ranks"
        )
    return [min(length, step * (pieces * rank // ranks)) for rank in range(ranks + 1)]


class _Sharded(nn.Module):
    def __init__(
        self, whole: Weights, by: Axis, step: int | None, group: dist.ProcessGroup | None
    ) -> None:
        super().__init__()
        if by not in ("rows", "columns"):
            raise ValueError(f"by must be 'rows' or 'columns', not {by!r}")
        if not isinstance(whole, PackedWeights):
            raise ValueError("a layer that joins or reorders several matrices cannot be sharded")
        matrix = whole.matrix()
        length, usual = (
            (matrix.shape[0], 1) if by == "rows" else (matrix.shape[1], matrix.column_step)
        )
        self.by, self.group = by, group
        self.bounds = shard_bounds(
            length, usual if step is None else step, dist.get_world_size(group)
        )
        rank = dist.get_rank(group)
        self.start, self.stop = self.bounds[rank : rank + 2]
        cut = matrix.slice_rows if by == "rows" else matrix.slice_cols
        shard = cut(self.start, self.stop)
        self.packed = PackedWeights(shard, device=whole.memory.device, dtype=whole.dtype)

    def extra_repr(self) -> str:
        return f"{self.by} {self.start} to {self.stop} of {self.bounds[-1]}"


class ShardedLinear(_Sharded):
    """This rank's share of a PackedLinear. It has no gradient.

    By rows, it takes the whole input and gives this rank's outputs. By columns, it takes this
    rank's inputs, or all of them, and sums over the ranks to give the whole output. So an MLP is
    sharded by rows and then by columns, with the same `step`, and communicates once.

    Args:
        step: Cuts lie at multiples of this. The default is 1 for rows, and for columns the matrix's
            `column_step`.
        gather: By rows, gives every rank all of the outputs.
    """

    def __init__(
        self,
        whole: PackedLinear,
        by: Axis,
        *,
        step: int | None = None,
        gather: bool = False,
        group: dist.ProcessGroup | None = None,
    ) -> None:
        if not isinstance(whole, PackedLinear):
            raise TypeError(f"whole must be a PackedLinear, not {type(whole).__name__}")
        super().__init__(whole.packed, by, step, group)
        self.gather, self.activations = gather, whole.activations
        bias = whole.bias
        if bias is not None:
            own = bias[self.start : self.stop] if by == "rows" else bias
            bias = nn.Parameter(own.detach().clone(), requires_grad=False)
        self.register_parameter("bias", bias)

    def forward(self, input: Tensor) -> Tensor:
        if torch.is_grad_enabled() and input.requires_grad:
            raise RuntimeError("a ShardedLinear has no gradient: call it under torch.no_grad()")
        if self.by == "rows":
            y = linear(input, self.packed, self.bias, activations=self.activations)
            return self._gathered(y) if self.gather else y
        if input.shape[-1] == self.bounds[-1]:
            input = input[..., self.start : self.stop]
        bias = self.bias if self.start == 0 else None  # the sum takes it once
        y = linear(input, self.packed, bias, activations=self.activations)
        dist.all_reduce(y, group=self.group)
        return y

    def _gathered(self, own: Tensor) -> Tensor:
        widths = [stop - start for start, stop in zip(self.bounds, self.bounds[1:], strict=False)]
        own = nn.functional.pad(own, (0, max(widths) - own.shape[-1]))  # gloo needs equal parts
        parts = [torch.empty_like(own) for _ in widths]
        dist.all_gather(parts, own, group=self.group)
        return torch.cat([part[..., :width] for part, width in zip(parts, widths, strict=True)], -1)


class ShardedEmbedding(_Sharded):
    """This rank's rows of a PackedEmbedding. Every rank gets the whole result."""

    def __init__(self, whole: PackedEmbedding, *, group: dist.ProcessGroup | None = None) -> None:
        super().__init__(whole.packed, "rows", None, group)
        self.embed_scale = whole.embed_scale

    def forward(self, input: Tensor) -> Tensor:
        if input.is_cpu and ((input < 0) | (input >= self.bounds[-1])).any():
            raise IndexError(f"input has an id outside the table of {self.bounds[-1]} rows")
        own = (input >= self.start) & (input < self.stop)
        y = embed((input - self.start) * own, self.packed) * own.unsqueeze(-1)
        dist.all_reduce(y, group=self.group)
        return y if self.embed_scale is None else y * self.embed_scale


def _layer_plan(layer: nn.Module) -> dict[str, tuple[Axis, int]]:
    """How each linear of a decoder layer is cut. A KV head stays with the heads that read it."""
    attention = layer.self_attn
    queries = attention.num_key_value_groups * attention.head_dim
    heads_step = math.lcm(queries, attention.o_proj.packed.matrix().column_step)
    kv_step = heads_step // attention.num_key_value_groups
    hidden_step = layer.mlp.down_proj.packed.matrix().column_step
    return {
        "self_attn.q_proj": ("rows", heads_step),
        "self_attn.k_proj": ("rows", kv_step),
        "self_attn.v_proj": ("rows", kv_step),
        "self_attn.o_proj": ("columns", heads_step),
        "mlp.gate_proj": ("rows", hidden_step),
        "mlp.up_proj": ("rows", hidden_step),
        "mlp.down_proj": ("columns", hidden_step),
    }


def shard_model(model: nn.Module, group: dist.ProcessGroup | None = None) -> nn.Module:
    """Shards a transformers Llama, Qwen2 or Qwen3 whose layers are packed, in place. Returns it.

    Every rank then makes the same calls, and gets the same logits. Ranks get whole KV heads and
    whole blocks, so their shares may be unequal. A float embedding or output head is left whole.
    """
    if model.config.model_type not in MODEL_TYPES:
        raise ValueError(f"model must be one of {MODEL_TYPES}, not {model.config.model_type}")
    plan: dict[str, tuple[Axis, int]] = {}
    for index, layer in enumerate(model.model.layers):
        for name, each in layer.named_modules(prefix=f"model.layers.{index}"):
            if name.endswith("_proj") and not isinstance(each, PackedLinear):
                raise ValueError(f"{name} must be a PackedLinear, not {type(each).__name__}")
        plan |= {f"model.layers.{index}.{name}": cut for name, cut in _layer_plan(layer).items()}
    for name, (by, step) in plan.items():  # a refusal comes before anything has changed
        try:
            length = model.get_submodule(name).packed.shape[by == "columns"]
            shard_bounds(length, step, dist.get_world_size(group))
        except ValueError as error:
            raise ValueError(f"{name}: {error}") from None

    for name, (by, step) in plan.items():
        model.set_submodule(
            name, ShardedLinear(model.get_submodule(name), by, step=step, group=group)
        )
    table, head = model.model.embed_tokens, model.lm_head
    if isinstance(head, PackedLinear):
        model.lm_head = ShardedLinear(head, "rows", gather=True, group=group)
    if isinstance(table, PackedEmbedding):
        model.model.embed_tokens = ShardedEmbedding(table, group=group)
        if table.packed is getattr(head, "packed", None):
            model.model.embed_tokens.packed = model.lm_head.packed
    return model.requires_grad_(False)
