"""Ragged batches, as the indexer and sparse attention take them."""

from packdot._arrays import Array, check_optional, shape_of

BLOCK_TOKENS = 128


def sequences_of(cu_seqlens_q: Array) -> int:
    (totals,) = shape_of("cu_seqlens_q", cu_seqlens_q, "sequences + 1")
    if totals < 1:
        raise ValueError("cu_seqlens_q is empty, but must start with 0")
    return totals - 1


def ragged_batch(
    cu_seqlens_q: Array,
    cu_seqlens_k: Array,
    cu_page_offsets: Array,
    kv_indices: Array,
    qo_offset: Array | None,
    causal: bool,
) -> tuple[Array, Array, Array, Array, Array | None]:
    """Checks the shapes. The contents are checked later, if they lie on the host."""
    sequences = sequences_of(cu_seqlens_q)
    shape_of("cu_seqlens_k", cu_seqlens_k, sequences + 1)
    shape_of("cu_page_offsets", cu_page_offsets, sequences + 1)
    shape_of("kv_indices", kv_indices, "entries")
    check_optional("qo_offset", qo_offset, sequences)
    if qo_offset is not None and not causal:
        raise ValueError("qo_offset needs causal=True")
    return cu_seqlens_q, cu_seqlens_k, cu_page_offsets, kv_indices, qo_offset
