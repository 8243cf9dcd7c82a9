"""Which keys a query sees, in models with an index or with attention sinks."""

from typing import Any

import torch
from torch import Tensor

_COUNTS = "packdot_token_counts"


def pass_on_padding(module: Any) -> None:
    """MiniMax-M3 tells an attention function its blocks, but not which keys are padding."""
    if _with_counts not in module._forward_pre_hooks.values():
        module.register_forward_pre_hook(_with_counts, with_kwargs=True)


def _with_counts(_: Any, arguments: Any, options: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    return arguments, options | {_COUNTS: options["attention_mask"]}


def _listed(indices: Tensor, count: int) -> Tensor:
    """Whether each of `count` places is in a list along the last axis, where -1 stands for none."""
    found = indices.new_zeros((*indices.shape[:-1], count + 1), dtype=torch.bool)
    return found.scatter_(-1, indices.long() % (count + 1), True)[..., :count]


def chosen_keys(module: Any, keys: int, options: dict[str, Any]) -> Tensor | None:
    """[batch, 1 or KV heads, tokens, keys]: what the layer's index has picked, if it has one."""
    if (indices := options.get("indices")) is not None:
        return _listed(indices, keys)[:, None]
    if (blocks := options.get("block_indices")) is None:
        return None
    size, positions = module.indexer.block_size, options["cache_position"]
    seen = _listed(blocks, -(-keys // size)).repeat_interleave(size, -1)[..., :keys]
    length = int(positions[-1]) + 1
    real = torch.nn.functional.pad(options[_COUNTS].diff()[:, -length:] > 0, (0, keys - length))
    earlier = torch.arange(keys, device=blocks.device) <= positions[:, None]
    return seen & earlier & real[:, None, None]


def as_bits(seen: Tensor, context: int) -> Tensor:
    """[tokens, keys] as the `mask` of KvCache.attend."""
    padded = torch.nn.functional.pad(seen, (0, -(-context // 64) * 64 - seen.shape[1]))
    values = 1 << torch.arange(8, dtype=torch.uint8, device=seen.device)
    return (padded.unflatten(1, (-1, 8)) * values).sum(-1, dtype=torch.uint8).view(torch.int32)


def with_sinks(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, sinks: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """k, v and a mask for SDPA, with one more key of zeros whose bias is the sink."""
    batch, heads, tokens, _ = q.shape
    if mask is None:
        mask = q.new_ones(tokens, k.shape[2], dtype=torch.bool)
        mask = mask.tril() if tokens > 1 else mask
    if mask.dtype == torch.bool:
        mask = q.new_zeros(()).where(mask, -torch.inf)
    last = sinks.to(q.dtype)[:, None, None].expand(batch, heads, tokens, 1)
    k, v = (torch.nn.functional.pad(each, (0, 0, 0, 1)) for each in (k, v))
    return k, v, torch.cat([mask.expand(batch, heads, tokens, -1), last], -1)
