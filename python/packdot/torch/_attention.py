"""The operators on pools of KV pages. The functions of `packdot` describe their arguments."""

from typing import Any

import torch
from torch import Tensor

import packdot
from packdot import PackedPages
from packdot._attention import NO_PACKED_PAGES
from packdot.torch._register import operator


def _new_lse(q: Tensor, wanted: bool) -> Tensor:
    """An operator always returns as many tensors, so an unwanted one is empty."""
    return q.new_empty(q.shape[:2] if wanted else (0,), dtype=torch.float32)


@operator("kv_append", "keys", "values")
def _kv_append(k: Tensor, v: Tensor, keys: Tensor, values: Tensor, slots: Tensor) -> None:
    packdot.kv_append(k, v, keys, values, slots)


def kv_append(k: Tensor, v: Tensor, keys: Tensor, values: Tensor, slots: Tensor) -> None:
    """`packdot.kv_append` as an operator."""
    _kv_append(k, v, keys, values, slots)


@operator("kv_compress", "packed_keys", "packed_values")
def _kv_compress(
    keys: Tensor,
    values: Tensor,
    packed_keys: Tensor,
    packed_values: Tensor,
    key_format: str,
    value_format: str,
    sources: Tensor,
    targets: Tensor,
) -> None:
    packed = PackedPages(packed_keys, packed_values, key_format, value_format)
    packdot.kv_compress(keys, values, packed, sources, targets)


def kv_compress(
    keys: Tensor, values: Tensor, packed: PackedPages, sources: Tensor, targets: Tensor
) -> None:
    """`packdot.kv_compress` as an operator."""
    _kv_compress(keys, values, *packed, sources, targets)


@operator("attention")
def _attention(
    q: Tensor,
    keys: Tensor,
    values: Tensor,
    page_table: Tensor,
    cu_seqlens_q: Tensor,
    lengths: Tensor,
    packed_keys: Tensor | None,
    packed_values: Tensor | None,
    key_format: str,
    value_format: str,
    packed_table: Tensor | None,
    exact_pages: int,
    scale: float | None,
    causal: bool,
    return_lse: bool,
    window: int | None = None,
    sinks: Tensor | None = None,
    mask: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    lse = _new_lse(q, return_lse)
    packed = None
    if packed_keys is not None and packed_values is not None:
        packed = PackedPages(packed_keys, packed_values, key_format, value_format)
    y = packdot.attention(
        q,
        keys,
        values,
        page_table,
        cu_seqlens_q,
        lengths,
        scale=scale,
        causal=causal,
        window=window,
        sinks=sinks,
        mask=mask,
        packed=packed,
        packed_table=packed_table,
        exact_pages=exact_pages,
        lse=lse if return_lse else None,
    )
    return y, lse


def attention(
    q: Tensor,
    keys: Tensor,
    values: Tensor,
    page_table: Tensor,
    cu_seqlens_q: Tensor,
    lengths: Tensor,
    *,
    scale: float | None = None,
    causal: bool = True,
    window: int | None = None,
    sinks: Tensor | None = None,
    mask: Tensor | None = None,
    packed: PackedPages | None = None,
    packed_table: Tensor | None = None,
    exact_pages: int = 0,
    return_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """`packdot.attention` as an operator. With `return_lse`, it returns that too."""
    pool: tuple[Any, Any, str, str] = packed or NO_PACKED_PAGES
    batch = (page_table, cu_seqlens_q, lengths)
    y, lse = _attention(
        q,
        keys,
        values,
        *batch,
        *pool,
        packed_table,
        exact_pages,
        scale,
        causal,
        return_lse,
        window,
        sinks,
        mask,
    )
    return (y, lse) if return_lse else y


@operator("sparse_attention")
def _sparse_attention(
    q: Tensor,
    keys: Tensor,
    values: Tensor,
    blocks: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    cu_page_offsets: Tensor,
    kv_indices: Tensor,
    qo_offset: Tensor | None,
    key_scales: Tensor | None,
    value_scales: Tensor | None,
    key_tensor_scale: float,
    value_tensor_scale: float,
    scale: float | None,
    causal: bool,
    return_lse: bool,
    window: int | None = None,
    sinks: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    lse = _new_lse(q, return_lse)
    batch = (cu_seqlens_q, cu_seqlens_k, cu_page_offsets, kv_indices)
    y = packdot.sparse_attention(
        q,
        keys,
        values,
        blocks,
        *batch,
        scale=scale,
        causal=causal,
        window=window,
        sinks=sinks,
        qo_offset=qo_offset,
        key_scales=key_scales,
        value_scales=value_scales,
        key_tensor_scale=key_tensor_scale,
        value_tensor_scale=value_tensor_scale,
        lse=lse if return_lse else None,
    )
    return y, lse


def sparse_attention(
    q: Tensor,
    keys: Tensor,
    values: Tensor,
    blocks: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    cu_page_offsets: Tensor,
    kv_indices: Tensor,
    *,
    scale: float | None = None,
    causal: bool = False,
    window: int | None = None,
    sinks: Tensor | None = None,
    qo_offset: Tensor | None = None,
    key_scales: Tensor | None = None,
    value_scales: Tensor | None = None,
    key_tensor_scale: float = 1.0,
    value_tensor_scale: float = 1.0,
    return_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """`packdot.sparse_attention` as an operator. With `return_lse`, it returns that too."""
    batch = (cu_seqlens_q, cu_seqlens_k, cu_page_offsets, kv_indices, qo_offset)
    scales = (key_scales, value_scales, key_tensor_scale, value_tensor_scale)
    y, lse = _sparse_attention(
        q, keys, values, blocks, *batch, *scales, scale, causal, return_lse, window, sinks
    )
    return (y, lse) if return_lse else y
