"""The indexer's operators. What is named fp4_indexer follows MiniMax Sparse Attention."""

# The name `l` is that of its keyword.
# ruff: noqa: E741

import functools
import math
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

import packdot
from packdot._arrays import any_shape, shape_of
from packdot._indexer import scales_of
from packdot.torch._register import operator

# Between the storage of preordered scales and the view [32, 4, RM, 4, RG, L] of it.
TO_VIEW = (3, 4, 1, 5, 2, 0)
TO_STORAGE = (5, 2, 4, 0, 1, 3)

Result = TypeVar("Result")


@operator("index_quantize")
def _index_quantize(
    x: Tensor, fp4_format: str, scale_layout: str, tensor_scale: float
) -> tuple[Tensor, Tensor]:
    return packdot.index_quantize(
        x, fp4_format=fp4_format, scale_layout=scale_layout, tensor_scale=tensor_scale
    )


def index_quantize(
    x: Tensor, *, fp4_format: str = "nvfp4", scale_layout: str = "public", tensor_scale: float = 1.0
) -> tuple[Tensor, Tensor]:
    """`packdot.index_quantize` as an operator. The codes and the scales are uint8."""
    return _index_quantize(x, fp4_format, scale_layout, tensor_scale)


@operator("index_append", "k", "k_scale")
def _index_append(
    x: Tensor,
    k: Tensor,
    k_scale: Tensor | None,
    slots: Tensor,
    fp4_format: str,
    scale_layout: str,
    tensor_scale: float,
) -> None:
    packdot.index_append(
        x,
        k,
        k_scale,
        slots,
        fp4_format=fp4_format,
        scale_layout=scale_layout,
        tensor_scale=tensor_scale,
    )


def index_append(
    x: Tensor,
    k: Tensor,
    k_scale: Tensor | None,
    slots: Tensor,
    *,
    fp4_format: str = "nvfp4",
    scale_layout: str = "public",
    tensor_scale: float = 1.0,
) -> None:
    """`packdot.index_append` as an operator."""
    _index_append(x, k, k_scale, slots, fp4_format, scale_layout, tensor_scale)


@operator("reorder_scales")
def _reorder_scales(scales: Tensor, fp4_format: str) -> Tensor:
    return packdot.reorder_scales(scales, fp4_format=fp4_format)


def fp4_indexer_reorder_scales_for_mma_cute(
    q_scale: Tensor, k_scale: Tensor, *, fp4_format: str
) -> tuple[Tensor, Tensor]:
    """Copies public scales to the layout "preordered_mma", and keeps their type.

    Each result is a view [32, 4, RM, 4, RG, L], whose `permute(5, 2, 4, 0, 1, 3)` is contiguous.
    `fp4_indexer_block_scores` takes either.
    """
    shape_of("q_scale", q_scale, "tokens", "heads", "scales")
    shape_of("k_scale", k_scale, "pages", "heads", 128, "scales")
    return (
        _reorder_scales(q_scale, fp4_format).permute(TO_VIEW),
        _reorder_scales(k_scale, fp4_format).permute(TO_VIEW),
    )


def fp4_indexer_mma_scale_storage_shape(mn: int, l: int, *, fp4_format: str) -> tuple[int, ...]:
    """Of the preordered scales of `l` matrices with `mn` rows each: [L, RM, RG, 32, 4, 4]."""
    return l, -(-mn // 128), scales_of(fp4_format)[0] // 4, 32, 4, 4


def fp4_indexer_mma_scale_storage_stride(mn: int, l: int, *, fp4_format: str) -> tuple[int, ...]:
    """The storage is contiguous."""
    shape = fp4_indexer_mma_scale_storage_shape(mn, l, fp4_format=fp4_format)
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def fp4_indexer_mma_scale_shape(mn: int, l: int, *, fp4_format: str) -> tuple[int, ...]:
    """Of the view [32, 4, RM, 4, RG, L] of that storage."""
    shape = fp4_indexer_mma_scale_storage_shape(mn, l, fp4_format=fp4_format)
    return tuple(shape[axis] for axis in TO_VIEW)


def fp4_indexer_mma_scale_stride(mn: int, l: int, *, fp4_format: str) -> tuple[int, ...]:
    """Of that view."""
    stride = fp4_indexer_mma_scale_storage_stride(mn, l, fp4_format=fp4_format)
    return tuple(stride[axis] for axis in TO_VIEW)


def _storage_of(name: str, scales: Tensor | None) -> Tensor | None:
    if scales is None:
        return None
    shape = any_shape(name, scales)
    return scales.permute(TO_STORAGE) if len(shape) == 6 and shape[3] == 4 else scales


@operator("block_scores")
def _block_scores(
    q: Tensor,
    k: Tensor,
    q_scale: Tensor | None,
    k_scale: Tensor | None,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    cu_page_offsets: Tensor,
    kv_indices: Tensor,
    qo_offset: Tensor | None,
    max_seqlen_q: int,
    max_seqlen_k: int,
    fp4_format: str,
    scale_layout: str,
    causal: bool,
    return_num_valid: bool,
) -> tuple[Tensor, Tensor]:
    valid = q.new_empty(q.shape[:1] if return_num_valid else (0,), dtype=torch.int32)
    scales = _storage_of("q_scale", q_scale), _storage_of("k_scale", k_scale)
    batch = (cu_seqlens_q, cu_seqlens_k, cu_page_offsets, kv_indices)
    scores = packdot.block_scores(
        q,
        k,
        *scales,
        *batch,
        max_seqlen_q=max_seqlen_q,
        max_seqlen_k=max_seqlen_k,
        fp4_format=fp4_format,
        scale_layout=scale_layout,
        causal=causal,
        qo_offset=qo_offset,
        num_valid=valid if return_num_valid else None,
    )
    return scores, valid


def _with_minimax_keywords(function: Callable[..., Result]) -> Callable[..., Result]:
    @functools.wraps(function)
    def call(*arguments: Any, **keywords: Any) -> Result:
        own = {name: keywords.pop(f"{name}_fp4") for name in "qk" if f"{name}_fp4" in keywords}
        return function(*arguments, **own, **keywords)

    return call


@_with_minimax_keywords
def fp4_indexer_block_scores(
    q: Tensor,
    k: Tensor,
    q_scale: Tensor | None,
    k_scale: Tensor | None,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    cu_page_offsets: Tensor,
    *,
    max_seqlen_q: int,
    max_seqlen_k: int,
    kv_indices: Tensor,
    fp4_format: str,
    causal: bool = False,
    qo_offset: Tensor | None = None,
    scale_layout: str = "preordered_mma",
    return_num_valid: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """`packdot.block_scores` as an operator: float32 [heads, blocks of max_seqlen_k, tokens].

    `q` and `k` may be named `q_fp4` and `k_fp4`.
    With `return_num_valid`, which is packdot's own, it also returns that argument of `top_blocks`.
    """
    batch = (cu_seqlens_q, cu_seqlens_k, cu_page_offsets, kv_indices, qo_offset)
    settings = (fp4_format, scale_layout, causal, return_num_valid)
    scores, valid = _block_scores(
        q, k, q_scale, k_scale, *batch, max_seqlen_q, max_seqlen_k, *settings
    )
    return (scores, valid) if return_num_valid else scores


@operator("top_blocks")
def _top_blocks(
    scores: Tensor, topk: int, num_valid: Tensor | None, force_begin: int, force_end: int
) -> Tensor:
    return packdot.top_blocks(
        scores, topk, num_valid=num_valid, force_begin=force_begin, force_end=force_end
    )


def top_blocks(
    scores: Tensor,
    topk: int,
    *,
    num_valid: Tensor | None = None,
    force_begin: int = 0,
    force_end: int = 0,
) -> Tensor:
    """`packdot.top_blocks` as an operator."""
    return _top_blocks(scores, topk, num_valid, force_begin, force_end)
